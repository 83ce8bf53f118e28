//! What a device is to hold of a model.

use serde::{Deserialize, Serialize};

use super::precompile::Precompile;
use crate::engine::cache::CacheConfig;
use crate::weights::Partition;
use crate::{KvFormat, Precision, Quant};

/// The settings of one pipeline stage. A model that is not split has a single stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageConfig {
    /// The stage's layers, and how much of their experts stays on the device.
    pub partition: Partition,
    pub cache: CacheConfig,
    pub quant: Quant,
    pub precision: Precision,
    pub kv_format: KvFormat,
    /// Whether steps may verify draft tokens.
    pub speculates: bool,
    /// The layers whose input a draft head reads, as its auxiliary hidden states.
    pub aux_layers: Vec<usize>,
    /// Whether the engine has any LoRA adapter.
    pub has_lora: bool,
    /// The most rows of prefill in one step.
    pub chunk: usize,
    pub precompile: Precompile,
}
