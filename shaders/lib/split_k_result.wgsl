// Lets the first reader of a split-K matmul's result do the work of `split_k_reduce`. The reader must store each vec4
// of the result, once, for the kernels after it.

import constants::{PARTS, PART_ROWS, RESULT_VEC4S, RESULT_WIDTH};

@group(0) @binding(12) var<storage> partial_sums: array<vec4<f32>>; // [PARTS, PART_ROWS, RESULT_VEC4S]
@group(0) @binding(13) var<storage, read_write> result: array<vec4<f32>>; // [rows, RESULT_VEC4S]

// Adds up the partial sums of one vec4 and, with ADD, the residual. Past the end of the row it returns zeros.
fn reduce_parts(row: u32, vec4_idx: u32) -> vec4<f32> {
    let offset = row * RESULT_VEC4S + min(vec4_idx, RESULT_VEC4S - 1);
    var sums = vec4(0.0);
    @unroll for (var part = 0u; part < PARTS; part++) {
        sums += partial_sums[part * PART_ROWS * RESULT_VEC4S + offset];
    }
    @if(ADD) {
        sums += result[offset];
    }
    // Matmuls of other widths share the partial sums' buffer, so its padding is not zero.
    return select(vec4(0.0), sums, 4 * vec4_idx + vec4(0u, 1u, 2u, 3u) < vec4(RESULT_WIDTH));
}

fn store_result(row: u32, vec4_idx: u32, values: vec4<f32>) {
    if vec4_idx < RESULT_VEC4S {
        result[row * RESULT_VEC4S + vec4_idx] = values;
    }
}
