//! A scaled residual connection, fused with the norm after it.

use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::util::tables::padded;
use crate::kernels::{BLOCK, Recorder, Routing, Tensor};

/// `stream = kept ⊙ stream + added ⊙ update + shift`, then `normed = gain ⊙ norm(stream) + bias`
pub struct MergeWeights {
    pub kept: Vec<f32>,
    pub added: Vec<f32>,
    pub shift: Vec<f32>,
    pub gain: Vec<f32>,
    pub bias: Vec<f32>,
}

impl MergeWeights {
    pub fn table(self) -> Vec<f32> {
        let stride = self.gain.len().next_multiple_of(BLOCK as usize);
        [self.kept, self.added, self.shift, self.gain, self.bias].map(|vector| padded(vector, stride)).concat()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct NormKind {
    /// Whether the mean is taken off first, as in a layer norm.
    pub centred: bool,
    pub epsilon: f32,
}

pub enum Update<'a> {
    None,
    Rows(&'a Tensor),
    /// The mixture of experts' outputs. A row that skips them has the output zero, or else its own input.
    Mixture {
        routing: &'a Routing,
        outputs: &'a Tensor,
        skip_passes_input: bool,
    },
}

impl Recorder<'_> {
    /// On entry, `normed` holds the input of the layer that made `update`.
    pub fn merge(
        &mut self,
        table: &Buffer,
        norm: NormKind,
        update: Update,
        stream: &Tensor,
        normed: &Tensor,
    ) -> Result<()> {
        let (variant, _) = self.reducing("norm/residual_scale_norm", self.threads_for_row(stream));
        let variant = variant
            .switch("CENTRED", norm.centred)
            .float("EPSILON", norm.epsilon)
            .int("WIDTH", stream.width)
            .int("QUADS", stream.quads());
        let dispatch = match update {
            Update::None => Self::per_row(variant),
            Update::Rows(rows) => Self::per_row(variant.switch("UPDATE", true)).bind("update", &rows.buffer),
            Update::Mixture { routing, outputs, skip_passes_input } => {
                let variant = variant.switch("MIXTURE", true).switch("SKIP_PASSES_INPUT", skip_passes_input);
                routing.mixing(Self::per_row(variant), outputs)
            }
        };
        let dispatch = self.also_as_bytes(dispatch, normed)?;
        self.push(dispatch.bind("table", table).bind("stream", &stream.buffer).bind("normed", &normed.buffer));
        Ok(())
    }
}
