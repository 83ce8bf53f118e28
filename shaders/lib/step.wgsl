// What changes from one step to the next. `kernels/step.rs` has the same structs, and says what the fields mean.

const PAGE_TOKENS = 32u;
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
}

struct Draw {
    output: u32,
    seat: u32,
    position: u32,
    seed_low: u32,
    seed_high: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
}

struct Step {
    rows: array<Row, 512>,
    spans: array<Span, 128>,
    outputs: array<u32, 512>,
    draws: array<Draw, 128>,
    row_count: u32,
    pages: array<u32>,
}

@group(0) @binding(0) var<storage> batch: Step;

// Where in a paged cache a position of a sequence lives, counted in tokens.
fn page_start(page_list: u32, position: u32) -> u32 {
    return batch.pages[page_list + position / PAGE_TOKENS] * PAGE_TOKENS;
}
