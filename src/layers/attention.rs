//! Grouped-query attention (GQA).

use super::{AttentionMode, Hidden, Layer, ModelBuilder, Norm, Pass, PoolId};
use crate::Result;
use crate::kernels::{
    self, Causality, Epilogue, Heads, IntermediateTensor, NormOutputs, QkTransform, RmsNorm, Scratch, Tensor,
};
use crate::weights::{MatrixId, MatrixSpec, Role, TensorId, VectorId};

pub(super) static QKV: Scratch = Scratch::new("QKV projections");
static VALUES: Scratch = Scratch::new("values");

/// The names of the modules within an attention layer.
#[derive(Clone, Copy, Debug)]
pub struct AttentionNames {
    /// A checkpoint may store all projections of the input as this one module, in place of `q_proj` and its like.
    pub fused: Option<&'static str>,
    /// The QK-norm's modules: that of the queries, and that of the keys.
    pub qk_norms: [&'static str; 2],
    pub output: &'static str,
}

impl AttentionNames {
    pub const USUAL: Self = Self { fused: None, qk_norms: ["q_norm", "k_norm"], output: "o_proj" };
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
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether the heads' result is multiplied by `sigmoid(g_proj(x))`.
    pub gated: bool,
    /// Whether `v_proj` has an input of its own.
    pub separate_values: bool,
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
            qkv_bias: false,
            output_bias: false,
            gated: false,
            separate_values: false,
            input_width: None,
        }
    }
}

/// `o_proj(attention(x))`, without the norm before it and the residual connection around it.
pub struct GroupedAttention {
    /// This makes `[gates | queries | keys | values]`, as far as they come from `x`.
    pub(super) qkv_proj: MatrixId,
    /// This makes the values in a layer where they have an input of their own.
    pub(super) v_proj: Option<MatrixId>,
    o_proj: MatrixId,
    /// The weight of the queries' norm, followed by that of the keys' norm.
    qk_norm: Option<VectorId>,
    spec: AttentionSpec,
    pools: [PoolId; 2],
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
        let AttentionSpec { names, heads, .. } = spec;
        let columns = spec.input_width.unwrap_or(hidden_size);
        let projection = |letter: &str, rows: u32| (format!("{module}.{letter}_proj"), rows);
        let mut parts = Vec::new();
        if spec.gated {
            parts.push(projection("g", heads.query_width()));
        }
        parts.push(projection("q", heads.query_width()));
        parts.push(projection("k", heads.kv_width()));
        let values = projection("v", heads.kv_width());
        let mut v_proj = None;
        if spec.separate_values {
            v_proj =
                Some(MatrixSpec::stacked([values], columns).with_bias(spec.qkv_bias).with_role(Role::AttentionInput));
        } else {
            parts.push(values);
        }
        let qkv_proj = match names.fused {
            Some(name) => {
                MatrixSpec::single(format!("{module}.{name}"), parts.iter().map(|(_, rows)| rows).sum(), columns)
            }
            None => MatrixSpec::stacked(parts, columns),
        };
        let o_proj = MatrixSpec::single(format!("{module}.{}", names.output), hidden_size, heads.query_width());

        let mut qk_norm = None;
        if spec.qk_norm_eps.is_some() {
            let weights =
                names.qk_norms.map(|name| Norm::declare_weight(builder, &format!("{module}.{name}"), heads.size));
            qk_norm = Some(builder.weights.derive(weights.to_vec(), |weights| weights.concat()));
        }
        Self {
            qkv_proj: builder
                .weights
                .matrix(qkv_proj.with_bias(spec.qkv_bias).with_role(Role::AttentionInput).with_input_norm(input_norm)),
            v_proj: v_proj.map(|v_proj| builder.weights.matrix(v_proj)),
            o_proj: builder.weights.matrix(o_proj.with_bias(spec.output_bias)),
            qk_norm,
            pools: builder.state.kv_pools(heads),
            spec,
        }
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
        let mut attended = kernels::flash_attention(&mut pass.recorder, &queries, self.spec.heads, cache, causality)?;
        if self.spec.gated {
            attended = attended.gated(&qkv);
        }
        pass.matmul(self.o_proj, &mut attended, epilogue, output)
    }

    /// Records only the projections and the KV cache write.
    pub fn record_cache_write(&self, pass: &mut Pass, inputs: &mut NormOutputs) -> Result<()> {
        self.record_projections(pass, inputs).map(drop)
    }

    fn record_projections(&self, pass: &mut Pass, inputs: &mut NormOutputs) -> Result<Projections> {
        let qkv = pass.project(&QKV, self.qkv_proj, &mut inputs.normed, Epilogue::Store)?;
        let mut values = None;
        if let Some(v_proj) = self.v_proj {
            let input = inputs.blended.as_mut().expect("a layer whose values are apart is given their input");
            values = Some(pass.project_concurrently(&VALUES, v_proj, input, Epilogue::Store)?);
        }
        let qk_norm = self.qk_norm.zip(self.spec.qk_norm_eps);
        let transform = QkTransform {
            norm: qk_norm.map(|(weight, epsilon)| RmsNorm { weight: &pass.weights[weight], epsilon }),
            frequencies: &self.spec.frequencies,
            attention_factor: Some(self.spec.attention_factor),
        };
        let cache = pass.state.kv_cache(self.pools);
        let queries =
            kernels::rope_and_cache(&mut pass.recorder, &qkv, values.as_ref(), self.spec.heads, transform, cache)?;
        Ok(Projections { qkv, queries })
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
