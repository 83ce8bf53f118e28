// The exact TOP_K of a row's indexer scores, by radix select, listed in the order of their positions. A tie goes to the
// lower position, so the selection depends only on the scores. A workgroup handles one row.

import constants::{SCORE_PITCH, THREADS, TOP_K};
import package::lib::broadcast::workgroup_broadcast;
import package::lib::step::{PAGE_TOKENS, Row, batch, page_start};

@group(0) @binding(1) var<storage> first_row: u32; // the first row of this pass
@group(0) @binding(2) var<storage> scores: array<vec4<u32>>; // [rows of a pass, SCORE_PITCH / 4]: f32 bits
@group(0) @binding(3) var<storage, read_write> selected: array<u32>; // [rows, TOP_K]: token indices into the KV cache

const BINS = 256u;
// Scores crowd into a few bins, so neighbouring threads count in separate copies of the histogram.
const COPIES = 8u;
const THREAD_BINS = (BINS + THREADS - 1) / THREADS;
const SEGMENT = 16u;
// A thread has this many loads in flight at once.
const LOAD_BATCH = 4u;

var<workgroup> sh_bins: array<array<atomic<u32>, COPIES>, BINS>;
var<workgroup> sh_counts: array<u32, THREADS>;
var<workgroup> sh_segments: array<u32, THREADS / SEGMENT>;

// The selection is every position whose sort key is above `sort_key`, and the first `ties` positions that equal it.
struct Threshold {
    sort_key: u32,
    ties: u32,
}

// Loads scores as integers that sort as the floats do, with +0 and −0 equal. A sort key is 0 past the row's position,
// and only there.
fn load_sort_keys(pass_row: u32, row: Row, first_vec4: u32, stride: u32) -> array<vec4<u32>, LOAD_BATCH> {
    var sort_keys: array<vec4<u32>, LOAD_BATCH>;
    if first_vec4 <= row.position / 4 {
        @unroll for (var iter = 0u; iter < LOAD_BATCH; iter++) {
            sort_keys[iter] = scores[pass_row * (SCORE_PITCH / 4) + min(first_vec4 + iter * stride, row.position / 4)];
        }
    }
    @unroll for (var iter = 0u; iter < LOAD_BATCH; iter++) {
        let magnitude = sort_keys[iter] & vec4(0x7fffffffu);
        let ordered = select(0x80000000u + magnitude, 0x80000000u - magnitude, sort_keys[iter] != magnitude);
        let positions = 4 * (first_vec4 + iter * stride) + vec4(0u, 1u, 2u, 3u);
        sort_keys[iter] = select(vec4(0u), ordered, positions <= vec4(row.position));
    }
    return sort_keys;
}

// Returns the sum of the counts of the threads before this one. Every thread must call this.
fn exclusive_scan(thread: u32, count: u32) -> u32 {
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

// Returns a bin's count, summed over its copies, and resets the bin.
fn take_bin(bin: u32) -> u32 {
    var count = 0u;
    for (var copy = bin; copy < bin + COPIES; copy++) {
        count += atomicExchange(&sh_bins[bin][copy % COPIES], 0u);
    }
    return count;
}

// Finds the threshold's byte at `shift`, given its higher bytes. Bin 0 counts the highest value of the byte.
fn radix_pass(pass_row: u32, row: Row, thread: u32, threshold: Threshold, shift: u32) -> Threshold {
    let known = 0xffffff00u << shift;
    for (var first = thread; first <= row.position / 4; first += LOAD_BATCH * THREADS) {
        let sort_keys = load_sort_keys(pass_row, row, first, THREADS);
        @unroll for (var iter = 0u; iter < LOAD_BATCH; iter++) {
            @unroll for (var lane = 0u; lane < 4; lane++) {
                let sort_key = sort_keys[iter][lane];
                if sort_key != 0 && (sort_key & known) == threshold.sort_key {
                    atomicAdd(&sh_bins[255 - (sort_key >> shift) % BINS][thread % COPIES], 1u);
                }
            }
        }
    }
    workgroupBarrier();
    var counts: array<u32, THREAD_BINS>;
    var own = 0u;
    for (var iter = 0u; iter < THREAD_BINS && thread < BINS; iter++) {
        counts[iter] = take_bin(thread * THREAD_BINS + iter);
        own += counts[iter];
    }
    var above = exclusive_scan(thread, own);
    // The thread that has the threshold's bin finds at least one tie in it.
    var found = vec2(0u);
    for (var iter = 0u; iter < THREAD_BINS; iter++) {
        if above < threshold.ties && threshold.ties <= above + counts[iter] {
            found = vec2(threshold.sort_key | ((255 - thread * THREAD_BINS - iter) << shift), threshold.ties - above);
        }
        above += counts[iter];
    }
    found = workgroup_broadcast(found.y > 0, found);
    return Threshold(found.x, found.y);
}

fn cache_index(row: Row, position: u32) -> u32 {
    return page_start(row.block_table, position) + position % PAGE_TOKENS;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row_number = first_row + id.x;
    let row = batch.rows[row_number];
    if row.position < TOP_K {
        for (var position = thread; position <= row.position; position += THREADS) {
            selected[row_number * TOP_K + position] = cache_index(row, position);
        }
        return;
    }
    for (var bin = thread; bin < BINS; bin += THREADS) {
        take_bin(bin);
    }
    workgroupBarrier();
    var threshold = Threshold(0, TOP_K);
    for (var byte = 1u; byte <= 4; byte++) {
        threshold = radix_pass(id.x, row, thread, threshold, 32 - 8 * byte);
    }

    // Each thread takes a range of positions. A prefix sum tells it where in the list its selections go.
    let thread_vec4s = (row.position / 4 / THREADS / LOAD_BATCH + 1) * LOAD_BATCH;
    var above = vec4(0u);
    var tied = vec4(0u);
    for (var first = thread * thread_vec4s; first < (thread + 1) * thread_vec4s; first += LOAD_BATCH) {
        let sort_keys = load_sort_keys(id.x, row, first, 1);
        @unroll for (var iter = 0u; iter < LOAD_BATCH; iter++) {
            above += vec4<u32>(sort_keys[iter] > vec4(threshold.sort_key));
            tied += vec4<u32>(sort_keys[iter] == vec4(threshold.sort_key));
        }
    }
    var ties = exclusive_scan(thread, dot(tied, vec4(1u)));
    var entry = exclusive_scan(thread, dot(above, vec4(1u))) + min(ties, threshold.ties);
    for (var first = thread * thread_vec4s; first < (thread + 1) * thread_vec4s; first += LOAD_BATCH) {
        let sort_keys = load_sort_keys(id.x, row, first, 1);
        // The positions of one batch of loads lie within one page.
        let offset = cache_index(row, min(4 * first, row.position));
        @unroll for (var item = 0u; item < 4 * LOAD_BATCH; item++) {
            let sort_key = sort_keys[item / 4][item % 4];
            ties += u32(sort_key == threshold.sort_key);
            if sort_key > threshold.sort_key || (sort_key == threshold.sort_key && ties <= threshold.ties) {
                selected[row_number * TOP_K + entry] = offset + item;
                entry++;
            }
        }
    }
}
