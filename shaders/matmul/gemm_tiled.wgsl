// Tiled GEMM: a weight matrix times many tokens, in f32 and with no optional feature. A workgroup computes a tile of 64
// tokens by 64 weight rows, and stages 32 columns of both at a time in workgroup memory. A thread accumulates 4 rows,
// as 2 pairs, for 8 tokens.

import package::format::PACK_VEC4S;
import package::lib::epilogue::{apply_epilogue, load_epilogue, scale_and_bias};
import package::lib::grid::unfold_group;
import package::lib::matmul_tile::{input_row, tile_at};
import package::lib::weights::{ROW_VEC4S, dequantize, load_pack};

@group(0) @binding(4) var<storage> f32_values: array<vec4<f32>>; // [tokens, ROW_VEC4S]

const THREADS = 128u;
const TILE = 64u;
const STAGE_VEC4S = 8u;
const STAGE_PACKS = STAGE_VEC4S / PACK_VEC4S;
const THREAD_TOKENS = 8u;

// The even rows come first and then the odd ones, so that neighbouring threads read neighbouring addresses.
var<workgroup> sh_weights: array<array<vec4<f32>, TILE>, STAGE_VEC4S>;
var<workgroup> sh_inputs: array<array<vec4<f32>, STAGE_VEC4S>, TILE>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = unfold_group(folded);
    let tile = tile_at(group.x);
    if tile.tokens == 0 {
        return;
    }
    let first_row = group.y * TILE;
    let pair = thread % 16;
    let own_tokens = thread / 16 * THREAD_TOKENS;

    var sums: array<vec4<f32>, THREAD_TOKENS>;
    for (var first_vec4 = 0u; first_vec4 < ROW_VEC4S; first_vec4 += STAGE_VEC4S) {
        for (var item = thread; item < TILE * STAGE_PACKS; item += THREADS) {
            let offset = item % TILE;
            let row = first_row + offset % 32 * 2 + offset / 32;
            let pack = load_pack(tile.expert_row, row, first_vec4 / PACK_VEC4S + item / TILE);
            @unroll for (var vec4_idx = 0u; vec4_idx < PACK_VEC4S; vec4_idx++) {
                sh_weights[item / TILE * PACK_VEC4S + vec4_idx][offset] = dequantize(pack, vec4_idx);
            }
        }
        for (var item = thread; item < TILE * STAGE_VEC4S; item += THREADS) {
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
                let x = sh_inputs[own_tokens + token][vec4_idx];
                sums[token] = sums[token] + rows[0] * x.x + rows[1] * x.y + rows[2] * x.z + rows[3] * x.w;
            }
        }
        workgroupBarrier();
    }

    @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
        let row = first_row + 2 * pair;
        apply_epilogue(load_epilogue(tile, own_tokens + token, row), scale_and_bias(tile, row, sums[token].xy));
        apply_epilogue(load_epilogue(tile, own_tokens + token, row + 32),
            scale_and_bias(tile, row + 32, sums[token].zw));
    }
}
