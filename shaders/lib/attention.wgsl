// What the attention kernels share: how queries and keys are numbered, the attention mask, and where results go.
//
// A row attends to the positions of its sequence. With SPARSE (sparse attention) it attends to the entries of its
// list of up to TOP_K positions instead. With SPLIT_KV (split-KV, or flash decoding) SPLITS workgroups share a query's
// keys, and each writes a partial result for `split_kv_reduce`.

import constants::{
    HEADS, HEAD_VEC4S, KV_HEADS, OUTPUT_HEAD_VEC4S, OUTPUT_VEC4S, QUERY_VEC4S, ROW_QUERIES, SPLITS, TOP_K, VALUE_VEC4S,
    WINDOW,
};
import package::lib::kv_cache::kv_offset;
import package::lib::step::{MAX_ROWS, PAGE_TOKENS, Span};

@group(0) @binding(1) var<storage> queries: array<vec4<f32>>; // [rows, QUERY_VEC4S]
@group(0) @binding(4) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_VEC4S]
@group(0) @binding(5) var<storage, read_write> partials: array<vec4<f32>>; // [rows, HEADS, SPLITS, VALUE_VEC4S]
@group(0) @binding(6) var<storage, read_write> softmax_states: array<SoftmaxState>; // [rows, HEADS, SPLITS]
@group(0) @binding(7) var<storage> selected: array<u32>; // [rows, TOP_K]: token indices into the KV cache

// Grouped-query attention: this many query heads read one KV head.
const GROUP_HEADS = HEADS / KV_HEADS;

// The running state of an online softmax. SCALE includes log2(e), so scores are exponents of two.
struct SoftmaxState {
    max_score: f32, // the highest score so far, or a score near it
    exp_sum: f32, // Σ 2^(score − max_score)
}

// Returns the first position that a query sees. The sliding WINDOW includes the query's own position.
fn first_key(position: u32) -> u32 {
    return position - min(position, WINDOW - 1);
}

// Returns the last key that a query sees. Attention is causal unless NON_CAUSAL is set; then a query sees up to its
// span's limit, and a sliding window reaches as far ahead as it reaches back.
fn last_key(span: Span, position: u32) -> u32 {
    @if(NON_CAUSAL) let last = min(span.non_causal_limit, position + min(WINDOW - 1, MAX_ROWS));
    @else let last = position;
    @if(SPARSE) return min(last, TOP_K - 1);
    @else return last;
}

// One workgroup's work: some queries of one sequence that read the same KV head, and every SPLITS-th page of their
// keys.
//
// Queries are numbered through the span, ROW_QUERIES for each row. ROW_QUERIES may exceed GROUP_HEADS, so that no tile
// mixes two rows; the spare queries then repeat the group's last head.
struct Task {
    span: Span,
    kv_head: u32,
    split: u32,
    first_query: u32,
    last_query: u32,
    first_page_start: u32, // the first key of the task's first page
    last_key: u32,
}

fn make_task(span: Span, kv_head: u32, split: u32, first_query: u32, query_count: u32) -> Task {
    let last_query = min(first_query + query_count, span.rows * ROW_QUERIES) - 1;
    let oldest_page = first_key(span.position + first_query / ROW_QUERIES) / PAGE_TOKENS;
    let first_page = oldest_page + (split + SPLITS - oldest_page % SPLITS) % SPLITS;
    let last = last_key(span, span.position + last_query / ROW_QUERIES);
    return Task(span, kv_head, split, first_query, last_query, first_page * PAGE_TOKENS, last);
}

fn is_empty(task: Task) -> bool {
    return task.first_query > task.last_query || task.first_page_start > task.last_key;
}

// Returns the row within the span and the head of the task's query number `query`, which is clamped to the last one.
fn row_and_head(task: Task, query: u32) -> vec2<u32> {
    let span_query = min(task.first_query + query, task.last_query);
    return vec2(span_query / ROW_QUERIES, task.kv_head * GROUP_HEADS + min(span_query % ROW_QUERIES, GROUP_HEADS - 1));
}

fn load_query(task: Task, query: u32, vec4_idx: u32) -> vec4<f32> {
    let row_head = row_and_head(task, query);
    return queries[(task.span.first_row + row_head.x) * QUERY_VEC4S + row_head.y * HEAD_VEC4S + vec4_idx];
}

// The attention mask. A key before the window wraps around in the subtraction, so one comparison tests both ends.
fn is_visible(task: Task, query: u32, key: u32) -> bool {
    let position = task.span.position + row_and_head(task, query).x;
    return key - first_key(position) <= last_key(task.span, position) - first_key(position);
}

// The keys from some position to the end of its page.
struct KeyRange {
    first: u32, // the offset of the first key in the cache or, with SPARSE, in `selected`
    last: u32, // the task's last key, counted from the first of this range
}

fn key_range(task: Task, start: u32) -> KeyRange {
    @if(SPARSE) return KeyRange((task.span.first_row + task.first_query / ROW_QUERIES) * TOP_K + start,
        task.last_key - start);
    @else return KeyRange(kv_offset(task.span.block_table, start, task.kv_head), task.last_key - start);
}

// Returns the offset in the cache, in vec4s, of one key of a range. Later keys may not have been written yet, so `key`
// is clamped to the task's last one.
fn key_offset(keys_in_page: KeyRange, key: u32) -> u32 {
    @if(SPARSE) return selected[keys_in_page.first + min(key, keys_in_page.last)] * HEAD_VEC4S;
    @else return keys_in_page.first + min(key, keys_in_page.last) * HEAD_VEC4S;
}

// Returns the index of a partial result. Split `s` covers the pages whose number is `s` modulo SPLITS.
fn partial_index(row: u32, head: u32, split: u32) -> u32 {
    return (row * HEADS + head) * SPLITS + split;
}

// Writes one vec4 of a query's weighted sum of values: as a partial result with SPLIT_KV, and otherwise normalised.
fn write_output(task: Task, query: u32, vec4_idx: u32, acc: vec4<f32>, softmax: SoftmaxState) {
    let row_head = row_and_head(task, query);
    let row = task.span.first_row + row_head.x;
    if task.first_query + query <= task.last_query {
        @if(SPLIT_KV) {
            partials[partial_index(row, row_head.y, task.split) * VALUE_VEC4S + vec4_idx] = acc;
            if vec4_idx == 0 {
                softmax_states[partial_index(row, row_head.y, task.split)] = softmax;
            }
        }
        @else {
            output[row * OUTPUT_VEC4S + row_head.y * OUTPUT_HEAD_VEC4S + vec4_idx] = acc / softmax.exp_sum;
        }
    }
}
