// What happens to a product's sums on their way out.

import constants::{FIRST_WEIGHT_ROW, LIMIT, WEIGHT_ROWS};
import package::lib::math::silu;
import package::lib::pack::row_scale;
import package::lib::matmul_tile::{Tile, output_start};

@group(0) @binding(6) var<storage> bias: array<f32>; // [rows of the whole matrix]
@group(0) @binding(7) var<storage, read_write> output: array<f32>; // [tokens, OUTPUT_STRIDE]

// A row's product is `sum * scale_of(…) + bias_of(…)`. Rows past the end read as the last one.
fn scale_of(tile: Tile, row: u32) -> f32 {
    return row_scale(tile.expert_row + min(row, WEIGHT_ROWS - 1));
}

fn bias_of(row: u32) -> f32 {
    @if(BIAS) return bias[FIRST_WEIGHT_ROW + min(row, WEIGHT_ROWS - 1)];
    @else return 0.0;
}

fn products_of(tile: Tile, row: u32, sums: vec2<f32>) -> vec2<f32> {
    return sums * vec2(scale_of(tile, row), scale_of(tile, row + 1)) + vec2(bias_of(row), bias_of(row + 1));
}

// Products are finished in pairs: those of weight rows `row`, which is even, and `row + 1`. In a gated matrix they are
// a gate and what it gates. This is all that finishing a pair has to read, so a kernel can ask for it early.
struct Ending {
    place: u32,
    outputs: u32, // how many of the pair exist
    residuals: vec2<f32>,
}

fn ending_of(tile: Tile, token: u32, row: u32) -> Ending {
    let columns = FIRST_WEIGHT_ROW + min(vec2(row, row + 1), vec2(WEIGHT_ROWS - 1));
    let start = output_start(tile, token);
    let outputs = select(0, min(WEIGHT_ROWS - row, 2), row < WEIGHT_ROWS && token < tile.tokens);
    var ending = Ending(start + columns.x, outputs, vec2(0.0));
    @if(SWIGLU) ending.place = start + columns.x / 2;
    @if(ADD) ending.residuals = vec2(output[start + columns.x], output[start + columns.y]);
    return ending;
}

fn finish_pair(ending: Ending, products: vec2<f32>) {
    var results = products + ending.residuals;
    @if(RELU_SQUARED) results *= max(results, vec2(0.0));
    @if(SWIGLU) results.x = gated(results.x, results.y);
    if ending.outputs > 0 {
        output[ending.place] = results.x;
    }
    @if(!SWIGLU) if ending.outputs > 1 {
        output[ending.place + 1] = results.y;
    }
}

fn gated(gate: f32, value: f32) -> f32 {
    @if(CLAMP) return silu(min(gate, LIMIT)) * clamp(value, -LIMIT, LIMIT);
    @else return silu(gate) * value;
}
