//! RMS normalisation. It has no dispatch of its own: it joins whatever reads its result.

use super::Blueprint;
use crate::kernels::{Operand, RmsNorm, Tensor};
use crate::weights::{TensorId, VectorId, Weights};

#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub gain: TensorId,
    vector: VectorId,
    pub width: u32,
    pub epsilon: f32,
}

impl Norm {
    pub fn declare(blueprint: &mut Blueprint, module: &str, width: u32, epsilon: f32) -> Self {
        let gain = Self::declare_gain(blueprint, module, width);
        Self { gain, vector: blueprint.weights.upload(gain), width, epsilon }
    }

    /// For a norm whose gain goes into a kernel's table.
    pub fn declare_gain(blueprint: &mut Blueprint, module: &str, width: u32) -> TensorId {
        blueprint.weights.tensor(format!("{module}.weight"), &[width], [0.8, 1.2])
    }

    pub fn loaded<'a>(&self, weights: &'a Weights) -> RmsNorm<'a> {
        RmsNorm { gain: &weights[self.vector], epsilon: self.epsilon }
    }

    /// The normalised tensor, as the input of products.
    pub fn of<'a>(&self, weights: &'a Weights, tensor: &'a Tensor) -> Operand<'a> {
        Operand::normed(tensor, self.loaded(weights))
    }
}
