// The split-KV reduction of flash decoding: merges the partial results that the splits of attention wrote. A workgroup
// computes THREAD_GROUP_SIZE vec4s of one row, and its thread groups divide the splits between them.

import constants::{HEADS, OUTPUT_HEAD_VEC4S, THREADS, THREAD_GROUP_SIZE, VALUE_VEC4S};
import package::lib::attention::{first_key, last_key, partial_index, partial_softmaxes, partials, single_row};
import package::lib::attention_partials::{EMPTY_PARTIAL, Partial, THREAD_GROUPS, merge_and_write, merge_partials};
import package::lib::step::PAGE_TOKENS;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = single_row(group.y);
    let splits = partial_softmaxes.splits;
    let first_page = first_key(row.position) / PAGE_TOKENS;
    let pages = min(last_key(row, row.position) / PAGE_TOKENS + 1 - first_page, splits);
    let row_vec4 = group.x * THREAD_GROUP_SIZE + thread % THREAD_GROUP_SIZE;
    let head = row_vec4 / OUTPUT_HEAD_VEC4S;
    let vec4_idx = row_vec4 % OUTPUT_HEAD_VEC4S;
    var own = EMPTY_PARTIAL;
    if head < HEADS && vec4_idx < VALUE_VEC4S {
        for (var page = thread / THREAD_GROUP_SIZE; page < pages; page += THREAD_GROUPS) {
            let partial = partial_index(group.y, head, (first_page + page) % splits, splits);
            let acc = partials[partial * VALUE_VEC4S + vec4_idx];
            own = merge_partials(own, Partial(acc, partial_softmaxes.states[partial]));
        }
    }
    merge_and_write(thread, own, pages, min(head, HEADS - 1), row.first, row_vec4);
}
