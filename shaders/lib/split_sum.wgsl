// Adds up what PARTS workgroups have computed, within their own dispatch. Each leaves its terms in memory, and the last
// one to do so reads them all and goes on alone. No workgroup waits for another to run.
//
// WGSL does not order the accesses to different addresses, so the last workgroup may count the others before it sees
// their terms. A term is therefore never stored as zero, and a zero is read again. The reader then stores zeros,
// which is how the next dispatch expects the buffer.

import constants::{PARTS, TERMS, THREADS};
import package::lib::broadcast::workgroup_broadcast;

// [sums, SUM_WORDS]: the terms as [PARTS, TERMS, THREADS], and then the number of parts that have arrived
@group(0) @binding(12) var<storage, read_write> split_sums: array<atomic<u32>>;

const SUM_WORDS = (PARTS * TERMS + 1) * THREADS;

fn term_index(sum: u32, part: u32, term: u32, thread: u32) -> u32 {
    return sum * SUM_WORDS + (part * TERMS + term) * THREADS + thread;
}

// Leaves the first TERMS of each thread's `terms` as one part of a sum. Returns whether this workgroup was the last, and
// so must call `collect_parts`. Every thread must call this.
fn deposit_part(sum: u32, part: u32, thread: u32, terms: vec4<f32>) -> bool {
    @unroll for (var term = 0u; term < TERMS; term++) {
        // The bits are inverted, so that only a NaN has to change to avoid zero.
        atomicStore(&split_sums[term_index(sum, part, term, thread)], max(~bitcast<u32>(terms[term]), 1u));
    }
    workgroupBarrier();
    var earlier = 0u;
    if thread == 0 {
        earlier = atomicAdd(&split_sums[term_index(sum, PARTS, 0, 0)], 1u);
    }
    return workgroup_broadcast(thread == 0, vec2(earlier, 0)).x == PARTS - 1;
}

// Returns the sums of this thread's terms. The parts are added in their order, so the result is the same in every run.
fn collect_parts(sum: u32, thread: u32) -> vec4<f32> {
    if thread == 0 {
        atomicStore(&split_sums[term_index(sum, PARTS, 0, 0)], 0u);
    }
    var words: array<u32, PARTS * TERMS>;
    var least = 0u;
    while least == 0 {
        @unroll for (var word = 0u; word < PARTS * TERMS; word++) {
            words[word] = atomicLoad(&split_sums[term_index(sum, 0, word, thread)]);
        }
        least = 1;
        @unroll for (var word = 0u; word < PARTS * TERMS; word++) {
            least = min(least, words[word]);
        }
    }
    var sums: vec4<f32>;
    @unroll for (var word = 0u; word < PARTS * TERMS; word++) {
        // Exchanging each word for zero as it is read would be shorter, but NVIDIA's driver runs those one at a time.
        atomicStore(&split_sums[term_index(sum, 0, word, thread)], 0u);
        sums[word % TERMS] += bitcast<f32>(~words[word]);
    }
    return sums;
}
