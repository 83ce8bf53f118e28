//! What a device is to hold of a model.

use serde::{Deserialize, Serialize};

use crate::engine::cache::CacheConfig;
use crate::weights::Share;
use crate::{Precision, Quant};

/// The settings of one pipeline stage. A model that is not split has a single stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageConfig {
    /// The stage's layers, and how much of their experts stays on the device.
    pub share: Share,
    pub sizes: CacheConfig,
    pub quant: Quant,
    pub precision: Precision,
    /// Whether steps may verify draft tokens.
    pub has_rounds: bool,
    /// The layers whose input a draft head reads, as its auxiliary hidden states.
    pub taps: Vec<usize>,
}
