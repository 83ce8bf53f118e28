//! Feed-forward networks.

use super::{Blueprint, Layer, Norm, Pass};
use crate::Result;
use crate::kernels::{Epilogue, Operand, Routing, Tensor};
use crate::weights::{MatrixId, MatrixSpec, TensorId};

/// `down(activation(up(x)))`, for one network or for a stack of experts.
pub struct FeedForwardSpec {
    pub up: MatrixSpec,
    pub activation: Epilogue,
    pub down: MatrixSpec,
}

impl FeedForwardSpec {
    /// `down_proj(silu(gate_proj(x)) ⊙ up_proj(x))`
    pub fn gated(module: &str, width: u32, inner: u32) -> Self {
        let name = |part| format!("{module}.{part}_proj");
        let up = MatrixSpec::paired([name("gate"), name("up")], inner, width);
        Self { up, activation: Epilogue::SwiGlu, down: MatrixSpec::single(name("down"), width, inner) }
    }

    /// `down_proj(relu(up_proj(x))²)`
    pub fn squared(module: &str, width: u32, inner: u32) -> Self {
        let up = MatrixSpec::single(format!("{module}.up_proj"), inner, width);
        Self {
            up,
            activation: Epilogue::ReluSquared,
            down: MatrixSpec::single(format!("{module}.down_proj"), width, inner),
        }
    }

    /// Stacks `count` networks of one kind and shape.
    pub fn experts(count: u32, expert: impl Fn(u32) -> Self) -> Self {
        let (ups, downs) = (0..count).map(&expert).map(|spec| (spec.up, spec.down)).unzip();
        Self { up: MatrixSpec::experts(ups), activation: expert(0).activation, down: MatrixSpec::experts(downs) }
    }

    pub fn with_bias(self, bias: bool) -> Self {
        Self { up: self.up.with_bias(bias), down: self.down.with_bias(bias), ..self }
    }

    pub fn fed_by(self, gain: TensorId) -> Self {
        Self { up: self.up.fed_by(gain), ..self }
    }

    pub fn declare(self, blueprint: &mut Blueprint) -> FeedForward {
        let [up, down] = [self.up, self.down].map(|spec| blueprint.weights.matrix(spec));
        FeedForward { up, activation: self.activation, down }
    }
}

pub struct FeedForward {
    pub up: MatrixId,
    activation: Epilogue,
    down: MatrixId,
}

impl FeedForward {
    /// `stream += network(input)`
    pub fn add_to(&self, pass: &mut Pass, input: &mut Operand, stream: &Tensor) -> Result<()> {
        self.record(pass, input, Epilogue::Add, stream)
    }

    /// Stores `network(input)` in `output`, or adds it.
    pub fn record(&self, pass: &mut Pass, input: &mut Operand, epilogue: Epilogue, output: &Tensor) -> Result<()> {
        let inner = pass.project("inner", self.up, input, self.activation)?;
        pass.kernels.product(&pass.weights[self.down], &mut Operand::plain(&inner), epilogue, output)
    }

    /// `network(input)`, made while the kernels that were recorded before it run.
    pub fn on_the_side(&self, pass: &mut Pass, input: &mut Operand) -> Result<Tensor> {
        let inner = pass.project_aside("inner", self.up, input, self.activation)?;
        pass.project_aside("side output", self.down, &mut Operand::plain(&inner), Epilogue::Store)
    }

    /// The output of each chosen expert.
    pub fn of_experts(&self, pass: &mut Pass, routing: &Routing, input: &mut Operand) -> Result<Tensor> {
        let (up, down) = (&pass.weights[self.up], &pass.weights[self.down]);
        let inner = pass.kernels.choice_tensor("experts' inner", self.activation.output_width(up), routing)?;
        let outputs = pass.kernels.choice_tensor("experts' outputs", down.rows, routing)?;
        pass.kernels.expert_product(up, routing, input, self.activation, &inner)?;
        pass.kernels.expert_product(down, routing, &mut Operand::plain(&inner), Epilogue::Store, &outputs)?;
        Ok(outputs)
    }
}

/// `x += network(norm(x))`
pub struct Mlp {
    norm: Norm,
    network: FeedForward,
}

impl Mlp {
    pub fn declare(blueprint: &mut Blueprint, norm: Norm, spec: FeedForwardSpec) -> Self {
        Self { norm, network: spec.fed_by(norm.gain).declare(blueprint) }
    }
}

impl Layer for Mlp {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        self.network.add_to(pass, &mut self.norm.of(pass.weights, stream), stream)
    }
}
