//! What a reply may consist of.

use std::sync::Arc;

use serde_json::Value;

use super::{CallFormat, Thinking, Tokenizer, Tool};
use crate::Result;
use crate::engine::Grammar;

/// The reasoning is free in any case.
#[cfg_attr(not(feature = "grammar"), expect(dead_code))]
pub struct Shape<'a> {
    pub thinking: Thinking,
    /// That of the answer.
    pub schema: Option<&'a Value>,
    pub format: CallFormat,
    /// Those that may be called.
    pub tools: &'a [Tool],
    pub must_call: bool,
    pub parallel_calls: bool,
}

impl Shape<'_> {
    /// `None` if any text will do.
    #[cfg_attr(not(feature = "grammar"), expect(unused_variables))]
    pub fn grammar(&self, tokenizer: &Tokenizer, end_tokens: &[u32]) -> Result<Option<Arc<dyn Grammar>>> {
        if self.schema.is_none() && !self.must_call && !self.tools.iter().any(|tool| tool.strict) {
            return Ok(None);
        }
        #[cfg(feature = "grammar")]
        return tokenizer.vocabulary()?.grammar(self, end_tokens).map(Some);
        #[cfg(not(feature = "grammar"))]
        Err(crate::Error::request("a schema or a forced call needs warpweft's `grammar` feature"))
    }
}
