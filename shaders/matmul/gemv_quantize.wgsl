// A GEMV of one token in int8, fused with the quantisation of its activated result for the matmul after it. A workgroup
// computes one block of 32 outputs, so that it knows the block's scale.
//
// The workgroup's thread groups lie one below the other. Each is LANES threads that stride side by side along
// THREAD_ROWS weight rows.

import constants::{LANES, OUTPUT_STRIDE, THREAD_ROWS, TILE_ROWS, WEIGHT_ROWS};
import package::format::PACK_VEC4S;
import package::lib::epilogue::{activate, bias_of, scale_of};
import package::lib::gemv_input::{PackInput, load_pack_input, pack_dot};
import package::lib::grid::{FoldedGrid, linear_workgroup_id};
import package::lib::math::max_of;
import package::lib::matmul_tile::{input_row, output_row, tile_at};
import package::lib::prefetch::opaque_true;
import package::lib::quantize::{BLOCK_VEC4S, MIN_ABSMAX, int8_scale, quantize_int8};
import package::lib::weights::{ROW_PACKS, ROW_VEC4S, RawPack, decode_scales, fetch_pack, row_packs};

@group(0) @binding(14) var<storage, read_write> int8_output: array<u32>; // [rows, OUTPUT_STRIDE / 4]
@group(0) @binding(15) var<storage, read_write> output_scales: array<f32>; // [rows, OUTPUT_STRIDE / 32]

const THREADS = TILE_ROWS / THREAD_ROWS * LANES;
const PAIRS = TILE_ROWS / 2;

// Each lane's sums for a pair of rows. The pitch is padded against bank conflicts.
var<workgroup> sh_sums: array<array<vec2<f32>, LANES + 1>, PAIRS>;
var<workgroup> sh_outputs: array<f32, 4 * BLOCK_VEC4S>;

fn output_vec4(index: u32) -> vec4<f32> {
    return vec4(sh_outputs[4 * index], sh_outputs[4 * index + 1], sh_outputs[4 * index + 2], sh_outputs[4 * index + 3]);
}

@compute @workgroup_size(THREADS)
fn main(grid: FoldedGrid, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_at(grid.group.z);
    let block = linear_workgroup_id(grid);
    if tile.tokens == 0 || block * TILE_ROWS >= WEIGHT_ROWS {
        return;
    }
    let own_rows = thread / LANES * THREAD_ROWS;
    let lane = thread % LANES;
    // Each of the first PAIRS threads will activate one pair of results.
    let pair_row = block * TILE_ROWS + 2 * (thread % PAIRS);
    var row_scales: vec2<f32>;
    var biases: vec2<f32>;
    if opaque_true(0, row_packs()) {
        row_scales = vec2(scale_of(tile, pair_row), scale_of(tile, pair_row + 1));
        biases = vec2(bias_of(tile, pair_row), bias_of(tile, pair_row + 1));
    }

    var sums: array<f32, THREAD_ROWS>;
    for (var column = lane; column < ROW_PACKS; column += LANES) {
        var fetched: array<RawPack, THREAD_ROWS>;
        var inputs: PackInput;
        if opaque_true(column, row_packs()) {
            @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                fetched[row] = fetch_pack(tile.expert_row, block * TILE_ROWS + own_rows + row, column);
            }
            inputs = load_pack_input(input_row(tile, 0) * ROW_VEC4S + column * PACK_VEC4S);
        }
        @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
            sums[row] += pack_dot(decode_scales(fetched[row]), inputs);
        }
    }
    @unroll for (var pair = 0u; pair < THREAD_ROWS / 2; pair++) {
        sh_sums[own_rows / 2 + pair][lane] = vec2(sums[2 * pair], sums[2 * pair + 1]);
    }
    workgroupBarrier();

    if thread < PAIRS {
        var total = vec2(0.0);
        @unroll for (var other = 0u; other < LANES; other++) {
            total += sh_sums[thread][other];
        }
        let is_inside = vec2(pair_row, pair_row + 1) < vec2(WEIGHT_ROWS);
        let results = select(vec2(0.0), activate(total * row_scales + biases), is_inside);
        @if(GLU) sh_outputs[thread] = results.x;
        @else {
            sh_outputs[2 * thread] = results.x;
            sh_outputs[2 * thread + 1] = results.y;
        }
    }
    workgroupBarrier();
    if thread < BLOCK_VEC4S {
        var absmax = MIN_ABSMAX;
        @unroll for (var index = 0u; index < BLOCK_VEC4S; index++) {
            absmax = max(absmax, max_of(abs(output_vec4(index))));
        }
        let output_block = output_row(tile, 0) * (OUTPUT_STRIDE / 32) + block;
        int8_output[output_block * BLOCK_VEC4S + thread] = quantize_int8(output_vec4(thread), absmax);
        output_scales[output_block] = int8_scale(absmax);
    }
}
