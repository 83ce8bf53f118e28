// A scaled residual connection, its RMS norm and the GEMV that reads the norm, for one row. Every workgroup computes the
// connection's sum for itself, and then TILE_ROWS weight rows, with LANES threads for each.

import constants::{EPSILON, LANES, THREADS, VEC4S, WEIGHT_ROWS, WIDTH};
import package::format::PACK_VEC4S;
import package::lib::pack::{codes, row_scale};
import package::lib::prefetch::opaque_true;
import package::lib::scaled_residual::{NORM_WEIGHT, scaled_sum, table};
import package::lib::weights::{ROW_PACKS, RawPack, decode_scales, dequantize, fetch_pack};

@group(0) @binding(8) var<storage> bias: array<f32>; // [WEIGHT_ROWS]
@group(0) @binding(9) var<storage, read_write> output: array<f32>; // [WEIGHT_ROWS]

const TILE_ROWS = THREADS / LANES;
const LANE_PACKS = (ROW_PACKS + LANES - 1) / LANES;
const ITERS = (VEC4S + THREADS - 1) / THREADS;
// The threads' sums are reduced in two passes, the first over segments of this many.
const SEGMENT = 16u;

var<workgroup> sh_input: array<vec4<f32>, VEC4S + VEC4S / 8>; // the sum, times the norm's weight
// These have a part of a dot product, and a part of the sum of squares.
var<workgroup> sh_sums: array<array<vec2<f32>, SEGMENT + 1>, THREADS / SEGMENT>;
var<workgroup> sh_segments: array<vec2<f32>, THREADS / SEGMENT>;

// Neighbouring lanes read whole packs apart, so the input is padded against bank conflicts.
fn input_index(vec4_idx: u32) -> u32 {
    return vec4_idx + vec4_idx / 8;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = id.x * TILE_ROWS + thread / LANES;
    let lane = thread % LANES;
    var fetched: array<RawPack, LANE_PACKS>;
    var scale = 0.0;
    var own_bias = 0.0;
    if opaque_true(id.x, arrayLength(&codes)) {
        @unroll for (var iter = 0u; iter < LANE_PACKS; iter++) {
            fetched[iter] = fetch_pack(0, row, min(iter * LANES + lane, ROW_PACKS - 1));
        }
        scale = row_scale(min(row, WEIGHT_ROWS - 1));
        @if(BIAS) own_bias = bias[min(row, WEIGHT_ROWS - 1)];
    }
    var squares = 0.0;
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let vec4_idx = min(iter * THREADS + thread, VEC4S - 1);
        let sum = scaled_sum(0, vec4_idx);
        sh_input[input_index(vec4_idx)] = sum * table[NORM_WEIGHT + vec4_idx];
        squares += select(0.0, dot(sum, sum), iter * THREADS + thread < VEC4S);
    }
    workgroupBarrier();

    var products = vec4(0.0);
    @unroll for (var iter = 0u; iter < LANE_PACKS; iter++) {
        let column = iter * LANES + lane;
        if ROW_PACKS % LANES == 0 || column < ROW_PACKS {
            let pack = decode_scales(fetched[iter]);
            @unroll for (var vec4_idx = 0u; vec4_idx < PACK_VEC4S; vec4_idx++) {
                products += dequantize(pack, vec4_idx) * sh_input[input_index(column * PACK_VEC4S + vec4_idx)];
            }
        }
    }
    sh_sums[thread / SEGMENT][thread % SEGMENT] = vec2(dot(products, vec4(scale)), squares);
    workgroupBarrier();
    if thread < THREADS / SEGMENT {
        var sums = vec2(0.0);
        @unroll for (var other = 0u; other < SEGMENT; other++) {
            sums += sh_sums[thread][other];
        }
        sh_segments[thread] = sums;
    }
    workgroupBarrier();
    if lane == 0 && row < WEIGHT_ROWS {
        var product = 0.0;
        @unroll for (var segment = 0u; segment < LANES / SEGMENT; segment++) {
            product += sh_segments[thread / SEGMENT + segment].x;
        }
        var all_squares = 0.0;
        @unroll for (var segment = 0u; segment < THREADS / SEGMENT; segment++) {
            all_squares += sh_segments[segment].y;
        }
        output[row] = product * inverseSqrt(all_squares / f32(WIDTH) + EPSILON) + own_bias;
    }
}
