// A residual connection between two RMS norms, a row to a workgroup. It makes the inputs of the next products, in f32,
// f16 or int8:
//   stream += update gain ⊙ norm(update);   normed = gain ⊙ norm(stream);   blended = mix(embedding, normed, share)
// The first of a model has no update. It scales the stream instead, which then is the embedding.

import constants::{EPSILON, QUADS, SCALE, THREADS, WIDTH};
import package::lib::int8_output::block_peak;
import package::lib::quantize::{BLOCK_QUADS, TINY, byte_scale, encoded_place, half_scale, to_bytes, to_scaled_halves};
import package::lib::prefetch::together;
import package::lib::math::max_of;
import package::lib::reduce::{Thread, Totals, workgroup_totals};

@if(BYTES) alias Values = u32;
@if(HALVES) alias Values = vec2<u32>;
@if(!BYTES && !HALVES) alias Values = vec4<f32>;

@group(0) @binding(1) var<storage> table: array<vec4<f32>>; // [2, QUADS]: update gain, gain; then the share
@group(0) @binding(2) var<storage> update: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(3) var<storage, read_write> stream: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(4) var<storage, read_write> embedding: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(5) var<storage, read_write> normed: array<Values>; // [rows, QUADS]
@group(0) @binding(6) var<storage, read_write> normed_scales: array<f32>; // [blocks or rows]
@group(0) @binding(7) var<storage, read_write> blended: array<Values>; // [rows, QUADS]
@group(0) @binding(8) var<storage, read_write> blended_scales: array<f32>; // [blocks or rows]

const TURNS = (QUADS + THREADS - 1) / THREADS;
// So many quads share a scale.
@if(BYTES) const SCALED_QUADS = BLOCK_QUADS;
@if(!BYTES) const SCALED_QUADS = QUADS;

struct Quad {
    stream: vec4<f32>,
    gained_update: vec4<f32>,
    gain: vec4<f32>,
    embedding: vec4<f32>,
}

struct Encoded {
    values: Values,
    scale: f32,
}

// Takes in one more quad: the squares of one vector, and the peak of another.
fn measured(so_far: Totals, quad: u32, squared: vec4<f32>, peaked: vec4<f32>) -> Totals {
    return Totals(so_far.sum + select(0.0, dot(squared, squared), quad < QUADS), max(so_far.largest, max_of(abs(peaked))));
}

fn norm_factor(squares: f32) -> f32 {
    return inverseSqrt(squares / f32(WIDTH) + EPSILON);
}

// Every thread must call this. `row_peak` may be higher than it is.
fn encoded(thread: Thread, values: vec4<f32>, row_peak: f32) -> Encoded {
    @if(BYTES) let peak = block_peak(thread.index, values);
    @if(BYTES) return Encoded(to_bytes(values, peak), byte_scale(peak));
    @elif(HALVES) return Encoded(to_scaled_halves(values, row_peak), half_scale(row_peak));
    @else return Encoded(values, 1.0);
}

// `peaks` are those of the embedding and of the normed row.
fn finish(thread: Thread, row: u32, quad: u32, own: Quad, factor: f32, peaks: vec2<f32>) {
    let values = own.stream * factor * own.gain;
    let own_normed = encoded(thread, values, peaks.y);
    @if(BLEND) let share = table[2 * QUADS].x;
    @if(BLEND) let own_blended = encoded(thread, mix(own.embedding, values, share), mix(peaks.x, peaks.y, share) + TINY);
    if quad >= QUADS {
        return;
    }
    stream[row * QUADS + quad] = own.stream;
    @if(BLEND && !UPDATE) embedding[row * QUADS + quad] = own.embedding;
    normed[encoded_place(row, quad, QUADS)] = own_normed.values;
    @if(BLEND) blended[encoded_place(row, quad, QUADS)] = own_blended.values;
    @if(BYTES || HALVES) if quad % SCALED_QUADS == 0 {
        normed_scales[(row * QUADS + quad) / SCALED_QUADS] = own_normed.scale;
        @if(BLEND) blended_scales[(row * QUADS + quad) / SCALED_QUADS] = own_blended.scale;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let start = id.x * QUADS;
    // All is read before the first barrier, so that the loads overlap.
    var own: array<Quad, TURNS>;
    var before = Totals();
    if together(start, arrayLength(&stream)) {
        @unroll for (var turn = 0u; turn < TURNS; turn++) {
            let quad = min(turn * THREADS + thread.index, QUADS - 1);
            let kept = stream[start + quad] * SCALE;
            @if(UPDATE) let added = update[start + quad];
            @if(!UPDATE) let added = vec4(0.0);
            own[turn] = Quad(kept, added * table[quad], table[QUADS + quad], kept);
            @if(BLEND && UPDATE) own[turn].embedding = embedding[start + quad];
            before = measured(before, turn * THREADS + thread.index, added, own[turn].embedding);
        }
    }
    before = workgroup_totals(thread, before.sum, before.largest);
    var after = Totals();
    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        @if(UPDATE) own[turn].stream += own[turn].gained_update * norm_factor(before.sum);
        after = measured(after, turn * THREADS + thread.index, own[turn].stream, own[turn].stream * own[turn].gain);
    }
    after = workgroup_totals(thread, after.sum, after.largest);
    let factor = norm_factor(after.sum);
    let peaks = vec2(before.largest, after.largest * factor + TINY);
    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        finish(thread, id.x, turn * THREADS + thread.index, own[turn], factor, peaks);
    }
}
