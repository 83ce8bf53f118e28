//! A transformer block.

use super::{AttentionMode, Hidden, Layer, Pass};
use crate::Result;
use crate::kernels::IntermediateTensor;

/// Two halves, each of which adds to the residual stream. The second treats each token by itself, and has no state.
pub struct Block {
    pub attention: Box<dyn Layer>,
    pub feed_forward: Box<dyn Layer>,
}

impl Layer for Block {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<()> {
        self.attention.record(pass, hidden, mode)?;
        self.feed_forward.record(pass, hidden, mode)
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        self.attention.record_cache_write(pass, hidden)
    }

    fn stage_inputs(&self, pass: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        let mut inputs = self.attention.stage_inputs(pass)?;
        inputs.extend(self.feed_forward.stage_inputs(pass)?);
        Ok(inputs)
    }

    fn as_block(&self) -> Option<&Self> {
        Some(self)
    }
}
