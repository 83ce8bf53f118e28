// What happens to a product's sums on their way out.

import constants::{FIRST_WEIGHT_ROW, LIMIT, OUTPUT_COLUMN, OUTPUT_STRIDE, WEIGHT_ROWS};
import package::lib::maths::silu;
import package::lib::pack::row_scale;
import package::lib::placement::{Tile, output_row};

@group(0) @binding(6) var<storage> bias: array<f32>; // [rows of the whole matrix]
@group(0) @binding(7) var<storage, read_write> output: array<f32>; // [tokens, OUTPUT_STRIDE]

// Takes the sums of weight rows `row`, which is even, and `row + 1`: in a gated matrix, a gate and what it gates.
fn finish_pair(tile: Tile, token: u32, row: u32, sums: vec2<f32>) {
    if row >= WEIGHT_ROWS || token >= tile.tokens {
        return;
    }
    let start = output_row(tile, token) * OUTPUT_STRIDE + OUTPUT_COLUMN;
    let column = FIRST_WEIGHT_ROW + row;
    @if(SWIGLU) {
        output[start + column / 2] = gated(linear(tile, row, sums.x), linear(tile, row + 1, sums.y));
    }
    @else {
        store(start + column, linear(tile, row, sums.x));
        if WEIGHT_ROWS % 2 == 0 || row + 1 < WEIGHT_ROWS {
            store(start + column + 1, linear(tile, row + 1, sums.y));
        }
    }
}

fn linear(tile: Tile, row: u32, sum: f32) -> f32 {
    let scaled = sum * row_scale(tile.expert_row + row);
    @if(BIAS) return scaled + bias[FIRST_WEIGHT_ROW + row];
    @else return scaled;
}

fn gated(gate: f32, value: f32) -> f32 {
    @if(CLAMP) return silu(min(gate, LIMIT)) * clamp(value, -LIMIT, LIMIT);
    @else return silu(gate) * value;
}

fn store(index: u32, value: f32) {
    @if(ADD) output[index] += value;
    @elif(RELU_SQUARED) output[index] = max(value, 0.0) * value;
    @else output[index] = value;
}
