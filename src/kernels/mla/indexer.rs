//! The indexer of sparse attention: it scores every earlier position cheaply, and lists the best for each row.

use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::{Bucket, Crossing, Extent, MAX_ROWS, PAGE_TOKENS, Precision, Recorder, Rope, Tensor};

/// Some heads' queries have to fit workgroup memory.
pub const MAX_INDEX_SIZE: u32 = 256;
pub const MAX_TOP_K: u32 = 1 << 15;
/// Rows take turns so that their scores fit this, however long the context.
pub const INDEX_SCORE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct IndexShape {
    pub heads: u32,
    /// A multiple of 4.
    pub size: u32,
    pub top_k: u32,
    /// Whether RoPE turns neighbouring channels, rather than the two halves.
    pub neighbours_turn: bool,
}

/// The positions that each row attends to.
#[derive(Clone)]
pub struct Selection {
    pub(in crate::kernels) top_k: u32,
    /// `[rows, top_k]`: places in the cache, in the order of their positions.
    pub(in crate::kernels) places: Buffer,
}

impl From<Selection> for Crossing {
    fn from(selection: Selection) -> Self {
        Self { buffer: selection.places, row_bytes: 4 * selection.top_k as usize }
    }
}

/// Each tensor comes with the column at which the indexer's part starts.
pub struct IndexInputs<'a> {
    pub queries: (&'a Tensor, u32),
    pub key: (&'a Tensor, u32),
    /// `[heads]` for each row.
    pub weights: &'a Tensor,
    /// The gain and the bias of the key's layer norm.
    pub table: &'a Buffer,
    pub pool: &'a Buffer,
}

impl Recorder<'_> {
    /// What the last indexer chose.
    pub fn selection(&mut self, top_k: u32) -> Result<Selection> {
        Ok(Selection {
            top_k,
            places: self.workspace.scratch("selected places", 4 * MAX_ROWS as u64 * u64::from(top_k))?,
        })
    }

    /// Caches each row's key, and fills the [`selection`](Self::selection).
    pub fn index(&mut self, inputs: IndexInputs, shape: IndexShape, rope: &Rope) -> Result<()> {
        let queries = self.tensor("index queries", shape.heads * shape.size)?;
        let exact = self.precision == Precision::Exact;
        let shaped = |file| {
            Variant::new(file).switch("EXACT", exact).int("INDEX_HEADS", shape.heads).int("INDEX_QUADS", shape.size / 4)
        };
        let place = shaped("mla/indexer_cache_write")
            .switch("NEIGHBOURS_TURN", shape.neighbours_turn)
            .int("QUERY_INPUT_QUADS", inputs.queries.0.quads())
            .int("FIRST_QUERY_QUAD", inputs.queries.1 / 4)
            .int("KEY_INPUT_QUADS", inputs.key.0.quads())
            .int("FIRST_KEY_QUAD", inputs.key.1 / 4)
            .int("OUTPUT_QUADS", queries.quads());
        let place = self
            .turning(Self::per_item(place, (shape.heads + 1) * shape.size / 4), rope)?
            .bind("query_input", &inputs.queries.0.buffer)
            .bind("key_input", &inputs.key.0.buffer)
            .bind("table", inputs.table);
        self.push(place.bind("queries", &queries.buffer).bind("keys", inputs.pool));

        let (threads, thread_keys) = (if self.bucket == Bucket::Many { 128 } else { 64 }, 2);
        let score = shaped("mla/indexer_score")
            .int("THREADS", threads)
            .int("THREAD_KEYS", thread_keys)
            .int("BUNDLE", shape.heads.min(16).min(2048 / shape.size))
            .int("QUERY_QUADS", queries.quads())
            .int("WEIGHT_STRIDE", inputs.weights.stride());
        self.select(shape.top_k, |turn| {
            let grid = move |extent: &Extent| {
                let positions = extent.most_pages * PAGE_TOKENS as u32;
                [
                    if positions > shape.top_k { positions.div_ceil(threads * thread_keys) } else { 0 },
                    turn.rows(extent),
                    1,
                ]
            };
            let dispatch = Dispatch::new(score.clone(), grid).bind("queries", &queries.buffer);
            dispatch.bind("weights", &inputs.weights.buffer).bind("keys", inputs.pool)
        })
    }

    /// For each turn of rows: the dispatch that `score` gives, which fills `scores`, and then the top-k.
    pub(in crate::kernels) fn select(&mut self, top_k: u32, score: impl Fn(Turn) -> Dispatch<Extent>) -> Result<()> {
        let pitch = (self.workspace.longest_pages * PAGE_TOKENS) as u64;
        let turn_rows = (INDEX_SCORE_BYTES / 4 / pitch).clamp(1, MAX_ROWS as u64);
        let scores = self.workspace.scratch("index scores", 4 * turn_rows * pitch)?;
        let selection = self.selection(top_k)?;
        for first in (0..self.bucket.capacity()).step_by(turn_rows as usize) {
            let turn = Turn { first, most: turn_rows as u32 };
            let first_row = self.workspace.table(vec![first])?;
            let select =
                Variant::new("mla/indexer_top_k").int("THREADS", 1 << self.widest_workgroup().min(512).ilog2());
            let select = Dispatch::new(select, move |extent: &Extent| [turn.rows(extent), 1, 1]);
            for mut dispatch in [score(turn), select.bind("selected", &selection.places)] {
                dispatch.variant = dispatch.variant.int("SCORE_PITCH", pitch as u32).int("TOP_K", top_k);
                self.push(dispatch.bind("first_row", &first_row).bind("scores", &scores));
            }
        }
        Ok(())
    }
}

/// The rows whose scores are held at one time.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Turn {
    first: u32,
    most: u32,
}

impl Turn {
    pub fn rows(self, extent: &Extent) -> u32 {
        extent.rows.saturating_sub(self.first).min(self.most)
    }
}
