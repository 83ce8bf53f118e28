// The epilogue of a matmul: the row scale, the bias, the residual add (ADD) and the activation (GLU, EXACT_GELU,
// RELU_SQUARED, SOFT_CAP). A shard's rows lie ROW_STEP apart in the whole matrix.

import constants::{ALPHA, FIRST_WEIGHT_ROW, LIMIT, ROW_STEP, WEIGHT_ROWS};
@if(EXPERT_BIAS) import constants::FIRST_BIAS;
import package::lib::math::{exact_gelu, gelu, sigmoid, silu};
import package::lib::matmul_tile::{Tile, output_start};
import package::lib::pack::{row_scale, row_scales};

@group(0) @binding(6) var<storage> bias: array<f32>; // [rows of the whole matrix]
@group(0) @binding(7) var<storage, read_write> output: array<f32>; // [tokens, OUTPUT_STRIDE]

// Returns a weight row's scale. The row's result is `sum * scale_of(…) + bias_of(…)`. Both functions clamp `row` to the
// last one.
fn scale_of(tile: Tile, row: u32) -> f32 {
    return row_scale(tile.expert_row + min(row, WEIGHT_ROWS - 1));
}

// With EXPERT_BIAS, the biases follow the shard's row scales, because the experts' kernels have no binding to spare.
fn bias_of(tile: Tile, row: u32) -> f32 {
    @if(EXPERT_BIAS) return row_scales[FIRST_BIAS + tile.expert_row + min(row, WEIGHT_ROWS - 1)];
    @elif(BIAS) return bias[FIRST_WEIGHT_ROW + ROW_STEP * min(row, WEIGHT_ROWS - 1)];
    @else return 0.0;
}

// All that the epilogue of one pair of outputs reads from memory, so that a kernel can load it early. A pair is the
// results of the weight rows `row`, which is even, and `row + 1`. With GLU they are the gate and the up projection.
struct Epilogue {
    offset: u32, // where the pair's first result goes in `output`
    count: u32, // how many results of the pair are inside the output: 0, 1 or 2
    residuals: vec2<f32>,
}

fn load_epilogue(tile: Tile, token: u32, row: u32) -> Epilogue {
    let columns = FIRST_WEIGHT_ROW + ROW_STEP * min(vec2(row, row + 1), vec2(WEIGHT_ROWS - 1));
    let start = output_start(tile, token);
    let count = select(0, min(WEIGHT_ROWS - row, 2), row < WEIGHT_ROWS && token < tile.tokens);
    var epilogue = Epilogue(start + columns.x, count, vec2(0.0));
    @if(GLU) epilogue.offset = start + columns.x / 2;
    @if(ADD) epilogue.residuals = vec2(output[start + columns.x], output[start + columns.y]);
    return epilogue;
}

// Applies the activation to a pair of sums. With GLU, only the first of the two is a result.
fn activate(sums: vec2<f32>) -> vec2<f32> {
    var results = sums;
    @if(EXACT_GELU) results = vec2(exact_gelu(results.x), exact_gelu(results.y));
    @if(RELU_SQUARED) results *= max(results, vec2(0.0));
    @if(SOFT_CAP) results = vec2(soft_cap(results.x), soft_cap(results.y));
    @if(GLU) results.x = glu(results.x, results.y);
    return results;
}

// Adds the residuals to a pair of results, applies the activation, and stores the pair.
fn apply_epilogue(epilogue: Epilogue, products: vec2<f32>) {
    let results = activate(products + epilogue.residuals);
    if epilogue.count > 0 {
        output[epilogue.offset] = results.x;
    }
    @if(!GLU) if epilogue.count > 1 {
        output[epilogue.offset + ROW_STEP] = results.y;
    }
}

// A gated linear unit, which is SwiGLU by default.
fn glu(gate: f32, up: f32) -> f32 {
    @if(CLAMP) return silu(min(gate, LIMIT)) * clamp(up, -LIMIT, LIMIT);
    @elif(SHIFTED) return min(gate, LIMIT) * sigmoid(ALPHA * min(gate, LIMIT)) * (clamp(up, -LIMIT, LIMIT) + 1.0);
    @elif(GELU) return gelu(gate) * up;
    @else return silu(gate) * up;
}

// Returns `LIMIT · tanh(x / LIMIT)`. A driver's own `tanh` may be coarse, or NaN for large arguments.
fn soft_cap(x: f32) -> f32 {
    return LIMIT * (2.0 * sigmoid(x * (2.0 / LIMIT)) - 1.0);
}
