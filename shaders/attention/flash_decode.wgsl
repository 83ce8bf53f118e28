// Flash attention for decoding rows, on subgroups. Its loop has no barrier, so each subgroup keeps its own loads in
// flight. A workgroup takes the QUERIES of one row that read the same KV head.
//
// A thread group is LANES neighbouring threads of one subgroup, which share the channels of a head. It takes GROUP_KEYS
// keys at a time, with an online softmax of its own, and the thread groups are merged at the end.
//
// A thread has its channels of all the queries. Its slot `s` holds query `s ^ (lane % QUERIES)`, so the lanes can swap
// and add their partial scores with constant indices until each has the whole score of its slot 0.

import constants::{GROUP_KEYS, HEAD_VEC4S, KV_PITCH, LANES, LANE_BITS, MERGED_VEC4S, QUERIES, QUERY_BITS, SCALE, THREADS};
import package::lib::attention::{
    SoftmaxState, Task, is_empty, is_visible, load_query, make_task, publish_splits, write_output,
};
import package::lib::grid::unfold_group;
import package::lib::kv_cache::{KvVec4, decode_kv, kv_offset};
import package::lib::kv_read::{keys, load_key, load_value};
import package::lib::math::{NEG_INF, add_dot};
import package::lib::prefetch::opaque_true;
import package::lib::reduce::Thread;
import package::lib::step::PAGE_TOKENS;

const LANE_VEC4S = HEAD_VEC4S / LANES;
const THREAD_GROUPS = THREADS / LANES;
// A thread accumulates this many vec4s: for each of its vec4s of a head, one for each slot.
const SUM_VEC4S = LANE_VEC4S * QUERIES;

var<workgroup> sh_softmaxes: array<array<SoftmaxState, QUERIES>, THREAD_GROUPS>;
var<workgroup> sh_sums: array<array<vec4<f32>, THREADS>, MERGED_VEC4S>;

// The keys and the values are loaded one round ahead.
var<private> next_keys: array<array<KvVec4, LANE_VEC4S>, GROUP_KEYS>;
var<private> next_values: array<array<KvVec4, LANE_VEC4S>, GROUP_KEYS>;
var<private> own_queries: array<vec4<f32>, SUM_VEC4S>;
var<private> own_sums: array<vec4<f32>, SUM_VEC4S>;

// Returns the position of a key that is counted through the task's own pages.
fn position_of(task: Task, key: u32) -> u32 {
    return task.first_page_start + key / PAGE_TOKENS * task.splits * PAGE_TOKENS + key % PAGE_TOKENS;
}

// Returns where GROUP_KEYS keys start in the cache. Past the task's end it returns the last keys that it has.
fn offset_of(task: Task, key: u32) -> u32 {
    let start = min(position_of(task, key), task.last_key / GROUP_KEYS * GROUP_KEYS);
    return kv_offset(task.rows.block_table, start, task.kv_head);
}

fn fetch(offset: u32, lane: u32) {
    @unroll for (var key = 0u; key < GROUP_KEYS; key++) {
        @unroll for (var iter = 0u; iter < LANE_VEC4S; iter++) {
            next_keys[key][iter] = load_key(offset + key * KV_PITCH, iter * LANES + lane);
            next_values[key][iter] = load_value(offset + key * KV_PITCH, iter * LANES + lane);
        }
    }
}

// Returns the score of the query in slot 0 with one key.
fn score_of(key: array<KvVec4, LANE_VEC4S>) -> f32 {
    var scores = array<f32, QUERIES>();
    @unroll for (var item = 0u; item < SUM_VEC4S; item++) {
        scores[item % QUERIES] = add_dot(scores[item % QUERIES], own_queries[item], decode_kv(key[item / QUERIES]));
    }
    // The lane `s` away has this lane's query in its slot `s`.
    var score = scores[0];
    @unroll for (var slot = 1u; slot < QUERIES; slot++) {
        score += subgroupShuffleXor(scores[slot], slot);
    }
    @unroll for (var bit = QUERY_BITS; bit < LANE_BITS; bit++) {
        score += subgroupShuffleXor(score, 1u << bit);
    }
    return score;
}

// Returns a value for each slot, given each lane's value for its slot 0.
fn for_all_slots(own: f32) -> array<f32, QUERIES> {
    var values: array<f32, QUERIES>;
    values[0] = own;
    @unroll for (var slot = 1u; slot < QUERIES; slot++) {
        values[slot] = subgroupShuffleXor(own, slot);
    }
    return values;
}

fn rescale_sums(factor: f32) {
    let factors = for_all_slots(factor);
    @unroll for (var item = 0u; item < SUM_VEC4S; item++) {
        own_sums[item] *= factors[item % QUERIES];
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>, own: Thread) {
    let group = unfold_group(folded);
    let task = make_task(group, groups.x, QUERIES);
    publish_splits(task, group, own.index);
    if is_empty(task) {
        return;
    }
    let thread = own.subgroup * own.lanes + own.lane;
    let lane = thread % LANES;
    let own_key = thread / LANES * GROUP_KEYS;
    const ROUND_KEYS = THREAD_GROUPS * GROUP_KEYS;
    if opaque_true(0, arrayLength(&keys)) {
        fetch(offset_of(task, own_key), lane);
    }
    var next_offset = offset_of(task, ROUND_KEYS + own_key);
    @unroll for (var item = 0u; item < SUM_VEC4S; item++) {
        own_queries[item] = load_query(task, (item ^ lane) % QUERIES, item / QUERIES * LANES + lane) * SCALE;
    }

    var running = SoftmaxState(NEG_INF, 0.0);
    for (var first = 0u; position_of(task, first) <= task.last_key; first += ROUND_KEYS) {
        let start = position_of(task, first + own_key);
        let has_next = position_of(task, first + ROUND_KEYS) <= task.last_key;
        let round_keys = next_keys;
        var round_values = next_values;
        if has_next {
            fetch(next_offset, lane);
            next_offset = offset_of(task, first + 2 * ROUND_KEYS + own_key);
        } else {
            // Past the last key, a page may hold anything, and no weight is small enough to hide a NaN.
            @unroll for (var key = 0u; key < GROUP_KEYS; key++) {
                if start + key > task.last_key {
                    round_values[key] = array<KvVec4, LANE_VEC4S>();
                }
            }
        }
        var scores: array<f32, GROUP_KEYS>;
        var max_score = running.max_score;
        @unroll for (var key = 0u; key < GROUP_KEYS; key++) {
            // A masked score is below the initial maximum, so it gets no weight even where every key is masked.
            scores[key] = select(2 * NEG_INF, score_of(round_keys[key]), is_visible(task, 0, start + key));
            max_score = max(max_score, scores[key]);
        }
        let rescale = exp2(running.max_score - max_score);
        running = SoftmaxState(max_score, running.exp_sum * rescale);
        rescale_sums(rescale);
        @unroll for (var key = 0u; key < GROUP_KEYS; key++) {
            let prob = exp2(scores[key] - max_score);
            running.exp_sum += prob;
            let probs = for_all_slots(prob);
            @unroll for (var item = 0u; item < SUM_VEC4S; item++) {
                own_sums[item] += probs[item % QUERIES] * decode_kv(round_values[key][item / QUERIES]);
            }
        }
    }
    merge_and_write(task, thread, running);
}

// Returns a query's softmax state over all thread groups.
fn merged_softmax(query: u32) -> SoftmaxState {
    var merged = SoftmaxState(NEG_INF, 0.0);
    @unroll for (var other = 0u; other < THREAD_GROUPS; other++) {
        merged.max_score = max(merged.max_score, sh_softmaxes[other][query].max_score);
    }
    @unroll for (var other = 0u; other < THREAD_GROUPS; other++) {
        let softmax = sh_softmaxes[other][query];
        merged.exp_sum += softmax.exp_sum * exp2(softmax.max_score - merged.max_score);
    }
    return merged;
}

// Adds up the thread groups' sums, MERGED_VEC4S of each thread's at a time.
fn merge_and_write(task: Task, thread: u32, own: SoftmaxState) {
    let lane = thread % LANES;
    if lane < QUERIES {
        sh_softmaxes[thread / LANES][lane] = own;
    }
    workgroupBarrier();
    let merged = merged_softmax(lane % QUERIES);
    rescale_sums(exp2(own.max_score - merged.max_score));
    @unroll for (var pass_index = 0u; pass_index < SUM_VEC4S / MERGED_VEC4S; pass_index++) {
        @unroll for (var item = 0u; item < MERGED_VEC4S; item++) {
            sh_sums[item][thread] = own_sums[pass_index * MERGED_VEC4S + item];
        }
        workgroupBarrier();
        if thread < MERGED_VEC4S * LANES {
            // The thread takes the query of its own slot 0, whose softmax it has, from the lane that has it in `item`.
            let item = pass_index * MERGED_VEC4S + thread / LANES;
            let source_lane = lane ^ (item % QUERIES);
            var sum = vec4(0.0);
            @unroll for (var other = 0u; other < THREAD_GROUPS; other++) {
                sum += sh_sums[thread / LANES][other * LANES + source_lane];
            }
            write_output(task, lane % QUERIES, item / QUERIES * LANES + source_lane, sum, merged);
        }
        workgroupBarrier();
    }
}
