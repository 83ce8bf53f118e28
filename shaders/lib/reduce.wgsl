// Sums and maxima over a workgroup of THREADS.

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

// A team is the threads that can add up their values without a barrier: a subgroup, or else a thread alone.
@if(SUBGROUPS) const MOST_TEAMS = (THREADS + 3) / 4;
@if(!SUBGROUPS) const MOST_TEAMS = THREADS;
// Where there are many teams, their sums are added up in two rounds: first in segments of so many.
@if(SUBGROUPS) const SEGMENT = 1u;
@if(!SUBGROUPS) const SEGMENT = select(1u, 16u, THREADS > 32);

fn team(thread: Thread) -> u32 {
    @if(SUBGROUPS) return thread.subgroup;
    @else return thread.index;
}

fn teams(thread: Thread) -> u32 {
    @if(SUBGROUPS) return thread.subgroups;
    @else return THREADS;
}

fn team_member(thread: Thread) -> u32 {
    @if(SUBGROUPS) return thread.lane;
    @else return 0;
}

fn team_size(thread: Thread) -> u32 {
    @if(SUBGROUPS) return thread.lanes;
    @else return 1;
}

fn team_sum(value: f32) -> f32 {
    @if(SUBGROUPS) return subgroupAdd(value);
    @else return value;
}

fn team_max(value: f32) -> f32 {
    @if(SUBGROUPS) return subgroupMax(value);
    @else return value;
}

struct Totals {
    sum: f32,
    largest: f32,
}

var<workgroup> sh_totals: array<Totals, MOST_TEAMS>;

fn joined_totals(first_team: u32, end: u32, step: u32) -> Totals {
    var totals = Totals(0.0, sh_totals[min(first_team, end - 1)].largest);
    for (var other = first_team; other < end; other += step) {
        totals = Totals(totals.sum + sh_totals[other].sum, max(totals.largest, sh_totals[other].largest));
    }
    return totals;
}

// Every thread must call this, and every thread gets the answer. THREADS must be 16 or a multiple of 32.
fn workgroup_totals(thread: Thread, term: f32, candidate: f32) -> Totals {
    sh_totals[team(thread)] = Totals(team_sum(term), team_max(candidate));
    workgroupBarrier();
    if SEGMENT > 1 {
        if thread.index % SEGMENT == 0 {
            sh_totals[thread.index] = joined_totals(thread.index, thread.index + SEGMENT, 1);
        }
        workgroupBarrier();
    }
    // Each team adds up all teams' totals for itself.
    let own = joined_totals(team_member(thread), teams(thread), team_size(thread) * SEGMENT);
    let totals = Totals(team_sum(own.sum), team_max(own.largest));
    workgroupBarrier();
    return totals;
}

fn workgroup_sum(thread: Thread, term: f32) -> f32 {
    return workgroup_totals(thread, term, 0.0).sum;
}

fn workgroup_max(thread: Thread, candidate: f32) -> f32 {
    return workgroup_totals(thread, 0.0, candidate).largest;
}
