// What `router_mlp` computes, with each row cut into PARTS workgroups, which then have few weights to read.
//
// A workgroup computes SLICE units of the first hidden layer, and what they add to all units of the second. The last
// workgroup of a row sums those parts, and goes on to the logits. A thread has one unit of a hidden layer, and SLICE
// columns of one weight row.

import constants::{EPSILON, ROUTER_LOGITS, THREADS, VEC4S};
import package::format::{PACK_VEC4S, decode_f32};
import package::lib::math::exact_gelu;
import package::lib::mlp_router::{assign_top_k, stage_logit};
import package::lib::pack::{Pack, codes};
import package::lib::prefetch::opaque_true;
import package::lib::split_sum::{collect_parts, deposit_part};
import package::lib::weights::{ROW_PACKS, ROW_VEC4S, load_pack};

@group(0) @binding(4) var<storage> input: array<f32>; // [rows, 4 * ROW_VEC4S]
@group(0) @binding(5) var<storage> table: array<f32>; // the router's small parameters; see the offsets below
@group(0) @binding(6) var<storage, read_write> router_state: array<f32>; // [rows, 4 * ROW_VEC4S]

const WIDTH = 4 * VEC4S;
// The offsets in `table`, as the host lays it out. The weight matrix is W1, W2 and W3, one below the other.
const NORM_WEIGHT = 0u;
const STATE_WEIGHT = WIDTH;
const BIASES = 2 * WIDTH; // b1, b2, and then the load-balancing bias
// THREADS is the square of this, and at least WIDTH.
const SLICE = 16u;
const SLICE_PACKS = SLICE / 4 / PACK_VEC4S;
const LOGIT_ITERS = (ROUTER_LOGITS + SLICE - 1) / SLICE;

struct SliceWeights {
    packs: array<Pack, SLICE_PACKS>,
}

// Each of these has a value for every thread, in slices that are padded against bank conflicts.
var<workgroup> sh_units: array<array<f32, SLICE + 1>, SLICE>;
var<workgroup> sh_squares: array<array<f32, SLICE + 1>, SLICE>;
var<workgroup> sh_dots: array<array<f32, SLICE + 1>, SLICE * LOGIT_ITERS>;
var<workgroup> sh_slice_squares: array<f32, SLICE>;

fn load_weights(row: u32, slice: u32) -> SliceWeights {
    var weights: SliceWeights;
    @unroll for (var pack = 0u; pack < SLICE_PACKS; pack++) {
        weights.packs[pack] = load_pack(0, row, min(slice * SLICE_PACKS + pack, ROW_PACKS - 1));
    }
    return weights;
}

// Returns the dot product of some weights with one slice of `sh_units`, which is zero past WIDTH.
fn slice_dot(weights: SliceWeights, slice: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var vec4_idx = 0u; vec4_idx < SLICE / 4; vec4_idx++) {
        let first = 4 * vec4_idx;
        let units = vec4(sh_units[slice][first], sh_units[slice][first + 1], sh_units[slice][first + 2],
            sh_units[slice][first + 3]);
        sum += dot(decode_f32(weights.packs[vec4_idx / PACK_VEC4S], vec4_idx % PACK_VEC4S), units);
    }
    return sum;
}

fn row_dot(row: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var slice = 0u; slice < SLICE; slice++) {
        sum += sh_dots[row][slice];
    }
    return sum;
}

// All that a thread reads, so that its loads are in flight together. Each layer has its weights and its bias.
struct Loaded {
    state: f32,
    norm_weight: f32,
    first: SliceWeights,
    second: SliceWeights,
    third: array<SliceWeights, LOGIT_ITERS>,
    biases: vec3<f32>,
}

fn load_all(row: u32, part: u32, thread: u32) -> Loaded {
    let unit = min(thread, WIDTH - 1);
    var loaded: Loaded;
    if opaque_true(part, arrayLength(&codes)) {
        loaded.first = load_weights(part * SLICE + thread / SLICE, thread % SLICE);
        loaded.second = load_weights(WIDTH + unit, part);
        @unroll for (var iter = 0u; iter < LOGIT_ITERS; iter++) {
            loaded.third[iter] = load_weights(2 * WIDTH + iter * SLICE + thread / SLICE, thread % SLICE);
        }
        loaded.biases = vec3(table[BIASES + min(part * SLICE + thread, WIDTH - 1)], table[BIASES + WIDTH + unit],
            table[BIASES + 2 * WIDTH + min(thread, ROUTER_LOGITS - 1)]);
        loaded.norm_weight = table[NORM_WEIGHT + unit];
        loaded.state = input[row * 4 * ROW_VEC4S + unit];
        @if(HAS_ROUTER_STATE) loaded.state += table[STATE_WEIGHT + unit] * router_state[row * 4 * ROW_VEC4S + unit];
    }
    return loaded;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let part = id.x;
    let row = id.y;
    let own = load_all(row, part, thread);
    let state = select(0.0, own.state, thread < WIDTH);
    sh_units[thread / SLICE][thread % SLICE] = state * own.norm_weight;
    sh_squares[thread / SLICE][thread % SLICE] = state * state;
    workgroupBarrier();

    sh_dots[thread / SLICE][thread % SLICE] = slice_dot(own.first, thread % SLICE);
    if thread < SLICE {
        var squares = 0.0;
        @unroll for (var other = 0u; other < SLICE; other++) {
            squares += sh_squares[thread][other];
        }
        sh_slice_squares[thread] = squares;
    }
    workgroupBarrier();
    if thread < SLICE {
        var squares = 0.0;
        @unroll for (var slice = 0u; slice < SLICE; slice++) {
            squares += sh_slice_squares[slice];
        }
        let hidden = exact_gelu(row_dot(thread) * inverseSqrt(squares / f32(WIDTH) + EPSILON) + own.biases.x);
        sh_units[0][thread] = select(0.0, hidden, part * SLICE + thread < WIDTH);
    }
    workgroupBarrier();
    if !deposit_part(row, part, thread, slice_dot(own.second, 0)) {
        return;
    }

    // By now every part has read the previous layer's state.
    if thread < WIDTH {
        router_state[row * 4 * ROW_VEC4S + thread] = state;
    }
    let second_hidden = exact_gelu(collect_parts(row, thread) + own.biases.y);
    sh_units[thread / SLICE][thread % SLICE] = select(0.0, second_hidden, thread < WIDTH);
    workgroupBarrier();
    @unroll for (var iter = 0u; iter < LOGIT_ITERS; iter++) {
        sh_dots[iter * SLICE + thread / SLICE][thread % SLICE] = slice_dot(own.third[iter], thread % SLICE);
    }
    workgroupBarrier();
    if thread < ROUTER_LOGITS {
        stage_logit(thread, row_dot(thread), own.biases.z);
    }
    workgroupBarrier();
    assign_top_k(row, thread);
}
