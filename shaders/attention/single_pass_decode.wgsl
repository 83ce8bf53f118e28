// Decode attention in a single pass, for few rows with short contexts, where a second dispatch to reduce split-KV
// partials would cost more than the splits save.
//
// A workgroup computes one head of one row. A thread group lies within a subgroup, has one thread for each vec4 of the
// head, and takes GROUP_KEYS keys at a time.

import constants::{KV_HEADS, SCALE, THREADS, THREAD_GROUP_BITS, THREAD_GROUP_SIZE};
import package::lib::attention::{
    Task, is_empty, is_visible, key_offset, key_range, load_query, make_task, row_and_head,
};
import package::lib::attention_partials::{EMPTY_PARTIAL, Partial, THREAD_GROUPS, merge_and_write, merge_partials};
import package::lib::kv_cache::{KvVec4, decode_kv};
import package::lib::kv_read::{keys, load_key, load_value};
import package::lib::math::NEG_INF;
import package::lib::prefetch::opaque_true;
import package::lib::reduce::Thread;
import package::lib::step::PAGE_TOKENS;

// This number must divide PAGE_TOKENS.
const GROUP_KEYS = 8u;

// Sums a value over the thread group, by a butterfly of shuffles.
fn head_sum(part: f32) -> f32 {
    var sum = part;
    @unroll for (var bit = 0u; bit < THREAD_GROUP_BITS; bit++) {
        sum += subgroupShuffleXor(sum, 1u << bit);
    }
    return sum;
}

fn attend_to_keys(start: u32, task: Task, vec4_idx: u32) -> Partial {
    var own_keys: array<KvVec4, GROUP_KEYS>;
    var own_values: array<KvVec4, GROUP_KEYS>;
    var query: vec4<f32>;
    if opaque_true((start - task.first_page_start) / PAGE_TOKENS, arrayLength(&keys)) {
        let keys_in_page = key_range(task, min(start, task.last_key));
        @unroll for (var key = 0u; key < GROUP_KEYS; key++) {
            own_keys[key] = load_key(key_offset(keys_in_page, key), vec4_idx);
            own_values[key] = load_value(key_offset(keys_in_page, key), vec4_idx);
        }
        query = load_query(task, 0, vec4_idx);
    }
    query *= SCALE;
    var scores: array<f32, GROUP_KEYS>;
    var partial = EMPTY_PARTIAL;
    @unroll for (var key = 0u; key < GROUP_KEYS; key++) {
        // A masked score is below the initial maximum, so it gets no weight even where every key is masked.
        scores[key] =
            select(2 * NEG_INF, head_sum(dot(query, decode_kv(own_keys[key]))), is_visible(task, 0, start + key));
        partial.softmax.max_score = max(partial.softmax.max_score, scores[key]);
    }
    @unroll for (var key = 0u; key < GROUP_KEYS; key++) {
        let prob = exp2(scores[key] - partial.softmax.max_score);
        partial.acc += prob * decode_kv(own_values[key]);
        partial.softmax.exp_sum += prob;
    }
    return partial;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, own: Thread) {
    let task = make_task(group, KV_HEADS, 1);
    if is_empty(task) {
        return;
    }
    let thread = own.subgroup * own.lanes + own.lane;
    let vec4_idx = thread % THREAD_GROUP_SIZE;
    var partial = EMPTY_PARTIAL;
    // A whole subgroup leaves the loop together, because a driver makes shuffles slow wherever threads may diverge.
    for (
        var start = task.first_page_start + own.subgroup * own.lanes / THREAD_GROUP_SIZE * GROUP_KEYS;
        start <= task.last_key;
        start += THREAD_GROUPS * GROUP_KEYS
    ) {
        let own_start = start + own.lane / THREAD_GROUP_SIZE * GROUP_KEYS;
        partial = merge_partials(partial, attend_to_keys(own_start, task, vec4_idx));
    }
    let row_head = row_and_head(task, 0);
    let row_vec4 = row_head.y * THREAD_GROUP_SIZE + vec4_idx;
    let used_groups = (task.last_key - task.first_page_start) / GROUP_KEYS + 1;
    merge_and_write(thread, partial, used_groups, row_head.y, task.rows.first + row_head.x, row_vec4);
}
