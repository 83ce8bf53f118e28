// A residual connection between two RMS norms (a sandwich norm). It also quantises the next matmuls' inputs to f16
// (F16) or int8 (INT8), or leaves them in f32. A workgroup handles one row:
//   residual += post-norm weight ⊙ rms_norm(update)
//   normed    = pre-norm weight ⊙ rms_norm(residual)
//   blended   = mix(embedding, normed, blend factor), with BLEND
//
// A model's first dispatch has no UPDATE. It multiplies the residual by SCALE instead, and saves that as the embedding.
// With SCALED, the updated residual is multiplied by a factor from the table. NO_NEXT_NORM leaves the second `rms_norm`
// out. With EXPERTS, the update is the sum of two normalised branches: `update` itself, and the combined experts.
// With COMBINED, an earlier dispatch has combined those.

import constants::{EPSILON, SCALE, THREADS, VEC4S, WIDTH};
import package::lib::int8_output::block_absmax;
import package::lib::math::max_of;
@if(EXPERTS && !COMBINED) import package::lib::moe_sum::weighted_expert_sum;
import package::lib::prefetch::opaque_true;
import package::lib::quantize::{
    BLOCK_VEC4S, MIN_ABSMAX, f16_scale, int8_scale, quantize_f16, quantize_int8, quantized_offset,
};
import package::lib::reduce::{SumAndMax, Thread, workgroup_sum, workgroup_sum_and_max};

@if(INT8) alias Values = u32;
@if(F16) alias Values = vec2<u32>;
@if(!INT8 && !F16) alias Values = vec4<f32>;

// The table holds the post-norm weight, the pre-norm weight and then the blend factor and the residual's factor.
@group(0) @binding(1) var<storage> table: array<vec4<f32>>; // [2 * VEC4S + 1]
@group(0) @binding(2) var<storage> update: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(3) var<storage, read_write> residual: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(4) var<storage, read_write> embedding: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(5) var<storage, read_write> normed: array<Values>; // [rows, VEC4S]
@group(0) @binding(6) var<storage, read_write> normed_scales: array<f32>; // [blocks or rows]
@group(0) @binding(7) var<storage, read_write> blended: array<Values>; // [rows, VEC4S]
@group(0) @binding(8) var<storage, read_write> blended_scales: array<f32>; // [blocks or rows]
@group(0) @binding(9) var<storage> branch_norms: array<vec4<f32>>; // [2, VEC4S]
@group(0) @binding(12) var<storage> combined: array<vec4<f32>>; // [rows, VEC4S]

const ITERS = (VEC4S + THREADS - 1) / THREADS;
// This many vec4s share a quantisation scale.
@if(INT8) const SCALED_VEC4S = BLOCK_VEC4S;
@if(!INT8) const SCALED_VEC4S = VEC4S;

struct Loaded {
    residual: vec4<f32>,
    weighted_update: vec4<f32>,
    weight: vec4<f32>,
    embedding: vec4<f32>,
}

struct Quantized {
    values: Values,
    scale: f32,
}

// Adds one more vec4 to the sum of squares of one vector and to the absmax of another.
fn accumulate(so_far: SumAndMax, vec4_idx: u32, for_squares: vec4<f32>, for_absmax: vec4<f32>) -> SumAndMax {
    return SumAndMax(so_far.sum + select(0.0, dot(for_squares, for_squares), vec4_idx < VEC4S),
        max(so_far.max, max_of(abs(for_absmax))));
}

fn norm_factor(squares: f32) -> f32 {
    return inverseSqrt(squares / f32(WIDTH) + EPSILON);
}

// Returns this thread's part of the sum of the two normalised branches. Every thread must call this.
@if(EXPERTS)
fn joined_branches(thread: Thread, row: u32) -> array<vec4<f32>, ITERS> {
    var dense: array<vec4<f32>, ITERS>;
    var routed: array<vec4<f32>, ITERS>;
    var squares = vec2(0.0);
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let vec4_idx = min(iter * THREADS + thread.index, VEC4S - 1);
        let own_dense = update[row * VEC4S + vec4_idx];
        @if(COMBINED) let own_routed = combined[row * VEC4S + vec4_idx];
        @else let own_routed = weighted_expert_sum(row, vec4_idx, vec4(0.0));
        let own_squares = vec2(dot(own_dense, own_dense), dot(own_routed, own_routed));
        squares += select(vec2(0.0), own_squares, iter * THREADS + thread.index < VEC4S);
        dense[iter] = own_dense * branch_norms[vec4_idx];
        routed[iter] = own_routed * branch_norms[VEC4S + vec4_idx];
    }
    let dense_factor = norm_factor(workgroup_sum(thread, squares.x));
    let routed_factor = norm_factor(workgroup_sum(thread, squares.y));
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        dense[iter] = dense[iter] * dense_factor + routed[iter] * routed_factor;
    }
    return dense;
}

// Quantises one vec4. `row_absmax` may be an upper bound. Every thread must call this.
fn quantize(thread: Thread, values: vec4<f32>, row_absmax: f32) -> Quantized {
    @if(INT8) let absmax = block_absmax(thread.index, values);
    @if(INT8) return Quantized(quantize_int8(values, absmax), int8_scale(absmax));
    @elif(F16) return Quantized(quantize_f16(values, row_absmax), f16_scale(row_absmax));
    @else return Quantized(values, 1.0);
}

// Writes one vec4 of each output. `absmaxes` holds the absmax of the embedding and that of the normed row.
fn write_outputs(thread: Thread, row: u32, vec4_idx: u32, own: Loaded, factor: f32, absmaxes: vec2<f32>) {
    let values = own.residual * factor * own.weight;
    let own_normed = quantize(thread, values, absmaxes.y);
    @if(BLEND) let blend_factor = table[2 * VEC4S].x;
    @if(BLEND) let own_blended = quantize(thread, mix(own.embedding, values, blend_factor),
        mix(absmaxes.x, absmaxes.y, blend_factor) + MIN_ABSMAX);
    if vec4_idx >= VEC4S {
        return;
    }
    residual[row * VEC4S + vec4_idx] = own.residual;
    @if(BLEND && !UPDATE) embedding[row * VEC4S + vec4_idx] = own.embedding;
    normed[quantized_offset(row, vec4_idx, VEC4S)] = own_normed.values;
    @if(BLEND) blended[quantized_offset(row, vec4_idx, VEC4S)] = own_blended.values;
    @if(INT8 || F16) if vec4_idx % SCALED_VEC4S == 0 {
        normed_scales[(row * VEC4S + vec4_idx) / SCALED_VEC4S] = own_normed.scale;
        @if(BLEND) blended_scales[(row * VEC4S + vec4_idx) / SCALED_VEC4S] = own_blended.scale;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let start = id.x * VEC4S;
    @if(EXPERTS) var branches = joined_branches(thread, id.x);
    // Everything else is read before the next barrier, so that the loads overlap.
    var own: array<Loaded, ITERS>;
    var before = SumAndMax();
    if opaque_true(start, arrayLength(&residual)) {
        @unroll for (var iter = 0u; iter < ITERS; iter++) {
            let vec4_idx = min(iter * THREADS + thread.index, VEC4S - 1);
            let scaled_residual = residual[start + vec4_idx] * SCALE;
            @if(EXPERTS) let added = branches[iter];
            @if(UPDATE && !EXPERTS) let added = update[start + vec4_idx];
            @if(!UPDATE) let added = vec4(0.0);
            own[iter] = Loaded(scaled_residual, added * table[vec4_idx], table[VEC4S + vec4_idx], scaled_residual);
            @if(BLEND && UPDATE) own[iter].embedding = embedding[start + vec4_idx];
            before = accumulate(before, iter * THREADS + thread.index, added, own[iter].embedding);
        }
    }
    before = workgroup_sum_and_max(thread, before.sum, before.max);
    var after = SumAndMax();
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        @if(UPDATE) own[iter].residual += own[iter].weighted_update * norm_factor(before.sum);
        @if(SCALED) own[iter].residual *= table[2 * VEC4S].y;
        after =
            accumulate(after, iter * THREADS + thread.index, own[iter].residual, own[iter].residual * own[iter].weight);
    }
    after = workgroup_sum_and_max(thread, after.sum, after.max);
    @if(NO_NEXT_NORM) let factor = 1.0;
    @else let factor = norm_factor(after.sum);
    let absmaxes = vec2(before.max, after.max * factor + MIN_ABSMAX);
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        write_outputs(thread, id.x, iter * THREADS + thread.index, own[iter], factor, absmaxes);
    }
}
