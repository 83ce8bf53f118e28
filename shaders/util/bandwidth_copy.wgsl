// Copies a buffer, to measure how fast the device's memory can be.

import package::lib::grid::{Folded, unfolded};

@group(0) @binding(0) var<storage> input: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> output: array<vec4<u32>>;

@compute @workgroup_size(256)
fn main(grid: Folded, @builtin(local_invocation_index) thread: u32) {
    let quad = unfolded(grid) * 256 + thread;
    if quad < arrayLength(&output) {
        output[quad] = input[quad];
    }
}
