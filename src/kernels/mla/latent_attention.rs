//! Latent attention, in its absorbed form: queries are taken into the latent space, meet the cached latents there, and
//! only their results are taken back out. The cache is never expanded.

use crate::Result;
use crate::gpu::{Buffer, Dispatch, Plan, Variant, folded};
use crate::kernels::attention::flash_attention::Attending;
use crate::kernels::{BLOCK, Format, Heads, KvCache, Matrix, Precision, Recorder, RmsNorm, Selection, Tensor};

/// A thread of the portable attention has a quad of the values, and its queries have to fit workgroup memory.
pub const MAX_LATENT_SIZE: u32 = 512;
pub const MAX_ROTARY_SIZE: u32 = 128;

/// All sizes are multiples of 4.
#[derive(Clone, Copy, Debug)]
pub struct LatentShape {
    pub heads: u32,
    /// Of the queries' own latent; 0 if they have none.
    pub query_rank: u32,
    pub latent: u32,
    /// The channels of a head's query and key that RoPE leaves alone, and those that it turns.
    pub plain: u32,
    pub rotary: u32,
    pub value: u32,
}

impl LatentShape {
    pub fn query_width(self) -> u32 {
        self.heads * (self.plain + self.rotary)
    }

    /// The latent and the rotary key, padded as a row of activations is.
    pub fn cached_values(self) -> u32 {
        (self.latent + self.rotary).next_multiple_of(BLOCK)
    }

    /// Where the keys' latent starts in the first projection: after the queries' latent, or after the queries.
    pub fn latent_start(self) -> u32 {
        if self.query_rank > 0 { self.query_rank } else { self.query_width() }
    }

    fn cached_heads(self) -> Heads {
        Heads { query: self.heads, kv: 1, size: self.cached_values(), window: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians a position, for each pair of channels.
    pub frequencies: Vec<f64>,
    /// Multiplies the turned channels.
    pub amplitude: f32,
    /// Multiplies the scores.
    pub softmax_gain: f32,
}

/// One layer's shape and cache.
#[derive(Clone, Copy)]
pub struct Latents<'a> {
    pub shape: LatentShape,
    pub rope: &'a Rope,
    /// `[pages, PAGE_TOKENS, cached_values]`
    pub pool: &'a Buffer,
}

/// The expansion matrix, taken apart into a matrix for each head.
pub struct HeadMatrices {
    /// `[latent, plain]`: the keys' part, transposed.
    absorb: Matrix,
    /// `[value, latent]`
    expand: Matrix,
}

impl Recorder<'_> {
    /// Caches the latent and the rotary key. Returns the queries' normalised latent, if there is a norm for one.
    pub fn place_latent(
        &mut self,
        fused: &Tensor,
        layer: Latents,
        norm: RmsNorm,
        query_norm: Option<RmsNorm>,
    ) -> Result<Option<Tensor>> {
        let shape = layer.shape;
        let output = query_norm.map(|_| self.tensor("query latent", shape.query_rank)).transpose()?;
        let (variant, _) = self.reducing("mla/mla_cache_write", 256);
        let variant = self
            .on_heads(variant, shape.cached_heads(), fused)
            .switch("QUERY_RANK", output.is_some())
            .float("EPSILON", norm.epsilon)
            .int("INPUT_QUADS", fused.quads())
            .int("FIRST_LATENT_QUAD", shape.latent_start() / 4)
            .int("LATENT_QUADS", shape.latent / 4)
            .int("RANK_QUADS", shape.query_rank / 4)
            .int("OUTPUT_QUADS", output.as_ref().map_or(0, Tensor::quads));
        let dispatch = self
            .turning(Self::per_row(variant), layer.rope)?
            .bind("input", &fused.buffer)
            .bind("latent_gain", norm.gain)
            .bind("query_gain", query_norm.map(|norm| norm.gain))
            .bind("keys", layer.pool)
            .bind("output", output.as_ref().map(|output| &output.buffer));
        self.push(dispatch);
        Ok(output)
    }

    /// `projected` starts with the queries. Returns the heads' results, side by side.
    pub fn attend_latent(
        &mut self,
        projected: &Tensor,
        layer: Latents,
        matrices: &HeadMatrices,
        selection: Option<&Selection>,
    ) -> Result<Tensor> {
        let shape = layer.shape;
        let plain = self.workspace.copied_tensor("plain queries", shape.plain, shape.heads)?;
        let queries = &self.workspace.copied_tensor("latent queries", shape.latent + shape.rotary, shape.heads)?;
        let output = &self.workspace.copied_tensor("attended latents", shape.latent, shape.heads)?;
        let variant = self
            .on_heads(Variant::new("mla/split_q"), shape.cached_heads(), queries)
            .int("INPUT_QUADS", projected.quads())
            .int("PLAIN_QUADS", shape.plain / 4)
            .int("LATENT_QUADS", shape.latent / 4)
            .int("OUTPUT_QUADS", plain.quads());
        let split = self.turning(Self::per_item(variant, shape.query_width() / 4), layer.rope)?;
        self.push(
            split.bind("input", &projected.buffer).bind("output", &plain.buffer).bind("queries", &queries.buffer),
        );
        self.head_product(&matrices.absorb, &plain, queries)?;

        self.attend_to(&Attending {
            heads: shape.cached_heads(),
            cache: KvCache { keys: layer.pool, values: layer.pool },
            values_in_keys: Some(shape.latent),
            scale: layer.rope.softmax_gain / ((shape.plain + shape.rotary) as f32).sqrt(),
            selection,
            queries,
            output,
        })?;
        let expanded = self.tensor("expanded", shape.heads * shape.value)?;
        self.head_product(&matrices.expand, output, &expanded)?;
        Ok(expanded)
    }

    /// Runs at once. `expansion` has `plain` rows for the keys and then `value` rows, for one head after the other.
    pub fn unfold_heads(&self, expansion: &Matrix, shape: LatentShape) -> Result<HeadMatrices> {
        let gpu = &self.workspace.gpu;
        let exact = self.precision == Precision::Exact;
        let format = if exact { Format::F32 } else { Format::F16 };
        let stack =
            |rows, columns| Matrix::allocate_experts(gpu, "a matrix for each head", format, shape.heads, rows, columns);
        let mut matrices =
            HeadMatrices { absorb: stack(shape.latent, shape.plain)?, expand: stack(shape.value, shape.latent)? };
        for (half, update) in [&mut matrices.absorb, &mut matrices.expand].into_iter().zip(&expansion.updates) {
            half.updates.push(update.clone());
        }
        let mut dispatches = Vec::new();
        for (target, first_row) in [(&matrices.absorb, 0), (&matrices.expand, shape.plain)] {
            let pitch = target.columns.next_multiple_of(BLOCK);
            for (source, part) in
                expansion.shards.iter().flat_map(|source| target.shards.iter().map(move |part| (source, part)))
            {
                let variant = expansion
                    .specialise(Variant::new("mla/absorb_kv_b_proj"), source)
                    .switch("EXACT", exact)
                    .switch("TRANSPOSED", first_row == 0)
                    .int("HEAD_ROWS", shape.plain + shape.value)
                    .int("FIRST_ROW", first_row)
                    .int("FIRST_HEAD", part.first_expert)
                    .int("HEADS", part.experts)
                    .int("TARGET_ROWS", target.rows)
                    .int("TARGET_COLUMNS", target.columns)
                    .int("TARGET_PITCH", pitch);
                let grid = folded((part.experts * target.rows * pitch / 2).div_ceil(256));
                dispatches.push(source.bind(Dispatch::new(variant, move |_: &()| grid)).bind("words", part.codes()));
            }
        }
        let mut commands = gpu.commands();
        commands.run(&Plan::compile(gpu, crate::kernels::sources::library, dispatches)?, &());
        commands.submit();
        Ok(matrices)
    }

    /// For a kernel that imports `lib/rotation`.
    pub(in crate::kernels) fn turning<E>(&mut self, mut dispatch: Dispatch<E>, rope: &Rope) -> Result<Dispatch<E>> {
        dispatch.variant =
            dispatch.variant.float("AMPLITUDE", rope.amplitude).int("ROTARY_PAIRS", rope.frequencies.len() as u32);
        Ok(dispatch.bind("frequencies", &self.frequency_table(&rope.frequencies)?))
    }
}
