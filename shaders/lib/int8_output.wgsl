// Writes activations as int8, where each thread has one quad.

import constants::THREADS;
import package::lib::quantize::{BLOCK_QUADS, TINY, byte_scale, to_bytes};
import package::lib::math::max_of;

@group(0) @binding(14) var<storage, read_write> bytes: array<u32>; // [quads]
@group(0) @binding(15) var<storage, read_write> scales: array<f32>; // [quads / 8]

var<workgroup> sh_peaks: array<f32, THREADS>;

// Every thread must call this, and each eight neighbours must bring a block.
fn block_peak(thread: u32, values: vec4<f32>) -> f32 {
    sh_peaks[thread] = max_of(abs(values));
    workgroupBarrier();
    var peak = TINY;
    @unroll for (var other = 0u; other < BLOCK_QUADS; other++) {
        peak = max(peak, sh_peaks[thread / BLOCK_QUADS * BLOCK_QUADS + other]);
    }
    workgroupBarrier();
    return peak;
}

// Likewise. Only the threads `inside` the tensor write.
fn store_bytes(thread: u32, quad: u32, values: vec4<f32>, inside: bool) {
    let peak = block_peak(thread, values);
    if inside {
        bytes[quad] = to_bytes(values, peak);
        scales[quad / BLOCK_QUADS] = byte_scale(peak);
    }
}
