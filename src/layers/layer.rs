//! What a model asks of each of its layers.

use super::Pass;
use crate::Result;
use crate::kernels::{Causality, IntermediateTensor, NormOutputs, ScaledSum, Tensor};

/// The hidden states that one layer hands to the next within a plan.
pub struct Hidden {
    /// The residual stream, which each layer updates in place.
    pub residual: Tensor,
    /// Some layers end with the next layer's input norm, fused into their last dispatch. This is its result, with the
    /// quantised copies that the dispatch wrote. The first layer of a plan finds none.
    pub normed: Option<NormOutputs>,
    /// If that norm follows a scaled residual connection, this has the terms of its sum, which are still intact.
    pub scaled_sum: Option<ScaledSum>,
}

impl Hidden {
    pub fn new(residual: &Tensor) -> Self {
        Self { residual: residual.clone(), normed: None, scaled_sum: None }
    }
}

/// Which positions the attention layers of a forward pass attend to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionMode {
    /// Each token attends up to its own position, and sparse layers select positions for it.
    Causal,
    /// Each token attends to what its sequence's first draft step attended to. Sparse layers keep that step's selection
    /// and do not run their indexer.
    ReuseSelection,
}

impl AttentionMode {
    pub fn causality(self) -> Causality {
        match self {
            Self::Causal => Causality::Causal,
            Self::ReuseSelection => Causality::NonCausal,
        }
    }
}

/// A layer, or one of the two halves of a [`Block`](super::Block). No method has a default, so a wrapper cannot fail to
/// forward one. The rollback of recurrent state is not among them: it is declared with the state, as a
/// [`Recurrence`](super::Recurrence).
pub trait Layer: Send + Sync {
    /// Records what the layer does to the hidden states.
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<()>;

    /// Records at least what the layer writes to its cache or state, for a caller that does not need its output.
    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()>;

    /// Returns what this layer and later ones read from earlier ones, besides the residual stream. A pipeline stage
    /// that starts at this layer has to be sent these.
    fn stage_inputs(&self, pass: &mut Pass) -> Result<Vec<IntermediateTensor>>;
}
