// Tiled GEMM: a weight matrix times many tokens, in f32 and with no optional feature. A workgroup computes a tile of
// TILE_TOKENS tokens by 64 weight rows, and stages 32 columns of both at a time in workgroup memory. A thread
// accumulates 4 rows, as 2 pairs, for every eighth token.

import constants::TILE_TOKENS;
import package::format::PACK_VEC4S;
import package::lib::epilogue::{apply_epilogue, load_epilogue, scale_of};
import package::lib::grid::unfold_group;
import package::lib::matmul_tile::{Tile, has_token, input_row, tile_at};
import package::lib::split_k::{k_split, output_tile, split_biases, split_columns};
import package::lib::weights::{ROW_VEC4S, dequantize, load_pack};

@group(0) @binding(4) var<storage> f32_values: array<vec4<f32>>; // [tokens, ROW_VEC4S]

const THREADS = 128u;
const TILE_ROWS = 64u;
const STAGE_VEC4S = 8u;
const STAGE_PACKS = STAGE_VEC4S / PACK_VEC4S;
const TOKEN_LANES = 8u;
const THREAD_TOKENS = TILE_TOKENS / TOKEN_LANES;

// The even rows come first and then the odd ones, so that neighbouring threads read neighbouring addresses.
var<workgroup> sh_weights: array<array<vec4<f32>, TILE_ROWS>, STAGE_VEC4S>;
var<workgroup> sh_inputs: array<array<vec4<f32>, STAGE_VEC4S>, TILE_TOKENS>;

fn store_pair(tile: Tile, split: u32, token: u32, row: u32, sums: vec2<f32>) {
    let products = sums * vec2(scale_of(tile, row), scale_of(tile, row + 1)) + split_biases(tile, split, row);
    apply_epilogue(load_epilogue(output_tile(tile, split), token, row), products);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = unfold_group(folded);
    let tile = tile_at(group.x);
    if tile.tokens == 0 {
        return;
    }
    let first_row = group.y * TILE_ROWS;
    let pair = thread % 16;
    let token_lane = thread / 16;
    let split = k_split(group.z);
    let columns = split_columns(split, ROW_VEC4S, STAGE_VEC4S);

    var sums: array<vec4<f32>, THREAD_TOKENS>;
    for (var first_vec4 = columns.start; first_vec4 < columns.end; first_vec4 += STAGE_VEC4S) {
        for (var item = thread; item < TILE_ROWS * STAGE_PACKS; item += THREADS) {
            let offset = item % TILE_ROWS;
            let row = first_row + offset % 32 * 2 + offset / 32;
            let pack = load_pack(tile.expert_row, row, first_vec4 / PACK_VEC4S + item / TILE_ROWS);
            @unroll for (var vec4_idx = 0u; vec4_idx < PACK_VEC4S; vec4_idx++) {
                sh_weights[item / TILE_ROWS * PACK_VEC4S + vec4_idx][offset] = dequantize(pack, vec4_idx);
            }
        }
        for (var item = thread; item < TILE_TOKENS * STAGE_VEC4S; item += THREADS) {
            let token = item / STAGE_VEC4S;
            let vec4_idx = item % STAGE_VEC4S;
            sh_inputs[token][vec4_idx] = f32_values[input_row(tile, token) * ROW_VEC4S + first_vec4 + vec4_idx];
        }
        workgroupBarrier();
        for (var vec4_idx = 0u; vec4_idx < STAGE_VEC4S; vec4_idx++) {
            let staged = &sh_weights[vec4_idx];
            let rows =
                transpose(mat4x4((*staged)[pair], (*staged)[pair + 32], (*staged)[pair + 16], (*staged)[pair + 48]));
            @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
                if has_token(tile, token * TOKEN_LANES) {
                    let x = sh_inputs[token * TOKEN_LANES + token_lane][vec4_idx];
                    sums[token] = sums[token] + rows[0] * x.x + rows[1] * x.y + rows[2] * x.z + rows[3] * x.w;
                }
            }
        }
        workgroupBarrier();
    }

    @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
        let row = first_row + 2 * pair;
        store_pair(tile, split, token * TOKEN_LANES + token_lane, row, sums[token].xy);
        store_pair(tile, split, token * TOKEN_LANES + token_lane, row + 32, sums[token].zw);
    }
}
