// Fills a buffer with random bits under a mask, which makes random weights in any format.

import package::lib::grid::{Folded, unfolded};
import package::lib::random::hash;

struct Recipe {
    seed: u32,
    stream: u32,
    random_bits: u32,
    fixed_bits: u32,
    quads: u32,
}

@group(0) @binding(0) var<storage> recipe: Recipe;
@group(0) @binding(1) var<storage, read_write> words: array<vec4<u32>>; // [recipe.quads]

@compute @workgroup_size(256)
fn main(grid: Folded, @builtin(local_invocation_index) thread: u32) {
    let quad = unfolded(grid) * 256 + thread;
    if quad < recipe.quads {
        let noise = hash(vec4(quad, recipe.seed, recipe.stream, recipe.random_bits));
        words[quad] = (noise & vec4(recipe.random_bits)) | vec4(recipe.fixed_bits);
    }
}
