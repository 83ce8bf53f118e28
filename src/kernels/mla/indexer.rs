//! The indexer of sparse attention: it scores every earlier position cheaply, and selects the top-k for each token.

use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::grid::{Axis, per_item};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{
    DynamicDims, IntermediateTensor, KvFormat, MAX_ROWS, PAGE_TOKENS, Recorder, Rope, Scratch, Tensor,
};

/// The queries of several heads have to fit workgroup memory.
pub const MAX_INDEX_HEAD_SIZE: u32 = 256;
pub const MAX_INDEX_TOP_K: u32 = 1 << 15;
/// Tokens are scored in chunks whose scores fit this, however long the context is.
pub const INDEXER_SCORE_BYTES: u64 = 64 << 20;

static QUERIES: Scratch = Scratch::new("indexer queries");
static SCORES: Scratch = Scratch::new("indexer scores");
static SELECTION: Scratch = Scratch::new("selected cache slots");

/// The shape of one layer's indexer.
#[derive(Clone, Copy, Debug)]
pub struct IndexerShape {
    pub heads: u32,
    /// The channels of a head, a multiple of 4.
    pub size: u32,
    pub top_k: u32,
    /// Whether RoPE rotates neighbouring channels together, rather than one from each half.
    pub interleaved: bool,
}

/// The positions that each token attends to. A layer without an indexer uses those of the last layer with one.
#[derive(Clone)]
pub struct Selection {
    pub(in crate::kernels) top_k: u32,
    /// `[tokens, top_k]` slots of the KV cache, in the order of their positions.
    pub(in crate::kernels) slots: Buffer,
}

impl Selection {
    /// Returns what the latest indexer selected, in this plan or in one that ran before it.
    pub fn latest(recorder: &mut Recorder, top_k: u32) -> Result<Self> {
        Ok(Self { top_k, slots: recorder.workspace.buffer(&SELECTION, 0, 4 * MAX_ROWS as u64 * u64::from(top_k))? })
    }
}

impl From<Selection> for IntermediateTensor {
    fn from(selection: Selection) -> Self {
        Self { buffer: selection.slots, row_bytes: 4 * selection.top_k as usize }
    }
}

/// The columns of a fused projection from `first` on.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub tensor: &'a Tensor,
    /// The first column, a multiple of 4.
    pub first: u32,
}

/// What one layer's indexer reads.
pub struct IndexerInputs<'a> {
    pub queries: Columns<'a>,
    pub key: Columns<'a>,
    /// Each row starts with the weights of the heads' scores.
    pub head_weights: &'a Tensor,
    /// The weight and then the bias of the key's layer norm.
    pub key_norm: &'a Buffer,
    /// The cache of the indexer's keys.
    pub pool: &'a Buffer,
}

/// Caches each token's key, scores the positions that it sees, and selects the best.
pub fn indexer(recorder: &mut Recorder, inputs: IndexerInputs, shape: IndexerShape, rope: &Rope) -> Result<Selection> {
    let config = recorder.config;
    assert!(shape.size.is_multiple_of(4) && (rope.channels()..=MAX_INDEX_HEAD_SIZE).contains(&shape.size), "{shape:?}");
    for (columns, width) in [(inputs.queries, shape.heads * shape.size), (inputs.key, shape.size)] {
        assert!(columns.first.is_multiple_of(4), "the indexer's columns start at a whole vec4");
        columns.tensor.assert_shape(Shape::tokens(config.bucket, columns.first + width).or_wider());
    }
    inputs.head_weights.assert_shape(Shape::tokens(config.bucket, shape.heads).or_wider());
    assert_holds(inputs.key_norm, 2 * shape.size, "the norm of the indexer's key");

    let queries = recorder.tensor(&QUERIES, shape.heads * shape.size)?;
    let variant_of = |file| {
        Variant::new(file)
            .switch("KV_F32", config.kv_format.unquantised() == KvFormat::F32)
            .int("INDEX_HEADS", shape.heads)
            .int("INDEX_VEC4S", shape.size / 4)
    };
    let variant = variant_of("mla/indexer_cache_write")
        .switch("INTERLEAVED", shape.interleaved)
        .int("QUERY_INPUT_VEC4S", inputs.queries.tensor.vec4s())
        .int("FIRST_QUERY_VEC4", inputs.queries.first / 4)
        .int("KEY_INPUT_VEC4S", inputs.key.tensor.vec4s())
        .int("FIRST_KEY_VEC4", inputs.key.first / 4)
        .int("OUTPUT_VEC4S", queries.vec4s());
    let cache_write = rope
        .bind(recorder, per_item(variant, (shape.heads + 1) * shape.size / 4))?
        .bind("query_input", &inputs.queries.tensor.buffer)
        .bind("key_input", &inputs.key.tensor.buffer)
        .bind("table", inputs.key_norm)
        .bind("queries", &queries.buffer)
        .bind("keys", inputs.pool);
    recorder.push(cache_write)?;

    const THREAD_KEYS: u32 = 2;
    let threads = if config.is_large_batch() { 128 } else { 64 };
    let variant = variant_of("mla/indexer_score")
        .int("THREADS", threads)
        .int("THREAD_KEYS", THREAD_KEYS)
        .int("UNROLL", shape.heads.min(16).min(2048 / shape.size))
        .int("QUERY_VEC4S", queries.vec4s())
        .int("WEIGHT_STRIDE", inputs.head_weights.stride());
    let scores = ScoreBuffer::new(recorder)?;
    let selection = Selection::latest(recorder, shape.top_k)?;
    for chunk in scores.chunks(config.bucket.capacity()) {
        let grid = move |dims: &DynamicDims| {
            // A token that sees no more than the top-k needs no scores.
            let positions = dims.max_pages * PAGE_TOKENS as u32;
            let key_tiles = if positions > shape.top_k { positions.div_ceil(threads * THREAD_KEYS) } else { 0 };
            [key_tiles, chunk.rows(dims), 1]
        };
        let score = Dispatch::new(variant.clone(), grid)
            .bind("queries", &queries.buffer)
            .bind("weights", &inputs.head_weights.buffer)
            .bind("keys", inputs.pool);
        let score = scores.bind(recorder, score, chunk, shape.top_k)?;
        recorder.push_foldable(score, Axis::X)?;
        indexer_top_k(recorder, &scores, chunk, &selection)?;
    }
    Ok(selection)
}

/// Selects the top-k of the scores of one chunk of tokens.
pub(in crate::kernels) fn indexer_top_k(
    recorder: &mut Recorder,
    scores: &ScoreBuffer,
    chunk: Chunk,
    selection: &Selection,
) -> Result<()> {
    assert!((1..=MAX_INDEX_TOP_K).contains(&selection.top_k), "a top-k of {} is out of range", selection.top_k);
    let threads = 1 << recorder.config.widest_workgroup().min(512).ilog2();
    let variant = Variant::new("mla/indexer_top_k").int("THREADS", threads);
    let dispatch = Dispatch::new(variant, move |dims: &DynamicDims| [chunk.rows(dims), 1, 1]);
    let dispatch = scores.bind(recorder, dispatch.bind("selected", &selection.slots), chunk, selection.top_k)?;
    recorder.push(dispatch)
}

/// Holds `[chunk_rows, pitch]` scores: one for each token of a chunk and each position of the longest context.
pub(in crate::kernels) struct ScoreBuffer {
    pub buffer: Buffer,
    pub pitch: u32,
    chunk_rows: u32,
}

impl ScoreBuffer {
    pub fn new(recorder: &mut Recorder) -> Result<Self> {
        let pitch = (recorder.workspace.max_sequence_pages * PAGE_TOKENS) as u64;
        let chunk_rows = (INDEXER_SCORE_BYTES / 4 / pitch).clamp(1, MAX_ROWS as u64);
        let buffer = recorder.workspace.buffer(&SCORES, 0, 4 * chunk_rows * pitch)?;
        Ok(Self { buffer, pitch: pitch as u32, chunk_rows: chunk_rows as u32 })
    }

    /// Cuts so many tokens into chunks that fit the buffer.
    pub fn chunks(&self, tokens: u32) -> impl Iterator<Item = Chunk> {
        let max_rows = self.chunk_rows;
        (0..tokens).step_by(max_rows as usize).map(move |first_row| Chunk { first_row, max_rows })
    }

    fn bind(
        &self,
        recorder: &mut Recorder,
        mut dispatch: Dispatch<DynamicDims>,
        chunk: Chunk,
        top_k: u32,
    ) -> Result<Dispatch<DynamicDims>> {
        dispatch.variant = dispatch.variant.int("SCORE_PITCH", self.pitch).int("TOP_K", top_k);
        let first_row = recorder.workspace.table(vec![chunk.first_row])?;
        Ok(dispatch.bind("first_row", &first_row).bind("scores", &self.buffer))
    }
}

/// The tokens whose scores are held at one time.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Chunk {
    first_row: u32,
    max_rows: u32,
}

impl Chunk {
    /// Returns how many of a step's tokens fall into this chunk.
    fn rows(self, dims: &DynamicDims) -> u32 {
        dims.rows.saturating_sub(self.first_row).min(self.max_rows)
    }
}
