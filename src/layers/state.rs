//! The state of sequences: paged, which grows with a sequence; rings of pages, which hold a window of it; and fixed.

use std::ops::{Index, Range};

use crate::Result;
use crate::gpu::{Buffer, Gpu};
use crate::kernels::{CopyList, Heads, KvCache, PAGE_TOKENS, Precision, Recorder, ring_pages};

/// Names a pool of pages.
#[derive(Clone, Copy, Debug)]
pub struct PoolId(usize);

/// Names a buffer of slots.
#[derive(Clone, Copy, Debug)]
pub struct FixedId(pub(super) usize);

#[derive(Clone, Copy, Debug)]
struct Pool {
    layer: usize,
    values_a_token: u32,
    /// In a layer with a window: the pages that each seat has to itself, unless the context is shorter.
    ring_pages: Option<u32>,
}

impl Pool {
    fn page_bytes(&self, precision: Precision) -> u64 {
        let value_bytes = if precision == Precision::Exact { 4 } else { 2 };
        u64::from(self.values_a_token) * value_bytes * PAGE_TOKENS as u64
    }

    fn ring_bytes(&self, precision: Precision, context_pages: u64) -> Option<u64> {
        self.ring_pages.map(|pages| context_pages.min(pages.into()) * self.page_bytes(precision))
    }
}

/// How much state there is to be.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: u64,
    pub context_pages: u64,
    pub seats: u64,
    pub slots: u64,
}

/// All pools but rings share one numbering of pages, and all fixed buffers one numbering of slots.
#[derive(Clone, Debug, Default)]
pub struct StateSpec {
    /// That of what is declared next.
    pub(super) layer: usize,
    pools: Vec<Pool>,
    /// For each fixed buffer: its layer, and the f32 values of a slot.
    fixed: Vec<(usize, u64)>,
}

impl StateSpec {
    pub fn pool(&mut self, values_a_token: u32) -> PoolId {
        self.pools.push(Pool { layer: self.layer, values_a_token, ring_pages: None });
        PoolId(self.pools.len() - 1)
    }

    /// For keys and for values. They are rings if the heads have a window.
    pub fn kv_pools(&mut self, heads: Heads) -> [PoolId; 2] {
        [heads.kv * heads.size; 2].map(|values_a_token| {
            let id = self.pool(values_a_token);
            self.pools[id.0].ring_pages = heads.window.map(ring_pages);
            id
        })
    }

    pub fn fixed(&mut self, values: u64) -> FixedId {
        self.fixed.push((self.layer, values));
        FixedId(self.fixed.len() - 1)
    }

    /// What the two take together, if they have as many pages and slots.
    pub fn joined(mut self, other: Self) -> Self {
        self.pools.extend(other.pools);
        self.fixed.extend(other.fixed);
        self
    }

    /// The same, with nothing in the state of other layers.
    pub fn within(&self, layers: &Range<usize>) -> Self {
        let mut spec = self.clone();
        spec.pools.iter_mut().filter(|pool| !layers.contains(&pool.layer)).for_each(|pool| pool.values_a_token = 0);
        spec.fixed.iter_mut().filter(|(layer, _)| !layers.contains(layer)).for_each(|(_, values)| *values = 0);
        spec
    }

    pub fn bytes_per_token(&self, precision: Precision) -> u64 {
        self.page_bytes(precision).sum::<u64>() / PAGE_TOKENS as u64
    }

    /// The rings of one seat.
    pub fn ring_bytes(&self, precision: Precision, context_pages: u64) -> impl Iterator<Item = u64> {
        self.pools.iter().filter_map(move |pool| pool.ring_bytes(precision, context_pages))
    }

    /// How many positions a seat takes before one of its rings wraps, if it has any.
    pub fn shortest_ring(&self) -> Option<usize> {
        self.pools.iter().filter_map(|pool| pool.ring_pages).min().map(|pages| pages as usize * PAGE_TOKENS)
    }

    pub fn bytes_per_slot(&self) -> u64 {
        self.slot_bytes().sum()
    }

    /// Each pool is one binding.
    pub fn most_pages(&self, precision: Precision, binding_bytes: u64) -> u64 {
        binding_bytes.checked_div(self.page_bytes(precision).max().unwrap_or(0)).unwrap_or(u64::MAX)
    }

    /// Each fixed buffer is one binding.
    pub fn most_slots(&self, binding_bytes: u64) -> u64 {
        binding_bytes.checked_div(self.slot_bytes().max().unwrap_or(0)).unwrap_or(u64::MAX)
    }

    pub fn allocate(&self, gpu: &Gpu, precision: Precision, capacity: Capacity) -> Result<State> {
        let pool = |pool: &Pool| {
            let ring_bytes = pool.ring_bytes(precision, capacity.context_pages);
            let (unit_bytes, units) =
                ring_bytes.map_or((pool.page_bytes(precision), capacity.pages), |bytes| (bytes, capacity.seats));
            let buffer = gpu.buffer("the cache", unit_bytes * units)?;
            Ok(Cache { buffer, unit_bytes, is_rings: ring_bytes.is_some() })
        };
        let fixed = |bytes: u64| gpu.buffer("the recurrent state", bytes * capacity.slots);
        Ok(State {
            pools: self.pools.iter().map(pool).collect::<Result<_>>()?,
            fixed: self.slot_bytes().map(fixed).collect::<Result<_>>()?,
        })
    }

    fn slot_bytes(&self) -> impl Iterator<Item = u64> {
        self.fixed.iter().map(|(_, values)| 4 * values)
    }

    /// Of each pool that is not a ring.
    fn page_bytes(&self, precision: Precision) -> impl Iterator<Item = u64> {
        self.pools.iter().filter(|pool| pool.ring_pages.is_none()).map(move |pool| pool.page_bytes(precision))
    }
}

/// The engine says which pages and slots are whose.
pub struct State {
    pools: Vec<Cache>,
    fixed: Vec<Buffer>,
}

struct Cache {
    buffer: Buffer,
    /// Of a page, or of one seat's ring.
    unit_bytes: u64,
    is_rings: bool,
}

impl State {
    pub fn kv_cache(&self, [keys, values]: [PoolId; 2]) -> KvCache<'_> {
        KvCache { keys: &self[keys], values: &self[values] }
    }

    /// Copies whole rings in every pool of those, or else pages in every other pool.
    pub fn record_copies(&self, kernels: &mut Recorder, of_rings: bool, list: &CopyList) {
        for pool in self.pools.iter().filter(|pool| pool.is_rings == of_rings && pool.unit_bytes > 0) {
            kernels.copy_within(&pool.buffer, pool.unit_bytes, list);
        }
    }
}

impl Index<PoolId> for State {
    type Output = Buffer;

    fn index(&self, id: PoolId) -> &Buffer {
        &self.pools[id.0].buffer
    }
}

impl Index<FixedId> for State {
    type Output = Buffer;

    fn index(&self, id: FixedId) -> &Buffer {
        &self.fixed[id.0]
    }
}
