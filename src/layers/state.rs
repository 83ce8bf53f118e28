//! The state of sequences: paged, which grows with a sequence, and fixed, which does not.

use std::ops::Index;

use crate::Result;
use crate::gpu::{Buffer, Gpu};
use crate::kernels::{PAGE_TOKENS, Precision};

/// Names a pool of pages.
#[derive(Clone, Copy, Debug)]
pub struct PoolId(usize);

/// Names a buffer of slots.
#[derive(Clone, Copy, Debug)]
pub struct FixedId(usize);

/// All pools share one numbering of pages, and all fixed buffers one numbering of slots.
#[derive(Debug, Default)]
pub struct StateSpec {
    /// Values a token, for each pool.
    pools: Vec<u32>,
    /// f32 values a slot, for each fixed buffer.
    fixed: Vec<u64>,
}

impl StateSpec {
    pub fn pool(&mut self, values_a_token: u32) -> PoolId {
        self.pools.push(values_a_token);
        PoolId(self.pools.len() - 1)
    }

    pub fn fixed(&mut self, values: u64) -> FixedId {
        self.fixed.push(values);
        FixedId(self.fixed.len() - 1)
    }

    pub fn bytes_per_token(&self, precision: Precision) -> u64 {
        self.token_bytes(precision).sum()
    }

    pub fn bytes_per_slot(&self) -> u64 {
        4 * self.fixed.iter().sum::<u64>()
    }

    /// Each pool is one binding.
    pub fn most_pages(&self, precision: Precision, binding_bytes: u64) -> u64 {
        self.token_bytes(precision).max().map_or(u64::MAX, |widest| binding_bytes / (widest * PAGE_TOKENS as u64))
    }

    /// Each fixed buffer is one binding.
    pub fn most_slots(&self, binding_bytes: u64) -> u64 {
        binding_bytes.checked_div(4 * self.fixed.iter().max().unwrap_or(&0)).unwrap_or(u64::MAX)
    }

    pub fn allocate(&self, gpu: &Gpu, precision: Precision, pages: usize, slots: usize) -> Result<State> {
        let pool = |token_bytes| gpu.buffer("the cache", token_bytes * (pages * PAGE_TOKENS) as u64);
        let fixed = |values: &u64| gpu.buffer("the recurrent state", 4 * values * slots as u64);
        Ok(State {
            pools: self.token_bytes(precision).map(pool).collect::<Result<_>>()?,
            fixed: self.fixed.iter().map(fixed).collect::<Result<_>>()?,
        })
    }

    fn token_bytes(&self, precision: Precision) -> impl Iterator<Item = u64> {
        let value_bytes = if precision == Precision::Exact { 4 } else { 2 };
        self.pools.iter().map(move |values| u64::from(*values) * value_bytes)
    }
}

/// The engine says which pages and slots are whose.
pub struct State {
    pools: Vec<Buffer>,
    fixed: Vec<Buffer>,
}

impl Index<PoolId> for State {
    type Output = Buffer;

    fn index(&self, id: PoolId) -> &Buffer {
        &self.pools[id.0]
    }
}

impl Index<FixedId> for State {
    type Output = Buffer;

    fn index(&self, id: FixedId) -> &Buffer {
        &self.fixed[id.0]
    }
}
