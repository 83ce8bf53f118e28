// GEMV: a weight matrix times 1 to 16 tokens, limited by memory bandwidth. A workgroup computes TILE_ROWS weight rows.
// Its threads stride along those rows a pack at a time, each with a sum for every row and token, and the sums are
// reduced at the end.
//
// With NORM the input's RMS norm is fused in; there is then one token and no bias. Every workgroup reads the whole
// input anyway, so it also sums the input's squares, and divides its results by the root mean square.
// With EARLY_INPUT there is one token, whose input takes so few registers that it is loaded along with the weights.

import constants::{THREADS, TILE_ROWS, TILE_TOKENS};
@if(NORM) import constants::{EPSILON, WIDTH};
import package::format::PACK_VEC4S;
import package::lib::epilogue::{apply_epilogue, bias_of, load_epilogue, scale_of};
import package::lib::gemv_input::{PackInput, load_pack_input, pack_dot, pack_sum_of_squares};
import package::lib::grid::{FoldedGrid, linear_workgroup_id};
import package::lib::matmul_tile::{input_row, tile_at};
import package::lib::pack::{codes, scaled_pack};
import package::lib::prefetch::opaque_true;
import package::lib::reduce::{MAX_WARPS, SEGMENT, Thread, warp, warp_sum, warps};
import package::lib::weights::{ROW_PACKS, ROW_VEC4S, RawPack, decode_scales, fetch_pack};

const PAIRS = TILE_TOKENS * TILE_ROWS / 2;
// The sum of the input's squares is reduced as one more pair.
@if(NORM) const TOTALS = PAIRS + 1;
@if(!NORM) const TOTALS = PAIRS;

var<workgroup> sh_sums: array<array<vec2<f32>, TOTALS>, MAX_WARPS>;

@compute @workgroup_size(THREADS)
fn main(grid: FoldedGrid, thread: Thread) {
    let tile = tile_at(grid.group.z);
    if tile.tokens == 0 {
        return;
    }
    let first_row = linear_workgroup_id(grid) * TILE_ROWS;
    // Each of the first PAIRS threads will apply the epilogue to one pair of results.
    let own_pair = thread.index % PAIRS;
    let epilogue = load_epilogue(tile, 2 * own_pair / TILE_ROWS, first_row + 2 * own_pair % TILE_ROWS);
    // The sums start from the biases. If those were needed only at the end, a driver would not load them until then.
    var sums: array<array<f32, TILE_ROWS>, TILE_TOKENS>;
    @if(BIAS) @unroll for (var sum = 0u; sum < 2 * PAIRS; sum++) {
        sums[sum / TILE_ROWS][sum % TILE_ROWS] = f32(thread.index == 0) * bias_of(tile, first_row + sum % TILE_ROWS);
    }
    var squares = 0.0;
    for (var first = 0u; first + thread.index < ROW_PACKS && first < ROW_PACKS; first += THREADS) {
        let column = first + thread.index;
        var fetched: array<RawPack, TILE_ROWS>;
        var row_scales: array<f32, TILE_ROWS>;
        var early_input: PackInput;
        if opaque_true(column, arrayLength(&codes)) {
            @unroll for (var row = 0u; row < TILE_ROWS; row++) {
                fetched[row] = fetch_pack(tile.expert_row, first_row + row, column);
                row_scales[row] = scale_of(tile, first_row + row);
            }
            @if(EARLY_INPUT) early_input = load_pack_input(input_row(tile, 0) * ROW_VEC4S + column * PACK_VEC4S);
        }
        @if(NORM) squares += pack_sum_of_squares(column * PACK_VEC4S);
        @unroll for (var row = 0u; row < TILE_ROWS; row++) {
            let pack = scaled_pack(decode_scales(fetched[row]), row_scales[row]);
            @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
                @if(EARLY_INPUT) sums[token][row] += pack_dot(pack, early_input);
                @else sums[token][row] +=
                    pack_dot(pack, load_pack_input(input_row(tile, token) * ROW_VEC4S + column * PACK_VEC4S));
            }
        }
    }

    @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
        @unroll for (var pair = 0u; pair < TILE_ROWS / 2; pair++) {
            let both = vec2(warp_sum(sums[token][2 * pair]), warp_sum(sums[token][2 * pair + 1]));
            sh_sums[warp(thread)][token * TILE_ROWS / 2 + pair] = both;
        }
    }
    @if(NORM) sh_sums[warp(thread)][PAIRS] = vec2(warp_sum(squares));
    workgroupBarrier();
    if SEGMENT > 1 {
        for (var item = thread.index; item < TOTALS * MAX_WARPS / SEGMENT; item += THREADS) {
            let first_warp = item / TOTALS * SEGMENT;
            sh_sums[first_warp][item % TOTALS] = sum_over_warps(item % TOTALS, first_warp, SEGMENT, 1);
        }
        workgroupBarrier();
    }
    if thread.index < PAIRS {
        let segments = warps(thread) / SEGMENT;
        var results = sum_over_warps(own_pair, 0, segments, SEGMENT);
        @if(NORM) results *= inverseSqrt(sum_over_warps(PAIRS, 0, segments, SEGMENT).x / f32(WIDTH) + EPSILON);
        apply_epilogue(epilogue, results);
    }
}

fn sum_over_warps(pair: u32, first_warp: u32, count: u32, stride: u32) -> vec2<f32> {
    var total = vec2(0.0);
    for (var other = 0u; other < count; other++) {
        total += sh_sums[first_warp + other * stride][pair];
    }
    return total;
}
