// Quantises a kernel's output to int8, with one scale for each block of 32 values. Each thread holds one vec4.

import constants::THREADS;
import package::lib::math::max_of;
import package::lib::quantize::{BLOCK_VEC4S, MIN_ABSMAX, int8_scale, quantize_int8};

@group(0) @binding(14) var<storage, read_write> int8_values: array<u32>; // [vec4s of the tensor]
@group(0) @binding(15) var<storage, read_write> scales: array<f32>; // [vec4s of the tensor / BLOCK_VEC4S]

var<workgroup> sh_absmax: array<f32, THREADS>;

// Returns the largest magnitude in this thread's block. Every thread must call this, and each eight neighbouring
// threads must hold one block.
fn block_absmax(thread: u32, values: vec4<f32>) -> f32 {
    sh_absmax[thread] = max_of(abs(values));
    workgroupBarrier();
    var absmax = MIN_ABSMAX;
    @unroll for (var other = 0u; other < BLOCK_VEC4S; other++) {
        absmax = max(absmax, sh_absmax[thread / BLOCK_VEC4S * BLOCK_VEC4S + other]);
    }
    workgroupBarrier();
    return absmax;
}

// Quantises and stores one vec4, if it is `inside` the tensor. The conditions of `block_absmax` apply.
fn store_int8(thread: u32, vec4_idx: u32, values: vec4<f32>, inside: bool) {
    let absmax = block_absmax(thread, values);
    if inside {
        int8_values[vec4_idx] = quantize_int8(values, absmax);
        scales[vec4_idx / BLOCK_VEC4S] = int8_scale(absmax);
    }
}
