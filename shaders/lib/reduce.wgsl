// Sum and max reductions over a workgroup of THREADS, with or without subgroups.

import constants::THREADS;

@if(SUBGROUPS && BROWSER) enable subgroups;
@if(SUBGROUPS) diagnostic(off, subgroup_uniformity);

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @if(SUBGROUPS) @builtin(subgroup_id) subgroup: u32,
    @if(SUBGROUPS) @builtin(num_subgroups) subgroups: u32,
    @if(SUBGROUPS) @builtin(subgroup_invocation_id) lane: u32,
    @if(SUBGROUPS) @builtin(subgroup_size) lanes: u32,
}

// A warp is the set of threads that can reduce their values without a barrier: a subgroup or, on a device without
// subgroups, a single thread. A subgroup has at least four threads.
@if(SUBGROUPS) const MAX_WARPS = (THREADS + 3) / 4;
@if(!SUBGROUPS) const MAX_WARPS = THREADS;
// Where there are many warps, their results are reduced in two passes, the first over segments of this many.
@if(SUBGROUPS) const SEGMENT = 1u;
@if(!SUBGROUPS) const SEGMENT = select(1u, 16u, THREADS > 32);

fn warp(thread: Thread) -> u32 {
    @if(SUBGROUPS) return thread.subgroup;
    @else return thread.index;
}

fn warps(thread: Thread) -> u32 {
    @if(SUBGROUPS) return thread.subgroups;
    @else return THREADS;
}

fn warp_lane(thread: Thread) -> u32 {
    @if(SUBGROUPS) return thread.lane;
    @else return 0;
}

fn warp_size(thread: Thread) -> u32 {
    @if(SUBGROUPS) return thread.lanes;
    @else return 1;
}

fn warp_sum(value: f32) -> f32 {
    @if(SUBGROUPS) return subgroupAdd(value);
    @else return value;
}

fn warp_max(value: f32) -> f32 {
    @if(SUBGROUPS) return subgroupMax(value);
    @else return value;
}

struct SumAndMax {
    sum: f32,
    max: f32,
}

var<workgroup> sh_warp_totals: array<SumAndMax, MAX_WARPS>;

fn reduce_warps(first_warp: u32, end: u32, stride: u32) -> SumAndMax {
    var totals = SumAndMax(0.0, sh_warp_totals[min(first_warp, end - 1)].max);
    for (var other = first_warp; other < end; other += stride) {
        totals = SumAndMax(totals.sum + sh_warp_totals[other].sum, max(totals.max, sh_warp_totals[other].max));
    }
    return totals;
}

// Returns the sum of all threads' `term` and the maximum of their `candidate`, to every thread. Every thread must call
// this. THREADS must be 16 or a multiple of 32.
fn workgroup_sum_and_max(thread: Thread, term: f32, candidate: f32) -> SumAndMax {
    sh_warp_totals[warp(thread)] = SumAndMax(warp_sum(term), warp_max(candidate));
    workgroupBarrier();
    if SEGMENT > 1 {
        if thread.index % SEGMENT == 0 {
            sh_warp_totals[thread.index] = reduce_warps(thread.index, thread.index + SEGMENT, 1);
        }
        workgroupBarrier();
    }
    // Each warp reduces all warps' results for itself.
    let own = reduce_warps(warp_lane(thread), warps(thread), warp_size(thread) * SEGMENT);
    let totals = SumAndMax(warp_sum(own.sum), warp_max(own.max));
    workgroupBarrier();
    return totals;
}

fn workgroup_sum(thread: Thread, term: f32) -> f32 {
    return workgroup_sum_and_max(thread, term, 0.0).sum;
}

fn workgroup_max(thread: Thread, candidate: f32) -> f32 {
    return workgroup_sum_and_max(thread, 0.0, candidate).max;
}
