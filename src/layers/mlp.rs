//! The feed-forward layer.

use super::{Blueprint, Layer, Norm, Pass};
use crate::Result;
use crate::kernels::{Epilogue, Tensor};
use crate::weights::{MatrixId, MatrixSpec};

/// `x += down(activation(up(norm(x))))`
pub struct Mlp {
    norm: Norm,
    up: MatrixId,
    activation: Epilogue,
    down: MatrixId,
}

impl Mlp {
    /// `silu(gate_proj) ⊙ up_proj`, then `down_proj`.
    pub fn gated(blueprint: &mut Blueprint, module: &str, norm: Norm, inner: u32, bias: bool) -> Self {
        let name = |part| format!("{module}.{part}_proj");
        let up = MatrixSpec::paired([name("gate"), name("up")], inner, norm.width).fed_by(norm.gain);
        let down = MatrixSpec::single(name("down"), norm.width, inner);
        let [up, down] = [up, down].map(|spec| blueprint.weights.matrix(spec.with_bias(bias)));
        Self { norm, up, activation: Epilogue::SwiGlu, down }
    }
}

impl Layer for Mlp {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        let inner = pass.project("inner", self.up, &mut self.norm.of(pass.weights, stream), self.activation)?;
        pass.add_product(self.down, &inner, stream)
    }
}
