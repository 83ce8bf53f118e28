// A product's epilogue on its own, for when an adapter has to add to the product first. A thread finishes one pair.

import constants::{INPUT_STRIDE, OUTPUT_STRIDE, THREADS, WIDTH};
import package::lib::epilogue::{Ending, finish_pair};

@group(0) @binding(1) var<storage> input: array<vec2<f32>>; // [rows, INPUT_STRIDE / 2]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if 2 * id.x < WIDTH {
        var column = 2 * id.x;
        @if(SWIGLU) { column = id.x; }
        let ending = Ending(id.y * OUTPUT_STRIDE + column, min(WIDTH - 2 * id.x, 2), vec2(0.0));
        finish_pair(ending, input[id.y * INPUT_STRIDE / 2 + id.x]);
    }
}
