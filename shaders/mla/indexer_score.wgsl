// The indexer's scores, Σ weight · max(0, query · key) over its heads, for one row and a run of earlier positions. A
// thread has THREAD_KEYS keys, and takes the heads BUNDLE at a time.

import constants::{BUNDLE, INDEX_HEADS, INDEX_QUADS, QUERY_QUADS, SCORE_PITCH, THREAD_KEYS, THREADS, TOP_K, WEIGHT_STRIDE};
import package::lib::grid::unfold_group;
import package::lib::kv_cache::{Cached, from_cached};
import package::lib::indexer_cache::index_key_start;
import package::lib::prefetch::together;
import package::lib::step::{PAGE_TOKENS, batch};

@group(0) @binding(1) var<storage> first_row: u32; // a step's rows take turns, as many as `scores` holds
@group(0) @binding(2) var<storage> queries: array<vec4<f32>>; // [rows, QUERY_QUADS]
@group(0) @binding(3) var<storage> weights: array<f32>; // [rows, WEIGHT_STRIDE]
@group(0) @binding(4) var<storage> keys: array<Cached>;
@group(0) @binding(5) var<storage, read_write> scores: array<f32>; // [rows of a turn, SCORE_PITCH]

// So many quads of a key are asked for at once.
const STRIDE_QUADS = 8 / THREAD_KEYS;

var<workgroup> sh_queries: array<array<vec4<f32>, BUNDLE>, INDEX_QUADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let id = unfold_group(folded);
    let row_number = first_row + id.y;
    let row = batch.rows[row_number];
    let first = id.x * THREADS * THREAD_KEYS;
    // A row that sees everything needs no scores.
    if row.position < TOP_K || first > row.position {
        return;
    }
    var starts: array<u32, THREAD_KEYS>;
    @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
        starts[key] = index_key_start(row.page_list, min(first + key * THREADS + thread, row.position));
    }

    var totals: array<f32, THREAD_KEYS>;
    for (var first_head = 0u; first_head < INDEX_HEADS; first_head += BUNDLE) {
        workgroupBarrier();
        @unroll for (var turn = 0u; turn < (BUNDLE * INDEX_QUADS + THREADS - 1) / THREADS; turn++) {
            let item = min(turn * THREADS + thread, BUNDLE * INDEX_QUADS - 1);
            let head = min(first_head + item % BUNDLE, INDEX_HEADS - 1);
            sh_queries[item / BUNDLE][item % BUNDLE] = queries[row_number * QUERY_QUADS + head * INDEX_QUADS + item / BUNDLE];
        }
        workgroupBarrier();
        // Chromium on SwiftShader zeroes a bare `var` only in a loop's first round.
        var products = array<array<f32, BUNDLE>, THREAD_KEYS>();
        for (var first_quad = 0u; first_quad < INDEX_QUADS; first_quad += STRIDE_QUADS) {
            var fetched: array<array<Cached, THREAD_KEYS>, STRIDE_QUADS>;
            if together(first_quad, arrayLength(&keys)) {
                @unroll for (var next = 0u; next < STRIDE_QUADS; next++) {
                    @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
                        fetched[next][key] = keys[starts[key] + min(first_quad + next, INDEX_QUADS - 1) * PAGE_TOKENS];
                    }
                }
            }
            @unroll for (var next = 0u; next < STRIDE_QUADS; next++) {
                let quad = min(first_quad + next, INDEX_QUADS - 1);
                let inside = INDEX_QUADS % STRIDE_QUADS == 0 || first_quad + next < INDEX_QUADS;
                @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
                    let channels = select(vec4(0.0), from_cached(fetched[next][key]), inside);
                    @unroll for (var head = 0u; head < BUNDLE; head++) {
                        products[key][head] += dot(sh_queries[quad][head], channels);
                    }
                }
            }
        }
        @unroll for (var head = 0u; head < BUNDLE; head++) {
            let stored = weights[row_number * WEIGHT_STRIDE + min(first_head + head, INDEX_HEADS - 1)];
            @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
                totals[key] += select(0.0, stored, first_head + head < INDEX_HEADS) * max(products[key][head], 0.0);
            }
        }
    }
    @unroll for (var key = 0u; key < THREAD_KEYS; key++) {
        if first + key * THREADS + thread <= row.position {
            scores[id.y * SCORE_PITCH + first + key * THREADS + thread] = totals[key];
        }
    }
}
