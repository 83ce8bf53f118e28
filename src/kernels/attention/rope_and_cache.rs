//! QK-norm, RoPE and the KV cache write, in one dispatch.

use super::rope::frequency_table;
use super::{Heads, KvCache, MAX_HEAD_SIZE, QUERIES};
use crate::Result;
use crate::gpu::{Dispatch, Variant};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{DynamicDims, Recorder, RmsNorm, Tensor};

/// Up to this size each thread sums its head's squares by itself, which saves a barrier.
const MAX_NARROW_HEAD_SIZE: u32 = 128;

/// What is done to queries and keys before they meet.
#[derive(Clone, Copy, Default)]
pub struct QkTransform<'a> {
    /// The QK-norm. Its weight is that of every query head, followed by that of every key head.
    pub norm: Option<RmsNorm<'a>>,
    /// Whether each head of values is normalised too, with the QK-norm's epsilon and no weight.
    pub normalises_values: bool,
    /// RoPE's inverse frequencies, for each pair of channels that is rotated.
    pub frequencies: &'a [f64],
    /// RoPE multiplies the rotated channels by this, which is YaRN's `attention_factor`. `None` stands for 1.
    pub attention_factor: Option<f32>,
    pub temperature: Option<TemperatureTuning>,
}

/// Attention temperature tuning, which multiplies a query by `1 + beta · ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug)]
pub struct TemperatureTuning {
    pub beta: f32,
    pub period: u32,
}

/// What follows the queries in the rows of a fused projection.
#[derive(Clone, Copy, Default)]
pub enum KvSource<'a> {
    /// The rows end in `[keys | values]`.
    #[default]
    Fused,
    /// The rows end in the keys, and this tensor has the values.
    SeparateValues(&'a Tensor),
    /// The rows end in the keys, which are also the values before their norm and RoPE.
    ValuesAreKeys,
    /// The rows end in the queries, and nothing is written to the cache.
    Cached,
}

/// The projections of one attention layer's input.
#[derive(Clone, Copy)]
pub struct Qkv<'a> {
    /// The rows may start with other columns, which are passed over.
    pub fused: &'a Tensor,
    /// Whether each head of queries is followed by as many channels of an output gate.
    pub has_gates: bool,
    pub kv: KvSource<'a>,
}

impl<'a> From<&'a Tensor> for Qkv<'a> {
    /// Takes rows that end in `[queries | keys | values]`.
    fn from(fused: &'a Tensor) -> Self {
        Self { fused, has_gates: false, kv: KvSource::Fused }
    }
}

/// Takes the heads out of `qkv`, writes the keys and the values to the KV cache, and returns the queries.
pub fn rope_and_cache(
    recorder: &mut Recorder,
    qkv: Qkv,
    heads: Heads,
    transform: QkTransform,
    cache: KvCache,
) -> Result<Tensor> {
    let (config, Qkv { fused, has_gates, kv }) = (recorder.config, qkv);
    let QkTransform { norm, normalises_values, frequencies, attention_factor, temperature } = transform;
    let (values, kv_parts) = match kv {
        KvSource::Fused => (fused, 2),
        KvSource::SeparateValues(values) => {
            values.assert_shape(Shape::tokens(config.bucket, heads.kv_width()));
            (values, 1)
        }
        KvSource::ValuesAreKeys => (fused, 1),
        KvSource::Cached => (fused, 0),
    };
    let fused_width = (1 + u32::from(has_gates)) * heads.query_width() + kv_parts * heads.kv_width();
    fused.assert_shape(Shape::tokens(config.bucket, fused_width).or_wider());
    assert!(fused.width.is_multiple_of(4), "the queries start at a whole vec4");
    assert!(2 * frequencies.len() as u32 <= heads.size && heads.size <= MAX_HEAD_SIZE, "{heads:?}");
    assert!(norm.is_some() || !normalises_values, "values are normalised only beside queries and keys");
    if let Some(norm) = norm {
        assert_holds(norm.weight, 2 * heads.size, "the weights of a QK-norm");
    }

    let queries = recorder.tensor(&QUERIES, heads.query_width())?;
    let variant = heads
        .specialise(config, Variant::new("attention/rope_and_cache"), &queries)
        .switch("NORM", norm.is_some())
        .switch("VALUE_NORM", normalises_values)
        .switch("WORKGROUP_SQUARES", normalises_values || (norm.is_some() && heads.size > MAX_NARROW_HEAD_SIZE))
        .switch("ROTARY", !frequencies.is_empty())
        .switch("GATES", has_gates)
        .switch("QUERIES_ONLY", kv_parts == 0)
        .switch("TEMPERATURE", temperature.is_some())
        .float("TEMPERATURE_BETA", temperature.map_or(0.0, |it| it.beta))
        .int("TEMPERATURE_PERIOD", temperature.map_or(1, |it| it.period))
        .float("EPSILON", norm.map_or(0.0, |norm| norm.epsilon))
        .float("ATTENTION_FACTOR", attention_factor.unwrap_or(1.0))
        .int("ROTARY_PAIRS", frequencies.len() as u32)
        .int("FIRST_VEC4", (fused.width - fused_width) / 4)
        .int("FIRST_VALUE_VEC4", (values.width - heads.kv_width()) / 4)
        .int("VALUE_INPUT_VEC4S", values.vec4s())
        .int("INPUT_VEC4S", fused.vec4s());
    let threads = 64u32.next_multiple_of(heads.size / 4);
    let width = heads.query_width() + if kv_parts == 0 { 0 } else { 2 * heads.kv_width() };
    let grid = move |dims: &DynamicDims| [(width / 4).div_ceil(threads), dims.rows, 1];
    let dispatch = Dispatch::new(variant.int("THREADS", threads), grid)
        .bind("input", &fused.buffer)
        .bind("value_input", &values.buffer)
        .bind("norm_weights", norm.map(|norm| norm.weight))
        .bind("frequencies", &frequency_table(recorder, frequencies)?)
        .bind("queries", &queries.buffer)
        .bind("keys", cache.keys)
        .bind("values", cache.values);
    // The kernel can take a reduction over if it has a thread for each vec4 of the row.
    let reduction = if fused.width == width && kv_parts == 2 { recorder.take_reduction(fused) } else { None };
    recorder.push(match reduction {
        Some(reduction) => reduction.bind(dispatch),
        None => dispatch,
    })?;
    Ok(queries)
}
