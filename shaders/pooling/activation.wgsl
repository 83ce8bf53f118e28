// The last step of a pooling model, in place: the sigmoid of each value (SIGMOID), or else the L2 normalisation of each
// row's first `dimensions` values. A workgroup handles one row.

import constants::{STRIDE, THREADS};
import package::lib::math::sigmoid;
import package::lib::pooling::params;
import package::lib::reduce::{Thread, workgroup_sum};

@group(0) @binding(2) var<storage, read_write> values: array<f32>; // [spans, STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let start = group.x * STRIDE;
    let width = params[group.x].dimensions;
    @if(SIGMOID) for (var column = thread.index; column < width; column += THREADS) {
        values[start + column] = sigmoid(values[start + column]);
    }
    @else {
        var squares = 0.0;
        for (var column = thread.index; column < width; column += THREADS) {
            squares += values[start + column] * values[start + column];
        }
        // PyTorch has this floor too, so that a vector of zeros stays one.
        let factor = 1.0 / max(sqrt(workgroup_sum(thread, squares)), 1e-12);
        for (var column = thread.index; column < width; column += THREADS) {
            values[start + column] *= factor;
        }
    }
}
