// What changes from one step to the next. `kernels/step.rs` has the same structs, and says what the fields mean.

const MAX_ROWS = 512u;
const PAGE_TOKENS = 32u;
const MAX_ROUND_ROWS = 16u;
const RECENT_TOKENS = 32u;
const TOKEN_FED = 0xffffffffu;
const TOKEN_NONE = 0xfffffffeu;

struct Row {
    token: u32,
    position: u32,
    span: u32,
    page_list: u32,
}

struct Span {
    first_row: u32,
    rows: u32,
    position: u32,
    page_list: u32,
    seat: u32,
    state_in: u32,
    state_out: u32,
    adapter: u32,
    horizon: u32,
}

struct Draw {
    output: u32,
    slot: u32,
    seat: u32,
    position: u32,
    proposals_before: u32,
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

const DRAW_BIASED = 1u;
const DRAW_MASKED = 2u;
const DRAW_PROPOSES = 4u;
const DRAW_VERIFIES = 8u;
const DRAW_WEIGHED = 16u;

struct Step {
    rows: array<Row, MAX_ROWS>,
    spans: array<Span, 128>,
    outputs: array<u32, MAX_ROWS>,
    draws: array<Draw, 128>,
    row_count: u32,
    output_count: u32,
    longest_ring: u32,
    pages: array<u32>,
}

@group(0) @binding(0) var<storage> batch: Step;

// Where the sampler keeps a sequence's token at one of its latest positions.
fn recent_index(seat: u32, position: u32) -> u32 {
    return seat * RECENT_TOKENS + position % RECENT_TOKENS;
}

// Where in a paged cache a position of a sequence lives, counted in tokens.
fn page_start(page_list: u32, position: u32) -> u32 {
    return batch.pages[page_list + position / PAGE_TOKENS] * PAGE_TOKENS;
}

// The same in a layer with a window, where each seat has a ring of pages. One cut to the context's length never wraps.
fn ring_page_start(page_list: u32, position: u32, window: u32) -> u32 {
    let ring_pages = (window - 1 + MAX_ROWS + PAGE_TOKENS - 1) / PAGE_TOKENS + 1;
    let seat = batch.pages[page_list - 1];
    return (seat * min(ring_pages, batch.longest_ring) + position / PAGE_TOKENS % ring_pages) * PAGE_TOKENS;
}
