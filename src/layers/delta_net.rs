//! A Gated DeltaNet layer, which is a form of linear attention.

use std::sync::Arc;

use super::tensor_parallel::RowParallelLinear;
use super::{AttentionMode, Hidden, Layer, ModelBuilder, Norm, Pass, Recurrence, RecurrentStateId, UniformInit};
use crate::Result;
use crate::kernels::{
    self, DeltaNetBuffers, DeltaNetShape, DeltaNetWeights, Epilogue, HeadOrder, IntermediateTensor, Scratch, Tensor,
};
use crate::weights::{GgufOrder, MatrixId, MatrixSpec, Role, Slice, TiledHeads, VectorId};

static PROJECTED: Scratch = Scratch::new("DeltaNet input");

/// `x += out_proj(gated_norm(delta_rule(convolve(in_proj(norm(x))))))`
pub struct DeltaNet {
    norm: Norm,
    in_proj: MatrixId,
    rule: Arc<DeltaRule>,
    out_proj: RowParallelLinear,
}

/// The part of the layer between its projections, which has the recurrent state.
#[derive(Debug)]
struct DeltaRule {
    shape: DeltaNetShape,
    /// The epsilon of the gated norm.
    epsilon: f32,
    table: VectorId,
    conv_state: RecurrentStateId,
    delta_state: RecurrentStateId,
}

impl DeltaNet {
    /// Tensor parallelism deals out the key heads, each with the value heads that use it.
    pub fn declare(builder: &mut ModelBuilder, module: &str, norm: Norm, shape: DeltaNetShape) -> Self {
        let name = |part: &str| format!("{module}.{part}");
        let (heads, channels) = (shape.value_heads, shape.conv_dim());
        let parts = [
            builder.small_param(
                name("conv1d.weight"),
                &[channels, 1, shape.conv_kernel],
                UniformInit::around_zero(0.8),
            ),
            builder.small_param(name("norm.weight"), &[shape.value_size], UniformInit::NORM_WEIGHT),
            builder.small_param(name("dt_bias"), &[heads], UniformInit { low: -5.0, high: -2.0 }),
            builder.small_param(name("A_log"), &[heads], UniformInit { low: 0.0, high: 2.5 }),
        ];
        let (own_keys, summand) = builder.rank.slice(shape.key_heads);
        let own_heads = match shape.head_order {
            HeadOrder::Grouped => own_keys.times(heads / shape.key_heads),
            HeadOrder::Tiled => own_keys.repeated(heads / shape.key_heads),
        };
        let own_values = own_heads.times(shape.value_size);
        let convolved = Slice::concat([&own_keys.times(shape.key_size).repeated(2), &own_values]);

        let [in_order, out_order] = gguf_orders(shape);
        let modules = [("z", shape.value_width()), ("qkv", channels), ("b", heads), ("a", heads)];
        let in_proj =
            MatrixSpec::stacked(modules.map(|(part, rows)| (name(&format!("in_proj_{part}")), rows)), norm.width)
                .with_input_norm(norm.weight)
                .with_role(Role::AttentionInput)
                .with_gguf_order(in_order)
                .sharded_by_rows(Slice::concat([&own_values, &convolved, &own_heads.repeated(2)]));
        let out_proj = MatrixSpec::single(name("out_proj"), norm.width, shape.value_width()).with_gguf_order(out_order);

        let shape = DeltaNetShape { key_heads: own_keys.count(), value_heads: own_heads.count(), ..shape };
        let table = builder.table(parts, move |[conv_weight, norm_weight, dt_bias, a_log]| {
            let [dt_bias, a_log] = [dt_bias, a_log].map(|values| own_heads.pick(values));
            DeltaNetWeights { conv_weight: convolved.pick(conv_weight), norm_weight, dt_bias, a_log }.table(shape)
        });
        Self {
            norm,
            in_proj: builder.weights.matrix(in_proj),
            rule: builder.state.recurrent(shape.state_values(), |[conv_state, delta_state]| DeltaRule {
                shape,
                epsilon: norm.epsilon,
                table,
                conv_state,
                delta_state,
            }),
            out_proj: RowParallelLinear::declare(builder, out_proj, own_values, summand),
        }
    }

    fn record_in_proj(&self, pass: &mut Pass, residual: &Tensor) -> Result<Tensor> {
        let projected = self.rule.input(pass)?;
        pass.matmul(self.in_proj, &mut self.norm.of(pass.weights, residual), Epilogue::Store, &projected)?;
        Ok(projected)
    }
}

/// Says how llama.cpp's order of the value heads moves the rows of the input projection, and the columns of the output
/// projection.
fn gguf_orders(shape: DeltaNetShape) -> [GgufOrder; 2] {
    let DeltaNetShape { key_heads, value_heads, value_size, .. } = shape;
    let heads_at = |first, head_size| TiledHeads { first, head_size, groups: key_heads, heads: value_heads };
    let first_b = shape.value_width() + shape.conv_dim();
    let z = heads_at(0, value_size);
    let rows =
        vec![z, heads_at(shape.conv_dim(), value_size), heads_at(first_b, 1), heads_at(first_b + value_heads, 1)];
    let is_stored = shape.head_order == HeadOrder::Tiled;
    [GgufOrder { is_stored, rows, columns: Vec::new() }, GgufOrder { is_stored, rows: Vec::new(), columns: vec![z] }]
}

impl Layer for DeltaNet {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, _: AttentionMode) -> Result<()> {
        let projected = self.record_in_proj(pass, &hidden.residual)?;
        let (buffers, DeltaRule { shape, epsilon, .. }) = (self.rule.buffers(pass), &*self.rule);
        let mut output = kernels::gated_delta_net(&mut pass.recorder, &projected, *shape, buffers, *epsilon)?;
        self.out_proj.record(pass, &mut output, Epilogue::Add, &hidden.residual)
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        let projected = self.record_in_proj(pass, &hidden.residual)?;
        self.rule.record_state_update(pass, &projected)
    }

    fn stage_inputs(&self, _: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        Ok(Vec::new())
    }
}

impl DeltaRule {
    /// Returns the tensor for the input projection, which a rollback reads again.
    fn input(&self, pass: &mut Pass) -> Result<Tensor> {
        self.conv_state.input(pass, &PROJECTED, self.shape.projection_size())
    }

    fn buffers<'a>(&self, pass: &Pass<'a>) -> DeltaNetBuffers<'a> {
        DeltaNetBuffers {
            table: &pass.weights[self.table],
            conv_state: &pass.state[self.conv_state],
            delta_state: &pass.state[self.delta_state],
        }
    }

    fn record_state_update(&self, pass: &mut Pass, projected: &Tensor) -> Result<()> {
        let buffers = self.buffers(pass);
        kernels::delta_net_state_update(&mut pass.recorder, projected, self.shape, buffers, self.epsilon)
    }
}

impl Recurrence for DeltaRule {
    fn record_rollback(&self, pass: &mut Pass) -> Result<()> {
        let projected = self.input(pass)?;
        self.record_state_update(pass, &projected)
    }
}
