// A residual connection between two RMS norms, a row to a workgroup. It makes the inputs of the next products:
//   stream += update gain ⊙ norm(update);   normed = gain ⊙ norm(stream);   blended = mix(embedding, normed, share)
// The first of a model has no update. It scales the stream instead, which then is the embedding.
//
// A thread owns whole blocks, so it can encode them as int8 and reads nothing that another has written.

import constants::{EPSILON, QUADS, SCALE, THREADS, WIDTH};
import package::lib::encoding::{BLOCK_QUADS, TINY, byte_scale, to_bytes};
import package::lib::maths::max_of;
import package::lib::reduce::{Thread, workgroup_sum};

@if(BYTES) alias Encoded = u32;
@if(!BYTES) alias Encoded = vec4<f32>;
alias Block = array<vec4<f32>, BLOCK_QUADS>;

@group(0) @binding(1) var<storage> table: array<vec4<f32>>; // [2, QUADS]: update gain, gain; then the share
@group(0) @binding(2) var<storage> update: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(3) var<storage, read_write> stream: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(4) var<storage, read_write> embedding: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(5) var<storage, read_write> normed: array<Encoded>; // [rows, QUADS]
@group(0) @binding(6) var<storage, read_write> normed_scales: array<f32>; // [rows, QUADS / BLOCK_QUADS]
@group(0) @binding(7) var<storage, read_write> blended: array<Encoded>; // [rows, QUADS]
@group(0) @binding(8) var<storage, read_write> blended_scales: array<f32>; // [rows, QUADS / BLOCK_QUADS]

const STEP = THREADS * BLOCK_QUADS;

fn norm_factor(thread: Thread, squares: f32) -> f32 {
    return inverseSqrt(workgroup_sum(thread, squares) / f32(WIDTH) + EPSILON);
}

fn update_factor(start: u32, thread: Thread) -> f32 {
    var squares = 0.0;
    for (var quad = start + thread.index; quad < start + QUADS; quad += THREADS) {
        squares += dot(update[quad], update[quad]);
    }
    return norm_factor(thread, squares);
}

// Changes this thread's blocks of the row at `start`, and returns the sum of their squares.
fn update_stream(start: u32, thread: Thread) -> f32 {
    var factor = SCALE;
    @if(UPDATE) { factor = update_factor(start, thread); }
    var squares = 0.0;
    for (var first = thread.index * BLOCK_QUADS; first < QUADS; first += STEP) {
        var block: Block;
        @unroll for (var quad = 0u; quad < BLOCK_QUADS; quad++) {
            let place = start + first + quad;
            @if(UPDATE) { block[quad] = stream[place] + update[place] * factor * table[first + quad]; }
            @else { block[quad] = stream[place] * factor; }
        }
        @unroll for (var quad = 0u; quad < BLOCK_QUADS; quad++) {
            stream[start + first + quad] = block[quad];
            @if(BLEND && !UPDATE) { embedding[start + first + quad] = block[quad]; }
            squares += dot(block[quad], block[quad]);
        }
    }
    return squares;
}

fn encoded(values: vec4<f32>, peak: f32) -> Encoded {
    @if(BYTES) return to_bytes(values, peak);
    @else return values;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let start = id.x * QUADS;
    let factor = norm_factor(thread, update_stream(start, thread));
    for (var first = thread.index * BLOCK_QUADS; first < QUADS; first += STEP) {
        let place = start + first;
        var block: Block;
        var blend: Block;
        var peaks = vec2(TINY);
        @unroll for (var quad = 0u; quad < BLOCK_QUADS; quad++) {
            block[quad] = stream[place + quad] * factor * table[QUADS + first + quad];
            @if(BLEND) { blend[quad] = mix(embedding[place + quad], block[quad], table[2 * QUADS].x); }
            peaks = max(peaks, vec2(max_of(abs(block[quad])), max_of(abs(blend[quad]))));
        }
        @unroll for (var quad = 0u; quad < BLOCK_QUADS; quad++) {
            normed[place + quad] = encoded(block[quad], peaks.x);
            @if(BLEND) { blended[place + quad] = encoded(blend[quad], peaks.y); }
        }
        @if(BYTES) { normed_scales[place / BLOCK_QUADS] = byte_scale(peaks.x); }
        @if(BYTES && BLEND) { blended_scales[place / BLOCK_QUADS] = byte_scale(peaks.y); }
    }
}
