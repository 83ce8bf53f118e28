// The inputs of a product with few tokens, in f32 or, with BYTES, in int8. With NORM, one token's floats get a gain.

import package::format::{BYTE_FACTOR, PACK_QUADS, byte_quad, code_quad};
import package::lib::pack::{GROUP_QUADS, Pack};

@group(0) @binding(4) var<storage> floats: array<vec4<f32>>; // [tokens, ROW_QUADS]
@group(0) @binding(5) var<storage> bytes: array<vec4<u32>>; // [tokens, ROW_QUADS / 4]
@group(0) @binding(8) var<storage> scales: array<f32>; // [tokens, ROW_QUADS / 8]
@group(0) @binding(9) var<storage> gain: array<vec4<f32>>; // [ROW_QUADS]

// A word is a group of bytes, or a quad of floats.
@if(BYTES) const PACK_WORDS = PACK_QUADS / GROUP_QUADS;
@if(!BYTES) const PACK_WORDS = PACK_QUADS;

// What one pack meets of one token.
struct Inputs {
    words: array<vec4<u32>, PACK_WORDS>,
    scale: f32, // of bytes
}

fn inputs_at(first_quad: u32) -> Inputs {
    var inputs: Inputs;
    @unroll for (var word = 0u; word < PACK_WORDS; word++) {
        @if(BYTES) inputs.words[word] = bytes[first_quad / 4 + word];
        @elif(NORM) inputs.words[word] = bitcast<vec4<u32>>(floats[first_quad + word] * gain[first_quad + word]);
        @else inputs.words[word] = bitcast<vec4<u32>>(floats[first_quad + word]);
    }
    @if(BYTES) inputs.scale = scales[first_quad / 8];
    return inputs;
}

@if(BYTES)
fn pack_product(pack: Pack, inputs: Inputs) -> f32 {
    var sum = 0.0;
    @unroll for (var group = 0u; group < PACK_WORDS; group++) {
        var whole = 0;
        @unroll for (var quad = 0u; quad < GROUP_QUADS; quad++) {
            whole += dot4I8Packed(byte_quad(pack, group * GROUP_QUADS + quad), inputs.words[group][quad]);
        }
        sum += f32(whole) * pack.scales[group];
    }
    return sum * (inputs.scale / BYTE_FACTOR);
}

@if(!BYTES)
fn pack_product(pack: Pack, inputs: Inputs) -> f32 {
    var sums = vec2(0.0);
    @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
        sums[quad / GROUP_QUADS] += dot(code_quad(pack, quad), bitcast<vec4<f32>>(inputs.words[quad]));
    }
    return dot(sums, pack.scales);
}

// The sum of the squares of a pack's floats, before their gain.
fn pack_squares(first_quad: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
        sum += dot(floats[first_quad + quad], floats[first_quad + quad]);
    }
    return sum;
}
