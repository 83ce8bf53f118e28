// Activations as int8, with a scale for each block of 32.

import constants::THREADS;
import package::lib::maths::max_of;

@group(0) @binding(14) var<storage, read_write> bytes: array<u32>; // [quads]
@group(0) @binding(15) var<storage, read_write> scales: array<f32>; // [quads / 8]

const BLOCK_QUADS = 8u;
// Keeps the reciprocal of an all-zero block's largest value finite.
const TINY = 1e-30f;

var<workgroup> sh_peaks: array<f32, THREADS>;

// Every thread must call this, and each eight neighbours must bring a block. Only those `inside` the tensor write.
fn store_bytes(thread: u32, quad: u32, values: vec4<f32>, inside: bool) {
    sh_peaks[thread] = max_of(abs(values));
    workgroupBarrier();
    var peak = TINY;
    @unroll for (var other = 0u; other < BLOCK_QUADS; other++) {
        peak = max(peak, sh_peaks[thread / BLOCK_QUADS * BLOCK_QUADS + other]);
    }
    if inside {
        bytes[quad] = pack4x8snorm(values / peak);
        scales[quad / BLOCK_QUADS] = peak / 127.0;
    }
    workgroupBarrier();
}
