//! Grouped-query attention (GQA).

use super::tensor_parallel::RowParallelLinear;
use super::{AttentionMode, Hidden, Layer, ModelBuilder, Norm, Pass, PoolId, UniformInit};
use crate::Result;
use crate::kernels::{
    self, Causality, Epilogue, Gating, Heads, IntermediateTensor, KvSource, NormOutputs, QkTransform, Qkv, RmsNorm,
    Scratch, Softmax, TemperatureTuning, Tensor,
};
use crate::weights::{MatrixId, MatrixSpec, Role, Slice, TensorId, VectorId};

pub(super) static QKV: Scratch = Scratch::new("QKV projections");
static SHARED_QKV: Scratch = Scratch::new("shared QKV projections");
static VALUES: Scratch = Scratch::new("values");

/// The names of the modules within an attention layer.
#[derive(Clone, Copy, Debug)]
pub struct AttentionNames {
    /// A checkpoint may store all projections of the input as this one module, in place of `q_proj` and its like.
    pub fused: Option<&'static str>,
    /// The modules that make the queries, the keys and the values.
    pub qkv: [&'static str; 3],
    /// The QK-norm's modules: that of the queries, and that of the keys.
    pub qk_norms: [&'static str; 2],
    pub output: &'static str,
}

impl AttentionNames {
    pub const USUAL: Self =
        Self { fused: None, qkv: ["q_proj", "k_proj", "v_proj"], qk_norms: ["q_norm", "k_norm"], output: "o_proj" };
}

/// Where the logits come from whose sigmoid multiplies the heads' result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputGate {
    /// The module `g_proj` makes them.
    OwnProjection,
    /// `q_proj` makes for each head its queries, and then as many logits.
    InQueries,
}

/// Where a layer's values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// `v_proj` makes them of the layer's input.
    Projected,
    /// `v_proj` has an input of its own.
    OfOwnInput,
    /// They are the keys, before their norm and RoPE. There is no `v_proj`.
    Keys,
}

/// The settings of one attention layer.
#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub names: AttentionNames,
    pub heads: Heads,
    /// RoPE's inverse frequencies. A layer without RoPE has none.
    pub frequencies: Vec<f64>,
    /// RoPE multiplies the rotated channels of queries and keys by this. It is 1 except under YaRN and LongRoPE.
    pub attention_factor: f32,
    /// The epsilon of the QK-norm, if the layer has one.
    pub qk_norm_eps: Option<f32>,
    /// Whether each head of values is normalised beside the QK-norm, without a weight.
    pub value_norm: bool,
    pub temperature: Option<TemperatureTuning>,
    /// The scores are multiplied by this, if not by `1 / sqrt(head size)`.
    pub scale: Option<f32>,
    /// Whether the layer has `sinks`, with a score for each head.
    pub has_sinks: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub gate: Option<OutputGate>,
    pub values: Values,
    /// The width of the layer's input, if it differs from the hidden size.
    pub input_width: Option<u32>,
}

impl AttentionSpec {
    /// Returns the settings of a layer with no RoPE, norms, biases or gate.
    pub fn plain(heads: Heads) -> Self {
        Self {
            names: AttentionNames::USUAL,
            heads,
            frequencies: Vec::new(),
            attention_factor: 1.0,
            qk_norm_eps: None,
            value_norm: false,
            temperature: None,
            scale: None,
            has_sinks: false,
            qkv_bias: false,
            output_bias: false,
            gate: None,
            values: Values::Projected,
            input_width: None,
        }
    }

    /// Lists the projections that make one matrix, each as its name and the rows of these heads.
    fn fused_parts(&self, has_own_kv: bool, [queries, kv]: [&Slice; 2]) -> Vec<(&'static str, Slice)> {
        let ([query, key, value], size) = (self.names.qkv, self.heads.size);
        let parts = [
            (self.gate == Some(OutputGate::OwnProjection)).then(|| ("g_proj", queries.times(size))),
            Some((query, queries.times(if self.gate == Some(OutputGate::InQueries) { 2 * size } else { size }))),
            has_own_kv.then(|| (key, kv.times(size))),
            (has_own_kv && self.values == Values::Projected).then(|| (value, kv.times(size))),
        ];
        parts.into_iter().flatten().collect()
    }
}

/// `o_proj(attention(x))`, without the norm before it and the residual connection around it.
pub struct GroupedAttention {
    /// This makes `[gates | queries | keys | values]`, as far as they come from `x`.
    pub(super) qkv_proj: MatrixId,
    /// This makes the values in a layer where they have an input of their own.
    pub(super) v_proj: Option<MatrixId>,
    o_proj: RowParallelLinear,
    /// The weight of the queries' norm, followed by that of the keys' norm.
    qk_norm: Option<VectorId>,
    sinks: Option<VectorId>,
    /// This has the heads of this device alone.
    spec: AttentionSpec,
    /// The width of what `qkv_proj` makes.
    fused_width: u32,
    pools: [PoolId; 2],
    /// The weight of the keys' norm.
    key_norm: Option<TensorId>,
    sharing: Option<Sharing>,
}

/// The keys and values that one layer computes, and that later layers attend to as well.
///
/// A cache cannot be read from another device. So the owner's projections are sent on with the residual stream, and the
/// first of the later layers on each device fills a copy of the cache from them.
#[derive(Clone, Copy)]
pub struct SharedKv {
    /// The number of the layer that computes them.
    pub owner: usize,
    /// The width of that layer's fused projections.
    width: u32,
    pools: [PoolId; 2],
    key_norm: Option<TensorId>,
    /// A matrix of the latest layer that uses the cache. If that is loaded, this device's cache is current.
    latest_user: MatrixId,
}

impl SharedKv {
    pub fn projections(self, pass: &mut Pass) -> Result<Tensor> {
        pass.recorder.owned_tensor(&SHARED_QKV, self.owner, self.width)
    }
}

#[derive(Clone, Copy)]
enum Sharing {
    Lends(SharedKv),
    Borrows(SharedKv),
}

/// What the first half of an attention layer leaves for the second.
struct Projections {
    qkv: Tensor,
    queries: Tensor,
}

impl GroupedAttention {
    /// `input_norm` is the weight of the norm that `x` comes from, if it comes from one.
    pub fn declare(
        builder: &mut ModelBuilder,
        module: &str,
        hidden_size: u32,
        input_norm: Option<TensorId>,
        spec: AttentionSpec,
    ) -> Self {
        Self::declare_borrowing(builder, module, hidden_size, input_norm, spec, None)
    }

    /// With `borrowed`, the layer has no keys and values of its own. Its `spec` must then be that of their owner.
    pub fn declare_borrowing(
        builder: &mut ModelBuilder,
        module: &str,
        hidden_size: u32,
        input_norm: Option<TensorId>,
        spec: AttentionSpec,
        borrowed: Option<&mut SharedKv>,
    ) -> Self {
        let AttentionSpec { names, heads, .. } = spec;
        let (columns, source) = (spec.input_width.unwrap_or(hidden_size), borrowed.as_deref().copied());
        let (own_queries, own_kv, summand) = builder.rank.heads(heads);
        let own_heads = Heads { query: own_queries.count(), kv: own_kv.count(), ..heads };
        let parts = spec.fused_parts(source.is_none(), [&own_queries, &own_kv]);
        let own_rows = Slice::concat(parts.iter().map(|(_, rows)| rows));
        let parts = parts.iter().map(|(name, rows)| (format!("{module}.{name}"), rows.whole()));
        let qkv_proj = match names.fused {
            Some(name) => MatrixSpec::single(format!("{module}.{name}"), own_rows.whole(), columns),
            None => MatrixSpec::stacked(parts, columns),
        };
        let input_matrix = |matrix: MatrixSpec| matrix.with_bias(spec.qkv_bias).with_role(Role::AttentionInput);
        let v_proj = (spec.values == Values::OfOwnInput).then(|| {
            let v_proj = MatrixSpec::single(format!("{module}.v_proj"), heads.kv_width(), columns);
            input_matrix(v_proj).sharded_by_rows(own_kv.times(heads.size))
        });
        let o_proj = MatrixSpec::single(format!("{module}.{}", names.output), hidden_size, heads.query_width())
            .with_bias(spec.output_bias);

        let (mut qk_norm, mut key_norm) = (None, source.and_then(|source| source.key_norm));
        if spec.qk_norm_eps.is_some() {
            // Random weights make up for a scale of the layer's own, so that the scores are of the usual size.
            let size = spec.scale.map_or(1.0, |scale| (scale * (heads.size as f32).sqrt()).sqrt().recip());
            let mut weight = |name| Norm::declare_weight_near(builder, &format!("{module}.{name}"), heads.size, size);
            let weights = vec![weight(names.qk_norms[0]), *key_norm.get_or_insert_with(|| weight(names.qk_norms[1]))];
            qk_norm = Some(builder.weights.derive(weights, |weights| weights.concat()));
        }
        let sinks = spec.has_sinks.then(|| {
            let tensor =
                builder.weights.tensor(format!("{module}.sinks"), &[heads.query], UniformInit::around_zero(1.0));
            let own_queries = own_queries.clone();
            builder.weights.derive(vec![tensor], move |sinks| own_queries.pick(sinks.concat()))
        });
        let fused_width = own_rows.count();
        let qkv_proj =
            builder.weights.matrix(input_matrix(qkv_proj).with_input_norm(input_norm).sharded_by_rows(own_rows));
        let pools = match borrowed {
            Some(shared) => {
                shared.latest_user = qkv_proj;
                builder.state.share_pools(shared.pools);
                shared.pools
            }
            None => builder.state.kv_pools(own_heads),
        };
        Self {
            qkv_proj,
            v_proj: v_proj.map(|v_proj| builder.weights.matrix(v_proj)),
            o_proj: RowParallelLinear::declare(builder, o_proj, own_queries.times(heads.size), summand),
            qk_norm,
            sinks,
            spec: AttentionSpec { heads: own_heads, ..spec },
            fused_width,
            pools,
            key_norm,
            sharing: source.map(Sharing::Borrows),
        }
    }

    /// Offers the keys and values to later layers. `owner` is this layer's number.
    pub fn lend(&mut self, owner: usize) -> SharedKv {
        assert!(self.v_proj.is_none() && self.sharing.is_none(), "shared keys and values come from one projection");
        let width = self.fused_width;
        let shared = SharedKv { owner, width, pools: self.pools, key_norm: self.key_norm, latest_user: self.qkv_proj };
        self.sharing = Some(Sharing::Lends(shared));
        shared
    }

    /// Stores the result in `output`, or adds it. Values that have an input of their own read `inputs.blended`.
    pub fn record(
        &self,
        pass: &mut Pass,
        inputs: &mut NormOutputs,
        causality: Causality,
        epilogue: Epilogue,
        output: &Tensor,
    ) -> Result<()> {
        let Projections { qkv, queries } = self.record_projections(pass, inputs)?;
        let cache = pass.state.kv_cache(self.pools);
        let AttentionSpec { heads, scale, gate, .. } = self.spec;
        let softmax = Softmax { causality, scale, sinks: self.sinks.map(|sinks| &pass.weights[sinks]) };
        let reader = gate.is_none().then(|| &pass.weights[self.o_proj.matrix()]);
        let attended = kernels::flash_attention(&mut pass.recorder, &queries, heads, cache, softmax, reader)?;
        let mut attended = match gate {
            None => attended,
            Some(OutputGate::OwnProjection) => attended.gated(&qkv, Gating::Sigmoid),
            Some(OutputGate::InQueries) => attended.gated(&qkv, Gating::SigmoidByHead { head_size: heads.size }),
        };
        self.o_proj.record(pass, &mut attended, epilogue, output)
    }

    /// Records only the projections and the KV cache write.
    pub fn record_cache_write(&self, pass: &mut Pass, inputs: &mut NormOutputs) -> Result<()> {
        self.record_projections(pass, inputs).map(drop)
    }

    fn record_projections(&self, pass: &mut Pass, inputs: &mut NormOutputs) -> Result<Projections> {
        let qkv = match self.sharing {
            Some(Sharing::Lends(shared)) => shared.projections(pass)?,
            _ => pass.recorder.tensor(&QKV, self.fused_width)?,
        };
        pass.matmul(self.qkv_proj, &mut inputs.normed, Epilogue::Store, &qkv)?;
        let mut values = None;
        if let Some(v_proj) = self.v_proj {
            let input = inputs.blended.as_mut().expect("a layer whose values are apart is given their input");
            values = Some(pass.project_concurrently(&VALUES, v_proj, input, Epilogue::Store)?);
        }
        let mut kv = match &values {
            Some(values) => KvSource::SeparateValues(values),
            None if self.spec.values == Values::Keys => KvSource::ValuesAreKeys,
            None => KvSource::Fused,
        };
        if let Some(Sharing::Borrows(shared)) = self.sharing {
            if pass.weights.matrix(shared.latest_user).is_none() {
                let sent = shared.projections(pass)?;
                self.record_rope_and_cache(pass, &sent, kv)?;
            }
            kv = KvSource::Cached;
        }
        Ok(Projections { queries: self.record_rope_and_cache(pass, &qkv, kv)?, qkv })
    }

    fn record_rope_and_cache(&self, pass: &mut Pass, fused: &Tensor, kv: KvSource) -> Result<Tensor> {
        let spec = &self.spec;
        let qk_norm = self.qk_norm.zip(spec.qk_norm_eps);
        let transform = QkTransform {
            norm: qk_norm.map(|(weight, epsilon)| RmsNorm { weight: &pass.weights[weight], epsilon }),
            normalises_values: spec.value_norm,
            frequencies: &spec.frequencies,
            attention_factor: Some(spec.attention_factor),
            temperature: spec.temperature,
        };
        let qkv = Qkv { fused, has_gates: spec.gate == Some(OutputGate::InQueries), kv };
        kernels::rope_and_cache(&mut pass.recorder, qkv, spec.heads, transform, pass.state.kv_cache(self.pools))
    }
}

/// `x += o_proj(attention(norm(x)))`
pub struct Attention {
    norm: Norm,
    attention: GroupedAttention,
}

impl Attention {
    pub fn declare(builder: &mut ModelBuilder, module: &str, norm: Norm, spec: AttentionSpec) -> Self {
        Self { norm, attention: GroupedAttention::declare(builder, module, norm.width, Some(norm.weight), spec) }
    }
}

impl Layer for Attention {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<()> {
        let inputs = &mut self.norm.of(pass.weights, &hidden.residual).into();
        self.attention.record(pass, inputs, mode.causality(), Epilogue::Add, &hidden.residual)
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        let inputs = &mut self.norm.of(pass.weights, &hidden.residual).into();
        self.attention.record_cache_write(pass, inputs)
    }

    fn stage_inputs(&self, _: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        Ok(Vec::new())
    }
}
