// The data that changes from one step to the next: a ragged batch of rows, its sequences, their block tables and their
// sampling parameters. `Step` in `src/kernels/` has the same constants and structs, and documents their fields.

const MAX_ROWS = 512u;
const MAX_SPANS = 256u;
const PAGE_TOKENS = 32u;
const RECENT_TOKENS = 32u;
const TOKEN_PLACEHOLDER = 0xffffffffu;
const TOKEN_NONE = 0xfffffffeu;

struct Row {
    token: u32,
    position: u32,
    span: u32,
    block_table: u32,
}

struct Span {
    first_row: u32,
    rows: u32,
    position: u32,
    block_table: u32,
    sequence_slot: u32,
    state_in: u32,
    state_out: u32,
    adapter: u32,
    non_causal_limit: u32,
}

struct SortedSpan {
    span: u32,
    first_sorted_row: u32,
}

struct SampleParams {
    output: u32,
    score_row: u32,
    sequence_slot: u32,
    table_row: u32,
    position: u32,
    drafts_before: u32,
    seed_low: u32,
    seed_high: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    flags: u32,
}

const SAMPLE_BIASED = 1u;
const SAMPLE_MASKED = 2u;
const SAMPLE_PROPOSES = 4u;
const SAMPLE_VERIFIES = 8u;
const SAMPLE_WEIGHED = 16u;

struct Step {
    rows: array<Row, MAX_ROWS>,
    spans: array<Span, MAX_SPANS>,
    outputs: array<u32, MAX_ROWS>,
    samples: array<SampleParams, MAX_SPANS>,
    // These list the decode spans and their rows first, and then the prefill spans and theirs.
    sorted_rows: array<u32, MAX_ROWS>,
    sorted_spans: array<SortedSpan, MAX_SPANS>,
    span_count: u32,
    decode_span_count: u32,
    decode_row_count: u32,
    row_count: u32,
    output_count: u32,
    longest_ring: u32,
    block_tables: array<u32>,
}

@group(0) @binding(0) var<storage> batch: Step;

// Returns the step's row that has this index among the rows of prefill spans.
fn prefill_row(index: u32) -> u32 {
    return batch.sorted_rows[batch.decode_row_count + index];
}

// Returns the index of a position in the ring buffer that holds each sequence's latest sampled and draft tokens.
fn recent_index(sequence_slot: u32, position: u32) -> u32 {
    return sequence_slot * RECENT_TOKENS + position % RECENT_TOKENS;
}

// Looks a position up in its sequence's block table. Returns the start of its page in the KV cache, in tokens.
fn page_start(block_table: u32, position: u32) -> u32 {
    return batch.block_tables[block_table + position / PAGE_TOKENS] * PAGE_TOKENS;
}

// Does what `page_start` does for a sliding-window layer, in which each sequence slot has a ring of pages. A ring that
// was shortened to the context's length never wraps.
fn ring_page_start(block_table: u32, position: u32, window: u32) -> u32 {
    let ring_pages = (window - 1 + MAX_ROWS + PAGE_TOKENS - 1) / PAGE_TOKENS + 1;
    let sequence_slot = batch.block_tables[block_table - 1];
    return (sequence_slot * min(ring_pages, batch.longest_ring) + position / PAGE_TOKENS % ring_pages) * PAGE_TOKENS;
}
