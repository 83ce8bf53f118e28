//! Mamba-2.

use super::{Blueprint, FixedId, Layer, Norm, Pass};
use crate::Result;
use crate::kernels::{Epilogue, MambaBuffers, MambaShape, MambaWeights, Tensor};
use crate::weights::{MatrixId, MatrixSpec, VectorId};

pub struct MambaSpec {
    pub shape: MambaShape,
    pub projection_bias: bool,
    pub convolution_bias: bool,
}

/// `x += out_proj(scan(convolve(in_proj(norm(x)))))`
pub struct Mamba {
    norm: Norm,
    shape: MambaShape,
    input: MatrixId,
    table: VectorId,
    inner_norm: Norm,
    output: MatrixId,
    state: [FixedId; 2],
}

impl Mamba {
    pub fn declare(blueprint: &mut Blueprint, module: &str, norm: Norm, spec: &MambaSpec) -> Self {
        let shape = spec.shape;
        let name = |part: &str| format!("{module}.{part}");
        let parts = [
            blueprint.small(name("conv1d.weight"), &[shape.channels(), 1, shape.taps], [-0.8, 0.8]),
            blueprint.bias(spec.convolution_bias, name("conv1d.bias"), shape.channels()),
            blueprint.small(name("dt_bias"), &[shape.heads], [-5.0, -2.0]),
            blueprint.small(name("A_log"), &[shape.heads], [0.0, 2.5]),
            blueprint.small(name("D"), &[shape.heads], [0.5, 1.5]),
        ];
        let table = blueprint.table(parts, |[taps, convolution_bias, step_bias, log_rate, skip_gain]| {
            MambaWeights { taps, convolution_bias, step_bias, log_rate, skip_gain }.table()
        });
        let inner_norm = Norm::declare(blueprint, &name("norm"), shape.inner(), norm.epsilon);
        let input = MatrixSpec::single(name("in_proj"), shape.inner() + shape.channels() + shape.heads, norm.width);
        let output = MatrixSpec::single(name("out_proj"), norm.width, shape.inner());
        let [input, output] = [input.fed_by(norm.gain), output.fed_by(inner_norm.gain)]
            .map(|matrix| blueprint.weights.matrix(matrix.with_bias(spec.projection_bias)));
        let state = shape.state_values().map(|values| blueprint.state.fixed(values));
        Self { norm, shape, input, table, inner_norm, output, state }
    }

    fn projected(&self, pass: &mut Pass) -> Result<Tensor> {
        pass.kernels.recurrence_input("mamba input", self.state[0].0, pass.weights[self.input].rows)
    }

    fn buffers<'a>(&self, pass: &Pass<'a>) -> MambaBuffers<'a> {
        MambaBuffers {
            table: &pass.weights[self.table],
            state: self.state.map(|id| &pass.state[id]),
            norm: self.inner_norm.loaded(pass.weights),
        }
    }
}

impl Layer for Mamba {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        let (input, projected) = (&mut self.norm.of(pass.weights, stream), self.projected(pass)?);
        pass.kernels.product(&pass.weights[self.input], input, Epilogue::Store, &projected)?;
        let mixed = pass.kernels.mamba(&projected, self.shape, self.buffers(pass))?;
        pass.add_product(self.output, &mixed, stream)
    }

    fn record_rewind(&self, pass: &mut Pass) -> Result<()> {
        let projected = self.projected(pass)?;
        pass.kernels.mamba_scan(&projected, self.shape, &self.buffers(pass)).map(drop)
    }
}
