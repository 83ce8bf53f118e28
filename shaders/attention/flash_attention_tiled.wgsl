// Flash attention for many queries, with no optional feature. A workgroup takes QUERIES queries through their keys, one
// page at a time, as two register-tiled GEMMs whose operands pass through workgroup memory a slice at a time.
//
// A thread group of LANES threads has four queries, and a vec4 of scores has one for each of them. In Q·Kᵀ a lane has
// every LANES-th key, and in P·V every LANES-th vec4 of channels. Each slice is loaded while the one before is used.

import constants::{HEAD_VEC4S, LANES, SCALE, VALUE_KEYS, VALUE_VEC4S};
import package::lib::attention::{
    KeyRange, SoftmaxState, Task, is_empty, key_offset, key_range, make_task, publish_splits, queries, query_offset,
    visible_keys, write_output,
};
import package::lib::grid::unfold_group;
import package::lib::kv_cache::{KvVec4, decode_kv};
import package::lib::kv_read::{load_key, load_value};
import package::lib::math::{NEG_INF, add_dot};
import package::lib::step::PAGE_TOKENS;

const THREADS = 128u;
const THREAD_GROUPS = THREADS / LANES;
const QUERIES = 4 * THREAD_GROUPS;
const LANE_KEYS = PAGE_TOKENS / LANES;
const LANE_VEC4S = (VALUE_VEC4S + LANES - 1) / LANES;
// A slice of Q·Kᵀ has so many vec4s of every query and key. A slice of P·V has all channels of VALUE_KEYS keys.
const SLICE_VEC4S = 8u;
const HEADS_PER_LOAD = THREADS / SLICE_VEC4S;
const QUERY_LOADS = QUERIES / HEADS_PER_LOAD;
const KEY_LOADS = PAGE_TOKENS / HEADS_PER_LOAD;
const VALUE_LOADS = (VALUE_KEYS * VALUE_VEC4S + THREADS - 1) / THREADS;

// The offsets in `sh_tiles`. Q·Kᵀ has [SLICE_VEC4S, queries and then keys] at the start, with an odd pitch against bank
// conflicts. P·V has the probabilities there, as [keys, THREAD_GROUPS].
const PITCH = QUERIES + PAGE_TOKENS + 1;
const LANE_TOTALS = SLICE_VEC4S * PITCH; // [LANES, THREAD_GROUPS]
const STAGED_VALUES = PAGE_TOKENS * THREAD_GROUPS; // [VALUE_KEYS, VALUE_VEC4S]

var<workgroup> sh_tiles: array<vec4<f32>, max(LANE_TOTALS + THREADS, STAGED_VALUES + VALUE_LOADS * THREADS)>;

var<private> query_offsets: array<u32, QUERY_LOADS>;
var<private> next_queries: array<vec4<f32>, QUERY_LOADS>;
var<private> next_keys: array<KvVec4, KEY_LOADS>;
var<private> next_values: array<KvVec4, VALUE_LOADS>;
var<private> scores: array<vec4<f32>, LANE_KEYS>;
var<private> acc: array<array<vec4<f32>, LANE_VEC4S>, 4>;
var<private> max_scores: vec4<f32>;
var<private> exp_sums: vec4<f32>; // over this lane's keys alone

fn fetch_queries_and_keys(page: KeyRange, first_vec4: u32, thread: u32) {
    let vec4_idx = min(first_vec4 + thread % SLICE_VEC4S, HEAD_VEC4S - 1);
    @unroll for (var iter = 0u; iter < QUERY_LOADS; iter++) {
        next_queries[iter] = queries[query_offsets[iter] + vec4_idx];
    }
    @unroll for (var iter = 0u; iter < KEY_LOADS; iter++) {
        next_keys[iter] = load_key(key_offset(page, iter * HEADS_PER_LOAD + thread / SLICE_VEC4S), vec4_idx);
    }
}

fn stage_queries_and_keys(first_vec4: u32, thread: u32) {
    let own = thread % SLICE_VEC4S * PITCH + thread / SLICE_VEC4S;
    let inside = HEAD_VEC4S % SLICE_VEC4S == 0 || first_vec4 + thread % SLICE_VEC4S < HEAD_VEC4S;
    @unroll for (var iter = 0u; iter < QUERY_LOADS; iter++) {
        sh_tiles[own + iter * HEADS_PER_LOAD] = select(vec4(0.0), next_queries[iter], inside);
    }
    @unroll for (var iter = 0u; iter < KEY_LOADS; iter++) {
        sh_tiles[own + QUERIES + iter * HEADS_PER_LOAD] = decode_kv(next_keys[iter]);
    }
}

fn fetch_values(page: KeyRange, first: u32, thread: u32) {
    @unroll for (var iter = 0u; iter < VALUE_LOADS; iter++) {
        let item = min(iter * THREADS + thread, VALUE_KEYS * VALUE_VEC4S - 1);
        next_values[iter] = load_value(key_offset(page, first + item / VALUE_VEC4S), item % VALUE_VEC4S);
    }
}

fn stage_values(thread: u32) {
    @unroll for (var iter = 0u; iter < VALUE_LOADS; iter++) {
        sh_tiles[STAGED_VALUES + iter * THREADS + thread] = decode_kv(next_values[iter]);
    }
}

fn multiply_queries_and_keys(thread_group: u32, lane: u32) {
    @unroll for (var vec4_idx = 0u; vec4_idx < SLICE_VEC4S; vec4_idx++) {
        let first = vec4_idx * PITCH + thread_group;
        let own = mat4x4(sh_tiles[first], sh_tiles[first + THREAD_GROUPS], sh_tiles[first + 2 * THREAD_GROUPS],
            sh_tiles[first + 3 * THREAD_GROUPS]);
        @unroll for (var iter = 0u; iter < LANE_KEYS; iter++) {
            let key = sh_tiles[vec4_idx * PITCH + QUERIES + iter * LANES + lane];
            let sums = scores[iter];
            scores[iter] = vec4(add_dot(sums.x, own[0], key), add_dot(sums.y, own[1], key),
                add_dot(sums.z, own[2], key), add_dot(sums.w, own[3], key));
        }
    }
}

// Masks the page's scores, stages them as unnormalised probabilities, and rescales the accumulators. The four queries
// see the keys from `first_visible` on, and `more_visible` after those. Every thread must call this.
fn online_softmax(start: u32, first_visible: vec4<u32>, more_visible: vec4<u32>, thread_group: u32, lane: u32) {
    var highest = max_scores;
    @unroll for (var iter = 0u; iter < LANE_KEYS; iter++) {
        let is_seen = start + iter * LANES + lane - first_visible <= more_visible;
        scores[iter] = select(vec4(NEG_INF), scores[iter] * SCALE, is_seen);
        highest = max(highest, scores[iter]);
    }
    sh_tiles[LANE_TOTALS + lane * THREAD_GROUPS + thread_group] = highest;
    workgroupBarrier();
    @unroll for (var other = 0u; other < LANES; other++) {
        highest = max(highest, sh_tiles[LANE_TOTALS + other * THREAD_GROUPS + thread_group]);
    }
    let rescale = exp2(max_scores - highest);
    max_scores = highest;
    exp_sums *= rescale;
    @unroll for (var iter = 0u; iter < LANE_KEYS; iter++) {
        // Until a query sees a key, its maximum is as low as the masked scores, hence the lower bound.
        let probs = exp2(scores[iter] - max(highest, vec4(NEG_INF / 2)));
        sh_tiles[(iter * LANES + lane) * THREAD_GROUPS + thread_group] = probs;
        exp_sums += probs;
        scores[iter] = vec4(0.0);
    }
    @unroll for (var iter = 0u; iter < LANE_VEC4S; iter++) {
        acc[0][iter] *= rescale.x;
        acc[1][iter] *= rescale.y;
        acc[2][iter] *= rescale.z;
        acc[3][iter] *= rescale.w;
    }
}

fn multiply_probs_and_values(first: u32, thread_group: u32, lane: u32) {
    @unroll for (var key = 0u; key < VALUE_KEYS; key++) {
        let probs = sh_tiles[(first + key) * THREAD_GROUPS + thread_group];
        @unroll for (var iter = 0u; iter < LANE_VEC4S; iter++) {
            let channels = sh_tiles[STAGED_VALUES + key * VALUE_VEC4S + min(iter * LANES + lane, VALUE_VEC4S - 1)];
            acc[0][iter] += probs.x * channels;
            acc[1][iter] += probs.y * channels;
            acc[2][iter] += probs.z * channels;
            acc[3][iter] += probs.w * channels;
        }
    }
}

// Every thread must call this.
fn write_results(task: Task, thread_group: u32, lane: u32) {
    workgroupBarrier();
    sh_tiles[lane * THREAD_GROUPS + thread_group] = exp_sums;
    workgroupBarrier();
    var totals = vec4(0.0);
    @unroll for (var other = 0u; other < LANES; other++) {
        totals += sh_tiles[other * THREAD_GROUPS + thread_group];
    }
    @unroll for (var own = 0u; own < 4; own++) {
        let softmax = SoftmaxState(max_scores[own], totals[own]);
        @unroll for (var iter = 0u; iter < LANE_VEC4S; iter++) {
            if iter * LANES + lane < VALUE_VEC4S {
                write_output(task, own * THREAD_GROUPS + thread_group, iter * LANES + lane, acc[own][iter], softmax);
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) folded: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    // Under a causal mask the last queries have the most keys, so their workgroups start first.
    let group = unfold_group(vec3(folded.x, groups.y - 1 - folded.y, folded.z));
    let task = make_task(group, groups.x, QUERIES);
    publish_splits(task, group, thread);
    if is_empty(task) {
        return;
    }
    // Of four neighbouring threads, two share their queries and two their keys. That halves the time of a wide load
    // from workgroup memory.
    let thread_group = thread / (2 * LANES) * 2 + thread % 2;
    let lane = thread / 2 % LANES;
    var first_visible: vec4<u32>;
    var more_visible: vec4<u32>;
    @unroll for (var own = 0u; own < 4; own++) {
        let visible = visible_keys(task, own * THREAD_GROUPS + thread_group);
        first_visible[own] = visible.x;
        more_visible[own] = visible.y;
    }
    @unroll for (var iter = 0u; iter < QUERY_LOADS; iter++) {
        query_offsets[iter] = query_offset(task, iter * HEADS_PER_LOAD + thread / SLICE_VEC4S);
    }
    max_scores = vec4(NEG_INF);

    var page = key_range(task, task.first_page_start);
    fetch_queries_and_keys(page, 0, thread);
    for (var start = task.first_page_start; start <= task.last_key; start += task.splits * PAGE_TOKENS) {
        let next_page = key_range(task, min(start + task.splits * PAGE_TOKENS, task.last_key));
        for (var first_vec4 = 0u; first_vec4 < HEAD_VEC4S; first_vec4 += SLICE_VEC4S) {
            workgroupBarrier();
            stage_queries_and_keys(first_vec4, thread);
            workgroupBarrier();
            if first_vec4 + SLICE_VEC4S < HEAD_VEC4S {
                fetch_queries_and_keys(page, first_vec4 + SLICE_VEC4S, thread);
            } else {
                fetch_values(page, 0, thread);
            }
            multiply_queries_and_keys(thread_group, lane);
        }
        online_softmax(start, first_visible, more_visible, thread_group, lane);
        for (var first = 0u; first < PAGE_TOKENS; first += VALUE_KEYS) {
            workgroupBarrier();
            stage_values(thread);
            workgroupBarrier();
            if first + VALUE_KEYS < PAGE_TOKENS {
                fetch_values(page, first + VALUE_KEYS, thread);
            } else {
                fetch_queries_and_keys(next_page, 0, thread);
            }
            multiply_probs_and_values(first, thread_group, lane);
        }
        page = next_page;
    }
    write_results(task, thread_group, lane);
}
