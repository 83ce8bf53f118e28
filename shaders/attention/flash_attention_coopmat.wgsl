// Flash attention on cooperative matrices (tensor cores), KEYS keys at a time. Each warp (subgroup) keeps FRAGMENT_SIZE
// queries and their accumulators as fragments. A head too wide for that is split over CHANNEL_WARPS warps, whose
// partial scores are then added. With VALUES_IN_KEYS (MLA), the values are the keys' first channels.
//
// Fragments can be rescaled only through memory, so rescaling is lazy. A query's probabilities are relative to a score
// that was once its maximum, and the workgroup rescales only when a score exceeds that by RESCALE_THRESHOLD.

import constants::{CHANNEL_WARPS, HEAD_VEC4S, KEYS, QUERY_WARPS, SCALE, THREADS, VALUE_VEC4S};
import package::lib::attention::{
    SoftmaxState, Task, is_empty, is_visible, key_offset, key_range, load_query, make_task, publish_splits, queries,
    write_output,
};
import package::lib::coopmat::{
    ELEMENT_SIZE, Element, FRAGMENT_SIZE, FragmentA, FragmentB, FragmentC, Half8, VEC4_ELEMENTS, element_of, vec4_of,
};
import package::lib::grid::unfold_group;
import package::lib::kv_cache::{bytes_as_f16, kv_scale_offset};
import package::lib::math::NEG_INF;
import package::lib::prefetch::opaque_true;
import package::lib::step::PAGE_TOKENS;

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every loop for divergent, and reports cooperative operations in one under this rule.
diagnostic(off, derivative_uniformity);

// The cache is read two elements, which are eight values, at a time.
@if(KV_Q8) alias KvPair = vec2<u32>;
@if(!KV_Q8) alias KvPair = Half8;

@group(0) @binding(2) var<storage> keys: array<KvPair>; // [pages, KV_HEADS, PAGE_TOKENS, KV_PITCH / 2]
@group(0) @binding(3) var<storage> values: array<KvPair>; // shaped as the keys

const QUERIES = QUERY_WARPS * FRAGMENT_SIZE;
// One warp holds this many fragments of its queries, and of their accumulators.
const KEY_FRAGMENTS = 4 * HEAD_VEC4S / FRAGMENT_SIZE / CHANNEL_WARPS;
const VALUE_FRAGMENTS = 4 * VALUE_VEC4S / FRAGMENT_SIZE / CHANNEL_WARPS;
const HALF8S = KEYS * HEAD_VEC4S / 2;
const THREAD_HALF8S = (HALF8S + THREADS - 1) / THREADS;
// In the softmax, LANES threads share a query.
const LANES = THREADS / QUERIES;
const LANE_KEYS = (KEYS + LANES - 1) / LANES;
const HEAD_PITCH = (4 * HEAD_VEC4S + 8) / ELEMENT_SIZE;
const SCORE_PITCH = QUERIES + 4;
const PROB_PITCH = QUERIES + 8;
const RESCALE_THRESHOLD = 8.0;
@if(VALUES_IN_KEYS) const FIRST_VALUE = 0u;
@if(!VALUES_IN_KEYS) const FIRST_VALUE = KEYS;
const STAGED = FIRST_VALUE + KEYS;
// A thread has this many loads of queries in flight at once.
const LOAD_BATCH = 2 * THREAD_HALF8S;

var<workgroup> sh_heads: array<Element, STAGED * HEAD_PITCH>; // the queries at first; then keys and values
var<workgroup> sh_scores: array<f32, CHANNEL_WARPS * KEYS * SCORE_PITCH>; // [warp, key or channel, query]
var<workgroup> sh_probs: array<f16, KEYS * PROB_PITCH>; // [key, query]
var<workgroup> sh_exp_sums: array<f32, THREADS>;
var<workgroup> sh_rescaled_at: array<atomic<u32>, 4>; // only the first is used; the others keep the size at 16 bytes

// With KV_Q8 each of these holds two words of bytes, and then the pair of words that has their scale.
var<private> next_keys: array<Half8, THREAD_HALF8S>;
var<private> next_values: array<Half8, THREAD_HALF8S>;

fn fetch(task: Task, start: u32, thread: u32) {
    let keys_in_page = key_range(task, start);
    @unroll for (var iter = 0u; iter < THREAD_HALF8S; iter++) {
        let item = 2 * min(iter * THREADS + thread, HALF8S - 1);
        let head = key_offset(keys_in_page, item / HEAD_VEC4S) / 2;
        let source = head + item % HEAD_VEC4S / 2;
        @if(KV_Q8) {
            let scales = head + kv_scale_offset(item % HEAD_VEC4S) / 2;
            next_keys[iter] = vec4(keys[source], keys[scales]);
            @if(!VALUES_IN_KEYS) next_values[iter] = vec4(values[source], values[scales]);
        }
        @else {
            next_keys[iter] = keys[source];
            @if(!VALUES_IN_KEYS) next_values[iter] = values[source];
        }
    }
}

// Stores one vec4 in `sh_heads`. `item` counts vec4s through the staged heads.
fn stage(item: u32, channels: vec4<f16>) {
    @unroll for (var element = 0u; element < VEC4_ELEMENTS; element++) {
        sh_heads[item / HEAD_VEC4S * HEAD_PITCH + item % HEAD_VEC4S * VEC4_ELEMENTS + element] =
            element_of(channels, element);
    }
}

fn stage_queries(task: Task, first: u32, thread: u32) {
    const ITEMS = min(STAGED, QUERIES) * HEAD_VEC4S;
    for (var first_item = thread; first_item < ITEMS; first_item += LOAD_BATCH * THREADS) {
        var loaded: array<vec4<f32>, LOAD_BATCH>;
        if opaque_true(first_item / HEAD_VEC4S, arrayLength(&queries)) {
            @unroll for (var iter = 0u; iter < LOAD_BATCH; iter++) {
                let item = min(first_item + iter * THREADS, ITEMS - 1);
                loaded[iter] = load_query(task, first + item / HEAD_VEC4S, item % HEAD_VEC4S);
            }
        }
        @unroll for (var iter = 0u; iter < LOAD_BATCH; iter++) {
            let channels = clamp(loaded[iter] * SCALE, vec4(-65504.0), vec4(65504.0));
            stage(min(first_item + iter * THREADS, ITEMS - 1), vec4<f16>(channels));
        }
    }
}

// Returns one of the two vec4s that `fetch` loaded as its `item`.
fn fetched_vec4(item: u32, fetched: Half8, vec4_idx: u32) -> vec4<f16> {
    @if(KV_Q8) {
        let scale = bitcast<f32>(select(fetched.z, fetched.w, kv_scale_offset(2 * item % HEAD_VEC4S) % 2 == 1));
        let biased = vec4_of(vec4(bytes_as_f16(fetched.x), bytes_as_f16(fetched.y)), vec4_idx);
        // The scale alone would often be subnormal in f16, so a factor of 128 moves to it from the bytes.
        return fma(biased, vec4(0.0078125h), vec4(-9.0h)) * f16(128.0 * scale);
    }
    @else {
        return vec4_of(fetched, vec4_idx);
    }
}

fn stage_half8(item: u32, half8: Half8) {
    @unroll for (var element = 0u; element < 2 * VEC4_ELEMENTS; element++) {
        let offset = item / (HEAD_VEC4S / 2) * HEAD_PITCH + item % (HEAD_VEC4S / 2) * 2 * VEC4_ELEMENTS + element;
        sh_heads[offset] = element_of(fetched_vec4(item, half8, element / VEC4_ELEMENTS), element % VEC4_ELEMENTS);
    }
}

fn stage_keys(thread: u32) {
    @unroll for (var iter = 0u; iter < THREAD_HALF8S; iter++) {
        let item = iter * THREADS + thread;
        if HALF8S % THREADS == 0 || item < HALF8S {
            stage_half8(item, next_keys[iter]);
            @if(!VALUES_IN_KEYS) stage_half8(HALF8S + item, next_values[iter]);
        }
    }
}

fn reduce_scores(query: u32, lane: u32) {
    for (var key = lane; key < KEYS; key += LANES) {
        var score = 0.0;
        @unroll for (var warp = 0u; warp < CHANNEL_WARPS; warp++) {
            score += sh_scores[(warp * KEYS + key) * SCORE_PITCH + query];
        }
        sh_scores[key * SCORE_PITCH + query] = score;
    }
}

// Masks the scores of the keys that a query does not see. Most tiles of keys are wholly visible.
fn apply_mask(task: Task, start: u32, query: u32) {
    if !is_visible(task, query, start) || !is_visible(task, query, start + KEYS - 1) {
        for (var key = 0u; key < KEYS; key++) {
            if !is_visible(task, query, start + key) {
                sh_scores[key * SCORE_PITCH + query] = NEG_INF;
            }
        }
    }
}

// Turns this thread's scores into unnormalised probabilities. Returns the factor by which the query's accumulator must
// be rescaled.
fn online_softmax(start: u32, query: u32, lane: u32, running: ptr<function, SoftmaxState>) -> f32 {
    var max_score = NEG_INF;
    @unroll for (var key = 0u; key < KEYS; key++) {
        max_score = max(max_score, sh_scores[key * SCORE_PITCH + query]);
    }
    var rescale = 1.0;
    if max_score > running.max_score + RESCALE_THRESHOLD {
        if running.max_score > NEG_INF {
            atomicStore(&sh_rescaled_at[0], start);
            rescale = exp2(running.max_score - max_score);
        }
        *running = SoftmaxState(max_score, running.exp_sum * rescale);
    }
    @unroll for (var iter = 0u; iter < LANE_KEYS; iter++) {
        let key = iter * LANES + lane;
        if KEYS % LANES == 0 || key < KEYS {
            // Until the query sees a key, its `max_score` is as low as the masked scores, hence the lower bound.
            let prob = exp2(sh_scores[key * SCORE_PITCH + query] - max(running.max_score, NEG_INF / 2));
            sh_probs[key * PROB_PITCH + query] = f16(prob);
            running.exp_sum += prob;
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
    // Under a causal mask the last queries have the most keys, so their workgroups start first.
    let group = unfold_group(vec3(folded.x, groups.y - 1 - folded.y, folded.z));
    let task = make_task(group, groups.x, QUERIES);
    publish_splits(task, group, thread);
    if is_empty(task) {
        return;
    }
    let warp_query = subgroup % QUERY_WARPS * FRAGMENT_SIZE;
    let channel_warp = subgroup / QUERY_WARPS % CHANNEL_WARPS;
    let key_channels = channel_warp * KEY_FRAGMENTS * FRAGMENT_SIZE / ELEMENT_SIZE;
    let value_channels = channel_warp * VALUE_FRAGMENTS * FRAGMENT_SIZE / ELEMENT_SIZE;
    let own_scores = channel_warp * KEYS * SCORE_PITCH + warp_query;
    fetch(task, task.first_page_start, thread);

    atomicStore(&sh_rescaled_at[0], 0u);
    var own_queries: array<FragmentA, KEY_FRAGMENTS>;
    for (var first = 0u; first < QUERIES; first += STAGED) {
        stage_queries(task, first, thread);
        workgroupBarrier();
        if warp_query - first < STAGED {
            @unroll for (var fragment = 0u; fragment < KEY_FRAGMENTS; fragment++) {
                let source = (warp_query - first) * HEAD_PITCH + key_channels + fragment * FRAGMENT_SIZE / ELEMENT_SIZE;
                own_queries[fragment] = coopLoadT<FragmentA>(&sh_heads[source], HEAD_PITCH);
            }
        }
        workgroupBarrier();
    }

    let query = thread % QUERIES;
    let lane = thread / QUERIES;
    var running = SoftmaxState(NEG_INF, 0.0); // `exp_sum` covers only this thread's keys
    var acc: array<FragmentC, VALUE_FRAGMENTS>;
    var start = task.first_page_start;
    while start <= task.last_key {
        stage_keys(thread);
        workgroupBarrier();
        let next_start = start + KEYS + select(0, (task.splits - 1) * PAGE_TOKENS, (start + KEYS) % PAGE_TOKENS == 0);
        if next_start <= task.last_key {
            fetch(task, next_start, thread);
        }

        @unroll for (var key_fragment = 0u; key_fragment < KEYS / FRAGMENT_SIZE; key_fragment++) {
            var scores = FragmentC();
            @unroll for (var fragment = 0u; fragment < KEY_FRAGMENTS; fragment++) {
                let source =
                    key_fragment * FRAGMENT_SIZE * HEAD_PITCH + key_channels + fragment * FRAGMENT_SIZE / ELEMENT_SIZE;
                scores =
                    coopMultiplyAdd(own_queries[fragment], coopLoad<FragmentB>(&sh_heads[source], HEAD_PITCH), scores);
            }
            coopStore(scores, &sh_scores[own_scores + key_fragment * FRAGMENT_SIZE * SCORE_PITCH], SCORE_PITCH);
        }
        workgroupBarrier();
        if CHANNEL_WARPS > 1 {
            reduce_scores(query, lane);
            workgroupBarrier();
        }
        apply_mask(task, start, query);
        let rescale = online_softmax(start, query, lane, &running);
        workgroupBarrier();

        if start > 0 && atomicLoad(&sh_rescaled_at[0]) == start {
            @unroll for (var fragment = 0u; fragment < VALUE_FRAGMENTS; fragment++) {
                coopStore(acc[fragment], &sh_scores[own_scores], SCORE_PITCH);
                workgroupBarrier();
                for (var channel = lane; channel < CHANNEL_WARPS * FRAGMENT_SIZE; channel += LANES) {
                    sh_scores[(channel / FRAGMENT_SIZE * KEYS + channel % FRAGMENT_SIZE) * SCORE_PITCH + query] *=
                        rescale;
                }
                workgroupBarrier();
                acc[fragment] = coopLoad<FragmentC>(&sh_scores[own_scores], SCORE_PITCH);
                workgroupBarrier();
            }
        }
        @unroll for (var key_fragment = 0u; key_fragment < KEYS / FRAGMENT_SIZE; key_fragment++) {
            let probs =
                coopLoad<FragmentA>(&sh_probs[key_fragment * FRAGMENT_SIZE * PROB_PITCH + warp_query], PROB_PITCH);
            @unroll for (var fragment = 0u; fragment < VALUE_FRAGMENTS; fragment++) {
                let source = (FIRST_VALUE + key_fragment * FRAGMENT_SIZE) * HEAD_PITCH + value_channels
                    + fragment * FRAGMENT_SIZE / ELEMENT_SIZE;
                acc[fragment] =
                    coopMultiplyAdd(probs, coopLoadT<FragmentB>(&sh_heads[source], HEAD_PITCH), acc[fragment]);
            }
        }
        workgroupBarrier();
        start = next_start;
    }

    // From here on neighbouring threads share a query, so that their stores are coalesced.
    let softmax = reduce_softmax(thread, running, thread / LANES);
    @unroll for (var fragment = 0u; fragment < VALUE_FRAGMENTS; fragment++) {
        workgroupBarrier();
        coopStore(acc[fragment], &sh_scores[own_scores], SCORE_PITCH);
        workgroupBarrier();
        write_fragment(task, fragment, thread / LANES, thread % LANES, softmax);
    }
}

// Reduces the threads' softmax states, and returns the complete state of `wanted_query`.
fn reduce_softmax(thread: u32, own: SoftmaxState, wanted_query: u32) -> SoftmaxState {
    sh_exp_sums[thread] = own.exp_sum;
    sh_scores[thread % QUERIES] = own.max_score;
    workgroupBarrier();
    var reduced = SoftmaxState(sh_scores[wanted_query], 0.0);
    @unroll for (var lane = 0u; lane < LANES; lane++) {
        reduced.exp_sum += sh_exp_sums[lane * QUERIES + wanted_query];
    }
    return reduced;
}

// Writes out the accumulator fragments that the warps have stored in `sh_scores`, one each.
fn write_fragment(task: Task, fragment: u32, query: u32, lane: u32, softmax: SoftmaxState) {
    for (var channel = 4 * lane; channel < CHANNEL_WARPS * FRAGMENT_SIZE; channel += 4 * LANES) {
        var acc: vec4<f32>;
        @unroll for (var next = 0u; next < 4; next++) {
            acc[next] =
                sh_scores[(channel / FRAGMENT_SIZE * KEYS + channel % FRAGMENT_SIZE + next) * SCORE_PITCH + query];
        }
        write_output(
            task,
            query,
            ((channel / FRAGMENT_SIZE * VALUE_FRAGMENTS + fragment) * FRAGMENT_SIZE + channel % FRAGMENT_SIZE) / 4,
            acc,
            softmax,
        );
    }
}
