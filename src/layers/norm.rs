//! RMS normalisation. It has no dispatch of its own: it is fused into whatever reads its result.

use super::{ModelBuilder, UniformInit};
use crate::kernels::{MatmulInput, RmsNorm, Tensor};
use crate::weights::{Slice, TensorId, VectorId, Weights};

/// A declared RMS norm.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// The norm's weight on the host. It tells the quantiser which columns of the next matrix matter most.
    pub weight: TensorId,
    vector: VectorId,
    pub width: u32,
    pub epsilon: f32,
}

impl Norm {
    pub fn declare(builder: &mut ModelBuilder, module: &str, width: u32, epsilon: f32) -> Self {
        let weight = Self::declare_weight(builder, module, width);
        Self { weight, vector: builder.weights.upload(weight), width, epsilon }
    }

    /// Declares a norm within groups of channels, of which the device has only some.
    pub(super) fn declare_shard(builder: &mut ModelBuilder, module: &str, channels: Slice, epsilon: f32) -> Self {
        let (weight, width) = (Self::declare_weight(builder, module, channels.whole()), channels.count());
        let vector = builder.weights.derive(vec![weight], move |weight| channels.pick(weight.concat()));
        Self { weight, vector, width, epsilon }
    }

    /// Declares only the weight, for a norm that is a part of another kernel's table.
    pub fn declare_weight(builder: &mut ModelBuilder, module: &str, width: u32) -> TensorId {
        Self::declare_weight_near(builder, module, width, 1.0)
    }

    /// Does the same for a weight that has about this `size` in a model with random weights.
    pub(super) fn declare_weight_near(builder: &mut ModelBuilder, module: &str, width: u32, size: f32) -> TensorId {
        let (UniformInit { low, high }, offset) = (UniformInit::NORM_WEIGHT, builder.norm_offset);
        let weight =
            builder.weights.tensor(format!("{module}.weight"), &[width], [low, high].map(|end| size * end - offset));
        builder.weights.set_offset(weight, offset);
        weight
    }

    /// Returns the norm as the kernels take it.
    pub fn loaded<'a>(&self, weights: &'a Weights) -> RmsNorm<'a> {
        RmsNorm { weight: &weights[self.vector], epsilon: self.epsilon }
    }

    /// Returns the norm of `tensor`, as the input of matmuls.
    pub fn of(&self, weights: &Weights, tensor: &Tensor) -> MatmulInput {
        assert_eq!(tensor.width, self.width, "`{}` is as wide as its norm", tensor.label);
        MatmulInput::normed(tensor, self.loaded(weights))
    }
}
