// Copies a buffer, to measure the device's memory bandwidth. A thread copies one vec4.

import package::lib::grid::{FoldedGrid, linear_workgroup_id};

@group(0) @binding(0) var<storage> input: array<vec4<u32>>; // [vec4s]
@group(0) @binding(1) var<storage, read_write> output: array<vec4<u32>>; // [vec4s]

@compute @workgroup_size(256)
fn main(grid: FoldedGrid, @builtin(local_invocation_index) thread: u32) {
    let vec4_idx = linear_workgroup_id(grid) * 256 + thread;
    if vec4_idx < arrayLength(&output) {
        output[vec4_idx] = input[vec4_idx];
    }
}
