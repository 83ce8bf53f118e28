// Fills a buffer with random bits under a mask, which makes random weights in any format. A thread writes one vec4.

import package::lib::grid::{FoldedGrid, linear_workgroup_id};
import package::lib::random::hash;

struct InitParams {
    seed: u32,
    stream: u32,
    random_bits: u32, // the mask of the bits of each word that are random
    fixed_bits: u32, // the bits that are set in each word
    vec4s: u32,
}

@group(0) @binding(0) var<storage> params: InitParams; // one for the whole dispatch
@group(0) @binding(1) var<storage, read_write> words: array<vec4<u32>>; // [params.vec4s]

@compute @workgroup_size(256)
fn main(grid: FoldedGrid, @builtin(local_invocation_index) thread: u32) {
    let vec4_idx = linear_workgroup_id(grid) * 256 + thread;
    if vec4_idx < params.vec4s {
        let noise = hash(vec4(vec4_idx, params.seed, params.stream, params.random_bits));
        words[vec4_idx] = (noise & vec4(params.random_bits)) | vec4(params.fixed_bits);
    }
}
