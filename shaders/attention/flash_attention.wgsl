// Flash attention over the paged KV cache, with no optional feature: softmax(Q·Kᵀ·scale)·V by an online softmax, after
// Dao et al., "FlashAttention" (2022). A workgroup takes the few QUERIES of a decoding row through their keys, one page
// at a time. Each value of the cache goes from memory straight to the thread that uses it. Where subgroups can hold
// a head, `flash_decode` is faster.

import constants::{HEAD_VEC4S, KEY_GROUPS, QUERIES, SCALE, VALUE_VEC4S};
import package::lib::attention::{
    KeyRange, SoftmaxState, Task, is_empty, is_visible, key_offset, key_range, load_query, make_task, publish_splits,
    write_output,
};
import package::lib::grid::unfold_group;
import package::lib::kv_cache::{KvVec4, decode_kv};
import package::lib::kv_read::{keys, load_key, load_value};
import package::lib::math::{NEG_INF, add_dot};
import package::lib::prefetch::opaque_true;
import package::lib::step::PAGE_TOKENS;

// A page takes three phases, and each divides the work in its own way:
//   Q·Kᵀ      a thread has one key and a quarter of its channels
//   softmax   a thread has one key and every fourth query
//   P·V       a thread has one vec4 of channels and GROUP_KEYS keys
const THREADS = 4 * PAGE_TOKENS;
const KEY_ITERS = (HEAD_VEC4S + 3) / 4;
const QUERY_ITERS = (QUERIES + 3) / 4;
const GROUP_KEYS = PAGE_TOKENS / KEY_GROUPS;

var<workgroup> sh_queries: array<array<vec4<f32>, HEAD_VEC4S>, QUERIES>;
var<workgroup> sh_partial_scores: array<array<f32, THREADS>, 4 * QUERY_ITERS>;
var<workgroup> sh_scores: array<array<f32, PAGE_TOKENS>, 4 * QUERY_ITERS>;
var<workgroup> sh_probs: array<array<f32, 4 * QUERY_ITERS>, PAGE_TOKENS>;
var<workgroup> sh_rescale: array<f32, 4 * QUERY_ITERS>;

// A page's keys are loaded as soon as those of the page before have been used, and its values likewise. So some loads
// are always in flight.
var<private> own_keys: array<KvVec4, KEY_ITERS>;
var<private> own_values: array<KvVec4, GROUP_KEYS>;

fn fetch_keys(page: KeyRange, thread: u32) {
    @unroll for (var iter = 0u; iter < KEY_ITERS; iter++) {
        own_keys[iter] = load_key(key_offset(page, thread / 4), min(4 * iter + thread % 4, HEAD_VEC4S - 1));
    }
}

fn fetch_values(page: KeyRange, group_key: u32, thread: u32) {
    @unroll for (var iter = 0u; iter < GROUP_KEYS; iter++) {
        own_values[iter] = load_value(key_offset(page, group_key + iter), thread % VALUE_VEC4S);
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) folded: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = unfold_group(folded);
    let task = make_task(group, groups.x, QUERIES);
    publish_splits(task, group, thread);
    if is_empty(task) {
        return;
    }
    let group_key = min(thread / VALUE_VEC4S, KEY_GROUPS - 1) * GROUP_KEYS;
    if opaque_true(0, arrayLength(&keys)) {
        let page = key_range(task, task.first_page_start);
        fetch_keys(page, thread);
        fetch_values(page, group_key, thread);
    }
    @unroll for (var iter = 0u; iter < (QUERIES * HEAD_VEC4S + THREADS - 1) / THREADS; iter++) {
        let item = min(iter * THREADS + thread, QUERIES * HEAD_VEC4S - 1);
        sh_queries[item / HEAD_VEC4S][item % HEAD_VEC4S] =
            load_query(task, item / HEAD_VEC4S, item % HEAD_VEC4S) * SCALE;
    }
    workgroupBarrier();

    let key = thread % PAGE_TOKENS;
    var running: array<SoftmaxState, QUERY_ITERS>; // `exp_sum` covers only this thread's keys
    @unroll for (var iter = 0u; iter < QUERY_ITERS; iter++) {
        running[iter].max_score = NEG_INF;
    }
    var acc: array<vec4<f32>, QUERIES>;

    for (var start = task.first_page_start; start <= task.last_key; start += task.splits * PAGE_TOKENS) {
        let next_start = start + task.splits * PAGE_TOKENS;
        let next_page = key_range(task, min(next_start, task.last_key));
        // Chromium on SwiftShader zeroes a `var` without an initialiser only in a loop's first iteration.
        var partial_scores = array<f32, QUERIES>();
        @unroll for (var iter = 0u; iter < KEY_ITERS; iter++) {
            let vec4_idx = 4 * iter + thread % 4;
            if HEAD_VEC4S % 4 == 0 || vec4_idx < HEAD_VEC4S {
                let channels = decode_kv(own_keys[iter]);
                @unroll for (var query = 0u; query < QUERIES; query++) {
                    partial_scores[query] = add_dot(partial_scores[query], sh_queries[query][vec4_idx], channels);
                }
            }
        }
        @unroll for (var query = 0u; query < QUERIES; query++) {
            sh_partial_scores[query][thread] = partial_scores[query];
        }
        if next_start <= task.last_key {
            fetch_keys(next_page, thread);
        }
        workgroupBarrier();

        @unroll for (var iter = 0u; iter < QUERY_ITERS; iter++) {
            let query = 4 * iter + thread / PAGE_TOKENS;
            var score = 0.0;
            @unroll for (var quarter = 0u; quarter < 4; quarter++) {
                score += sh_partial_scores[query][4 * key + quarter];
            }
            sh_scores[query][key] = select(NEG_INF, score, query < QUERIES && is_visible(task, query, start + key));
        }
        workgroupBarrier();
        @unroll for (var iter = 0u; iter < QUERY_ITERS; iter++) {
            let query = 4 * iter + thread / PAGE_TOKENS;
            var max_score = running[iter].max_score;
            @unroll for (var other = 0u; other < PAGE_TOKENS; other++) {
                max_score = max(max_score, sh_scores[query][other]);
            }
            let score = sh_scores[query][key];
            let prob = select(0.0, exp2(score - max_score), score > NEG_INF);
            let rescale = exp2(running[iter].max_score - max_score);
            running[iter] = SoftmaxState(max_score, running[iter].exp_sum * rescale + prob);
            sh_probs[key][query] = prob;
            sh_rescale[query] = rescale;
        }
        workgroupBarrier();

        @unroll for (var query = 0u; query < QUERIES; query++) {
            acc[query] *= sh_rescale[query];
        }
        @unroll for (var iter = 0u; iter < GROUP_KEYS; iter++) {
            let channels = decode_kv(own_values[iter]);
            @unroll for (var query = 0u; query < QUERIES; query++) {
                acc[query] += sh_probs[group_key + iter][query] * channels;
            }
        }
        if next_start <= task.last_key {
            fetch_values(next_page, group_key, thread);
        }
    }

    workgroupBarrier();
    @unroll for (var iter = 0u; iter < QUERY_ITERS; iter++) {
        sh_scores[4 * iter + thread / PAGE_TOKENS][key] = running[iter].exp_sum;
        sh_rescale[4 * iter + thread / PAGE_TOKENS] = running[iter].max_score;
    }
    // The queries are no longer needed, so the key groups add up their accumulators in that memory.
    for (var key_group = 0u; key_group < KEY_GROUPS; key_group++) {
        if thread / VALUE_VEC4S == key_group {
            @unroll for (var query = 0u; query < QUERIES; query++) {
                let sum = &sh_queries[query][thread % VALUE_VEC4S];
                *sum = select(*sum, vec4(0.0), key_group == 0) + acc[query];
            }
        }
        workgroupBarrier();
    }
    for (var item = thread; item < QUERIES * VALUE_VEC4S; item += THREADS) {
        write_query(task, item / VALUE_VEC4S, item % VALUE_VEC4S);
    }
}

fn write_query(task: Task, query: u32, vec4_idx: u32) {
    var total = 0.0;
    @unroll for (var key = 0u; key < PAGE_TOKENS; key++) {
        total += sh_scores[query][key];
    }
    write_output(task, query, vec4_idx, sh_queries[query][vec4_idx], SoftmaxState(sh_rescale[query], total));
}
