// A product's epilogue on its own: for sums that were made in PARTS, or that an adapter had to add to first. A thread
// finishes one pair.

import constants::{INPUT_STRIDE, OUTPUT_STRIDE, PART_ROWS, PARTS, THREADS, WIDTH};
import package::lib::epilogue::{Ending, finish_pair, output};

@group(0) @binding(1) var<storage> input: array<vec2<f32>>; // [PARTS, PART_ROWS, INPUT_STRIDE / 2]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if 2 * id.x >= WIDTH {
        return;
    }
    var ending = Ending(id.y * OUTPUT_STRIDE + 2 * id.x, min(WIDTH - 2 * id.x, 2), vec2(0.0));
    @if(SWIGLU) ending.place -= id.x;
    @if(ADD) ending.residuals = vec2(output[ending.place], output[ending.place + 1]);
    var sums = vec2(0.0);
    @unroll for (var part = 0u; part < PARTS; part++) {
        sums += input[(part * PART_ROWS + id.y) * INPUT_STRIDE / 2 + id.x];
    }
    finish_pair(ending, sums);
}
