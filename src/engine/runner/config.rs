//! What a device is to hold of a model.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::precompile::Precompile;
use crate::engine::cache::CacheConfig;
use crate::layers::Rank;
use crate::weights::Partition;
use crate::{KvFormat, Precision, Quant};

/// The settings of one pipeline stage, or of one rank of it. A model that is not split has a single stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageConfig {
    /// The stage's layers, and how much of their experts stays on the device.
    pub partition: Partition,
    /// The device's place among those that share these layers.
    pub rank: Rank,
    pub cache: CacheConfig,
    pub quant: Quant,
    pub precision: Precision,
    pub kv_format: KvFormat,
    /// Whether steps may verify draft tokens.
    pub speculates: bool,
    /// Whether the engine has a draft that borrows the model's hidden states, its embedding and its LM head.
    pub has_draft_head: bool,
    /// The layers whose input a draft head reads, as its auxiliary hidden states.
    pub aux_layers: Vec<usize>,
    /// Whether the engine has any LoRA adapter.
    pub has_lora: bool,
    /// The most rows of prefill in one step.
    pub chunk: usize,
    pub precompile: Precompile,
}

impl StageConfig {
    /// Says in words which part of the model this is.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn part(&self) -> String {
        name_part(&self.partition.layers, self.rank)
    }
}

/// Says in words which part of a model a device has.
pub fn name_part(layers: &Range<usize>, rank: Rank) -> String {
    let layers = format!("layers {} to {}", layers.start, layers.end - 1);
    if rank.is_alone() { layers } else { format!("shard {} of {} of {layers}", rank.index + 1, rank.count) }
}
