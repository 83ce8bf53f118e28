//! Latent attention in its absorbed form: queries are taken into the latent space, meet the cached latents there, and
//! only their results are taken back out. The KV cache is never expanded into keys and values.

use super::absorb::absorbed_weights;
use crate::Result;
use crate::gpu::{Buffer, Variant};
use crate::kernels::attention::{Attention, record_attention};
use crate::kernels::grid::{per_item, per_row};
use crate::kernels::matmul::head_matmul;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{
    BLOCK, Causality, Heads, KvCache, MatmulInput, Matrix, Recorder, RmsNorm, Rope, Scratch, Selection, Tensor,
};

/// A thread of the portable attention kernel has a vec4 of the values, which are the latent.
pub const MAX_KV_LORA_RANK: u32 = 512;
/// The queries of a tile, each a latent and a RoPE part, have to fit workgroup memory.
pub const MAX_ROPE_HEAD_DIM: u32 = 128;

static QUERY_LATENT: Scratch = Scratch::new("query latent");
static NOPE_QUERIES: Scratch = Scratch::new("queries without RoPE");
static ABSORBED_QUERIES: Scratch = Scratch::new("absorbed queries");
static LATENT_OUTPUT: Scratch = Scratch::new("latent attention output");
static OUTPUT: Scratch = Scratch::new("expanded attention output");

/// The shape of one latent attention layer. All sizes but the number of heads are multiples of 4.
#[derive(Clone, Copy, Debug)]
pub struct MlaShape {
    pub heads: u32,
    /// The size of the queries' own latent, or 0 if they have none.
    pub q_lora_rank: u32,
    /// The size of the latent that keys and values are made from.
    pub kv_lora_rank: u32,
    /// The channels of a head's query and key that RoPE leaves alone.
    pub qk_nope_head_dim: u32,
    /// The channels that RoPE rotates. All heads share this part of the key.
    pub qk_rope_head_dim: u32,
    /// The channels of a head's value.
    pub v_head_dim: u32,
}

impl MlaShape {
    /// Returns the channels of all queries together.
    pub fn query_width(self) -> u32 {
        self.heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
    }

    /// Returns the values that the cache holds for a token: the latent and the RoPE key, padded as activations are.
    pub fn cached_values(self) -> u32 {
        (self.kv_lora_rank + self.qk_rope_head_dim).next_multiple_of(BLOCK)
    }

    /// Returns where the KV latent starts in the first projection: after the queries' latent, or after the queries.
    pub fn latent_start(self) -> u32 {
        if self.q_lora_rank > 0 { self.q_lora_rank } else { self.query_width() }
    }

    /// Returns where the RoPE key ends in the first projection.
    pub fn rope_key_end(self) -> u32 {
        self.latent_start() + self.kv_lora_rank + self.qk_rope_head_dim
    }

    /// In the latent space, the layer is multi-query attention.
    fn cached_heads(self) -> Heads {
        Heads { query: self.heads, kv: 1, size: self.cached_values(), window: None }
    }
}

/// One layer's shape, RoPE and cache.
#[derive(Clone, Copy)]
pub struct MlaLayer<'a> {
    pub shape: MlaShape,
    pub rope: &'a Rope,
    /// The cache is `[pages, PAGE_TOKENS, cached_values]`.
    pub pool: &'a Buffer,
}

impl MlaLayer<'_> {
    #[track_caller]
    fn assert_valid(self) {
        let shape = self.shape;
        let sizes =
            [shape.q_lora_rank, shape.kv_lora_rank, shape.qk_nope_head_dim, shape.qk_rope_head_dim, shape.v_head_dim];
        assert!(sizes.iter().all(|size| size.is_multiple_of(4)), "{shape:?}");
        assert!(shape.kv_lora_rank <= MAX_KV_LORA_RANK && shape.qk_rope_head_dim <= MAX_ROPE_HEAD_DIM, "{shape:?}");
        assert_eq!(self.rope.channels(), shape.qk_rope_head_dim, "RoPE has a frequency for each pair of its channels");
    }
}

/// Takes rows of `[queries or their latent | KV latent | RoPE key | …]`, and writes the normalised KV latent and the
/// rotated key to the cache. With a `query_norm`, it returns the queries' normalised latent.
pub fn mla_cache_write(
    recorder: &mut Recorder,
    projected: &Tensor,
    layer: MlaLayer,
    kv_norm: RmsNorm,
    query_norm: Option<RmsNorm>,
) -> Result<Option<Tensor>> {
    let (config, shape) = (recorder.config, layer.shape);
    layer.assert_valid();
    projected.assert_shape(Shape::tokens(config.bucket, shape.rope_key_end()).or_wider());
    assert_holds(kv_norm.weight, shape.kv_lora_rank, "the KV latent's norm");
    assert_eq!(query_norm.is_some(), shape.q_lora_rank > 0, "the queries have a norm if they have a latent");
    let mut query_latent = None;
    if let Some(norm) = query_norm {
        assert_holds(norm.weight, shape.q_lora_rank, "the query latent's norm");
        query_latent = Some(recorder.tensor(&QUERY_LATENT, shape.q_lora_rank)?);
    }

    let variant = shape
        .cached_heads()
        .specialise(config, config.reduction("mla/mla_cache_write", 256), projected)
        .switch("QUERY_RANK", query_latent.is_some())
        .float("EPSILON", kv_norm.epsilon)
        .int("INPUT_VEC4S", projected.vec4s())
        .int("FIRST_LATENT_VEC4", shape.latent_start() / 4)
        .int("LATENT_VEC4S", shape.kv_lora_rank / 4)
        .int("RANK_VEC4S", shape.q_lora_rank / 4)
        .int("OUTPUT_VEC4S", query_latent.as_ref().map_or(0, Tensor::vec4s));
    let dispatch = layer
        .rope
        .bind(recorder, per_row(variant))?
        .bind("input", &projected.buffer)
        .bind("kv_norm_weight", kv_norm.weight)
        .bind("q_norm_weight", query_norm.map(|norm| norm.weight))
        .bind("keys", layer.pool)
        .bind("output", query_latent.as_ref().map(|latent| &latent.buffer));
    recorder.push(dispatch)?;
    Ok(query_latent)
}

/// Attends with the queries at the start of each row of `queries`, and returns the heads' results side by side.
pub fn mla_attention(
    recorder: &mut Recorder,
    queries: &Tensor,
    layer: MlaLayer,
    kv_b_proj: &Matrix,
    selection: Option<&Selection>,
    causality: Causality,
) -> Result<Tensor> {
    let (config, shape) = (recorder.config, layer.shape);
    layer.assert_valid();
    queries.assert_shape(Shape::tokens(config.bucket, shape.query_width()).or_wider());
    let weights = absorbed_weights(recorder, kv_b_proj, shape)?;

    // An absorbed query is `[w_uk · nope part | rotated part]`. The split writes its end, and the matmul its start.
    let nope = &recorder.expanded_tensor(&NOPE_QUERIES, shape.heads, shape.qk_nope_head_dim)?;
    let absorbed =
        &recorder.expanded_tensor(&ABSORBED_QUERIES, shape.heads, shape.kv_lora_rank + shape.qk_rope_head_dim)?;
    let variant = shape
        .cached_heads()
        .specialise(config, Variant::new("mla/split_q"), absorbed)
        .int("INPUT_VEC4S", queries.vec4s())
        .int("NOPE_VEC4S", shape.qk_nope_head_dim / 4)
        .int("LATENT_VEC4S", shape.kv_lora_rank / 4)
        .int("OUTPUT_VEC4S", nope.vec4s());
    let split = layer
        .rope
        .bind(recorder, per_item(variant, shape.query_width() / 4))?
        .bind("input", &queries.buffer)
        .bind("output", &nope.buffer)
        .bind("queries", &absorbed.buffer);
    recorder.push(split)?;
    head_matmul(recorder, &weights.w_uk, &mut MatmulInput::plain(nope), absorbed)?;

    let attention = Attention {
        heads: shape.cached_heads(),
        cache: KvCache { keys: layer.pool, values: layer.pool },
        values_in_keys: Some(shape.kv_lora_rank),
        scale: layer.rope.softmax_factor / ((shape.qk_nope_head_dim + shape.qk_rope_head_dim) as f32).sqrt(),
        sinks: None,
        causality,
        selection,
        queries: absorbed,
        output: &recorder.expanded_tensor(&LATENT_OUTPUT, shape.heads, shape.kv_lora_rank)?,
        f16_output: None,
    };
    let mut latent_output = record_attention(recorder, &attention)?;
    let output = recorder.tensor(&OUTPUT, shape.heads * shape.v_head_dim)?;
    head_matmul(recorder, &weights.w_uv, &mut latent_output, &output)?;
    Ok(output)
}
