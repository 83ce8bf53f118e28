// The exact TOP_K of a row's scores, by radix select, in the order of their positions. Ties go to the lower position, so
// the choice depends on nothing but the scores. A workgroup has one row.

import constants::{SCORE_PITCH, THREADS, TOP_K};
import package::lib::step::{PAGE_TOKENS, Row, batch, page_start};

@group(0) @binding(1) var<storage> first_row: u32;
@group(0) @binding(2) var<storage> scores: array<vec4<u32>>; // [rows of a turn, SCORE_PITCH / 4]: the bits of floats
@group(0) @binding(3) var<storage, read_write> selected: array<u32>; // [rows, TOP_K]: places in the cache, in tokens

const BINS = 256u;
// Scores crowd into a few bins, so neighbouring threads count in separate copies.
const COPIES = 8u;
const THREAD_BINS = (BINS + THREADS - 1) / THREADS;
const SEGMENT = 16u;
// So many loads are under way at once.
const BUNDLE = 4u;

var<workgroup> sh_bins: array<array<atomic<u32>, COPIES>, BINS>;
var<workgroup> sh_counts: array<u32, THREADS>;
var<workgroup> sh_segments: array<u32, THREADS / SEGMENT>;
var<workgroup> sh_cut: Cut;

// Every rank above this is chosen, and so many of those equal to it.
struct Cut {
    rank: u32,
    ties: u32,
}

// Quads of integers in the order of the scores, with both zeros as one. They are 0 past the row's position, and only there.
fn ranks(turn_row: u32, row: Row, first_quad: u32, step: u32) -> array<vec4<u32>, BUNDLE> {
    var bundle: array<vec4<u32>, BUNDLE>;
    if first_quad <= row.position / 4 {
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            bundle[turn] = scores[turn_row * (SCORE_PITCH / 4) + min(first_quad + turn * step, row.position / 4)];
        }
    }
    @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
        let size = bundle[turn] & vec4(0x7fffffffu);
        let ordered = select(0x80000000u + size, 0x80000000u - size, bundle[turn] != size);
        let positions = 4 * (first_quad + turn * step) + vec4(0u, 1u, 2u, 3u);
        bundle[turn] = select(vec4(0u), ordered, positions <= vec4(row.position));
    }
    return bundle;
}

// The sum of the counts of the threads before this one. Every thread must call it.
fn count_before(thread: u32, count: u32) -> u32 {
    workgroupBarrier();
    sh_counts[thread] = count;
    workgroupBarrier();
    var before = 0u;
    @unroll for (var other = 0u; other < SEGMENT; other++) {
        before += select(0, sh_counts[thread / SEGMENT * SEGMENT + other], other < thread % SEGMENT);
    }
    if thread % SEGMENT == SEGMENT - 1 {
        sh_segments[thread / SEGMENT] = before + count;
    }
    workgroupBarrier();
    @unroll for (var segment = 0u; segment < THREADS / SEGMENT; segment++) {
        before += select(0, sh_segments[segment], segment < thread / SEGMENT);
    }
    return before;
}

// Empties a bin.
fn take_bin(bin: u32) -> u32 {
    var count = 0u;
    for (var copy = bin; copy < bin + COPIES; copy++) {
        count += atomicExchange(&sh_bins[bin][copy % COPIES], 0u);
    }
    return count;
}

// Finds the byte of the cut at `shift`, given those above it. Bin 0 has the highest byte.
fn narrowed(turn_row: u32, row: Row, thread: u32, cut: Cut, shift: u32) -> Cut {
    let known = 0xffffff00u << shift;
    for (var first = thread; first <= row.position / 4; first += BUNDLE * THREADS) {
        let bundle = ranks(turn_row, row, first, THREADS);
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            @unroll for (var lane = 0u; lane < 4; lane++) {
                let rank = bundle[turn][lane];
                if rank != 0 && (rank & known) == cut.rank {
                    atomicAdd(&sh_bins[255 - (rank >> shift) % BINS][thread % COPIES], 1u);
                }
            }
        }
    }
    workgroupBarrier();
    var counts: array<u32, THREAD_BINS>;
    var own = 0u;
    for (var turn = 0u; turn < THREAD_BINS && thread < BINS; turn++) {
        counts[turn] = take_bin(thread * THREAD_BINS + turn);
        own += counts[turn];
    }
    var above = count_before(thread, own);
    for (var turn = 0u; turn < THREAD_BINS; turn++) {
        if above < cut.ties && cut.ties <= above + counts[turn] {
            sh_cut = Cut(cut.rank | ((255 - thread * THREAD_BINS - turn) << shift), cut.ties - above);
        }
        above += counts[turn];
    }
    return workgroupUniformLoad(&sh_cut);
}

fn place_of(row: Row, position: u32) -> u32 {
    return page_start(row.page_list, position) + position % PAGE_TOKENS;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row_number = first_row + id.x;
    let row = batch.rows[row_number];
    if row.position < TOP_K {
        for (var position = thread; position <= row.position; position += THREADS) {
            selected[row_number * TOP_K + position] = place_of(row, position);
        }
        return;
    }
    for (var bin = thread; bin < BINS; bin += THREADS) {
        take_bin(bin);
    }
    workgroupBarrier();
    var cut = Cut(0, TOP_K);
    for (var byte = 1u; byte <= 4; byte++) {
        cut = narrowed(id.x, row, thread, cut, 32 - 8 * byte);
    }

    // Each thread has a run of positions, and learns from the others where its choices go.
    let run_quads = (row.position / 4 / THREADS / BUNDLE + 1) * BUNDLE;
    var above = vec4(0u);
    var tied = vec4(0u);
    for (var first = thread * run_quads; first < (thread + 1) * run_quads; first += BUNDLE) {
        let bundle = ranks(id.x, row, first, 1);
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            above += vec4<u32>(bundle[turn] > vec4(cut.rank));
            tied += vec4<u32>(bundle[turn] == vec4(cut.rank));
        }
    }
    var ties = count_before(thread, dot(tied, vec4(1u)));
    var entry = count_before(thread, dot(above, vec4(1u))) + min(ties, cut.ties);
    for (var first = thread * run_quads; first < (thread + 1) * run_quads; first += BUNDLE) {
        let bundle = ranks(id.x, row, first, 1);
        // The bundle lies within one page.
        let place = place_of(row, min(4 * first, row.position));
        @unroll for (var item = 0u; item < 4 * BUNDLE; item++) {
            let rank = bundle[item / 4][item % 4];
            ties += u32(rank == cut.rank);
            if rank > cut.rank || (rank == cut.rank && ties <= cut.ties) {
                selected[row_number * TOP_K + entry] = place + item;
                entry++;
            }
        }
    }
}
