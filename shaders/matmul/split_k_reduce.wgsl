// The split-K reduction: adds up the PARTS partial sums of a matmul, and applies its epilogue. With one part, it is the
// deferred epilogue of a matmul that a LoRA adapter had to add to first. A thread computes one pair of outputs.

import constants::{INPUT_STRIDE, OUTPUT_STRIDE, PARTS, PART_ROWS, THREADS, WIDTH};
import package::lib::epilogue::{Epilogue, apply_epilogue, output};

@group(0) @binding(1) var<storage> input: array<vec2<f32>>; // [PARTS, PART_ROWS, INPUT_STRIDE / 2]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if 2 * id.x >= WIDTH {
        return;
    }
    var epilogue = Epilogue(id.y * OUTPUT_STRIDE + 2 * id.x, min(WIDTH - 2 * id.x, 2), vec2(0.0));
    @if(GLU) epilogue.offset -= id.x;
    @if(ADD) epilogue.residuals = vec2(output[epilogue.offset], output[epilogue.offset + 1]);
    var sums = vec2(0.0);
    @unroll for (var part = 0u; part < PARTS; part++) {
        sums += input[(part * PART_ROWS + id.y) * INPUT_STRIDE / 2 + id.x];
    }
    apply_epilogue(epilogue, sums);
}
