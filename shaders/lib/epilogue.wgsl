// What happens to a product's sums on their way out.

import constants::{FIRST_WEIGHT_ROW, LIMIT, OUTPUT_COLUMN, WEIGHT_ROWS};
import package::lib::maths::silu;
import package::lib::pack::row_scale;
import package::lib::placement::{Tile, output_start};

@group(0) @binding(6) var<storage> bias: array<f32>; // [rows of the whole matrix]
@group(0) @binding(7) var<storage, read_write> output: array<f32>; // [tokens, OUTPUT_STRIDE]

// Sums are finished in pairs: those of weight rows `row`, which is even, and `row + 1`. In a gated matrix they are a
// gate and what it gates. This is all that finishing a pair has to read, so a kernel can ask for it early.
struct Ending {
    place: u32,
    outputs: u32, // how many of the pair exist
    scales: vec2<f32>,
    offsets: vec2<f32>,
}

fn ending_of(tile: Tile, token: u32, row: u32) -> Ending {
    let rows = min(vec2(row, row + 1), vec2(WEIGHT_ROWS - 1));
    let columns = FIRST_WEIGHT_ROW + rows;
    let start = output_start(tile, token) + OUTPUT_COLUMN;
    let outputs = select(0, min(WEIGHT_ROWS - row, 2), row < WEIGHT_ROWS && token < tile.tokens);
    let scales = vec2(row_scale(tile.expert_row + rows.x), row_scale(tile.expert_row + rows.y));
    var ending = Ending(start + columns.x, outputs, scales, vec2(0.0));
    @if(SWIGLU) ending.place = start + columns.x / 2;
    @if(BIAS) ending.offsets = vec2(bias[columns.x], bias[columns.y]);
    @if(ADD) ending.offsets += vec2(output[start + columns.x], output[start + columns.y]);
    return ending;
}

fn finish_pair(ending: Ending, sums: vec2<f32>) {
    var results = sums * ending.scales + ending.offsets;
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
