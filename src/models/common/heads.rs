//! The keys of grouped-query attention: the shape of the heads, and which layers have a sliding window.

use serde::Deserialize;

use super::expect_one_per_layer;
use crate::Result;
use crate::config::{Config, Size};
use crate::kernels::{Heads, MAX_HEAD_SIZE};

const MAX_HEADS: u32 = 1024;

#[derive(Debug, Deserialize)]
pub struct HeadsConfig {
    hidden_size: Size,
    num_attention_heads: Size<MAX_HEADS>,
    /// Without this, each query head has its own keys and values.
    num_key_value_heads: Option<Size>,
    /// Without this, the query heads share the hidden size.
    head_dim: Option<Size>,
}

impl HeadsConfig {
    /// Reads the heads' shape, without a window, and checks that the kernels can run it.
    pub fn read(config: &Config) -> Result<Heads> {
        let keys: Self = config.read()?;
        let query = keys.num_attention_heads.get();
        let kv = keys.num_key_value_heads.map_or(query, Size::get);
        let size = keys.head_dim.map_or(keys.hidden_size.get() / query, Size::get);
        if !query.is_multiple_of(kv) {
            let problem = format!("is {kv}, which does not divide the {query} query heads");
            return Err(config.refuse("num_key_value_heads", problem));
        }
        if !size.is_multiple_of(4) || !(4..=MAX_HEAD_SIZE).contains(&size) {
            let problem = format!("is {size}; it must be a multiple of 4, from 4 to {MAX_HEAD_SIZE}");
            return Err(config.refuse("head_dim", problem));
        }
        Ok(Heads { query, kv, size, window: None })
    }
}

/// An entry of `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    #[serde(alias = "attention")]
    FullAttention,
    SlidingAttention,
}

/// Gives each layer `sliding_window` or no window, as `layer_types` says.
pub fn windows_by_layer_type(
    config: &Config,
    layer_types: &[LayerType],
    layers: usize,
    sliding_window: Option<u32>,
) -> Result<Vec<Option<u32>>> {
    expect_one_per_layer(config, "layer_types", layer_types.len(), layers)?;
    Ok(layer_types.iter().map(|kind| sliding_window.filter(|_| *kind == LayerType::SlidingAttention)).collect())
}
