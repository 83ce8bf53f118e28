// What the attention kernels share: how queries and keys are numbered, the attention mask, and where results go.
//
// A row attends to the positions of its sequence. With SPARSE (sparse attention) it attends to the entries of its
// list of up to TOP_K positions instead.
//
// A dispatch takes the step's decode spans with DECODE_SPANS, its prefill spans with PREFILL_SPANS, and otherwise all
// rows. The grid's y axis has the tiles of their queries, and the x axis has the KV heads. If the x axis is a multiple of
// that, so many workgroups share a query's keys (split-KV, or flash decoding), and each writes a partial result for
// `split_kv_reduce`. With ALWAYS_REDUCED they do so even if there is one split.
//
// With SINKS, each head has one more key, which has no value. Whoever normalises a result counts it, and so only once.
//
// With F16, the output is written in f16 for a GEMM, with no scale. It is a weighted mean of f16 values, so it fits.

import constants::{
    HEADS, HEAD_VEC4S, KV_HEADS, KV_PITCH, OUTPUT_HEAD_VEC4S, OUTPUT_VEC4S, QUERY_VEC4S, ROW_QUERIES, TOP_K, VALUE_VEC4S,
    WINDOW,
};
import package::lib::kv_cache::kv_offset;
import package::lib::math::pack_f16;
import package::lib::prefetch::opaque_true;
import package::lib::quantize::quantized_offset;
import package::lib::step::{MAX_ROWS, PAGE_TOKENS, batch};

@group(0) @binding(1) var<storage> queries: array<vec4<f32>>; // [rows, QUERY_VEC4S]
@group(0) @binding(4) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_VEC4S]
@group(0) @binding(9) var<storage, read_write> f16_values: array<vec2<u32>>; // the same, each vec4 in the order `xzyw`
// [rows of the dispatch, HEADS, splits, VALUE_VEC4S]
@group(0) @binding(5) var<storage, read_write> partials: array<vec4<f32>>;
@group(0) @binding(6) var<storage, read_write> partial_softmaxes: PartialSoftmaxes;
@group(0) @binding(7) var<storage> selected: array<u32>; // [rows, TOP_K]: token indices into the KV cache
@group(0) @binding(8) var<storage> sinks: array<f32>; // [HEADS]: scores, as exponents of e

// Grouped-query attention: this many query heads read one KV head.
const GROUP_HEADS = HEADS / KV_HEADS;

// The running state of an online softmax. SCALE includes log2(e), so scores are exponents of two.
struct SoftmaxState {
    max_score: f32, // the highest score so far, or a score near it
    exp_sum: f32, // Σ 2^(score − max_score)
}

struct PartialSoftmaxes {
    splits: u32,
    states: array<SoftmaxState>, // [rows of the dispatch, HEADS, splits]
}

// Consecutive rows of one sequence: a prefill span, or one row of a decode span.
struct Rows {
    first: u32, // the first row's index in the step
    first_in_dispatch: u32, // its index among the rows that the dispatch takes
    count: u32,
    position: u32,
    block_table: u32,
    span: u32,
}

// Returns one of the rows that the dispatch takes.
fn single_row(index: u32) -> Rows {
    @if(DECODE_SPANS) let number = batch.sorted_rows[index];
    @elif(PREFILL_SPANS) let number = batch.sorted_rows[batch.decode_row_count + index];
    @else let number = index;
    let row = batch.rows[number];
    return Rows(number, index, 1, row.position, row.block_table, row.span);
}

// Returns the first position that a query sees. The sliding WINDOW includes the query's own position.
fn first_key(position: u32) -> u32 {
    return position - min(position, WINDOW - 1);
}

// Returns the last key that a query sees. Attention is causal unless NON_CAUSAL is set; then a query sees up to its
// span's limit, and a sliding window reaches as far ahead as it reaches back.
fn last_key(rows: Rows, position: u32) -> u32 {
    @if(NON_CAUSAL) let last = min(batch.spans[rows.span].non_causal_limit, position + min(WINDOW - 1, 1u << 30));
    @else let last = position;
    @if(SPARSE) return min(last, TOP_K - 1);
    @else return last;
}

// One workgroup's work: some queries of one sequence that read the same KV head, and one in every `splits` pages of
// their keys.
//
// Queries are numbered through the rows, ROW_QUERIES for each. ROW_QUERIES may exceed GROUP_HEADS, so that no tile
// mixes two rows; the spare queries then repeat the group's last head.
struct Task {
    rows: Rows,
    kv_head: u32,
    split: u32,
    splits: u32,
    first_query: u32,
    last_query: u32,
    first_page_start: u32, // the first key of the task's first page
    last_key: u32,
}

// Returns the first tile of a prefill span, given its index in the step's sorted spans. Each span has at least the
// tiles that it needs, and at most one more, whatever the lengths of the others are.
fn first_tile_of(sorted_span: u32, tile_queries: u32) -> u32 {
    let rows_before = batch.sorted_spans[sorted_span].first_sorted_row - batch.decode_row_count;
    return rows_before * ROW_QUERIES / tile_queries + sorted_span - batch.decode_span_count;
}

// Returns the task of the workgroup at `group`, in a grid that is `grid_width` long on the x axis.
fn make_task(group: vec3<u32>, grid_width: u32, tile_queries: u32) -> Task {
    @if(PREFILL_SPANS) {
        // A binary search finds the tile's span.
        var low = batch.decode_span_count;
        var high = batch.span_count;
        while high - low > 1 {
            let middle = (low + high) / 2;
            let is_reached = first_tile_of(middle, tile_queries) <= group.y;
            low = select(low, middle, is_reached);
            high = select(middle, high, is_reached);
        }
        let sorted = batch.sorted_spans[low];
        let span = batch.spans[sorted.span];
        let first_in_dispatch = sorted.first_sorted_row - batch.decode_row_count;
        let rows = Rows(span.first_row, first_in_dispatch, span.rows, span.position, span.block_table, sorted.span);
        return task_of(rows, group.x, grid_width, group.y - first_tile_of(low, tile_queries), tile_queries);
    }
    @else {
        let row_tiles = ROW_QUERIES / tile_queries;
        // A folded grid may reach past the last row. There the task starts after a row's last tile, and so is empty.
        let tile = select(row_tiles, group.y % row_tiles, group.y / row_tiles < batch.decode_row_count);
        return task_of(single_row(group.y / row_tiles), group.x, grid_width, tile, tile_queries);
    }
}

fn task_of(rows: Rows, head_and_split: u32, grid_width: u32, tile: u32, tile_queries: u32) -> Task {
    let splits = grid_width / KV_HEADS;
    let split = head_and_split % splits;
    let first_query = tile * tile_queries;
    let last_query = min(first_query + tile_queries, rows.count * ROW_QUERIES) - 1;
    let oldest_page = first_key(rows.position + first_query / ROW_QUERIES) / PAGE_TOKENS;
    let first_page = oldest_page + (split + splits - oldest_page % splits) % splits;
    let last = last_key(rows, rows.position + last_query / ROW_QUERIES);
    return Task(rows, head_and_split / splits, split, splits, first_query, last_query, first_page * PAGE_TOKENS, last);
}

fn is_empty(task: Task) -> bool {
    // Using the block table's offset here makes a driver load it along with the position, and not after this branch.
    let has_block_table = opaque_true(task.rows.block_table, arrayLength(&batch.block_tables) + 1);
    return (task.first_query > task.last_query) | (task.first_page_start > task.last_key) | !has_block_table;
}

// Returns the row within the task's rows and the head of its query number `query`, which is clamped to the last one.
fn row_and_head(task: Task, query: u32) -> vec2<u32> {
    let number = min(task.first_query + query, task.last_query);
    return vec2(number / ROW_QUERIES, task.kv_head * GROUP_HEADS + min(number % ROW_QUERIES, GROUP_HEADS - 1));
}

fn query_offset(task: Task, query: u32) -> u32 {
    let row_head = row_and_head(task, query);
    return (task.rows.first + row_head.x) * QUERY_VEC4S + row_head.y * HEAD_VEC4S;
}

fn load_query(task: Task, query: u32, vec4_idx: u32) -> vec4<f32> {
    return queries[query_offset(task, query) + vec4_idx];
}

// Returns the first key that a query sees, and how many more it sees.
fn visible_keys(task: Task, query: u32) -> vec2<u32> {
    let position = task.rows.position + row_and_head(task, query).x;
    return vec2(first_key(position), last_key(task.rows, position) - first_key(position));
}

// The attention mask. A key before the window wraps around in the subtraction, so one comparison tests both ends.
fn is_visible(task: Task, query: u32, key: u32) -> bool {
    let visible = visible_keys(task, query);
    return key - visible.x <= visible.y;
}

// The keys from some position to the end of its page.
struct KeyRange {
    first: u32, // the offset of the first key in the cache or, with SPARSE, in `selected`
    last: u32, // the task's last key, counted from the first of this range
}

fn key_range(task: Task, start: u32) -> KeyRange {
    @if(SPARSE) return KeyRange((task.rows.first + task.first_query / ROW_QUERIES) * TOP_K + start,
        task.last_key - start);
    @else return KeyRange(kv_offset(task.rows.block_table, start, task.kv_head), task.last_key - start);
}

// Returns the offset in the cache, in elements, of one key of a range. Later keys may not have been written yet, so
// `key` is clamped to the task's last one.
fn key_offset(keys_in_page: KeyRange, key: u32) -> u32 {
    @if(SPARSE) return selected[keys_in_page.first + min(key, keys_in_page.last)] * KV_PITCH;
    @else return keys_in_page.first + min(key, keys_in_page.last) * KV_PITCH;
}

// Returns the index of a partial result. Split `s` covers the pages whose number is `s` modulo `splits`.
fn partial_index(row_in_dispatch: u32, head: u32, split: u32, splits: u32) -> u32 {
    return (row_in_dispatch * HEADS + head) * splits + split;
}

// Returns the softmax's denominator, from the state after all of a head's keys.
fn denominator(softmax: SoftmaxState, head: u32) -> f32 {
    // The bound keeps the sum finite where the sink takes all the weight.
    @if(SINKS) return softmax.exp_sum + exp2(min(sinks[head] * 1.4426950408889634 - softmax.max_score, 100.0));
    @else return softmax.exp_sum;
}

fn store_output(row: u32, row_vec4: u32, values: vec4<f32>) {
    @if(F16) f16_values[quantized_offset(row, row_vec4, OUTPUT_VEC4S)] = pack_f16(values.xzyw);
    @else output[row * OUTPUT_VEC4S + row_vec4] = values;
}

// Writes one vec4 of a query's weighted sum of values: as a partial result, or else normalised.
fn write_output(task: Task, query: u32, vec4_idx: u32, acc: vec4<f32>, softmax: SoftmaxState) {
    let row_head = row_and_head(task, query);
    @if(ALWAYS_REDUCED) let is_partial = true;
    @else let is_partial = task.splits > 1;
    if task.first_query + query > task.last_query {
        return;
    }
    if is_partial {
        let partial = partial_index(task.rows.first_in_dispatch + row_head.x, row_head.y, task.split, task.splits);
        partials[partial * VALUE_VEC4S + vec4_idx] = acc;
        if vec4_idx == 0 {
            partial_softmaxes.states[partial] = softmax;
        }
    } else {
        let row = task.rows.first + row_head.x;
        store_output(row, row_head.y * OUTPUT_HEAD_VEC4S + vec4_idx, acc / denominator(softmax, row_head.y));
    }
}

// Tells `split_kv_reduce` the number of splits, which the host chose through the grid.
fn publish_splits(task: Task, group: vec3<u32>, thread: u32) {
    if group.x == 0 && group.y == 0 && thread == 0 {
        partial_softmaxes.splits = task.splits;
    }
}
