//! QK-norm, RoPE and the KV cache write, in one dispatch.

use super::rope::frequency_table;
use super::{Heads, KvCache, MAX_HEAD_SIZE, QUERIES};
use crate::Result;
use crate::gpu::{Dispatch, Variant};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{DynamicDims, Recorder, RmsNorm, Tensor};

/// What is done to queries and keys before they meet.
#[derive(Clone, Copy, Default)]
pub struct QkTransform<'a> {
    /// The QK-norm. Its weight is that of every query head, followed by that of every key head.
    pub norm: Option<RmsNorm<'a>>,
    /// RoPE's inverse frequencies, for each pair of channels that is rotated.
    pub frequencies: &'a [f64],
    /// RoPE multiplies the rotated channels by this, which is YaRN's `attention_factor`. `None` stands for 1.
    pub attention_factor: Option<f32>,
}

/// Splits `qkv`, whose rows end in `[queries | keys | values]`, writes the keys and the values to the KV cache, and
/// returns the queries. With `separate_values`, the rows of `qkv` end in the keys.
pub fn rope_and_cache(
    recorder: &mut Recorder,
    qkv: &Tensor,
    separate_values: Option<&Tensor>,
    heads: Heads,
    transform: QkTransform,
    cache: KvCache,
) -> Result<Tensor> {
    let config = recorder.config;
    let QkTransform { norm, frequencies, attention_factor } = transform;
    let all_heads_width = heads.query_width() + 2 * heads.kv_width();
    let mut width_in_qkv = all_heads_width;
    if let Some(values) = separate_values {
        values.assert_shape(Shape::tokens(config.bucket, heads.kv_width()));
        width_in_qkv -= heads.kv_width();
    }
    qkv.assert_shape(Shape::tokens(config.bucket, width_in_qkv).or_wider());
    assert!(qkv.width.is_multiple_of(4), "the queries start at a whole vec4");
    assert!(2 * frequencies.len() as u32 <= heads.size && heads.size <= MAX_HEAD_SIZE, "{heads:?}");
    if let Some(norm) = norm {
        assert_holds(norm.weight, 2 * heads.size, "the weights of a QK-norm");
    }

    let queries = recorder.tensor(&QUERIES, heads.query_width())?;
    let values = separate_values.unwrap_or(qkv);
    let variant = heads
        .specialise(config, Variant::new("attention/rope_and_cache"), &queries)
        .switch("NORM", norm.is_some())
        .switch("ROTARY", !frequencies.is_empty())
        .float("EPSILON", norm.map_or(0.0, |norm| norm.epsilon))
        .float("ATTENTION_FACTOR", attention_factor.unwrap_or(1.0))
        .int("ROTARY_PAIRS", frequencies.len() as u32)
        .int("FIRST_VEC4", (qkv.width - width_in_qkv) / 4)
        .int("FIRST_VALUE_VEC4", (values.width - heads.kv_width()) / 4)
        .int("VALUE_INPUT_VEC4S", values.vec4s())
        .int("INPUT_VEC4S", qkv.vec4s());
    let threads = 64u32.next_multiple_of(heads.size / 4);
    let grid = move |dims: &DynamicDims| [(all_heads_width / 4).div_ceil(threads), dims.rows, 1];
    let dispatch = Dispatch::new(variant.int("THREADS", threads), grid)
        .bind("input", &qkv.buffer)
        .bind("value_input", &values.buffer)
        .bind("norm_weights", norm.map(|norm| norm.weight))
        .bind("frequencies", &frequency_table(recorder, frequencies)?)
        .bind("queries", &queries.buffer)
        .bind("keys", cache.keys)
        .bind("values", cache.values);
    recorder.push(dispatch)?;
    Ok(queries)
}
