//! One of a model's layers, as its config counts them.

use super::{AttentionMode, Hidden, Layer, Pass};
use crate::Result;
use crate::kernels::IntermediateTensor;

/// A transformer block of attention and an MLP, or a single layer.
pub struct Block {
    pub(super) mixer: Box<dyn Layer>,
    /// This half treats each token by itself and has no state. So in a model's last block it need only run on the
    /// tokens that get logits.
    pub(super) feed_forward: Option<Box<dyn Layer>>,
}

impl Block {
    /// Joins two halves, each of which adds to the residual stream.
    pub fn new(attention: Box<dyn Layer>, feed_forward: Box<dyn Layer>) -> Self {
        Self { mixer: attention, feed_forward: Some(feed_forward) }
    }

    /// Takes a layer that has only one half, or whose halves are fused and cannot be run apart.
    pub fn single(layer: impl Layer + 'static) -> Self {
        Self { mixer: Box::new(layer), feed_forward: None }
    }
}

impl Layer for Block {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<()> {
        self.mixer.record(pass, hidden, mode)?;
        if let Some(feed_forward) = &self.feed_forward {
            feed_forward.record(pass, hidden, mode)?;
        }
        Ok(())
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        self.mixer.record_cache_write(pass, hidden)
    }

    fn stage_inputs(&self, pass: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        let mut inputs = self.mixer.stage_inputs(pass)?;
        if let Some(feed_forward) = &self.feed_forward {
            inputs.extend(feed_forward.stage_inputs(pass)?);
        }
        Ok(inputs)
    }
}
