//! Compressed convolutional attention (CCA): queries and keys are mixed over the last few tokens, and half of the
//! values are delayed by one token.

use std::sync::Arc;

use super::attention::QKV;
use super::tensor_parallel::RowParallelLinear;
use super::{ModelBuilder, Pass, PoolId, Recurrence, RecurrentStateId, SUBLAYER_OUTPUT, UniformInit};
use crate::Result;
use crate::kernels::{
    self, Causality, CcaBuffers, CcaShape, CcaWeights, Epilogue, Heads, MatmulInput, ScaledSum, Tensor,
};
use crate::weights::{MatrixId, MatrixSpec, Role, Slice, TensorId, VectorId};

/// The settings of one CCA layer.
pub struct CcaSpec {
    pub shape: CcaShape,
    /// RoPE's inverse frequencies.
    pub frequencies: Vec<f64>,
    /// Whether the projections have biases.
    pub bias: bool,
    /// Whether the temperature is stored as its logarithm, to be clamped.
    pub log_temperature: bool,
}

/// The names of one CCA layer's modules.
pub struct CcaNames {
    /// These project to the queries, the keys, the current values and the delayed values.
    pub projections: [String; 4],
    pub convolutions: [String; 2],
    pub temperature: String,
    pub output: String,
}

/// `o_proj(attention(convolve(x)))`, without the norm before it and the residual connection around it.
pub struct Cca {
    qkv_proj: MatrixId,
    conv: Arc<Convolution>,
    o_proj: RowParallelLinear,
}

/// The part of the layer that has recurrent state.
#[derive(Debug)]
struct Convolution {
    shape: CcaShape,
    rotary_pairs: u32,
    table: VectorId,
    state: RecurrentStateId,
    pools: [PoolId; 2],
}

impl Cca {
    /// `input_norm` is the weight of the norm that the input comes from. Tensor parallelism deals out the KV heads, each
    /// with all its query heads, since a key is mixed with the mean of those.
    pub fn declare(
        builder: &mut ModelBuilder,
        names: CcaNames,
        hidden_size: u32,
        input_norm: TensorId,
        spec: CcaSpec,
    ) -> Self {
        let heads = spec.shape.heads;
        let rows = [heads.query_width(), heads.kv_width(), heads.kv_width() / 2, heads.kv_width() / 2];
        let (groups, summand) = builder.rank.slice(heads.kv);
        let own = OwnChannels::new(heads, groups);
        let table = declare_table(builder, &names, rows, &spec, own.clone());
        let qkv_proj = MatrixSpec::stacked(names.projections.into_iter().zip(rows), hidden_size)
            .with_input_norm(input_norm)
            .with_role(Role::AttentionInput)
            .sharded_by_rows(own.projected);
        let o_proj = MatrixSpec::single(names.output, hidden_size, heads.query_width()).with_bias(spec.bias);

        let heads = Heads { query: own.queries.count() / heads.size, kv: own.groups.count(), ..heads };
        let is_delayed = |channel: &u32| *channel >= rows[2];
        let delayed_values = own.groups.times(heads.size).indices().filter(is_delayed).count() as u32;
        let (shape, rotary_pairs) = (CcaShape { heads, delayed_values, ..spec.shape }, spec.frequencies.len() as u32);
        let pools = builder.state.kv_pools(heads);
        Self {
            qkv_proj: builder.weights.matrix(qkv_proj),
            conv: builder.state.recurrent([shape.state_values()], |[state]| Convolution {
                shape,
                rotary_pairs,
                table,
                state,
                pools,
            }),
            o_proj: RowParallelLinear::declare(builder, o_proj, own.queries, summand),
        }
    }

    /// Records the layer, and returns its output. `source` is the sum whose norm the input is, if this plan made it.
    pub fn record(
        &self,
        pass: &mut Pass,
        input: &mut MatmulInput,
        source: Option<&ScaledSum>,
        causality: Causality,
    ) -> Result<Tensor> {
        let fused =
            source.map(|sum| kernels::residual_scale_gemv(&mut pass.recorder, sum, &pass.weights[self.qkv_proj], &QKV));
        let qkv = if let Some(qkv) = fused.transpose()?.flatten() {
            qkv
        } else {
            let qkv = self.conv.input(pass)?;
            pass.matmul(self.qkv_proj, input, Epilogue::Store, &qkv)?;
            qkv
        };
        let queries = self.conv.record(pass, &qkv)?;
        let (heads, cache) = (self.conv.shape.heads, pass.state.kv_cache(self.conv.pools));
        let reader = Some(&pass.weights[self.o_proj.matrix()]);
        let mut attended = kernels::flash_attention(&mut pass.recorder, &queries, heads, cache, causality, reader)?;
        let output = pass.recorder.tensor(&SUBLAYER_OUTPUT, pass.weights[self.qkv_proj].input_width)?;
        self.o_proj.record(pass, &mut attended, Epilogue::Store, &output)?;
        Ok(output)
    }
}

/// A rank's KV heads, and its channels in the layer's tensors.
#[derive(Clone)]
struct OwnChannels {
    groups: Slice,
    queries: Slice,
    /// The queries and the keys.
    convolved: Slice,
    /// The queries, the keys and the values.
    projected: Slice,
}

impl OwnChannels {
    fn new(heads: Heads, groups: Slice) -> Self {
        let (queries, kv) = (groups.times(heads.query_width() / heads.kv), groups.times(heads.size));
        let convolved = Slice::concat([&queries, &kv]);
        Self { projected: Slice::concat([&convolved, &kv]), groups, queries, convolved }
    }
}

/// Declares the small weights. `rows` are those of the four projections.
fn declare_table(
    builder: &mut ModelBuilder,
    names: &CcaNames,
    rows: [u32; 4],
    spec: &CcaSpec,
    own: OwnChannels,
) -> VectorId {
    let (heads, channels, [first_size, second_size]) =
        (spec.shape.heads, spec.shape.channels(), spec.shape.conv_kernels);
    let [query, key, current, delayed] = std::array::from_fn(|part| {
        builder.optional_bias(spec.bias, format!("{}.bias", names.projections[part]), rows[part])
    });
    let [first, second] = &names.convolutions;
    let unit_variance = UniformInit::around_zero((3.0 / (heads.size * second_size) as f32).sqrt());
    let parts = [
        query,
        key,
        current,
        delayed,
        builder.small_param(format!("{first}.weight"), &[channels, 1, first_size], UniformInit::around_zero(1.0)),
        builder.small_param(format!("{second}.weight"), &[channels, heads.size, second_size], unit_variance),
        builder.bias(format!("{first}.bias"), channels),
        builder.bias(format!("{second}.bias"), channels),
        builder.small_param(names.temperature.clone(), &[heads.kv], UniformInit { low: 1.0, high: 2.0 }),
    ];
    let (log_temperature, frequencies) = (spec.log_temperature, spec.frequencies.clone());
    builder.table(parts, move |[query, key, current, delayed, first, second, first_bias, second_bias, stored]| {
        let temperature = |stored: f32| if log_temperature { stored.clamp(1e-7, 2.0).exp() } else { stored };
        let weights = CcaWeights {
            projection_bias: own.projected.pick([query, key, current, delayed].concat()),
            weights: [first, second].map(|values| own.convolved.pick(values)),
            biases: [first_bias, second_bias].map(|values| own.convolved.pick(values)),
            temperatures: own.groups.pick(stored).into_iter().map(temperature).collect(),
        };
        weights.table(&frequencies)
    })
}

impl Convolution {
    /// Returns the tensor for the projections, which a rollback reads again.
    fn input(&self, pass: &mut Pass) -> Result<Tensor> {
        self.state.input(pass, &QKV, self.shape.channels() + self.shape.heads.kv_width())
    }

    /// Writes the recurrent state and the KV cache, and returns the queries.
    fn record(&self, pass: &mut Pass, qkv: &Tensor) -> Result<Tensor> {
        let cache = pass.state.kv_cache(self.pools);
        let buffers = CcaBuffers { table: &pass.weights[self.table], state: &pass.state[self.state], cache };
        kernels::cca_conv(&mut pass.recorder, qkv, self.shape, self.rotary_pairs, buffers)
    }
}

impl Recurrence for Convolution {
    fn record_rollback(&self, pass: &mut Pass) -> Result<()> {
        let qkv = self.input(pass)?;
        self.record(pass, &qkv).map(drop)
    }
}
