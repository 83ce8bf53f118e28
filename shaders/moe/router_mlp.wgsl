// An MoE router that is a small MLP, with a router state that passes from layer to layer. A workgroup takes one row
// from the router's input to its top-k assignments:
//   state = input (+ state weight ⊙ the previous layer's state, with HAS_ROUTER_STATE)
//   probs = softmax(W3 · gelu(W2 · gelu(W1 · rms_norm(state) + b1) + b2))

import constants::{EPSILON, LANES, ROUTER_LOGITS, THREADS, VEC4S};
import package::format::{PACK_VEC4S, decode_f32};
import package::lib::math::{exact_gelu, sum_of};
import package::lib::mlp_router::{assign_top_k, stage_logit};
import package::lib::pack::Pack;
import package::lib::weights::{ROW_PACKS, ROW_VEC4S, load_pack};

@group(0) @binding(4) var<storage> input: array<vec4<f32>>; // [rows, ROW_VEC4S]
@group(0) @binding(5) var<storage> table: array<vec4<f32>>; // the router's small parameters; see the offsets below
@group(0) @binding(6) var<storage, read_write> router_state: array<vec4<f32>>; // [rows, ROW_VEC4S]

// The offsets in `table`, as the host lays it out. The weight matrix is W1, W2 and W3, one below the other.
const NORM_WEIGHT = 0u;
const STATE_WEIGHT = VEC4S;
const BIASES = 2 * VEC4S; // b1, b2, and then the load-balancing bias
const WIDTH = 4 * VEC4S;
const ALL_ROWS = 2 * WIDTH + ROUTER_LOGITS;
// LANES threads share a row of the matrix, and then one thread reduces their sums.
const ITER_ROWS = THREADS / LANES;
const LANE_PACKS = (ROW_PACKS + LANES - 1) / LANES;

// Each layer of the MLP reads one of these vectors and writes the other. Both are zero past WIDTH.
var<workgroup> sh_vectors: array<array<f32, 4 * ROW_VEC4S>, 2>;
var<workgroup> sh_squares: array<f32, VEC4S>;
var<workgroup> sh_parts: array<array<f32, ITER_ROWS>, LANES>;

// These registers hold the next iteration's loads: this thread's part of a row, and the bias of the row that it
// reduces.
var<private> next_packs: array<Pack, LANE_PACKS>;
var<private> next_bias: f32;

fn fetch(first_row: u32, thread: u32) {
    if first_row + thread / LANES < ALL_ROWS {
        @unroll for (var iter = 0u; iter < LANE_PACKS; iter++) {
            next_packs[iter] =
                load_pack(0, first_row + thread / LANES, min(iter * LANES + thread % LANES, ROW_PACKS - 1));
        }
        let row = min(first_row + thread, ALL_ROWS - 1);
        next_bias = table[BIASES + row / 4][row % 4];
    }
}

// Returns the dot product of the prefetched part of a row with one of `sh_vectors`.
fn partial_dot(vector: u32, lane: u32) -> f32 {
    var sums = vec4(0.0);
    @unroll for (var iter = 0u; iter < LANE_PACKS; iter++) {
        let pack = iter * LANES + lane;
        if ROW_PACKS % LANES == 0 || pack < ROW_PACKS {
            @unroll for (var vec4_idx = 0u; vec4_idx < PACK_VEC4S; vec4_idx++) {
                let weights = decode_f32(next_packs[iter], vec4_idx);
                @unroll for (var column = 0u; column < 4; column++) {
                    sums[column] += weights[column] * sh_vectors[vector][4 * (pack * PACK_VEC4S + vec4_idx) + column];
                }
            }
        }
    }
    return sum_of(sums);
}

fn reduce_dot(iter_row: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var lane = 0u; lane < LANES; lane++) {
        sum += sh_parts[lane][iter_row];
    }
    return sum;
}

fn update_router_state(row: u32, vec4_idx: u32) {
    var weighted = vec4(0.0);
    if vec4_idx < VEC4S {
        var state = input[row * ROW_VEC4S + vec4_idx];
        @if(HAS_ROUTER_STATE) state += table[STATE_WEIGHT + vec4_idx] * router_state[row * ROW_VEC4S + vec4_idx];
        weighted = state * table[NORM_WEIGHT + vec4_idx];
        router_state[row * ROW_VEC4S + vec4_idx] = state;
        sh_squares[vec4_idx] = dot(state, state);
    }
    @unroll for (var lane = 0u; lane < 4; lane++) {
        sh_vectors[0][4 * vec4_idx + lane] = weighted[lane];
        sh_vectors[1][4 * vec4_idx + lane] = 0.0;
    }
}

fn norm_factor() -> f32 {
    var squares = 0.0;
    @unroll for (var vec4_idx = 0u; vec4_idx < VEC4S; vec4_idx++) {
        squares += sh_squares[vec4_idx];
    }
    return inverseSqrt(squares / f32(WIDTH) + EPSILON);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    fetch(0, thread);
    for (var vec4_idx = thread; vec4_idx < ROW_VEC4S; vec4_idx += THREADS) {
        update_router_state(id.x, vec4_idx);
    }
    workgroupBarrier();
    var factor = 1.0;
    if thread < ITER_ROWS {
        factor = norm_factor();
    }
    for (var layer = 0u; layer < 3; layer++) {
        let rows = select(WIDTH, ROUTER_LOGITS, layer == 2);
        for (var first = 0u; first < rows; first += ITER_ROWS) {
            if first + thread / LANES < rows {
                sh_parts[thread % LANES][thread / LANES] = partial_dot(layer % 2, thread % LANES);
            }
            let bias = next_bias;
            fetch(layer * WIDTH + min(first + ITER_ROWS, rows), thread);
            workgroupBarrier();
            let row = first + thread;
            if thread < ITER_ROWS && row < rows {
                let product = reduce_dot(thread);
                if layer < 2 {
                    sh_vectors[1 - layer][row] = exact_gelu(product * factor + bias);
                } else {
                    stage_logit(row, product, bias);
                }
            }
            workgroupBarrier();
        }
        factor = 1.0;
    }

    assign_top_k(id.x, thread);
}
