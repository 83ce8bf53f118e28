//! What a model needs in memory: its weights, and the state of its sequences.

use std::ops::Index;

use crate::Result;
use crate::gpu::{Buffer, Gpu};
use crate::kernels::{PAGE_TOKENS, Precision};
use crate::weights::Manifest;

#[derive(Debug, Default)]
pub struct Blueprint {
    pub weights: Manifest,
    pub state: StateSpec,
}

/// Names a pool of pages.
#[derive(Clone, Copy, Debug)]
pub struct PoolId(usize);

/// All pools share one numbering of pages.
#[derive(Debug, Default)]
pub struct StateSpec {
    /// Values a token, for each pool.
    pools: Vec<u32>,
}

impl StateSpec {
    pub fn pool(&mut self, values_a_token: u32) -> PoolId {
        self.pools.push(values_a_token);
        PoolId(self.pools.len() - 1)
    }

    pub fn bytes_per_token(&self, precision: Precision) -> u64 {
        self.token_bytes(precision).sum()
    }

    /// Each pool is one binding.
    pub fn most_pages(&self, precision: Precision, binding_bytes: u64) -> u64 {
        self.token_bytes(precision).max().map_or(u64::MAX, |widest| binding_bytes / (widest * PAGE_TOKENS as u64))
    }

    pub fn allocate(&self, gpu: &Gpu, precision: Precision, pages: usize) -> Result<State> {
        let pool = |token_bytes| gpu.buffer("the cache", token_bytes * (pages * PAGE_TOKENS) as u64);
        Ok(State { pools: self.token_bytes(precision).map(pool).collect::<Result<_>>()? })
    }

    fn token_bytes(&self, precision: Precision) -> impl Iterator<Item = u64> {
        let value_bytes = if precision == Precision::Exact { 4 } else { 2 };
        self.pools.iter().map(move |values| u64::from(*values) * value_bytes)
    }
}

/// The state of all sequences. The engine says which pages are whose.
pub struct State {
    pools: Vec<Buffer>,
}

impl Index<PoolId> for State {
    type Output = Buffer;

    fn index(&self, id: PoolId) -> &Buffer {
        &self.pools[id.0]
    }
}
