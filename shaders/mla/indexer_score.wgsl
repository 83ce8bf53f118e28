// The scores of the sparse-attention indexer: Σ weight · max(0, query · key) over its heads. A workgroup scores a range
// of earlier positions for one row. A thread has THREAD_KEYS keys, and takes UNROLL heads at a time.

import constants::{
    INDEX_HEADS, INDEX_VEC4S, QUERY_VEC4S, SCORE_PITCH, THREADS, THREAD_KEYS, TOP_K, UNROLL, WEIGHT_STRIDE,
};
import package::lib::grid::unfold_group;
import package::lib::indexer_cache::indexer_key_offset;
import package::lib::kv_cache::{KvVec4, decode_kv};
import package::lib::prefetch::opaque_true;
import package::lib::step::{PAGE_TOKENS, batch};

// A step's rows are scored in passes of as many rows as `scores` holds.
@group(0) @binding(1) var<storage> first_row: u32; // the first row of this pass
@group(0) @binding(2) var<storage> queries: array<vec4<f32>>; // [rows, QUERY_VEC4S]
@group(0) @binding(3) var<storage> weights: array<f32>; // [rows, WEIGHT_STRIDE]
@group(0) @binding(4) var<storage> keys: array<KvVec4>; // [pages, INDEX_VEC4S, PAGE_TOKENS]
@group(0) @binding(5) var<storage, read_write> scores: array<f32>; // [rows of a pass, SCORE_PITCH]

// This many vec4s of each key are loaded at once.
const LOAD_BATCH = 8 / THREAD_KEYS;

var<workgroup> sh_queries: array<array<vec4<f32>, UNROLL>, INDEX_VEC4S>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let id = unfold_group(folded);
    let row_number = first_row + id.y;
    let row = batch.rows[row_number];
    let first = id.x * THREADS * THREAD_KEYS;
    // A row with no more than TOP_K positions attends to all of them, and needs no scores.
    if row.position < TOP_K || first > row.position {
        return;
    }
    var starts: array<u32, THREAD_KEYS>;
    @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
        starts[key] = indexer_key_offset(row.block_table, min(first + key * THREADS + thread, row.position));
    }

    var totals: array<f32, THREAD_KEYS>;
    for (var first_head = 0u; first_head < INDEX_HEADS; first_head += UNROLL) {
        workgroupBarrier();
        @unroll for (var iter = 0u; iter < (UNROLL * INDEX_VEC4S + THREADS - 1) / THREADS; iter++) {
            let item = min(iter * THREADS + thread, UNROLL * INDEX_VEC4S - 1);
            let head = min(first_head + item % UNROLL, INDEX_HEADS - 1);
            sh_queries[item / UNROLL][item % UNROLL] =
                queries[row_number * QUERY_VEC4S + head * INDEX_VEC4S + item / UNROLL];
        }
        workgroupBarrier();
        // Chromium on SwiftShader zeroes a `var` without an initialiser only in a loop's first iteration.
        var dots = array<array<f32, UNROLL>, THREAD_KEYS>();
        for (var first_vec4 = 0u; first_vec4 < INDEX_VEC4S; first_vec4 += LOAD_BATCH) {
            var fetched: array<array<KvVec4, THREAD_KEYS>, LOAD_BATCH>;
            if opaque_true(first_vec4, arrayLength(&keys)) {
                @unroll for (var next = 0u; next < LOAD_BATCH; next++) {
                    @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
                        fetched[next][key] = keys[starts[key] + min(first_vec4 + next, INDEX_VEC4S - 1) * PAGE_TOKENS];
                    }
                }
            }
            @unroll for (var next = 0u; next < LOAD_BATCH; next++) {
                let vec4_idx = min(first_vec4 + next, INDEX_VEC4S - 1);
                let inside = INDEX_VEC4S % LOAD_BATCH == 0 || first_vec4 + next < INDEX_VEC4S;
                @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
                    let channels = select(vec4(0.0), decode_kv(fetched[next][key]), inside);
                    @unroll for (var head = 0u; head < UNROLL; head++) {
                        dots[key][head] += dot(sh_queries[vec4_idx][head], channels);
                    }
                }
            }
        }
        @unroll for (var head = 0u; head < UNROLL; head++) {
            let stored = weights[row_number * WEIGHT_STRIDE + min(first_head + head, INDEX_HEADS - 1)];
            @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
                totals[key] += select(0.0, stored, first_head + head < INDEX_HEADS) * max(dots[key][head], 0.0);
            }
        }
    }
    @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
        if first + key * THREADS + thread <= row.position {
            scores[id.y * SCORE_PITCH + first + key * THREADS + thread] = totals[key];
        }
    }
}
