// `attend` for prompts, on cooperative matrices. A workgroup serves TEAMS × SIDE queries of one sequence that read the
// same KV head; each subgroup keeps its SIDE queries and their sums of values as fragments.
//
// Fragments can be rescaled only through memory. So a query's weights are taken relative to a score that was once its
// best, and only when some score passes that by HEADROOM does the workgroup stop to rescale.

import constants::{HEAD_QUADS, QUERY_QUADS, SCALE, THREADS};
import package::lib::attention::{GROUP_HEADS, first_visible};
import package::lib::cache::cached_head;
import package::lib::fragments::{CELL, Cell, Left, QUAD_CELLS, Right, SIDE, Sums, cell_of};
import package::lib::maths::LOWEST;
import package::lib::step::{PAGE_TOKENS, Span, batch};

enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);

@group(0) @binding(1) var<storage> queries: array<vec4<f32>>; // [rows, QUERY_QUADS]
@group(0) @binding(2) var<storage> keys: array<vec4<f16>>;
@group(0) @binding(3) var<storage> values: array<vec4<f16>>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>; // [rows, 4 * QUERY_QUADS]

const TEAMS = 4u;
const QUERIES = TEAMS * SIDE;
const HEAD_FRAGMENTS = 4 * HEAD_QUADS / SIDE;
const PAGE_FRAGMENTS = PAGE_TOKENS / SIDE;
const THREAD_QUADS = (PAGE_TOKENS * HEAD_QUADS + THREADS - 1) / THREADS;
// In the softmax, LANES threads share a query.
const LANES = THREADS / QUERIES;
const HEAD_PITCH = (4 * HEAD_QUADS + 8) / CELL;
const SCORE_PITCH = QUERIES + 4;
const WEIGHT_PITCH = QUERIES + 8;
const HEADROOM = 8.0;

var<workgroup> sh_heads: array<Cell, 2 * PAGE_TOKENS * HEAD_PITCH>; // the queries at first; then keys, values
var<workgroup> sh_scores: array<f32, PAGE_TOKENS * SCORE_PITCH>; // [key, query]; also [channel, query]
var<workgroup> sh_weights: array<f16, PAGE_TOKENS * WEIGHT_PITCH>; // [key, query]
var<workgroup> sh_totals: array<f32, THREADS>;
var<workgroup> sh_rescaled_at: array<atomic<u32>, 4>; // only the first is used

var<private> next_keys: array<vec4<f16>, THREAD_QUADS>;
var<private> next_values: array<vec4<f16>, THREAD_QUADS>;

// Places not yet written read as the last one that is.
fn fetch(page: u32, last_key: u32, thread: u32) {
    @unroll for (var turn = 0u; turn < THREAD_QUADS; turn++) {
        let item = turn * THREADS + thread;
        let source = page + min(item / HEAD_QUADS, min(last_key, PAGE_TOKENS - 1)) * HEAD_QUADS + item % HEAD_QUADS;
        next_keys[turn] = keys[source];
        next_values[turn] = values[source];
    }
}

fn stage(head: u32, quad: u32, channels: vec4<f16>) {
    @unroll for (var cell = 0u; cell < QUAD_CELLS; cell++) {
        sh_heads[head * HEAD_PITCH + quad * QUAD_CELLS + cell] = cell_of(channels, cell);
    }
}

// The first quad of a query's head, in `queries` and in `output`. Queries are counted through the span.
fn head_start(span: Span, kv_head: u32, query: u32) -> u32 {
    return (span.first_row + query / GROUP_HEADS) * QUERY_QUADS + (kv_head * GROUP_HEADS + query % GROUP_HEADS) * HEAD_QUADS;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let span = batch.spans[group.z];
    let kv_head = group.x;
    // The last queries have the most to do, so they start first.
    let first_query = (groups.y - 1 - group.y) * QUERIES;
    let last_query = min(first_query + QUERIES, span.rows * GROUP_HEADS) - 1;
    if first_query > last_query {
        return;
    }
    let last_position = span.position + last_query / GROUP_HEADS;
    let first_start = first_visible(span.position + first_query / GROUP_HEADS) / PAGE_TOKENS * PAGE_TOKENS;
    let team_query = subgroup % TEAMS * SIDE;
    fetch(cached_head(span.page_list, first_start, kv_head), last_position - first_start, thread);

    for (var item = thread; item < QUERIES * HEAD_QUADS; item += THREADS) {
        let source = head_start(span, kv_head, min(first_query + item / HEAD_QUADS, last_query)) + item % HEAD_QUADS;
        stage(item / HEAD_QUADS, item % HEAD_QUADS, vec4<f16>(clamp(queries[source] * SCALE, vec4(-65504.0), vec4(65504.0))));
    }
    atomicStore(&sh_rescaled_at[0], 0u);
    workgroupBarrier();
    var own_queries: array<Left, HEAD_FRAGMENTS>;
    @unroll for (var part = 0u; part < HEAD_FRAGMENTS; part++) {
        own_queries[part] = coopLoadT<Left>(&sh_heads[team_query * HEAD_PITCH + part * SIDE / CELL], HEAD_PITCH);
    }

    let query = thread % QUERIES;
    let lane = thread / QUERIES;
    let position = span.position + min(first_query + query, last_query) / GROUP_HEADS;
    var reference = LOWEST;
    var total = 0.0; // of this thread's keys alone
    var mixed: array<Sums, HEAD_FRAGMENTS>;

    for (var start = first_start; start <= last_position; start += PAGE_TOKENS) {
        workgroupBarrier();
        @unroll for (var turn = 0u; turn < THREAD_QUADS; turn++) {
            let item = turn * THREADS + thread;
            if item < PAGE_TOKENS * HEAD_QUADS {
                stage(item / HEAD_QUADS, item % HEAD_QUADS, next_keys[turn]);
                stage(PAGE_TOKENS + item / HEAD_QUADS, item % HEAD_QUADS, next_values[turn]);
            }
        }
        workgroupBarrier();
        let next_start = min(start + PAGE_TOKENS, last_position / PAGE_TOKENS * PAGE_TOKENS);
        fetch(cached_head(span.page_list, next_start, kv_head), last_position - next_start, thread);

        @unroll for (var across = 0u; across < PAGE_FRAGMENTS; across++) {
            var scores = Sums();
            @unroll for (var part = 0u; part < HEAD_FRAGMENTS; part++) {
                let page_keys = coopLoad<Right>(&sh_heads[across * SIDE * HEAD_PITCH + part * SIDE / CELL], HEAD_PITCH);
                scores = coopMultiplyAdd(own_queries[part], page_keys, scores);
            }
            coopStore(scores, &sh_scores[across * SIDE * SCORE_PITCH + team_query], SCORE_PITCH);
        }
        workgroupBarrier();

        // The keys that the query sees are those whose distance from `oldest` is at most `reach`.
        let oldest = first_visible(position) - start;
        let reach = position - first_visible(position);
        var best = LOWEST;
        @unroll for (var key = 0u; key < PAGE_TOKENS; key++) {
            best = max(best, select(LOWEST, sh_scores[key * SCORE_PITCH + query], key - oldest <= reach));
        }
        var rescale = 1.0;
        if best > reference + HEADROOM {
            if reference > LOWEST {
                atomicStore(&sh_rescaled_at[0], start);
                rescale = exp2(reference - best);
            }
            reference = best;
        }
        total *= rescale;
        @unroll for (var turn = 0u; turn < PAGE_TOKENS / LANES; turn++) {
            let key = turn * LANES + lane;
            let weight = select(0.0, exp2(sh_scores[key * SCORE_PITCH + query] - reference), key - oldest <= reach);
            sh_weights[key * WEIGHT_PITCH + query] = f16(weight);
            total += weight;
        }
        workgroupBarrier();

        if start > 0 && atomicLoad(&sh_rescaled_at[0]) == start {
            @unroll for (var part = 0u; part < HEAD_FRAGMENTS; part++) {
                coopStore(mixed[part], &sh_scores[team_query], SCORE_PITCH);
                workgroupBarrier();
                for (var channel = lane; channel < SIDE; channel += LANES) {
                    sh_scores[channel * SCORE_PITCH + query] *= rescale;
                }
                workgroupBarrier();
                mixed[part] = coopLoad<Sums>(&sh_scores[team_query], SCORE_PITCH);
                workgroupBarrier();
            }
        }
        @unroll for (var across = 0u; across < PAGE_FRAGMENTS; across++) {
            let weights = coopLoad<Left>(&sh_weights[across * SIDE * WEIGHT_PITCH + team_query], WEIGHT_PITCH);
            @unroll for (var part = 0u; part < HEAD_FRAGMENTS; part++) {
                let source = (PAGE_TOKENS + across * SIDE) * HEAD_PITCH + part * SIDE / CELL;
                mixed[part] = coopMultiplyAdd(weights, coopLoadT<Right>(&sh_heads[source], HEAD_PITCH), mixed[part]);
            }
        }
    }

    sh_totals[thread] = total;
    @unroll for (var part = 0u; part < HEAD_FRAGMENTS; part++) {
        workgroupBarrier();
        coopStore(mixed[part], &sh_scores[team_query], SCORE_PITCH);
        workgroupBarrier();
        for (var item = thread; item < QUERIES * SIDE; item += THREADS) {
            if first_query + item / SIDE <= last_query {
                let place = 4 * head_start(span, kv_head, first_query + item / SIDE) + part * SIDE + item % SIDE;
                output[place] = sh_scores[item % SIDE * SCORE_PITCH + item / SIDE] / whole_total(item / SIDE);
            }
        }
    }
}

fn whole_total(query: u32) -> f32 {
    var total = 0.0;
    @unroll for (var lane = 0u; lane < LANES; lane++) {
        total += sh_totals[lane * QUERIES + query];
    }
    return total;
}
