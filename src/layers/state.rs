//! The state of sequences. Layers declare it, and the engine owns it and says which parts are whose.
//!
//! There are three kinds. The paged KV cache grows with a sequence. A sliding-window layer keeps a ring of pages for
//! each sequence slot. Recurrent state has a fixed size, and lives in slots.

use std::fmt::Debug;
use std::ops::{Index, Range};
use std::sync::Arc;

use super::Pass;
use crate::Result;
use crate::gpu::{Allocator, Buffer};
use crate::kernels::{self, CopyList, Heads, KvCache, KvFormat, PAGE_TOKENS, Recorder, Scratch, Tensor, ring_pages};

/// Names a pool of pages.
#[derive(Clone, Copy, Debug)]
pub struct PoolId(usize);

/// Names a buffer of recurrent state, which has a row for each slot.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentStateId(usize);

impl RecurrentStateId {
    /// Returns the tensor for the inputs that update this state. In a verify step it keeps them until the rollback.
    pub fn input(self, pass: &mut Pass, scratch: &'static Scratch, width: u32) -> Result<Tensor> {
        pass.recorder.recurrence_input(scratch, self.0, width)
    }
}

/// The part of a layer that updates recurrent state.
///
/// A verify step runs draft tokens that may be rejected. The KV cache can simply overwrite those later, but recurrent
/// state has absorbed them. Such state can therefore only be declared [together with](StateSpec::recurrent) the code
/// that rolls it back, and the rollback plan is recorded from the state's list, whatever layers wrap the recurrence.
pub trait Recurrence: Debug + Send + Sync {
    /// Writes the state again from the slot that the step read and from the [inputs](RecurrentStateId::input) that it
    /// kept. The step's spans have been cut to their accepted tokens by then.
    fn record_rollback(&self, pass: &mut Pass) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
struct PoolSpec {
    layer: usize,
    /// The last layer that reads the pool. Every device with a layer from `layer` to this one has a copy.
    last_layer: usize,
    /// A token has so many heads, of `head_size` values each.
    heads: u32,
    head_size: u32,
    may_be_quantised: bool,
    /// In a sliding-window layer, each sequence slot has so many pages to itself, unless the context is shorter.
    ring_pages: Option<u32>,
}

impl PoolSpec {
    fn page_bytes(&self, format: KvFormat) -> u64 {
        let format = if self.may_be_quantised { format } else { format.unquantised() };
        u64::from(self.heads) * format.head_bytes(self.head_size) * PAGE_TOKENS as u64
    }

    fn ring_bytes(&self, format: KvFormat, context_pages: u64) -> Option<u64> {
        self.ring_pages.map(|pages| context_pages.min(pages.into()) * self.page_bytes(format))
    }
}

#[derive(Clone, Copy, Debug)]
struct RecurrentSpec {
    layer: usize,
    /// The f32 values of one slot.
    values: u64,
}

#[derive(Clone, Debug)]
struct Rollback {
    layer: usize,
    recurrence: Arc<dyn Recurrence>,
}

/// How much state to allocate.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The pages of the paged KV cache, for all sequences together.
    pub pages: u64,
    /// The pages of the longest sequence.
    pub context_pages: u64,
    /// The number of sequence slots.
    pub sequence_slots: u64,
    /// The number of slots of recurrent state.
    pub state_slots: u64,
}

/// The state that a model's layers have declared. All paged pools share one numbering of pages, and all recurrent
/// buffers share one numbering of slots.
#[derive(Clone, Debug, Default)]
pub struct StateSpec {
    /// What is declared next belongs to this layer.
    pub(super) layer: usize,
    pools: Vec<PoolSpec>,
    recurrent: Vec<RecurrentSpec>,
    rollbacks: Vec<Rollback>,
}

impl StateSpec {
    /// Declares a paged pool of MLA's latents.
    pub fn latent_pool(&mut self, size: u32) -> PoolId {
        self.add_pool(self.single_head(size))
    }

    /// Declares a paged pool of an indexer's keys.
    pub fn indexer_pool(&mut self, size: u32) -> PoolId {
        self.add_pool(PoolSpec { may_be_quantised: false, ..self.single_head(size) })
    }

    /// Declares the pools of the keys and of the values. They are rings if the heads have a sliding window.
    pub fn kv_pools(&mut self, heads: Heads) -> [PoolId; 2] {
        let pool =
            PoolSpec { heads: heads.kv, ring_pages: heads.window.map(ring_pages), ..self.single_head(heads.size) };
        std::array::from_fn(|_| self.add_pool(pool))
    }

    /// Declares that the current layer reads the pools of an earlier one.
    pub fn share_pools(&mut self, pools: [PoolId; 2]) {
        pools.into_iter().for_each(|pool| self.pools[pool.0].last_layer = self.layer);
    }

    fn single_head(&self, head_size: u32) -> PoolSpec {
        PoolSpec {
            layer: self.layer,
            last_layer: self.layer,
            heads: 1,
            head_size,
            may_be_quantised: true,
            ring_pages: None,
        }
    }

    fn add_pool(&mut self, pool: PoolSpec) -> PoolId {
        self.pools.push(pool);
        PoolId(self.pools.len() - 1)
    }

    /// Declares buffers of recurrent state with so many f32 values in a slot. `make` gets their ids, and returns the
    /// recurrence that uses them and rolls them back.
    pub fn recurrent<const N: usize, R: Recurrence + 'static>(
        &mut self,
        slot_values: [u64; N],
        make: impl FnOnce([RecurrentStateId; N]) -> R,
    ) -> Arc<R> {
        let ids = slot_values.map(|values| {
            self.recurrent.push(RecurrentSpec { layer: self.layer, values });
            RecurrentStateId(self.recurrent.len() - 1)
        });
        let recurrence = Arc::new(make(ids));
        self.rollbacks.push(Rollback { layer: self.layer, recurrence: recurrence.clone() });
        recurrence
    }

    /// Returns what two models take together if they have as many pages and slots. The result is only for sizing, since
    /// the ids of `other` do not index it.
    pub fn joined(mut self, other: Self) -> Self {
        self.pools.extend(other.pools);
        self.recurrent.extend(other.recurrent);
        self
    }

    /// Returns the state of a range of layers. That of the other layers keeps its ids, and is empty.
    pub fn within(&self, layers: &Range<usize>) -> Self {
        let mut spec = self.clone();
        for pool in &mut spec.pools {
            if pool.last_layer < layers.start || pool.layer >= layers.end {
                pool.heads = 0;
            }
        }
        for buffer in &mut spec.recurrent {
            if !layers.contains(&buffer.layer) {
                buffer.values = 0;
            }
        }
        spec.rollbacks.retain(|rollback| layers.contains(&rollback.layer));
        spec
    }

    /// Returns what one token takes in the paged KV cache.
    pub fn bytes_per_token(&self, format: KvFormat) -> u64 {
        self.page_bytes(format).sum::<u64>() / PAGE_TOKENS as u64
    }

    /// Returns the size of each sliding-window ring of one sequence slot.
    pub fn ring_bytes(&self, format: KvFormat, context_pages: u64) -> impl Iterator<Item = u64> {
        self.pools.iter().filter_map(move |pool| pool.ring_bytes(format, context_pages))
    }

    /// Returns how many positions a sequence takes before one of its rings wraps, if it has any.
    pub fn shortest_ring(&self) -> Option<usize> {
        self.pools.iter().filter_map(|pool| pool.ring_pages).min().map(|pages| pages as usize * PAGE_TOKENS)
    }

    /// Returns what one slot of recurrent state takes in all layers together.
    pub fn bytes_per_slot(&self) -> u64 {
        self.slot_bytes().sum()
    }

    /// Returns the most pages that a device can have, given that each pool is one binding.
    pub fn most_pages(&self, format: KvFormat, binding_bytes: u64) -> u64 {
        binding_bytes.checked_div(self.page_bytes(format).max().unwrap_or(0)).unwrap_or(u64::MAX)
    }

    /// Returns the most slots that a device can have, given that each recurrent buffer is one binding.
    pub fn most_slots(&self, binding_bytes: u64) -> u64 {
        binding_bytes.checked_div(self.slot_bytes().max().unwrap_or(0)).unwrap_or(u64::MAX)
    }

    pub fn allocate(&self, allocator: impl Into<Allocator>, format: KvFormat, capacity: Capacity) -> Result<State> {
        let allocator = allocator.into();
        let mut pools = Vec::new();
        for pool in &self.pools {
            let (block_bytes, blocks) = match pool.ring_bytes(format, capacity.context_pages) {
                Some(ring_bytes) => (ring_bytes, capacity.sequence_slots),
                None => (pool.page_bytes(format), capacity.pages),
            };
            let buffer = allocator.buffer("the cache", block_bytes * blocks)?;
            pools.push(Pool { buffer, block_bytes, has_rings: pool.ring_pages.is_some() });
        }
        let mut recurrent = Vec::new();
        for slot_bytes in self.slot_bytes() {
            let buffer = allocator.buffer("the recurrent state", slot_bytes * capacity.state_slots)?;
            recurrent.push(RecurrentBuffer { buffer, slot_bytes });
        }
        Ok(State { pools, recurrent, rollbacks: self.rollbacks.clone() })
    }

    /// Allocates so many pages for the keys and values of one layer, and gives them to every layer. That serves a model
    /// which is done with a text's layer before it starts the next. Its layers must have no other state.
    pub fn allocate_for_one_layer(&self, allocator: &Allocator, format: KvFormat, pages: u64) -> Result<State> {
        assert!(self.recurrent.is_empty() && self.shortest_ring().is_none(), "the layers have only a paged KV cache");
        let block_bytes = self.page_bytes(format).max().unwrap_or(0);
        let allocate = || allocator.buffer("the cache", block_bytes * pages);
        let keys_and_values = [allocate()?, allocate()?].into_iter().cycle().take(self.pools.len());
        let pools = keys_and_values.map(|buffer| Pool { buffer, block_bytes, has_rings: false }).collect();
        Ok(State { pools, recurrent: Vec::new(), rollbacks: Vec::new() })
    }

    fn slot_bytes(&self) -> impl Iterator<Item = u64> {
        self.recurrent.iter().map(|buffer| 4 * buffer.values)
    }

    /// Returns the size of a page in each paged pool.
    fn page_bytes(&self, format: KvFormat) -> impl Iterator<Item = u64> {
        self.pools.iter().filter(|pool| pool.ring_pages.is_none()).map(move |pool| pool.page_bytes(format))
    }
}

/// The allocated state of the layers on one device.
pub struct State {
    pools: Vec<Pool>,
    recurrent: Vec<RecurrentBuffer>,
    rollbacks: Vec<Rollback>,
}

struct Pool {
    buffer: Buffer,
    /// The size of what is copied at once: a page, or the ring of one sequence slot.
    block_bytes: u64,
    has_rings: bool,
}

struct RecurrentBuffer {
    buffer: Buffer,
    slot_bytes: u64,
}

impl State {
    /// Lists the buffers, each with the bytes that it needs for another capacity with the same context. Pages, rings
    /// and slots all lie one after the other, so a buffer that keeps its start keeps them.
    pub fn sized_for(&mut self, capacity: Capacity) -> impl Iterator<Item = (&mut Buffer, u64)> {
        let pools = self.pools.iter_mut().map(move |pool| {
            let blocks = if pool.has_rings { capacity.sequence_slots } else { capacity.pages };
            (&mut pool.buffer, pool.block_bytes * blocks)
        });
        let recurrent = self.recurrent.iter_mut();
        pools.chain(recurrent.map(move |state| (&mut state.buffer, state.slot_bytes * capacity.state_slots)))
    }

    pub fn kv_cache(&self, [keys, values]: [PoolId; 2]) -> KvCache<'_> {
        KvCache { keys: &self[keys], values: &self[values] }
    }

    /// Records the listed copies of pages, in every paged pool.
    pub fn record_page_copies(&self, recorder: &mut Recorder, list: &CopyList) -> Result<()> {
        record_copies(recorder, self.pools.iter().filter(|pool| !pool.has_rings), list)
    }

    /// Records the listed copies of whole rings, in every sliding-window pool.
    pub fn record_ring_copies(&self, recorder: &mut Recorder, list: &CopyList) -> Result<()> {
        record_copies(recorder, self.pools.iter().filter(|pool| pool.has_rings), list)
    }

    pub(super) fn recurrences(&self) -> impl Iterator<Item = &dyn Recurrence> {
        self.rollbacks.iter().map(|rollback| &*rollback.recurrence)
    }
}

fn record_copies<'a>(recorder: &mut Recorder, pools: impl Iterator<Item = &'a Pool>, list: &CopyList) -> Result<()> {
    // The pools of layers on other devices are empty.
    for pool in pools.filter(|pool| pool.block_bytes > 0) {
        kernels::copy_blocks(recorder, &pool.buffer, pool.block_bytes, list)?;
    }
    Ok(())
}

impl Index<PoolId> for State {
    type Output = Buffer;

    fn index(&self, id: PoolId) -> &Buffer {
        &self.pools[id.0].buffer
    }
}

impl Index<RecurrentStateId> for State {
    type Output = Buffer;

    fn index(&self, id: RecurrentStateId) -> &Buffer {
        &self.recurrent[id.0].buffer
    }
}
