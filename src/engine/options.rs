//! How a model is to be loaded and run.

use crate::kernels::{MAX_ROWS, MAX_SPANS};
use crate::layers::Model;
use crate::{Error, Precision, Quant, Result};

/// The settings of an [`Engine`](super::Engine).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Whether to quantise the weights while loading. Default: keep them as stored.
    pub quant: Quant,
    /// How much the kernels may round. Default: fast.
    pub precision: Precision,
    /// The longest sequence, reply included. Default: the model's, or what fits.
    pub context: Option<usize>,
    /// How many sequences run at once, up to 128; others wait. Each gets a whole context if memory allows. Default: 4.
    pub max_sequences: usize,
    /// The most tokens of prompts in one step. A step never has more than 512, which is the default.
    pub chunk: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { quant: Quant::None, precision: Precision::Fast, context: None, max_sequences: 4, chunk: MAX_ROWS }
    }
}

impl EngineOptions {
    pub(super) fn check(&self, model: &Model) -> Result<()> {
        let ranges = [
            ("the context", self.context.unwrap_or(1), model.max_context as usize, " for this model"),
            ("the number of sequences", self.max_sequences, MAX_SPANS, ""),
            ("the chunk", self.chunk.min(MAX_ROWS), MAX_ROWS, ""),
        ];
        match ranges.into_iter().find(|(_, value, most, _)| !(1..=*most).contains(value)) {
            Some((name, value, most, why)) => {
                Err(Error::Request(format!("{name} is {value}; it must be from 1 to {most}{why}")))
            }
            None => Ok(()),
        }
    }
}
