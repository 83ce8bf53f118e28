//! Grouped-query attention.

use super::{Blueprint, Layer, Norm, Pass, PoolId};
use crate::Result;
use crate::kernels::{Epilogue, HeadEncoding, Heads, Operand, RmsNorm, Tensor};
use crate::weights::{MatrixId, MatrixSpec, TensorId, VectorId};

/// The modules within the layer's own.
#[derive(Clone, Copy, Debug)]
pub struct AttentionNames {
    /// One with the rows of all projections of the input, in place of `q_proj` and its like.
    pub fused: Option<&'static str>,
    /// For queries, and for keys.
    pub head_norms: [&'static str; 2],
    pub output: &'static str,
}

impl AttentionNames {
    pub const USUAL: Self = Self { fused: None, head_norms: ["q_norm", "k_norm"], output: "o_proj" };
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub names: AttentionNames,
    pub heads: Heads,
    /// For RoPE; empty if there is none.
    pub frequencies: Vec<f64>,
    /// RoPE multiplies the rotated channels of queries and keys by this. It is 1 except under YaRN and LongRoPE.
    pub attention_factor: f32,
    /// The epsilon of the norms of queries and keys, if there are such.
    pub head_norms: Option<f32>,
    pub input_bias: bool,
    pub output_bias: bool,
    /// Whether the heads' result is multiplied by `sigmoid(g_proj(x))`.
    pub gated: bool,
    /// Whether `v_proj` has an input of its own.
    pub values_apart: bool,
    /// If it is not the output's.
    pub input_width: Option<u32>,
}

impl AttentionSpec {
    /// With no positions, norms, biases or gate.
    pub fn plain(heads: Heads) -> Self {
        Self {
            names: AttentionNames::USUAL,
            heads,
            frequencies: Vec::new(),
            attention_factor: 1.0,
            head_norms: None,
            input_bias: false,
            output_bias: false,
            gated: false,
            values_apart: false,
            input_width: None,
        }
    }
}

/// `o_proj(attention(x))`
pub struct GroupedAttention {
    /// Makes `[gates | queries | keys | values]`, as far as they come from `x`.
    pub fused: MatrixId,
    /// Makes the values, if they do not.
    pub values: Option<MatrixId>,
    output: MatrixId,
    heads: Heads,
    frequencies: Vec<f64>,
    attention_factor: f32,
    /// The gains of the queries' and the keys' norms, and their epsilon.
    head_norms: Option<(VectorId, f32)>,
    gated: bool,
    pools: [PoolId; 2],
}

impl GroupedAttention {
    /// The output is `width` wide. `input_gain` is that of the norm that `x` comes from, if it does.
    pub fn declare(
        blueprint: &mut Blueprint,
        module: &str,
        width: u32,
        input_gain: Option<TensorId>,
        spec: AttentionSpec,
    ) -> Self {
        let AttentionSpec { names, heads, frequencies, gated, values_apart, .. } = spec;
        let (query_width, kv_width) = (heads.query * heads.size, heads.kv * heads.size);
        let [gates, queries, keys, values] = [("g", query_width), ("q", query_width), ("k", kv_width), ("v", kv_width)]
            .map(|(part, rows)| (format!("{module}.{part}_proj"), rows));
        let (values, apart) = if values_apart { (None, Some(values)) } else { (Some(values), None) };
        let parts = [gated.then_some(gates), Some(queries), Some(keys), values].into_iter().flatten();
        let columns = spec.input_width.unwrap_or(width);
        let fused = match names.fused {
            Some(name) => MatrixSpec::single(format!("{module}.{name}"), parts.map(|(_, rows)| rows).sum(), columns),
            None => MatrixSpec::stacked(parts, columns),
        };
        let apart = apart.map(|values| MatrixSpec::stacked([values], columns).with_bias(spec.input_bias));
        apart.iter().for_each(|_| blueprint.note_side_tensors(kv_width));
        let output = MatrixSpec::single(format!("{module}.{}", names.output), width, query_width);
        Self {
            head_norms: spec.head_norms.map(|epsilon| {
                let gain = |name| Norm::declare_gain(blueprint, &format!("{module}.{name}"), heads.size);
                let gains = names.head_norms.map(gain).to_vec();
                (blueprint.weights.derive(gains, |gains| gains.concat()), epsilon)
            }),
            fused: blueprint.weights.matrix(fused.with_bias(spec.input_bias).fed_by(input_gain)),
            values: apart.map(|values| blueprint.weights.matrix(values)),
            output: blueprint.weights.matrix(output.with_bias(spec.output_bias)),
            heads,
            frequencies,
            attention_factor: spec.attention_factor,
            gated,
            pools: blueprint.state.kv_pools(heads),
        }
    }

    /// Stores the result in `output`, or adds it. `value_input` is for a layer whose values are apart.
    pub fn record(
        &self,
        pass: &mut Pass,
        input: &mut Operand,
        value_input: Option<Operand>,
        epilogue: Epilogue,
        output: &Tensor,
    ) -> Result<()> {
        let [fused, queries] = self.record_cache(pass, input, value_input)?;
        let attended = pass.kernels.attend(&queries, self.heads, pass.state.kv_cache(self.pools))?;
        let mut attended = if self.gated { Operand::gated(&attended, &fused) } else { Operand::plain(&attended) };
        pass.kernels.product(&pass.weights[self.output], &mut attended, epilogue, output)
    }

    /// Writes the keys and values. Gives all projections of the input, and the finished queries.
    pub fn record_cache(
        &self,
        pass: &mut Pass,
        input: &mut Operand,
        mut value_input: Option<Operand>,
    ) -> Result<[Tensor; 2]> {
        let fused = pass.project("fused heads", self.fused, input, Epilogue::Store)?;
        let values = self.values.zip(value_input.as_mut());
        let values = values.map(|(id, input)| pass.project_aside("values", id, input, Epilogue::Store)).transpose()?;
        let norm = self.head_norms.map(|(gains, epsilon)| RmsNorm { gain: &pass.weights[gains], epsilon });
        let encoding =
            HeadEncoding { norm, frequencies: &self.frequencies, attention_factor: Some(self.attention_factor) };
        let cache = pass.state.kv_cache(self.pools);
        let queries = pass.kernels.place_heads(&fused, values.as_ref(), self.heads, encoding, cache)?;
        Ok([fused, queries])
    }
}

/// `x += o_proj(attention(norm(x)))`
pub struct Attention {
    norm: Norm,
    network: GroupedAttention,
}

impl Attention {
    pub fn declare(blueprint: &mut Blueprint, module: &str, norm: Norm, spec: AttentionSpec) -> Self {
        Self { norm, network: GroupedAttention::declare(blueprint, module, norm.width, Some(norm.gain), spec) }
    }
}

impl Layer for Attention {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        self.network.record(pass, &mut self.norm.of(pass.weights, stream), None, Epilogue::Add, stream)
    }

    fn record_cache(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        self.network.record_cache(pass, &mut self.norm.of(pass.weights, stream), None).map(drop)
    }
}
