// Adds up what PARTS workgroups have computed, within their own dispatch. Each thread leaves one term in memory, and the
// last workgroup to do so reads them all and goes on alone. No workgroup waits for another to run.
//
// WGSL does not order the accesses to different addresses, so the last workgroup may count the others before it sees
// their terms. A term is therefore never stored as zero, and a zero is read again. The reader then stores zeros, which
// is how the next dispatch expects the buffer.

import constants::{PARTS, THREADS};
import package::lib::broadcast::workgroup_broadcast;

// [sums, PARTS + 1, THREADS]: the terms, and then the number of parts that have arrived
@group(0) @binding(12) var<storage, read_write> split_sums: array<atomic<u32>>;

fn term_index(sum: u32, part: u32, thread: u32) -> u32 {
    return (sum * (PARTS + 1) + part) * THREADS + thread;
}

// Leaves the threads' terms as one part of a sum. Returns whether this workgroup was the last, and so must call
// `collect_parts`. Every thread must call this.
fn deposit_part(sum: u32, part: u32, thread: u32, term: f32) -> bool {
    // The bits are inverted, so that only a NaN has to change to avoid zero.
    atomicStore(&split_sums[term_index(sum, part, thread)], max(~bitcast<u32>(term), 1u));
    workgroupBarrier();
    var earlier = 0u;
    if thread == 0 {
        earlier = atomicAdd(&split_sums[term_index(sum, PARTS, 0)], 1u);
    }
    return workgroup_broadcast(thread == 0, vec2(earlier, 0)).x == PARTS - 1;
}

// Returns the sum of this thread's terms. The parts are added in their order, so the result is the same in every run.
fn collect_parts(sum: u32, thread: u32) -> f32 {
    if thread == 0 {
        atomicStore(&split_sums[term_index(sum, PARTS, 0)], 0u);
    }
    var words: array<u32, PARTS>;
    var least = 0u;
    while least == 0 {
        @unroll for (var part = 0u; part < PARTS; part++) {
            words[part] = atomicLoad(&split_sums[term_index(sum, part, thread)]);
        }
        least = 1;
        @unroll for (var part = 0u; part < PARTS; part++) {
            least = min(least, words[part]);
        }
    }
    var total = 0.0;
    @unroll for (var part = 0u; part < PARTS; part++) {
        // Exchanging each word for zero as it is read would be shorter, but NVIDIA's driver runs those one at a time.
        atomicStore(&split_sums[term_index(sum, part, thread)], 0u);
        total += bitcast<f32>(~words[part]);
    }
    return total;
}
