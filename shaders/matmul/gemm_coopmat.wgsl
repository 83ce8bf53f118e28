// GEMM on cooperative matrices (tensor cores): a weight matrix times many tokens. M runs along the tokens, N along the
// weight rows and K along the columns. A warp is one subgroup.
//
// A workgroup stages TILE_K columns of its tokens and of its dequantised weight rows in f16. Each of its WARPS_M ×
// WARPS_N warps accumulates FRAGMENTS_M × FRAGMENTS_N fragments, and skips those past the tile's last token. A small
// tile has WARPS_K times as many warps, which split K between them.
//
// Short loads waste memory bandwidth, so a row's packs are fetched for STAGES stages at once. The order of the columns
// does not matter to a sum, so a stage takes one slice of each pack, which gives every thread work in every stage.
// Both operands are prefetched into registers STAGES stages ahead, since one stage is shorter than memory's latency.

import constants::{FRAGMENTS_M, FRAGMENTS_N, STAGES, THREADS, TILE_K, TILE_TOKENS, WARPS_K, WARPS_M, WARPS_N};
import package::format::PACK_VEC4S;
import package::lib::coopmat::{
    ELEMENT_SIZE, Element, FRAGMENT_SIZE, FragmentA, FragmentB, FragmentC, Half8, VEC4_ELEMENTS, element_of, vec4_of,
};
import package::lib::epilogue::{Epilogue, apply_epilogue, load_epilogue, scale_of};
import package::lib::grid::unfold_group;
import package::lib::matmul_tile::{Tile, has_token, input_row, tile_at};
import package::lib::split_k::{k_split, output_tile, split_biases, split_columns};
import package::lib::weights::{ROW_PACKS, ROW_VEC4S, RawPack, decode_scales, dequantize_f16, fetch_pack, row_packs};

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every loop for divergent, and reports cooperative operations in one under this rule.
diagnostic(off, derivative_uniformity);

@group(0) @binding(4) var<storage> f16_values: array<Half8>; // [tokens, ROW_VEC4S / 2], each vec4 in the order `xzyw`
@group(0) @binding(5) var<storage> scales: array<f32>; // [tokens]

const WARPS_MN = WARPS_M * WARPS_N;
const TILE_ROWS = WARPS_N * FRAGMENTS_N * FRAGMENT_SIZE;
// The padding spreads a fragment's rows over the banks of workgroup memory.
const PITCH = (TILE_K + 8) / ELEMENT_SIZE;
// A warp goes through its share of a stage in this many fragments.
const K_STEPS = TILE_K / FRAGMENT_SIZE / WARPS_K;
const STAGE_VEC4S = TILE_K / 4;
const SLICE_VEC4S = PACK_VEC4S / STAGES;
const FETCH_PACKS = STAGE_VEC4S / SLICE_VEC4S;
const STAGE_HALF8S = STAGE_VEC4S / 2;
const HALF8S = TILE_TOKENS * STAGE_HALF8S;
const PACKS = TILE_ROWS * FETCH_PACKS;
const THREAD_HALF8S = (HALF8S + THREADS - 1) / THREADS;
const THREAD_PACKS = (PACKS + THREADS - 1) / THREADS;
const THREAD_SCALES = (TILE_TOKENS + TILE_ROWS + THREADS - 1) / THREADS;
const SUMS = WARPS_MN * FRAGMENT_SIZE * FRAGMENT_SIZE;
const THREAD_PAIRS = (SUMS / 2 + THREADS - 1) / THREADS;

var<workgroup> sh_inputs: array<Element, TILE_TOKENS * PITCH>;
var<workgroup> sh_weights: array<Element, TILE_ROWS * PITCH>;
var<workgroup> sh_sums: array<f32, WARPS_K * SUMS>;
var<workgroup> sh_scales: array<f32, TILE_TOKENS + TILE_ROWS>; // the tokens' scales, then the weight rows'

// These registers hold this thread's part of the next STAGES stages, and the offsets of its input rows.
var<private> next_packs: array<RawPack, THREAD_PACKS>;
var<private> next_inputs: array<array<Half8, THREAD_HALF8S>, STAGES>;
var<private> input_starts: array<u32, THREAD_HALF8S>;

// Slices of two vec4s are staged faster if neighbouring threads' stores fall into different banks of workgroup memory.
// So the layout is swizzled: all slices' first vec4s lie before their second ones, and neighbouring threads get rows
// that lie apart.
const SWIZZLED = SLICE_VEC4S == 2;

// Returns the row of the tile that is staged as number `index`.
fn staged_row(index: u32) -> u32 {
    const SPACING = clamp(FETCH_PACKS / 2, 1, 8);
    return select(index, index / 8 * 8 + index % (8 / SPACING) * SPACING + index % 8 / (8 / SPACING), SWIZZLED);
}

// Returns the first element, within a staged row, of vec4 number `first + offset`. A slice of two vec4s starts at
// `first`.
fn staged_vec4(first: u32, offset: u32) -> u32 {
    return select(first + offset, offset * FETCH_PACKS + first / 2, SWIZZLED) * VEC4_ELEMENTS;
}

fn fetch_packs(tile: Tile, first_row: u32, first_pack: u32, thread: u32) {
    @unroll for (var iter = 0u; iter < THREAD_PACKS; iter++) {
        let item = iter * THREADS + thread;
        let pack = min(first_pack + item % FETCH_PACKS, ROW_PACKS - 1);
        next_packs[iter] = fetch_pack(tile.expert_row, first_row + staged_row(item / FETCH_PACKS), pack);
    }
}

// Returns the vec4 of a stage at which this thread's inputs start. THREADS is a multiple of STAGE_HALF8S, so it is the
// same for all of the thread's tokens.
fn own_vec4(thread: u32) -> u32 {
    return 2 * (thread % STAGE_HALF8S);
}

fn fetch_inputs(first_pack: u32, stage_index: u32, thread: u32) {
    let pack = min(first_pack + own_vec4(thread) / SLICE_VEC4S, ROW_PACKS - 1);
    let vec4_idx = pack * PACK_VEC4S + stage_index * SLICE_VEC4S + own_vec4(thread) % SLICE_VEC4S;
    @unroll for (var iter = 0u; iter < THREAD_HALF8S; iter++) {
        next_inputs[stage_index][iter] = f16_values[input_starts[iter] + vec4_idx / 2];
    }
}

fn stage(packs: array<RawPack, THREAD_PACKS>, first_pack: u32, stage_index: u32, thread: u32) {
    @unroll for (var iter = 0u; iter < THREAD_PACKS; iter++) {
        let item = iter * THREADS + thread;
        if PACKS % THREADS == 0 || item < PACKS {
            @unroll for (var vec4_idx = 0u; vec4_idx < SLICE_VEC4S; vec4_idx++) {
                let offset =
                    staged_row(item / FETCH_PACKS) * PITCH + staged_vec4(item % FETCH_PACKS * SLICE_VEC4S, vec4_idx);
                let weights = dequantize_f16(decode_scales(packs[iter]), stage_index * SLICE_VEC4S + vec4_idx);
                @unroll for (var element = 0u; element < VEC4_ELEMENTS; element++) {
                    sh_weights[offset + element] = element_of(weights, element);
                }
            }
        }
    }
    let within_row = ROW_PACKS % FETCH_PACKS == 0 || first_pack + own_vec4(thread) / SLICE_VEC4S < ROW_PACKS;
    @unroll for (var iter = 0u; iter < THREAD_HALF8S; iter++) {
        let item = iter * THREADS + thread;
        if HALF8S % THREADS == 0 || item < HALF8S {
            let half8 = select(Half8(), next_inputs[stage_index][iter], within_row);
            @unroll for (var element = 0u; element < 2 * VEC4_ELEMENTS; element++) {
                let offset =
                    staged_row(item / STAGE_HALF8S) * PITCH + staged_vec4(own_vec4(thread), element / VEC4_ELEMENTS);
                sh_inputs[offset + element % VEC4_ELEMENTS] =
                    element_of(vec4_of(half8, element / VEC4_ELEMENTS), element % VEC4_ELEMENTS);
            }
        }
    }
}

// Returns the token and the weight row, within the tile, at which one of a warp's fragments starts. The warps take
// turns along the tokens, so that they share the work of a partly filled tile.
fn fragment_origin(warp: u32, token_fragment: u32, row_fragment: u32) -> vec2<u32> {
    let fragment = vec2(token_fragment * WARPS_M + warp / WARPS_N, warp % WARPS_N * FRAGMENTS_N + row_fragment);
    return fragment * FRAGMENT_SIZE;
}

// Returns the element of `sh_inputs` or `sh_weights` at which a fragment starts, given its first row.
fn fragment_offset(row: u32, k_step: u32, warp_k: u32) -> u32 {
    return row * PITCH + (k_step * WARPS_K + warp_k) * FRAGMENT_SIZE / ELEMENT_SIZE;
}

// Returns the token and the weight row, within the tile, of an offset in `sh_sums`.
fn sum_origin(offset: u32, token_fragment: u32, row_fragment: u32) -> vec2<u32> {
    return fragment_origin(offset / (FRAGMENT_SIZE * FRAGMENT_SIZE), token_fragment, row_fragment)
        + vec2(offset / FRAGMENT_SIZE % FRAGMENT_SIZE, offset % FRAGMENT_SIZE);
}

// Returns two neighbouring sums, reduced over the warps that split K.
fn stored_pair(offset: u32) -> vec2<f32> {
    var pair = vec2(sh_sums[offset], sh_sums[offset + 1]);
    @unroll for (var warp_k = 1u; warp_k < WARPS_K; warp_k++) {
        pair += vec2(sh_sums[warp_k * SUMS + offset], sh_sums[warp_k * SUMS + offset + 1]);
    }
    return pair;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) folded: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let group = unfold_group(folded);
    let tile = tile_at(group.x);
    if tile.tokens == 0 {
        return;
    }
    let first_row = group.y * TILE_ROWS;
    // A driver may choose smaller subgroups than the largest, and so make more of them. The extra ones repeat work.
    let warp = subgroup % WARPS_MN;
    let warp_k = subgroup / WARPS_MN % WARPS_K;
    let split = k_split(group.z);
    let columns = split_columns(split, row_packs(), FETCH_PACKS);

    fetch_packs(tile, first_row, columns.start, thread);
    @unroll for (var iter = 0u; iter < THREAD_HALF8S; iter++) {
        let token = staged_row(min(iter * THREADS + thread, HALF8S - 1) / STAGE_HALF8S);
        input_starts[iter] = input_row(tile, token) * (ROW_VEC4S / 2);
    }
    @unroll for (var stage_index = 0u; stage_index < STAGES; stage_index++) {
        fetch_inputs(columns.start, stage_index, thread);
    }
    @unroll for (var iter = 0u; iter < THREAD_SCALES; iter++) {
        let item = min(iter * THREADS + thread, TILE_TOKENS + TILE_ROWS - 1);
        let of_token = scales[input_row(tile, item % TILE_TOKENS)];
        let of_row = scale_of(tile, first_row + max(item, TILE_TOKENS) - TILE_TOKENS);
        sh_scales[item] = select(of_row, of_token, item < TILE_TOKENS);
    }
    var sums: array<array<FragmentC, FRAGMENTS_N>, FRAGMENTS_M>;
    for (var first_pack = columns.start; first_pack < columns.end; first_pack += FETCH_PACKS) {
        let packs = next_packs;
        @unroll for (var stage_index = 0u; stage_index < STAGES; stage_index++) {
            stage(packs, first_pack, stage_index, thread);
            workgroupBarrier();
            // The branch also keeps a driver from moving these loads down to their use.
            if first_pack + FETCH_PACKS < columns.end {
                fetch_inputs(first_pack + FETCH_PACKS, stage_index, thread);
                if stage_index == 0 {
                    fetch_packs(tile, first_row, first_pack + FETCH_PACKS, thread);
                }
            }
            var weights: array<array<FragmentB, FRAGMENTS_N>, K_STEPS>;
            @unroll for (var k_step = 0u; k_step < K_STEPS; k_step++) {
                @unroll for (var n = 0u; n < FRAGMENTS_N; n++) {
                    let offset = fragment_offset(fragment_origin(warp, 0, n).y, k_step, warp_k);
                    weights[k_step][n] = coopLoad<FragmentB>(&sh_weights[offset], PITCH);
                }
            }
            @unroll for (var m = 0u; m < FRAGMENTS_M; m++) {
                if has_token(tile, m * WARPS_M * FRAGMENT_SIZE) {
                    @unroll for (var k_step = 0u; k_step < K_STEPS; k_step++) {
                        let offset = fragment_offset(fragment_origin(warp, m, 0).x, k_step, warp_k);
                        let inputs = coopLoadT<FragmentA>(&sh_inputs[offset], PITCH);
                        @unroll for (var n = 0u; n < FRAGMENTS_N; n++) {
                            sums[m][n] = coopMultiplyAdd(inputs, weights[k_step][n], sums[m][n]);
                        }
                    }
                }
            }
            workgroupBarrier();
        }
    }

    // A fragment's elements can be reached only through memory.
    @unroll for (var m = 0u; m < FRAGMENTS_M; m++) {
        if has_token(tile, m * WARPS_M * FRAGMENT_SIZE) {
            @unroll for (var n = 0u; n < FRAGMENTS_N; n++) {
                var epilogues: array<Epilogue, THREAD_PAIRS>;
                @unroll for (var iter = 0u; iter < THREAD_PAIRS; iter++) {
                    let at = sum_origin(2 * (iter * THREADS + thread) % SUMS, m, n);
                    epilogues[iter] = load_epilogue(output_tile(tile, split), at.x, first_row + at.y);
                }
                coopStoreT(sums[m][n], &sh_sums[warp_k * SUMS + warp * FRAGMENT_SIZE * FRAGMENT_SIZE], FRAGMENT_SIZE);
                workgroupBarrier();
                @unroll for (var iter = 0u; iter < THREAD_PAIRS; iter++) {
                    let offset = 2 * (iter * THREADS + thread);
                    if SUMS % (2 * THREADS) == 0 || offset < SUMS {
                        let at = sum_origin(offset, m, n);
                        let factors =
                            sh_scales[at.x] * vec2(sh_scales[TILE_TOKENS + at.y], sh_scales[TILE_TOKENS + at.y + 1]);
                        let biases = split_biases(tile, split, first_row + at.y);
                        apply_epilogue(epilogues[iter], stored_pair(offset) * factors + biases);
                    }
                }
                workgroupBarrier();
            }
        }
    }
}
