// What happens to a product's sums on their way out.

import constants::{FIRST_WEIGHT_ROW, OUTPUT_STRIDE, WEIGHT_ROWS};
import package::lib::maths::silu;
import package::lib::pack::row_scale;

@group(0) @binding(6) var<storage> bias: array<f32>; // [rows of the whole matrix]
@group(0) @binding(7) var<storage, read_write> output: array<f32>; // [tokens, OUTPUT_STRIDE]

// Takes the sums of weight rows `row`, which is even, and `row + 1`: in a gated matrix, a gate and what it gates.
fn finish_pair(token: u32, row: u32, sums: vec2<f32>) {
    if row >= WEIGHT_ROWS {
        return;
    }
    let column = FIRST_WEIGHT_ROW + row;
    @if(SWIGLU) {
        output[token * OUTPUT_STRIDE + column / 2] = silu(linear(row, sums.x)) * linear(row + 1, sums.y);
    }
    @else {
        store(token * OUTPUT_STRIDE + column, linear(row, sums.x));
        if WEIGHT_ROWS % 2 == 0 || row + 1 < WEIGHT_ROWS {
            store(token * OUTPUT_STRIDE + column + 1, linear(row + 1, sums.y));
        }
    }
}

fn linear(row: u32, sum: f32) -> f32 {
    @if(BIAS) return sum * row_scale(row) + bias[FIRST_WEIGHT_ROW + row];
    @else return sum * row_scale(row);
}

fn store(index: u32, value: f32) {
    @if(ADD) {
        output[index] += value;
    }
    @else {
        output[index] = value;
    }
}
