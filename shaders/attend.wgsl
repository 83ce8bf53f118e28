// Causal attention over the paged cache with a running softmax, a page at a time.
//
// A workgroup serves QUERIES queries of one sequence that read the same KV head: first the heads of its group, then the
// following rows. With SPLIT, it takes only every SPLITS-th page and leaves its share for `attend_combine`.

import constants::{HEAD_QUADS, KEY_TEAMS, QUERIES, QUERY_QUADS, SCALE, SPLITS};
import package::lib::attention::{GROUP_HEADS, Softmax, first_visible, share_index};
import package::lib::cache::{Cached, cached_head, from_cached};
import package::lib::maths::{LOWEST, sum_of};
import package::lib::step::{PAGE_TOKENS, batch};

@group(0) @binding(1) var<storage> queries: array<vec4<f32>>; // [rows, QUERY_QUADS]
@group(0) @binding(2) var<storage> keys: array<Cached>;
@group(0) @binding(3) var<storage> values: array<Cached>;
@group(0) @binding(4) var<storage, read_write> output: array<vec4<f32>>; // [rows, QUERY_QUADS]
@group(0) @binding(5) var<storage, read_write> shares: array<vec4<f32>>; // [rows, HEADS, SPLITS, HEAD_QUADS]
@group(0) @binding(6) var<storage, read_write> softmaxes: array<Softmax>; // [rows, HEADS, SPLITS]

// A page takes three phases, each with its own division of labour:
//   scores    a thread has one key and a quarter of its channels
//   softmax   a thread has one key and every fourth query
//   values    a thread has one quad of channels and TEAM_KEYS keys
const THREADS = 4 * PAGE_TOKENS;
const KEY_TURNS = (HEAD_QUADS + 3) / 4;
const QUERY_TURNS = (QUERIES + 3) / 4;
const TEAM_KEYS = PAGE_TOKENS / KEY_TEAMS;

var<workgroup> sh_queries: array<array<vec4<f32>, HEAD_QUADS>, QUERIES>;
var<workgroup> sh_parts: array<array<f32, THREADS>, 4 * QUERY_TURNS>;
var<workgroup> sh_scores: array<array<f32, PAGE_TOKENS>, 4 * QUERY_TURNS>;
var<workgroup> sh_weights: array<array<f32, 4 * QUERY_TURNS>, PAGE_TOKENS>;
var<workgroup> sh_rescale: array<f32, 4 * QUERY_TURNS>;
var<workgroup> sh_mixed: array<vec4<f32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = batch.spans[group.z];
    let kv_head = group.y;
    let split = group.x % SPLITS;
    // Queries are counted through the span: GROUP_HEADS for each row.
    let first_query = group.x / SPLITS * QUERIES;
    let last_query = min(first_query + QUERIES, span.rows * GROUP_HEADS) - 1;
    let last_position = span.position + last_query / GROUP_HEADS;
    let oldest_page = first_visible(span.position + first_query / GROUP_HEADS) / PAGE_TOKENS;
    let first_page = oldest_page + (split + SPLITS - oldest_page % SPLITS) % SPLITS;
    if first_query > last_query || first_page * PAGE_TOKENS > last_position {
        return;
    }

    for (var item = thread; item < QUERIES * HEAD_QUADS; item += THREADS) {
        let query = min(first_query + item / HEAD_QUADS, last_query);
        let head = kv_head * GROUP_HEADS + query % GROUP_HEADS;
        let source = (span.first_row + query / GROUP_HEADS) * QUERY_QUADS + head * HEAD_QUADS + item % HEAD_QUADS;
        sh_queries[item / HEAD_QUADS][item % HEAD_QUADS] = queries[source] * SCALE;
    }

    let key = thread % PAGE_TOKENS;
    let value_quad = thread % HEAD_QUADS;
    let team_key = min(thread / HEAD_QUADS, KEY_TEAMS - 1) * TEAM_KEYS;
    var running: array<Softmax, QUERY_TURNS>; // `total` is of this thread's keys alone
    @unroll for (var turn = 0u; turn < QUERY_TURNS; turn++) {
        running[turn].best = LOWEST;
    }
    var mixed: array<vec4<f32>, QUERIES>;

    for (var start = first_page * PAGE_TOKENS; start <= last_position; start += SPLITS * PAGE_TOKENS) {
        // All of the page is asked for at once. Places not yet written read as the last one that is.
        let page = cached_head(span.page_list, start, kv_head);
        let last_key = last_position - start;
        var own_keys: array<Cached, KEY_TURNS>;
        @unroll for (var turn = 0u; turn < KEY_TURNS; turn++) {
            own_keys[turn] = keys[page + min(thread / 4, last_key) * HEAD_QUADS + min(4 * turn + thread % 4, HEAD_QUADS - 1)];
        }
        var own_values: array<Cached, TEAM_KEYS>;
        @unroll for (var turn = 0u; turn < TEAM_KEYS; turn++) {
            own_values[turn] = values[page + min(team_key + turn, last_key) * HEAD_QUADS + value_quad];
        }
        workgroupBarrier();

        var parts: array<f32, QUERIES>;
        @unroll for (var turn = 0u; turn < KEY_TURNS; turn++) {
            let quad = 4 * turn + thread % 4;
            if HEAD_QUADS % 4 == 0 || quad < HEAD_QUADS {
                let channels = from_cached(own_keys[turn]);
                @unroll for (var query = 0u; query < QUERIES; query++) {
                    parts[query] += dot(sh_queries[query][quad], channels);
                }
            }
        }
        @unroll for (var query = 0u; query < QUERIES; query++) {
            sh_parts[query][thread] = parts[query];
        }
        workgroupBarrier();

        @unroll for (var turn = 0u; turn < QUERY_TURNS; turn++) {
            let query = 4 * turn + thread / PAGE_TOKENS;
            let position = span.position + (first_query + query) / GROUP_HEADS;
            let visible = query < QUERIES && start + key <= position && start + key >= first_visible(position);
            let quarters = &sh_parts[query];
            let score = vec4((*quarters)[4 * key], (*quarters)[4 * key + 1], (*quarters)[4 * key + 2], (*quarters)[4 * key + 3]);
            sh_scores[query][key] = select(LOWEST, sum_of(score), visible);
        }
        workgroupBarrier();
        @unroll for (var turn = 0u; turn < QUERY_TURNS; turn++) {
            let query = 4 * turn + thread / PAGE_TOKENS;
            var best = running[turn].best;
            @unroll for (var other = 0u; other < PAGE_TOKENS; other++) {
                best = max(best, sh_scores[query][other]);
            }
            let score = sh_scores[query][key];
            let weight = select(0.0, exp2(score - best), score > LOWEST);
            let rescale = exp2(running[turn].best - best);
            running[turn] = Softmax(best, running[turn].total * rescale + weight);
            sh_weights[key][query] = weight;
            sh_rescale[query] = rescale;
        }
        workgroupBarrier();

        @unroll for (var query = 0u; query < QUERIES; query++) {
            mixed[query] *= sh_rescale[query];
        }
        @unroll for (var turn = 0u; turn < TEAM_KEYS; turn++) {
            let channels = from_cached(own_values[turn]);
            @unroll for (var query = 0u; query < QUERIES; query++) {
                mixed[query] += sh_weights[team_key + turn][query] * channels;
            }
        }
    }

    workgroupBarrier();
    @unroll for (var turn = 0u; turn < QUERY_TURNS; turn++) {
        sh_scores[4 * turn + thread / PAGE_TOKENS][key] = running[turn].total;
        sh_rescale[4 * turn + thread / PAGE_TOKENS] = running[turn].best;
    }
    @unroll for (var query = 0u; query < QUERIES; query++) {
        sh_mixed[thread] = mixed[query];
        workgroupBarrier();
        if thread < HEAD_QUADS && first_query + query <= last_query {
            let row = span.first_row + (first_query + query) / GROUP_HEADS;
            finish(query, row, kv_head * GROUP_HEADS + (first_query + query) % GROUP_HEADS, split, thread);
        }
        workgroupBarrier();
    }
}

// Adds up the teams' values and the keys' weights, for one quad of one query.
fn finish(query: u32, row: u32, head: u32, split: u32, quad: u32) {
    var mixed = vec4(0.0);
    @unroll for (var team = 0u; team < KEY_TEAMS; team++) {
        mixed += sh_mixed[team * HEAD_QUADS + quad];
    }
    var total = 0.0;
    @unroll for (var key = 0u; key < PAGE_TOKENS; key++) {
        total += sh_scores[query][key];
    }
    @if(SPLIT) {
        let share = share_index(row, head, split);
        shares[share * HEAD_QUADS + quad] = mixed;
        softmaxes[share] = Softmax(sh_rescale[query], total);
    }
    @else {
        output[row * QUERY_QUADS + head * HEAD_QUADS + quad] = mixed / total;
    }
}
