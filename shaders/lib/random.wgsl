// A counter-based random number generator.

// Returns four random words for four counters. It is pcg4d, from Jarzynski and Olano, "Hash Functions for GPU
// Rendering" (2020).
fn hash(counters: vec4<u32>) -> vec4<u32> {
    var state = pcg4d_mix(counters * 1664525u + 1013904223u);
    state = pcg4d_mix(state ^ (state >> vec4(16u)));
    return state ^ (state >> vec4(16u));
}

fn pcg4d_mix(words: vec4<u32>) -> vec4<u32> {
    let x = words.x + words.y * words.w;
    let y = words.y + words.z * x;
    let z = words.z + x * y;
    return vec4(x, y, z, words.w + y * z);
}
