// The inputs of a product with few tokens, in f32 or, with BYTES, in int8. With NORM, one token's floats get a gain.

import package::format::{BYTE_FACTOR, PACK_QUADS, byte_quad, code_quad};
import package::lib::pack::{GROUP_QUADS, Pack};

@group(0) @binding(4) var<storage> floats: array<vec4<f32>>; // [tokens, ROW_QUADS]
@group(0) @binding(5) var<storage> bytes: array<vec4<u32>>; // [tokens, ROW_QUADS / 4]
@group(0) @binding(8) var<storage> scales: array<f32>; // [tokens, ROW_QUADS / 8]
@group(0) @binding(9) var<storage> gain: array<vec4<f32>>; // [ROW_QUADS]

const PACK_GROUPS = (PACK_QUADS + GROUP_QUADS - 1) / GROUP_QUADS;

// A pack times the inputs that start at `first_quad`.
@if(BYTES)
fn pack_product(pack: Pack, first_quad: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var group = 0u; group < PACK_GROUPS; group++) {
        let inputs = bytes[first_quad / 4 + group];
        var whole = 0;
        @unroll for (var quad = 0u; quad < GROUP_QUADS; quad++) {
            whole += dot4I8Packed(byte_quad(pack, group * GROUP_QUADS + quad), inputs[quad]);
        }
        sum += f32(whole) * pack.scales[group];
    }
    return sum * (scales[first_quad / 8] / BYTE_FACTOR);
}

@if(!BYTES)
fn pack_product(pack: Pack, first_quad: u32) -> f32 {
    var sums = vec2(0.0);
    @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
        var inputs = floats[first_quad + quad];
        @if(NORM) inputs *= gain[first_quad + quad];
        sums[quad / GROUP_QUADS] += dot(code_quad(pack, quad), inputs);
    }
    return dot(sums, pack.scales);
}

// The sum of the squares of those floats, before their gain.
fn pack_squares(first_quad: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
        sum += dot(floats[first_quad + quad], floats[first_quad + quad]);
    }
    return sum;
}
