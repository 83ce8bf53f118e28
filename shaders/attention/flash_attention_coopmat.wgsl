// `attend` on cooperative matrices, KEYS keys at a time. Each subgroup keeps SIDE queries and their sums of values as
// fragments. A head too wide for that is shared by CHANNEL_TEAMS subgroups, whose parts of a score are then added.
//
// Fragments can be rescaled only through memory. So a query's weights are taken relative to a score that was once its
// best, and only when some score passes that by HEADROOM does the workgroup stop to rescale.

import constants::{CHANNEL_TEAMS, HEAD_QUADS, KEYS, QUERY_TEAMS, SCALE, SPLITS, THREADS, VALUE_QUADS};
import package::lib::attention::{Softmax, Task, deliver, is_empty, key_start, keys_from, queries, query_quad, sees, task_of};
import package::lib::coopmat::{CELL, Cell, Left, Octet, QUAD_CELLS, Right, SIDE, Sums, cell_of, quad_of};
import package::lib::grid::unfold_group;
import package::lib::prefetch::together;
import package::lib::math::LOWEST;
import package::lib::step::{PAGE_TOKENS, batch};

enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);

@group(0) @binding(2) var<storage> keys: array<Octet>;
@group(0) @binding(3) var<storage> values: array<Octet>;

const QUERIES = QUERY_TEAMS * SIDE;
// The fragments of a query, and of its sum of values, that one subgroup has.
const KEY_PARTS = 4 * HEAD_QUADS / SIDE / CHANNEL_TEAMS;
const VALUE_PARTS = 4 * VALUE_QUADS / SIDE / CHANNEL_TEAMS;
const OCTETS = KEYS * HEAD_QUADS / 2;
const THREAD_OCTETS = (OCTETS + THREADS - 1) / THREADS;
// In the softmax, LANES threads share a query.
const LANES = THREADS / QUERIES;
const LANE_KEYS = (KEYS + LANES - 1) / LANES;
const HEAD_PITCH = (4 * HEAD_QUADS + 8) / CELL;
const SCORE_PITCH = QUERIES + 4;
const WEIGHT_PITCH = QUERIES + 8;
const HEADROOM = 8.0;
@if(VALUES_IN_KEYS) const FIRST_VALUE = 0u;
@if(!VALUES_IN_KEYS) const FIRST_VALUE = KEYS;
const STAGED = FIRST_VALUE + KEYS;
// So many quads of queries are asked for at once.
const BUNDLE = 2 * THREAD_OCTETS;

var<workgroup> sh_heads: array<Cell, STAGED * HEAD_PITCH>; // the queries at first; then keys and values
var<workgroup> sh_scores: array<f32, CHANNEL_TEAMS * KEYS * SCORE_PITCH>; // [team, key or channel, query]
var<workgroup> sh_weights: array<f16, KEYS * WEIGHT_PITCH>; // [key, query]
var<workgroup> sh_totals: array<f32, THREADS>;
var<workgroup> sh_rescaled_at: array<atomic<u32>, 4>; // only the first is used

var<private> next_keys: array<Octet, THREAD_OCTETS>;
var<private> next_values: array<Octet, THREAD_OCTETS>;

fn fetch(task: Task, start: u32, thread: u32) {
    let run = keys_from(task, start);
    @unroll for (var turn = 0u; turn < THREAD_OCTETS; turn++) {
        let item = 2 * min(turn * THREADS + thread, OCTETS - 1);
        let source = (key_start(run, item / HEAD_QUADS) + item % HEAD_QUADS) / 2;
        next_keys[turn] = keys[source];
        @if(!VALUES_IN_KEYS) next_values[turn] = values[source];
    }
}

// `item` counts quads through the staged heads.
fn stage(item: u32, channels: vec4<f16>) {
    @unroll for (var cell = 0u; cell < QUAD_CELLS; cell++) {
        sh_heads[item / HEAD_QUADS * HEAD_PITCH + item % HEAD_QUADS * QUAD_CELLS + cell] = cell_of(channels, cell);
    }
}

fn stage_queries(task: Task, first: u32, thread: u32) {
    const ITEMS = min(STAGED, QUERIES) * HEAD_QUADS;
    for (var first_item = thread; first_item < ITEMS; first_item += BUNDLE * THREADS) {
        var bundle: array<vec4<f32>, BUNDLE>;
        if together(first_item / HEAD_QUADS, arrayLength(&queries)) {
            @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
                let item = min(first_item + turn * THREADS, ITEMS - 1);
                bundle[turn] = query_quad(task, first + item / HEAD_QUADS, item % HEAD_QUADS);
            }
        }
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            let channels = clamp(bundle[turn] * SCALE, vec4(-65504.0), vec4(65504.0));
            stage(min(first_item + turn * THREADS, ITEMS - 1), vec4<f16>(channels));
        }
    }
}

fn stage_octet(item: u32, octet: Octet) {
    @unroll for (var cell = 0u; cell < 2 * QUAD_CELLS; cell++) {
        let place = item / (HEAD_QUADS / 2) * HEAD_PITCH + item % (HEAD_QUADS / 2) * 2 * QUAD_CELLS + cell;
        sh_heads[place] = cell_of(quad_of(octet, cell / QUAD_CELLS), cell % QUAD_CELLS);
    }
}

fn stage_keys(thread: u32) {
    @unroll for (var turn = 0u; turn < THREAD_OCTETS; turn++) {
        let item = turn * THREADS + thread;
        if OCTETS % THREADS == 0 || item < OCTETS {
            stage_octet(item, next_keys[turn]);
            @if(!VALUES_IN_KEYS) stage_octet(OCTETS + item, next_values[turn]);
        }
    }
}

fn add_up_scores(query: u32, lane: u32) {
    for (var key = lane; key < KEYS; key += LANES) {
        var score = 0.0;
        @unroll for (var team = 0u; team < CHANNEL_TEAMS; team++) {
            score += sh_scores[(team * KEYS + key) * SCORE_PITCH + query];
        }
        sh_scores[key * SCORE_PITCH + query] = score;
    }
}

// Most runs of keys lie wholly within the query's view.
fn hide_unseen(task: Task, start: u32, query: u32) {
    if !sees(task, query, start) || !sees(task, query, start + KEYS - 1) {
        for (var key = 0u; key < KEYS; key++) {
            if !sees(task, query, start + key) {
                sh_scores[key * SCORE_PITCH + query] = LOWEST;
            }
        }
    }
}

// Turns this thread's scores into weights. Returns the factor by which the query's earlier sums have to shrink.
fn weigh(start: u32, query: u32, lane: u32, running: ptr<function, Softmax>) -> f32 {
    var best = LOWEST;
    @unroll for (var key = 0u; key < KEYS; key++) {
        best = max(best, sh_scores[key * SCORE_PITCH + query]);
    }
    var rescale = 1.0;
    if best > running.reference + HEADROOM {
        if running.reference > LOWEST {
            atomicStore(&sh_rescaled_at[0], start);
            rescale = exp2(running.reference - best);
        }
        *running = Softmax(best, running.total * rescale);
    }
    @unroll for (var turn = 0u; turn < LANE_KEYS; turn++) {
        let key = turn * LANES + lane;
        if KEYS % LANES == 0 || key < KEYS {
            // Until the query sees a key, its reference is as low as the hidden scores.
            let weight = exp2(sh_scores[key * SCORE_PITCH + query] - max(running.reference, LOWEST / 2));
            sh_weights[key * WEIGHT_PITCH + query] = f16(weight);
            running.total += weight;
        }
    }
    return rescale;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) folded: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    // The last queries have the most to do, so they start first.
    let group = unfold_group(vec3(folded.x, groups.y - 1 - folded.y, folded.z));
    let first_query = group.y * QUERIES;
    let task = task_of(batch.spans[group.z], group.x / SPLITS, group.x % SPLITS, first_query, QUERIES);
    if is_empty(task) {
        return;
    }
    let team_query = subgroup % QUERY_TEAMS * SIDE;
    let channel_team = subgroup / QUERY_TEAMS % CHANNEL_TEAMS;
    let key_channels = channel_team * KEY_PARTS * SIDE / CELL;
    let value_channels = channel_team * VALUE_PARTS * SIDE / CELL;
    let own_scores = channel_team * KEYS * SCORE_PITCH + team_query;
    fetch(task, task.first_start, thread);

    atomicStore(&sh_rescaled_at[0], 0u);
    var own_queries: array<Left, KEY_PARTS>;
    for (var first = 0u; first < QUERIES; first += STAGED) {
        stage_queries(task, first, thread);
        workgroupBarrier();
        if team_query - first < STAGED {
            @unroll for (var part = 0u; part < KEY_PARTS; part++) {
                let source = (team_query - first) * HEAD_PITCH + key_channels + part * SIDE / CELL;
                own_queries[part] = coopLoadT<Left>(&sh_heads[source], HEAD_PITCH);
            }
        }
        workgroupBarrier();
    }

    let query = thread % QUERIES;
    let lane = thread / QUERIES;
    var running = Softmax(LOWEST, 0.0); // `total` is of this thread's keys alone
    var mixed: array<Sums, VALUE_PARTS>;
    var start = task.first_start;
    while start <= task.last_key {
        stage_keys(thread);
        workgroupBarrier();
        let next_start = start + KEYS + select(0, (SPLITS - 1) * PAGE_TOKENS, (start + KEYS) % PAGE_TOKENS == 0);
        if next_start <= task.last_key {
            fetch(task, next_start, thread);
        }

        @unroll for (var across = 0u; across < KEYS / SIDE; across++) {
            var scores = Sums();
            @unroll for (var part = 0u; part < KEY_PARTS; part++) {
                let source = across * SIDE * HEAD_PITCH + key_channels + part * SIDE / CELL;
                scores = coopMultiplyAdd(own_queries[part], coopLoad<Right>(&sh_heads[source], HEAD_PITCH), scores);
            }
            coopStore(scores, &sh_scores[own_scores + across * SIDE * SCORE_PITCH], SCORE_PITCH);
        }
        workgroupBarrier();
        if CHANNEL_TEAMS > 1 {
            add_up_scores(query, lane);
            workgroupBarrier();
        }
        hide_unseen(task, start, query);
        let rescale = weigh(start, query, lane, &running);
        workgroupBarrier();

        if start > 0 && atomicLoad(&sh_rescaled_at[0]) == start {
            @unroll for (var part = 0u; part < VALUE_PARTS; part++) {
                coopStore(mixed[part], &sh_scores[own_scores], SCORE_PITCH);
                workgroupBarrier();
                for (var channel = lane; channel < CHANNEL_TEAMS * SIDE; channel += LANES) {
                    sh_scores[(channel / SIDE * KEYS + channel % SIDE) * SCORE_PITCH + query] *= rescale;
                }
                workgroupBarrier();
                mixed[part] = coopLoad<Sums>(&sh_scores[own_scores], SCORE_PITCH);
                workgroupBarrier();
            }
        }
        @unroll for (var across = 0u; across < KEYS / SIDE; across++) {
            let weights = coopLoad<Left>(&sh_weights[across * SIDE * WEIGHT_PITCH + team_query], WEIGHT_PITCH);
            @unroll for (var part = 0u; part < VALUE_PARTS; part++) {
                let source = (FIRST_VALUE + across * SIDE) * HEAD_PITCH + value_channels + part * SIDE / CELL;
                mixed[part] = coopMultiplyAdd(weights, coopLoadT<Right>(&sh_heads[source], HEAD_PITCH), mixed[part]);
            }
        }
        workgroupBarrier();
        start = next_start;
    }

    // From here on neighbouring threads share a query, so that they write whole runs of memory.
    let softmax = whole_softmax(thread, running, thread / LANES);
    @unroll for (var part = 0u; part < VALUE_PARTS; part++) {
        workgroupBarrier();
        coopStore(mixed[part], &sh_scores[own_scores], SCORE_PITCH);
        workgroupBarrier();
        deliver_part(task, part, thread / LANES, thread % LANES, softmax);
    }
}

// Takes each thread's part in the softmax of its query, and gives the whole of `wanted_query`'s.
fn whole_softmax(thread: u32, own: Softmax, wanted_query: u32) -> Softmax {
    sh_totals[thread] = own.total;
    sh_scores[thread % QUERIES] = own.reference;
    workgroupBarrier();
    var whole = Softmax(sh_scores[wanted_query], 0.0);
    @unroll for (var lane = 0u; lane < LANES; lane++) {
        whole.total += sh_totals[lane * QUERIES + wanted_query];
    }
    return whole;
}

// Each channel team has left one fragment of sums in `sh_scores`.
fn deliver_part(task: Task, part: u32, query: u32, lane: u32, softmax: Softmax) {
    for (var channel = 4 * lane; channel < CHANNEL_TEAMS * SIDE; channel += 4 * LANES) {
        var mixed: vec4<f32>;
        @unroll for (var next = 0u; next < 4; next++) {
            mixed[next] = sh_scores[(channel / SIDE * KEYS + channel % SIDE + next) * SCORE_PITCH + query];
        }
        deliver(task, query, ((channel / SIDE * VALUE_PARTS + part) * SIDE + channel % SIDE) / 4, mixed, softmax);
    }
}
