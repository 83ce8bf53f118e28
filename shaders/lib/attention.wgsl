// What the attention kernels agree on: how queries and keys are numbered, and where results go.
//
// A row's keys are the positions of its sequence or, with SELECTED, the entries of its list of up to TOP_K of them.

import constants::{
    HEAD_QUADS, HEADS, KV_HEADS, OUTPUT_HEAD_QUADS, OUTPUT_QUADS, QUERY_QUADS, ROW_QUERIES, SPLITS, TOP_K, VALUE_QUADS, WINDOW,
};
import package::lib::kv_cache::cached_head;
import package::lib::step::{MAX_ROWS, PAGE_TOKENS, Span};

@group(0) @binding(1) var<storage> queries: array<vec4<f32>>; // [rows, QUERY_QUADS]
@group(0) @binding(4) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_QUADS]
@group(0) @binding(5) var<storage, read_write> shares: array<vec4<f32>>; // [rows, HEADS, SPLITS, VALUE_QUADS]
@group(0) @binding(6) var<storage, read_write> softmaxes: array<Softmax>; // [rows, HEADS, SPLITS]
@group(0) @binding(7) var<storage> selected: array<u32>; // [rows, TOP_K]: places in the cache, in tokens

const GROUP_HEADS = HEADS / KV_HEADS;

// Scores are in powers of two.
struct Softmax {
    reference: f32, // the best score, or one near it
    total: f32, // the sum of 2^(score − reference)
}

// WINDOW counts the query's own position.
fn first_key(position: u32) -> u32 {
    return position - min(position, WINDOW - 1);
}

// Without a HORIZON attention is causal. A window reaches as far ahead as back.
fn last_key(span: Span, position: u32) -> u32 {
    @if(HORIZON) let last = min(span.horizon, position + min(WINDOW - 1, MAX_ROWS));
    @else let last = position;
    @if(SELECTED) return min(last, TOP_K - 1);
    @else return last;
}

// A workgroup's work: some queries of one sequence that read the same KV head, and every SPLITS-th page of their keys.
//
// Queries are counted through the span, ROW_QUERIES for each row. If that is more than the group has heads, to keep
// rows apart, the spare ones repeat its last head.
struct Task {
    span: Span,
    kv_head: u32,
    split: u32,
    first_query: u32,
    last_query: u32,
    first_start: u32, // the first key of the first page
    last_key: u32,
}

fn task_of(span: Span, kv_head: u32, split: u32, first_query: u32, query_count: u32) -> Task {
    let last_query = min(first_query + query_count, span.rows * ROW_QUERIES) - 1;
    let oldest_page = first_key(span.position + first_query / ROW_QUERIES) / PAGE_TOKENS;
    let first_page = oldest_page + (split + SPLITS - oldest_page % SPLITS) % SPLITS;
    let last = last_key(span, span.position + last_query / ROW_QUERIES);
    return Task(span, kv_head, split, first_query, last_query, first_page * PAGE_TOKENS, last);
}

fn is_empty(task: Task) -> bool {
    return task.first_query > task.last_query || task.first_start > task.last_key;
}

// The row within the span, and the head, of the task's query number `query`. Those past the last stand for that one.
fn row_and_head(task: Task, query: u32) -> vec2<u32> {
    let counted = min(task.first_query + query, task.last_query);
    return vec2(counted / ROW_QUERIES, task.kv_head * GROUP_HEADS + min(counted % ROW_QUERIES, GROUP_HEADS - 1));
}

fn query_quad(task: Task, query: u32, quad: u32) -> vec4<f32> {
    let at = row_and_head(task, query);
    return queries[(task.span.first_row + at.x) * QUERY_QUADS + at.y * HEAD_QUADS + quad];
}

fn sees(task: Task, query: u32, key: u32) -> bool {
    let position = task.span.position + row_and_head(task, query).x;
    return key - first_key(position) <= last_key(task.span, position) - first_key(position);
}

// Keys from `start` to the end of its page.
struct Keys {
    first: u32,
    last: u32,
}

fn keys_from(task: Task, start: u32) -> Keys {
    @if(SELECTED) return Keys((task.span.first_row + task.first_query / ROW_QUERIES) * TOP_K + start, task.last_key - start);
    @else return Keys(cached_head(task.span.page_list, start, task.kv_head), task.last_key - start);
}

// The first quad of one of them, in the cache. Places not yet written read as the last one that is.
fn key_start(run: Keys, key: u32) -> u32 {
    @if(SELECTED) return selected[run.first + min(key, run.last)] * HEAD_QUADS;
    @else return run.first + min(key, run.last) * HEAD_QUADS;
}

// Split `s` has the pages whose number is `s` modulo SPLITS.
fn share_index(row: u32, head: u32, split: u32) -> u32 {
    return (row * HEADS + head) * SPLITS + split;
}

// Takes one quad of a query's weighted sum of values.
fn deliver(task: Task, query: u32, quad: u32, mixed: vec4<f32>, softmax: Softmax) {
    let at = row_and_head(task, query);
    let row = task.span.first_row + at.x;
    if task.first_query + query <= task.last_query {
        @if(SPLIT) {
            shares[share_index(row, at.y, task.split) * VALUE_QUADS + quad] = mixed;
            if quad == 0 {
                softmaxes[share_index(row, at.y, task.split)] = softmax;
            }
        }
        @else {
            output[row * OUTPUT_QUADS + at.y * OUTPUT_HEAD_QUADS + quad] = mixed / softmax.total;
        }
    }
}
