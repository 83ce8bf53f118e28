// A skinny GEMM on cooperative matrices: a weight matrix with 32 weights in a pack times 16 or 32 tokens. With so few
// tokens the time goes into moving values through workgroup memory, so only the weights pass through it. The
// activations' fragments are loaded straight from the tiles that `norm_quantize` wrote.
//
// A workgroup computes STRIPS strips of 16 weight rows. In a round, each of its four warps (subgroups) takes a chunk of
// 128 columns, and keeps those activations for all strips. For each 16 tokens a chunk is 8 tiles of 16 × 16, and tile q
// holds vec4 q of each of the chunk's four packs. Few tiles are staged at a time, because less workgroup memory means
// higher occupancy. With two TOKEN_WARPS there are eight warps: all stage the weights, and each four take 16 tokens, which
// halves a warp's registers.

import constants::{STRIPS, THREADS, TILE_TOKENS, TOKEN_WARPS};
import package::lib::coopmat::{FRAGMENT_SIZE, FragmentA, FragmentB, FragmentC};
import package::lib::epilogue::{Epilogue, apply_epilogue, load_epilogue, scale_of};
import package::lib::grid::{FoldedGrid, linear_workgroup_id};
import package::lib::matmul_tile::tile_at;
import package::lib::pack::codes;
import package::lib::prefetch::opaque_true;
import package::lib::split_k::{k_split, output_tile, split_biases, split_columns};
import package::lib::weights::{ROW_PACKS, RawPack, decode_scales, dequantize_f16, fetch_pack, row_packs};

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every loop for divergent, and reports cooperative operations in one under this rule.
diagnostic(off, derivative_uniformity);

// [TOKEN_TILES, ROUNDS * WARPS chunks, 8, 16 tokens, 4], zero past the last column
@group(0) @binding(4) var<storage> f16_values: array<vec4<f16>>;
@group(0) @binding(5) var<storage> scales: array<f32>; // [tokens]

const TOKEN_TILES = TILE_TOKENS / 16 / TOKEN_WARPS; // of one warp
const WARPS = 4u;
const CHUNK_TILES = 8u;
const CHUNK_PACKS = 4u;
const STAGE_TILES = 2 * TOKEN_WARPS;
const STRIP_STAGES = CHUNK_TILES / STAGE_TILES;
const ROUND_PACKS = CHUNK_PACKS * WARPS; // in one row
const ROUNDS = (ROW_PACKS + ROUND_PACKS - 1) / ROUND_PACKS;
const THREAD_PACKS = 16 * ROUND_PACKS / THREADS;
const THREAD_PAIRS = (128 + THREADS - 1) / THREADS;
// The padding spreads a fragment's rows over the banks of workgroup memory.
const PITCH = STAGE_TILES * ROUND_PACKS + 2;
// A tile is PARTS × PARTS fragments.
const PARTS = 16 / FRAGMENT_SIZE;
// The sums of this many warps are in workgroup memory at a time.
const STORING_WARPS = 2u;

// The weights are double-buffered, so that each stage needs only one barrier.
var<workgroup> sh_weights: array<vec4<f16>, 2 * 16 * PITCH>; // [2, 16 rows, STAGE_TILES, ROUND_PACKS]
var<workgroup> sh_sums: array<f32, STORING_WARPS * 256>; // [STORING_WARPS, 16 tokens, 16 rows]

alias ThreadPacks = array<RawPack, THREAD_PACKS>; // one thread's packs of one strip
alias StripSums = array<FragmentC, PARTS * PARTS>; // [parts of the tokens, parts of the rows]

fn fetch(first_row: u32, first_pack: u32, end: u32, thread: u32) -> array<ThreadPacks, STRIPS> {
    var strip_packs: array<ThreadPacks, STRIPS>;
    if first_pack < end {
        @unroll for (var iter = 0u; iter < STRIPS * THREAD_PACKS; iter++) {
            let item = iter * THREADS + thread;
            let pack = min(first_pack + item % ROUND_PACKS, ROW_PACKS - 1);
            strip_packs[iter / THREAD_PACKS][iter % THREAD_PACKS] = fetch_pack(0, first_row + item / ROUND_PACKS, pack);
        }
    }
    return strip_packs;
}

// Returns the offset in `sh_weights` of one row of one of a chunk's tiles.
fn staged_offset(tile: u32, row: u32) -> u32 {
    return (tile / STAGE_TILES % 2 * 16 + row) * PITCH + tile % STAGE_TILES * ROUND_PACKS;
}

fn stage(packs: ThreadPacks, first_tile: u32, thread: u32) {
    @unroll for (var iter = 0u; iter < THREAD_PACKS; iter++) {
        let item = iter * THREADS + thread;
        @unroll for (var next = 0u; next < STAGE_TILES; next++) {
            let weights = dequantize_f16(decode_scales(packs[iter]), first_tile + next);
            sh_weights[staged_offset(first_tile + next, item / ROUND_PACKS) + item % ROUND_PACKS] = weights;
        }
    }
}

// Returns the offset of a fragment in a tile whose rows are `pitch` apart and whose elements hold `width` values each.
fn fragment_offset(part: u32, pitch: u32, width: u32) -> u32 {
    return part / PARTS * FRAGMENT_SIZE * pitch + part % PARTS * FRAGMENT_SIZE / width;
}

@compute @workgroup_size(THREADS)
fn main(grid: FoldedGrid, @builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) subgroup: u32) {
    let first_row = linear_workgroup_id(grid) * 16 * STRIPS;
    // A driver may choose smaller subgroups than the largest, and so make more of them. The extra ones repeat work.
    let warp = subgroup % WARPS;
    let token_warp = subgroup / WARPS % TOKEN_WARPS;
    let split = k_split(grid.group.z);
    let columns = split_columns(split, row_packs(), ROUND_PACKS);
    let end = columns.end;
    var next_packs = fetch(first_row, columns.start, end, thread);
    var sums: array<array<StripSums, TOKEN_TILES>, STRIPS>;
    for (var first_pack = columns.start; first_pack < end; first_pack += ROUND_PACKS) {
        var inputs: array<array<array<FragmentA, PARTS * PARTS>, CHUNK_TILES>, TOKEN_TILES>;
        @unroll for (var tile = 0u; tile < CHUNK_TILES; tile++) {
            @unroll for (var tokens = 0u; tokens < TOKEN_TILES; tokens++) {
                let chunk = (token_warp * TOKEN_TILES + tokens) * ROUNDS * WARPS + first_pack / CHUNK_PACKS + warp;
                let source = (chunk * CHUNK_TILES + tile) * 16 * CHUNK_PACKS;
                @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
                    inputs[tokens][tile][part] =
                        coopLoadT<FragmentA>(&f16_values[source + fragment_offset(part, CHUNK_PACKS, 4)], CHUNK_PACKS);
                }
            }
        }
        let strip_packs = next_packs;
        @unroll for (var iter = 0u; iter < STRIPS * STRIP_STAGES; iter++) {
            let strip = iter / STRIP_STAGES;
            let first_tile = iter % STRIP_STAGES * STAGE_TILES;
            // NVIDIA's driver waits for all loads at once, so these start only when the activations have arrived.
            if iter == 1 {
                next_packs = fetch(first_row, first_pack + ROUND_PACKS, end, thread);
            }
            stage(strip_packs[strip], first_tile, thread);
            workgroupBarrier();
            @unroll for (var next = 0u; next < STAGE_TILES; next++) {
                @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
                    let source =
                        staged_offset(first_tile + next, 0) + warp * CHUNK_PACKS + fragment_offset(part, PITCH, 4);
                    let weights = coopLoad<FragmentB>(&sh_weights[source], PITCH);
                    @unroll for (var m = 0u; m < TOKEN_TILES * PARTS; m++) {
                        let own = inputs[m / PARTS][first_tile + next][m % PARTS * PARTS + part % PARTS];
                        let sum = m % PARTS * PARTS + part / PARTS;
                        sums[strip][m / PARTS][sum] = coopMultiplyAdd(own, weights, sums[strip][m / PARTS][sum]);
                    }
                }
            }
        }
    }
    @unroll for (var strip = 0u; strip < STRIPS; strip++) {
        @unroll for (var tokens = 0u; tokens < TOKEN_WARPS * TOKEN_TILES; tokens++) {
            // The warps of other tokens get a number whose turn to store never comes.
            let own = select(WARPS, warp, token_warp == tokens / TOKEN_TILES);
            let row = first_row + 16 * strip;
            reduce_and_store(sums[strip][tokens % TOKEN_TILES], 16 * tokens, row, split, own, thread);
        }
    }
}

// Reduces the warps' sums and applies the epilogue. A fragment's elements can be reached only through memory.
fn reduce_and_store(sums: StripSums, first_token: u32, first_row: u32, split: u32, warp: u32, thread: u32) {
    let row = first_row + 2 * thread % 16;
    var epilogues: array<Epilogue, THREAD_PAIRS>;
    var factors: array<vec2<f32>, THREAD_PAIRS>;
    if opaque_true(0, arrayLength(&codes)) {
        @unroll for (var iter = 0u; iter < THREAD_PAIRS; iter++) {
            let token = first_token + (iter * THREADS + thread) / 8 % 16;
            epilogues[iter] = load_epilogue(output_tile(tile_at(0), split), token, row);
            factors[iter] = vec2(scale_of(tile_at(0), row), scale_of(tile_at(0), row + 1)) * scales[token];
        }
    }
    var pairs: array<vec2<f32>, THREAD_PAIRS>;
    for (var storing = 0u; storing < WARPS / STORING_WARPS; storing++) {
        if warp / STORING_WARPS == storing {
            @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
                coopStoreT(sums[part], &sh_sums[warp % STORING_WARPS * 256 + fragment_offset(part, 16, 1)], 16u);
            }
        }
        workgroupBarrier();
        @unroll for (var iter = 0u; iter < THREAD_PAIRS; iter++) {
            @unroll for (var other = 0u; other < STORING_WARPS; other++) {
                let offset = 256 * other + 2 * (iter * THREADS + thread) % 256;
                pairs[iter] += vec2(sh_sums[offset], sh_sums[offset + 1]);
            }
        }
        workgroupBarrier();
    }
    let biases = split_biases(tile_at(0), split, row);
    @unroll for (var iter = 0u; iter < THREAD_PAIRS; iter++) {
        if iter * THREADS + thread < 128 {
            apply_epilogue(epilogues[iter], pairs[iter] * factors[iter] + biases);
        }
    }
}
