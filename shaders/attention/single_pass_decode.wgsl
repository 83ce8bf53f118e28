// Attention for a few rows with short contexts, where a second dispatch to join splits would take longer than they save.
// A workgroup has one head of one row. A team lies within a subgroup, with a thread for each quad of the head, and takes
// TEAM_KEYS keys at a time.

import constants::{OUTPUT_QUADS, SCALE, TEAM_BITS, TEAM_QUADS, THREADS};
import package::lib::attention::{Task, is_empty, key_start, keys_from, query_quad, row_and_head, sees, task_of};
import package::lib::kv_cache::{Cached, from_cached};
import package::lib::prefetch::together;
import package::lib::math::LOWEST;
import package::lib::reduce::Thread;
import package::lib::attention_partials::{NO_SHARE, Share, TEAMS, joined, write_joined};
import package::lib::step::{PAGE_TOKENS, batch};

@group(0) @binding(2) var<storage> keys: array<Cached>;
@group(0) @binding(3) var<storage> values: array<Cached>;

// It divides a page.
const TEAM_KEYS = 8u;

fn head_sum(part: f32) -> f32 {
    var sum = part;
    @unroll for (var bit = 0u; bit < TEAM_BITS; bit++) {
        sum += subgroupShuffleXor(sum, 1u << bit);
    }
    return sum;
}

fn share_from(start: u32, task: Task, query: vec4<f32>, quad: u32) -> Share {
    var own_keys: array<Cached, TEAM_KEYS>;
    var own_values: array<Cached, TEAM_KEYS>;
    if together((start - task.first_start) / PAGE_TOKENS, arrayLength(&keys)) {
        let run = keys_from(task, start);
        @unroll for (var key = 0u; key < TEAM_KEYS; key++) {
            own_keys[key] = keys[key_start(run, key) + quad];
            own_values[key] = values[key_start(run, key) + quad];
        }
    }
    var scores: array<f32, TEAM_KEYS>;
    var share = NO_SHARE;
    @unroll for (var key = 0u; key < TEAM_KEYS; key++) {
        // An unseen key has no weight even where none is seen.
        scores[key] = select(2 * LOWEST, head_sum(dot(query, from_cached(own_keys[key]))), sees(task, 0, start + key));
        share.softmax.reference = max(share.softmax.reference, scores[key]);
    }
    @unroll for (var key = 0u; key < TEAM_KEYS; key++) {
        let weight = exp2(scores[key] - share.softmax.reference);
        share.mixed += weight * from_cached(own_values[key]);
        share.softmax.total += weight;
    }
    return share;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, own: Thread) {
    let task = task_of(batch.spans[group.z], group.x, 0, group.y, 1);
    if is_empty(task) {
        return;
    }
    let thread = own.subgroup * own.lanes + own.lane;
    let quad = thread % TEAM_QUADS;
    let query = query_quad(task, 0, quad) * SCALE;
    var share = NO_SHARE;
    for (var start = task.first_start + thread / TEAM_QUADS * TEAM_KEYS; start <= task.last_key; start += TEAMS * TEAM_KEYS) {
        share = joined(share, share_from(start, task, query, quad));
    }
    let at = row_and_head(task, 0);
    let place = (task.span.first_row + at.x) * OUTPUT_QUADS + at.y * TEAM_QUADS + quad;
    write_joined(thread, share, (task.last_key - task.first_start) / TEAM_KEYS + 1, place, true);
}
