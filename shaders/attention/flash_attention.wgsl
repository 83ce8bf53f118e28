// Causal attention with a running softmax, for QUERIES queries and a page of keys at a time.

import constants::{HEAD_QUADS, KEY_TEAMS, QUERIES, SCALE, SPLITS, VALUE_QUADS};
import package::lib::attention::{Softmax, Task, deliver, is_empty, key_start, keys_from, query_quad, sees, task_of};
import package::lib::grid::unfold_group;
import package::lib::kv_cache::{Cached, from_cached};
import package::lib::prefetch::together;
import package::lib::math::LOWEST;
import package::lib::step::{PAGE_TOKENS, batch};

@group(0) @binding(2) var<storage> keys: array<Cached>;
@group(0) @binding(3) var<storage> values: array<Cached>; // laid out as the keys; the first VALUE_QUADS count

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

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = unfold_group(folded);
    let task = task_of(batch.spans[group.z], group.x / SPLITS, group.x % SPLITS, group.y * QUERIES, QUERIES);
    if is_empty(task) {
        return;
    }
    @unroll for (var turn = 0u; turn < (QUERIES * HEAD_QUADS + THREADS - 1) / THREADS; turn++) {
        let item = min(turn * THREADS + thread, QUERIES * HEAD_QUADS - 1);
        sh_queries[item / HEAD_QUADS][item % HEAD_QUADS] = query_quad(task, item / HEAD_QUADS, item % HEAD_QUADS) * SCALE;
    }

    let key = thread % PAGE_TOKENS;
    let team_key = min(thread / VALUE_QUADS, KEY_TEAMS - 1) * TEAM_KEYS;
    var running: array<Softmax, QUERY_TURNS>; // `total` is of this thread's keys alone
    @unroll for (var turn = 0u; turn < QUERY_TURNS; turn++) {
        running[turn].reference = LOWEST;
    }
    var mixed: array<vec4<f32>, QUERIES>;

    for (var start = task.first_start; start <= task.last_key; start += SPLITS * PAGE_TOKENS) {
        var own_keys: array<Cached, KEY_TURNS>;
        var own_values: array<Cached, TEAM_KEYS>;
        if together((start - task.first_start) / PAGE_TOKENS, arrayLength(&keys)) {
            let page = keys_from(task, start);
            @unroll for (var turn = 0u; turn < KEY_TURNS; turn++) {
                own_keys[turn] = keys[key_start(page, thread / 4) + min(4 * turn + thread % 4, HEAD_QUADS - 1)];
            }
            @unroll for (var turn = 0u; turn < TEAM_KEYS; turn++) {
                own_values[turn] = values[key_start(page, team_key + turn) + thread % VALUE_QUADS];
            }
        }
        workgroupBarrier();

        // Chromium on SwiftShader zeroes a bare `var` only in a loop's first round.
        var parts = array<f32, QUERIES>();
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
            var score = 0.0;
            @unroll for (var quarter = 0u; quarter < 4; quarter++) {
                score += sh_parts[query][4 * key + quarter];
            }
            sh_scores[query][key] = select(LOWEST, score, query < QUERIES && sees(task, query, start + key));
        }
        workgroupBarrier();
        @unroll for (var turn = 0u; turn < QUERY_TURNS; turn++) {
            let query = 4 * turn + thread / PAGE_TOKENS;
            var best = running[turn].reference;
            @unroll for (var other = 0u; other < PAGE_TOKENS; other++) {
                best = max(best, sh_scores[query][other]);
            }
            let score = sh_scores[query][key];
            let weight = select(0.0, exp2(score - best), score > LOWEST);
            let rescale = exp2(running[turn].reference - best);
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
        sh_rescale[4 * turn + thread / PAGE_TOKENS] = running[turn].reference;
    }
    // The queries have served, so the teams add up their values in that memory.
    for (var team = 0u; team < KEY_TEAMS; team++) {
        if thread / VALUE_QUADS == team {
            @unroll for (var query = 0u; query < QUERIES; query++) {
                let sum = &sh_queries[query][thread % VALUE_QUADS];
                *sum = select(*sum, vec4(0.0), team == 0) + mixed[query];
            }
        }
        workgroupBarrier();
    }
    for (var item = thread; item < QUERIES * VALUE_QUADS; item += THREADS) {
        finish(task, item / VALUE_QUADS, item % VALUE_QUADS);
    }
}

fn finish(task: Task, query: u32, quad: u32) {
    var total = 0.0;
    @unroll for (var key = 0u; key < PAGE_TOKENS; key++) {
        total += sh_scores[query][key];
    }
    deliver(task, query, quad, sh_queries[query][quad], Softmax(sh_rescale[query], total));
}
