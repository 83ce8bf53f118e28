//! A Mamba-2 layer.

use std::sync::Arc;

use super::tensor_parallel::RowParallelLinear;
use super::{AttentionMode, Hidden, Layer, ModelBuilder, Norm, Pass, Recurrence, RecurrentStateId, UniformInit};
use crate::Result;
use crate::kernels::{self, Epilogue, IntermediateTensor, MambaBuffers, MambaShape, MambaWeights, Scratch, Tensor};
use crate::weights::{MatrixId, MatrixSpec, Slice, VectorId};

static PROJECTED: Scratch = Scratch::new("Mamba input");

/// The settings of one Mamba-2 layer.
pub struct MambaSpec {
    pub shape: MambaShape,
    pub projection_bias: bool,
    pub convolution_bias: bool,
}

/// `x += out_proj(gated_norm(scan(convolve(in_proj(norm(x))))))`
pub struct Mamba {
    norm: Norm,
    in_proj: MatrixId,
    scan: Arc<Scan>,
    gated_norm: Norm,
    out_proj: RowParallelLinear,
}

/// The part of the layer that has recurrent state: the convolution and the selective scan.
#[derive(Debug)]
struct Scan {
    shape: MambaShape,
    table: VectorId,
    conv_state: RecurrentStateId,
    ssm_state: RecurrentStateId,
}

impl Mamba {
    /// Tensor parallelism deals out whole groups, since a group's heads share their B, their C and their norm.
    pub fn declare(builder: &mut ModelBuilder, module: &str, norm: Norm, spec: &MambaSpec) -> Self {
        let shape = spec.shape;
        let name = |part: &str| format!("{module}.{part}");
        let parts = [
            builder.small_param(
                name("conv1d.weight"),
                &[shape.conv_dim(), 1, shape.conv_kernel],
                UniformInit::around_zero(0.8),
            ),
            builder.optional_bias(spec.convolution_bias, name("conv1d.bias"), shape.conv_dim()),
            builder.small_param(name("dt_bias"), &[shape.heads], UniformInit { low: -5.0, high: -2.0 }),
            builder.small_param(name("A_log"), &[shape.heads], UniformInit { low: 0.0, high: 2.5 }),
            builder.small_param(name("D"), &[shape.heads], UniformInit { low: 0.5, high: 1.5 }),
        ];
        let (groups, summand) = builder.rank.slice(shape.groups);
        let heads = groups.times(shape.heads / shape.groups);
        let channels = heads.times(shape.head_size);
        let convolved = Slice::concat([&channels, &groups.times(shape.state_size).repeated(2)]);
        let gated_norm = Norm::declare_shard(builder, &name("norm"), channels.clone(), norm.epsilon);
        let in_proj = MatrixSpec::single(name("in_proj"), shape.projection_size(), norm.width)
            .with_input_norm(norm.weight)
            .sharded_by_rows(Slice::concat([&channels, &convolved, &heads]));
        let out_proj = MatrixSpec::single(name("out_proj"), norm.width, shape.intermediate_size())
            .with_input_norm(gated_norm.weight);

        let shape = MambaShape { heads: heads.count(), groups: groups.count(), ..shape };
        let table = builder.table(parts, move |[conv_weight, conv_bias, dt_bias, a_log, d]| {
            let [conv_weight, conv_bias] = [conv_weight, conv_bias].map(|values| convolved.pick(values));
            let [dt_bias, a_log, d] = [dt_bias, a_log, d].map(|values| heads.pick(values));
            MambaWeights { conv_weight, conv_bias, dt_bias, a_log, d }.table()
        });
        Self {
            norm,
            in_proj: builder.weights.matrix(in_proj.with_bias(spec.projection_bias)),
            scan: builder.state.recurrent(shape.state_values(), |[conv_state, ssm_state]| Scan {
                shape,
                table,
                conv_state,
                ssm_state,
            }),
            gated_norm,
            out_proj: RowParallelLinear::declare(builder, out_proj.with_bias(spec.projection_bias), channels, summand),
        }
    }

    fn record_in_proj(&self, pass: &mut Pass, residual: &Tensor) -> Result<Tensor> {
        let projected = self.scan.input(pass)?;
        pass.matmul(self.in_proj, &mut self.norm.of(pass.weights, residual), Epilogue::Store, &projected)?;
        Ok(projected)
    }
}

impl Layer for Mamba {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, _: AttentionMode) -> Result<()> {
        let projected = self.record_in_proj(pass, &hidden.residual)?;
        let (buffers, norm) = (self.scan.buffers(pass), self.gated_norm.loaded(pass.weights));
        let mut output = kernels::mamba2(&mut pass.recorder, &projected, self.scan.shape, buffers, norm)?;
        self.out_proj.record(pass, &mut output, Epilogue::Add, &hidden.residual)
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        let projected = self.record_in_proj(pass, &hidden.residual)?;
        self.scan.record_state_update(pass, &projected)
    }

    fn stage_inputs(&self, _: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        Ok(Vec::new())
    }
}

impl Scan {
    /// Returns the tensor for the input projection, which a rollback reads again.
    fn input(&self, pass: &mut Pass) -> Result<Tensor> {
        self.conv_state.input(pass, &PROJECTED, self.shape.projection_size())
    }

    fn buffers<'a>(&self, pass: &Pass<'a>) -> MambaBuffers<'a> {
        MambaBuffers {
            table: &pass.weights[self.table],
            conv_state: &pass.state[self.conv_state],
            ssm_state: &pass.state[self.ssm_state],
        }
    }

    fn record_state_update(&self, pass: &mut Pass, projected: &Tensor) -> Result<()> {
        let buffers = self.buffers(pass);
        kernels::selective_scan(&mut pass.recorder, projected, self.shape, buffers).map(drop)
    }
}

impl Recurrence for Scan {
    fn record_rollback(&self, pass: &mut Pass) -> Result<()> {
        let projected = self.input(pass)?;
        self.record_state_update(pass, &projected)
    }
}
