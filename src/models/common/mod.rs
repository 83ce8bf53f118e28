//! The groups of config keys that several families share, and the decoder that most of them are.

mod decoder;
mod heads;
mod moe;
mod multimodal;
mod rope;

pub use decoder::{Decoder, DecoderConfig, MAX_LAYERS, MlpSpec};
pub use heads::{HeadsConfig, LayerType, windows_by_layer_type};
pub use moe::{MoeSpec, RouterConfig};
pub use multimodal::{skip_towers, text_config};
pub use rope::RopeConfig;

use crate::Result;
use crate::config::Config;

/// transformers has these two names for the activation in SwiGLU.
pub const SILU: &[&str] = &["silu", "swish"];

/// Refuses any value of `key` but those listed. The key may be absent.
pub fn expect_one_of(config: &Config, key: &str, supported: &[&str]) -> Result<()> {
    match config.get::<String>(key)? {
        Some(value) if !supported.contains(&value.as_str()) => {
            Err(config.refuse(key, format!("is {value:?}; only {} is supported", supported.join(" or "))))
        }
        _ => Ok(()),
    }
}

/// Refuses a switch that is set the other way. The key may be absent.
pub fn expect_flag(config: &Config, key: &str, supported: bool) -> Result<()> {
    if config.or(key, supported)? == supported {
        Ok(())
    } else {
        Err(config.refuse(key, format!("is {}, which is not supported", !supported)))
    }
}

/// Refuses a number of layers that is out of range. `count` was worked out from `key`.
pub fn layer_count(config: &Config, key: &str, count: usize) -> Result<usize> {
    if (1..=MAX_LAYERS as usize).contains(&count) {
        Ok(count)
    } else {
        Err(config.refuse(key, format!("gives {count} layers; a model may have from 1 to {MAX_LAYERS}")))
    }
}

/// Refuses a list under `key` that does not have one entry for each layer.
pub fn expect_one_per_layer(config: &Config, key: &str, entries: usize, layers: usize) -> Result<()> {
    if entries == layers {
        Ok(())
    } else {
        Err(config.refuse(key, format!("has {entries} entries for {layers} layers")))
    }
}
