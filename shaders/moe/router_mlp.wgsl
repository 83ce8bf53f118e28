// A router that is a small MLP with a memory of the blocks before. One workgroup takes a row from the router's input
// to its choices:
//   s = input (+ memory gain ⊙ the last block's s);   p = softmax(W3 · gelu(W2 · gelu(W1 · rms(s) + b1) + b2))

import constants::{CHOSEN, CLASSES, EPSILON, LANES, QUADS, THREADS};
import package::format::{PACK_QUADS, code_quad};
import package::lib::moe_routing::Choice;
import package::lib::math::{LOWEST, sum_of};
import package::lib::pack::Pack;
import package::lib::router_top_k::{PADDED_CLASSES, rank, sh_merits};
import package::lib::weights::{ROW_PACKS, ROW_QUADS, pack_at};

@group(0) @binding(4) var<storage> input: array<vec4<f32>>; // [rows, ROW_QUADS]
@group(0) @binding(5) var<storage> table: array<vec4<f32>>;
@group(0) @binding(6) var<storage, read_write> memory: array<vec4<f32>>; // [rows, ROW_QUADS]
@group(0) @binding(7) var<storage, read_write> choices: array<Choice>; // [rows, CHOSEN]

// The parts of the table, as `MlpRouterWeights` lays them out. The matrix is W1, W2 and W3, one below the other.
const NORM_GAIN = 0u;
const MEMORY_GAIN = QUADS;
const BIASES = 2 * QUADS; // b1, b2, and then the balancing bias
const WIDTH = 4 * QUADS;
const ALL_ROWS = 2 * WIDTH + CLASSES;
// LANES threads share a row of the matrix, and then one thread finishes it.
const TURN_ROWS = THREADS / LANES;
const LANE_PACKS = (ROW_PACKS + LANES - 1) / LANES;

// Each layer reads one and writes the other. They are zero past WIDTH.
var<workgroup> sh_vectors: array<array<f32, 4 * ROW_QUADS>, 2>;
var<workgroup> sh_squares: array<f32, QUADS>;
var<workgroup> sh_parts: array<array<f32, TURN_ROWS>, LANES>;
var<workgroup> sh_logits: array<f32, PADDED_CLASSES>;

// For the next turn: this thread's share of a row, and the bias of the row that it finishes.
var<private> next_packs: array<Pack, LANE_PACKS>;
var<private> next_bias: f32;

fn fetch(first_row: u32, thread: u32) {
    if first_row + thread / LANES < ALL_ROWS {
        @unroll for (var turn = 0u; turn < LANE_PACKS; turn++) {
            next_packs[turn] = pack_at(0, first_row + thread / LANES, min(turn * LANES + thread % LANES, ROW_PACKS - 1));
        }
        let row = min(first_row + thread, ALL_ROWS - 1);
        next_bias = table[BIASES + row / 4][row % 4];
    }
}

// The fetched share of a row times a vector.
fn part_of_product(vector: u32, lane: u32) -> f32 {
    var sums = vec4(0.0);
    @unroll for (var turn = 0u; turn < LANE_PACKS; turn++) {
        let pack = turn * LANES + lane;
        if ROW_PACKS % LANES == 0 || pack < ROW_PACKS {
            @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
                let weights = code_quad(next_packs[turn], quad);
                @unroll for (var column = 0u; column < 4; column++) {
                    sums[column] += weights[column] * sh_vectors[vector][4 * (pack * PACK_QUADS + quad) + column];
                }
            }
        }
    }
    return sum_of(sums);
}

fn whole_product(turn_row: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var lane = 0u; lane < LANES; lane++) {
        sum += sh_parts[lane][turn_row];
    }
    return sum;
}

// With erf from Abramowitz and Stegun, 7.1.26, which is right to 1.5e-7.
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return x * select(tail, 1.0 - tail, x > 0.0);
}

fn remember(row: u32, quad: u32) {
    var gained = vec4(0.0);
    if quad < QUADS {
        var state = input[row * ROW_QUADS + quad];
        @if(REMEMBERS) state += table[MEMORY_GAIN + quad] * memory[row * ROW_QUADS + quad];
        gained = state * table[NORM_GAIN + quad];
        memory[row * ROW_QUADS + quad] = state;
        sh_squares[quad] = dot(state, state);
    }
    @unroll for (var lane = 0u; lane < 4; lane++) {
        sh_vectors[0][4 * quad + lane] = gained[lane];
        sh_vectors[1][4 * quad + lane] = 0.0;
    }
}

fn norm_factor() -> f32 {
    var squares = 0.0;
    @unroll for (var quad = 0u; quad < QUADS; quad++) {
        squares += sh_squares[quad];
    }
    return inverseSqrt(squares / f32(WIDTH) + EPSILON);
}

fn chance_of(own: u32) -> f32 {
    var best = LOWEST;
    var total = 0.0;
    @unroll for (var other = 0u; other < CLASSES; other++) {
        best = max(best, sh_logits[other]);
    }
    @unroll for (var other = 0u; other < CLASSES; other++) {
        total += exp(sh_logits[other] - best);
    }
    return exp(sh_logits[own] - best) / total;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    fetch(0, thread);
    for (var quad = thread; quad < ROW_QUADS; quad += THREADS) {
        remember(id.x, quad);
    }
    workgroupBarrier();
    var factor = 1.0;
    if thread < TURN_ROWS {
        factor = norm_factor();
    }
    for (var layer = 0u; layer < 3; layer++) {
        let rows = select(WIDTH, CLASSES, layer == 2);
        for (var first = 0u; first < rows; first += TURN_ROWS) {
            if first + thread / LANES < rows {
                sh_parts[thread % LANES][thread / LANES] = part_of_product(layer % 2, thread % LANES);
            }
            let bias = next_bias;
            fetch(layer * WIDTH + min(first + TURN_ROWS, rows), thread);
            workgroupBarrier();
            let row = first + thread;
            if thread < TURN_ROWS && row < rows {
                let product = whole_product(thread);
                if layer < 2 {
                    sh_vectors[1 - layer][row] = gelu(product * factor + bias);
                } else {
                    sh_logits[row] = product;
                    sh_merits[row] = bias;
                }
            }
            workgroupBarrier();
        }
        factor = 1.0;
    }

    var chance = 0.0;
    if thread < CLASSES {
        chance = chance_of(thread);
        sh_merits[thread] += chance;
    }
    workgroupBarrier();
    if thread < CLASSES {
        let place = rank(thread);
        if place < CHOSEN {
            choices[id.x * CHOSEN + place] = Choice(thread, chance);
        }
    }
}
