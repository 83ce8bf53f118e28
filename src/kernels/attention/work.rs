//! How one dispatch of flash attention cuts its queries into tiles, and its contexts into splits.

use super::{Attention, Heads};
use crate::kernels::{DynamicDims, MAX_ROWS, PAGE_TOKENS, PlanConfig};

const MAX_SPLITS: u32 = 64;
/// Decoding sequences differ in length, and with several rounds of workgroups the device is full until near the end.
const DECODE_ROUNDS: u32 = 4;
/// The partial results of a dispatch in a medium or large bucket take at most so much.
const MAX_PARTIAL_BYTES: u32 = 16 << 20;

/// The spans of a step that one dispatch takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spans {
    /// A step of a small bucket has only decode spans.
    All,
    Decode,
    Prefill,
}

impl Spans {
    pub fn rows(self, dims: &DynamicDims) -> u32 {
        match self {
            Self::All => dims.rows,
            Self::Decode => dims.decode_rows,
            Self::Prefill => dims.prefill_rows(),
        }
    }
}

/// The rules by which a dispatch's grid follows the step.
#[derive(Clone, Copy)]
pub(super) struct Work {
    spans: Spans,
    heads: Heads,
    /// The queries of one workgroup.
    tile: u32,
    /// The query heads of one KV head, rounded up to a tile if tiles keep to one token.
    pub queries_per_token: u32,
    max_rows: u32,
    /// A sliding window or a top-k lets a token see about so many pages at most.
    visible_pages: u32,
    /// Contexts are split as long as that gives no more workgroups than this.
    max_workgroups: u32,
    pub max_splits: u32,
}

impl Work {
    pub fn new(config: PlanConfig, op: &Attention, spans: Spans, tile: u32) -> Self {
        let heads = op.heads;
        // A workgroup keeps to one token if tokens have keys of their own.
        let tiles_span_rows = spans == Spans::Prefill && op.selection.is_none();
        let queries_per_token = if tiles_span_rows { heads.group() } else { heads.group().next_multiple_of(tile) };
        let visible = op.selection.map(|selection| selection.top_k).or(heads.window).unwrap_or(u32::MAX);
        // Barriers are so slow on a CPU that more workgroups only cost time.
        let filling = if config.caps.software { 8 } else { config.caps.filling_workgroups };
        let wanted = if spans == Spans::Decode { DECODE_ROUNDS * filling } else { filling };
        let mut work = Self {
            spans,
            heads,
            tile,
            queries_per_token,
            max_rows: MAX_ROWS as u32,
            visible_pages: visible.div_ceil(PAGE_TOKENS as u32) + 1,
            max_workgroups: wanted,
            max_splits: MAX_SPLITS,
        };
        if spans == Spans::All {
            work.max_rows = config.bucket.capacity();
            work.max_splits = work.filling_splits(work.max_rows);
        } else {
            work.max_workgroups = wanted.min(MAX_PARTIAL_BYTES / (4 * tile * op.value_size()));
            work.max_splits = work.filling_splits(1);
        }
        work
    }

    /// Returns into how many parts the contexts of so many rows must be cut to fill the device.
    fn filling_splits(self, rows: u32) -> u32 {
        let workgroups = self.heads.kv * (rows * self.queries_per_token).div_ceil(self.tile);
        (self.max_workgroups / workgroups.max(1)).clamp(1, self.max_splits)
    }

    /// Returns into how many parts a step cuts each context.
    pub fn splits(self, dims: &DynamicDims) -> u32 {
        let rows = self.spans.rows(dims);
        // A split costs a load of its queries and a store of its results, so it must have keys enough to outweigh those.
        let min_pages = match self.spans {
            Spans::All => 1,
            // These rows fill the device once as they are, so only long contexts gain from more rounds.
            Spans::Decode if self.filling_splits(rows) <= DECODE_ROUNDS => 32,
            Spans::Decode => 8,
            Spans::Prefill => (2 * rows / PAGE_TOKENS as u32).max(4),
        };
        self.filling_splits(rows).min(dims.max_pages.min(self.visible_pages) / min_pages).max(1)
    }

    /// Returns the grid that `make_task` in `shaders/lib/attention.wgsl` expects.
    pub fn grid(self, dims: &DynamicDims) -> [u32; 3] {
        let part_tiles = if self.spans == Spans::Prefill { dims.prefill_spans() } else { 0 };
        let tiles = self.spans.rows(dims) * self.queries_per_token / self.tile + part_tiles;
        [self.heads.kv * self.splits(dims), tiles, 1]
    }

    /// Returns the most partial results that any step writes: one for each row, head and split.
    pub fn max_partials(self) -> u64 {
        let of_all_rows = u64::from(self.max_rows * self.heads.query) * u64::from(self.max_splits);
        if self.max_splits == 1 { 1 } else { of_all_rows.min(u64::from(self.max_workgroups * self.tile)) }
    }
}
