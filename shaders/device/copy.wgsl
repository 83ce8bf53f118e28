// Copies a binding to or from mapped memory, for gpu/copy_kernel.rs. A thread copies one vec4.

@group(0) @binding(0) var<storage> input: array<vec4<u32>>; // [vec4s]
@group(0) @binding(1) var<storage, read_write> output: array<vec4<u32>>; // [vec4s]

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) thread: vec3<u32>) {
    if thread.x < arrayLength(&output) {
        output[thread.x] = input[thread.x];
    }
}
