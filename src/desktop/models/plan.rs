//! Which model to load, and how.

use serde::{Deserialize, Serialize};

use crate::runtime::source::ModelSource;
use crate::{EngineOptions, Quant};

/// The engine runs the window's reply, and one for a client of the API.
const SEQUENCES: usize = 2;

/// A model, with the format and the context that were chosen for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub source: ModelSource,
    pub quant: Quant,
    /// The context length, in tokens.
    pub context: usize,
    /// Whether quantised weights are saved for the next time.
    pub keeps_copy: bool,
}

impl Plan {
    /// Returns the options to load with. The sequences share the KV cache of one context, which is what the proposal counted.
    pub fn engine_options(&self) -> EngineOptions {
        let context = Some(self.context);
        EngineOptions { quant: self.quant, context, cache_tokens: context, ..engine_options() }
    }
}

/// Returns the options that every model is inspected and loaded with.
pub fn engine_options() -> EngineOptions {
    EngineOptions { max_sequences: SEQUENCES, ..EngineOptions::default() }
}
