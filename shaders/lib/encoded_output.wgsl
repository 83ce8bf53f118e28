// Writes a matmul's input in f32 (F32), f16 (F16) and int8 (INT8), as the switches ask.

import constants::VEC4S;
import package::lib::int8_output::{scales, store_int8};
import package::lib::quantize::{f16_scale, quantize_f16, quantized_offset};

@group(0) @binding(3) var<storage, read_write> f32_values: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(4) var<storage, read_write> f16_values: array<vec2<u32>>; // [rows, VEC4S], each in the order `xzyw`

// What all values of a row share.
struct RowScale {
    factor: f32, // what the values are still to be multiplied by
    absmax: f32, // their largest magnitude, before that
}

// Stores one vec4, unless it is past the end of the row. Every thread must call this, with neighbouring vec4s.
fn store_encoded(thread: u32, row: u32, vec4_idx: u32, values: vec4<f32>, scale: RowScale) {
    if vec4_idx < VEC4S {
        @if(F32) f32_values[row * VEC4S + vec4_idx] = values * scale.factor;
        @if(F16) f16_values[quantized_offset(row, vec4_idx, VEC4S)] = quantize_f16(values, scale.absmax);
    }
    @if(F16) if vec4_idx == 0 {
        scales[row] = scale.factor * f16_scale(scale.absmax);
    }
    @if(INT8) store_int8(thread, row * VEC4S + vec4_idx, values * scale.factor, vec4_idx < VEC4S);
}
