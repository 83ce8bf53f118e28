// The activations of a GEMV, and their dot product with a pack of weights. They are f32 or, with INT8, int8. With NORM
// there is one token, and its values are multiplied by the RMS norm's weight as they are loaded.

import package::format::{INT8_FACTOR, PACK_VEC4S, decode_f32, decode_int8};
import package::lib::math::sum_of;
import package::lib::pack::{GROUP_VEC4S, Pack, SCALE_VEC4S, offset_dot, sum_of_int8};

@group(0) @binding(4) var<storage> f32_values: array<vec4<f32>>; // [tokens, ROW_VEC4S]
@group(0) @binding(5) var<storage> int8_values: array<vec4<u32>>; // [tokens, ROW_VEC4S / 4]
@group(0) @binding(8) var<storage> scales: array<f32>; // [tokens, ROW_VEC4S / 8]
@group(0) @binding(9) var<storage> norm_weight: array<vec4<f32>>; // [ROW_VEC4S]

// A word here is 16 bytes of activations: 16 values in int8, or 4 in f32.
@if(INT8) const PACK_WORDS = PACK_VEC4S / GROUP_VEC4S;
@if(!INT8) const PACK_WORDS = PACK_VEC4S;

// The activations of one token that one pack of weights is multiplied with.
struct PackInput {
    words: array<vec4<u32>, PACK_WORDS>,
    scale: f32, // set only for int8
}

fn load_pack_input(first_vec4: u32) -> PackInput {
    var inputs: PackInput;
    @unroll for (var word = 0u; word < PACK_WORDS; word++) {
        @if(INT8) inputs.words[word] = int8_values[first_vec4 / 4 + word];
        @elif(NORM) inputs.words[word] =
            bitcast<vec4<u32>>(f32_values[first_vec4 + word] * norm_weight[first_vec4 + word]);
        @else inputs.words[word] = bitcast<vec4<u32>>(f32_values[first_vec4 + word]);
    }
    @if(INT8) inputs.scale = scales[first_vec4 / 8];
    return inputs;
}

@if(INT8)
fn pack_dot(pack: Pack, inputs: PackInput) -> f32 {
    var sum = 0.0;
    @unroll for (var group = 0u; group < PACK_VEC4S / SCALE_VEC4S; group++) {
        var int_sum = 0;
        // The inputs' sum is the same for every row, so a driver computes it once.
        var input_sum = 0;
        @unroll for (var within = 0u; within < SCALE_VEC4S; within++) {
            let vec4_idx = group * SCALE_VEC4S + within;
            let values = inputs.words[vec4_idx / 4][vec4_idx % 4];
            int_sum += dot4I8Packed(decode_int8(pack, vec4_idx), values);
            @if(OFFSETS) input_sum += sum_of_int8(values);
        }
        sum += f32(int_sum) * pack.scales[group];
        @if(OFFSETS) sum += f32(input_sum) * INT8_FACTOR * pack.offsets[group];
    }
    return sum * (inputs.scale / INT8_FACTOR);
}

@if(!INT8)
fn pack_dot(pack: Pack, inputs: PackInput) -> f32 {
    var sums = vec2(0.0);
    var input_sums = vec2(0.0);
    @unroll for (var vec4_idx = 0u; vec4_idx < PACK_VEC4S; vec4_idx++) {
        let values = bitcast<vec4<f32>>(inputs.words[vec4_idx]);
        sums[vec4_idx / GROUP_VEC4S] += dot(decode_f32(pack, vec4_idx), values);
        @if(OFFSETS) input_sums[vec4_idx / GROUP_VEC4S] += sum_of(values);
    }
    @if(OFFSETS) return dot(sums, pack.scales) + offset_dot(pack.offsets, input_sums);
    @else return dot(sums, pack.scales);
}

// Returns the sum of the squares of a pack's activations, before the norm's weight is applied.
fn pack_sum_of_squares(first_vec4: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var vec4_idx = 0u; vec4_idx < PACK_VEC4S; vec4_idx++) {
        sum += dot(f32_values[first_vec4 + vec4_idx], f32_values[first_vec4 + vec4_idx]);
    }
    return sum;
}
