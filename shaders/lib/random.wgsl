// Four random words from four counters: pcg4d, from Jarzynski and Olano, "Hash Functions for GPU Rendering" (2020).
fn hash(counters: vec4<u32>) -> vec4<u32> {
    var state = stirred(counters * 1664525u + 1013904223u);
    state = stirred(state ^ (state >> vec4(16u)));
    return state ^ (state >> vec4(16u));
}

fn stirred(words: vec4<u32>) -> vec4<u32> {
    let x = words.x + words.y * words.w;
    let y = words.y + words.z * x;
    let z = words.z + x * y;
    return vec4(x, y, z, words.w + y * z);
}
