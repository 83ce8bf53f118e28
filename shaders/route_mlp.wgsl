// A router that is a small MLP with a memory of the blocks before. One workgroup takes a row from the router's input
// to its choices:
//   s = input (+ memory gain ⊙ the last block's s);   p = softmax(W3 · gelu(W2 · gelu(W1 · rms(s) + b1) + b2))

import constants::{CHOSEN, CLASSES, EPSILON, LANES, QUADS, THREADS};
import package::format::{PACK_QUADS, code_quad};
import package::lib::choices::Choice;
import package::lib::maths::{LOWEST, sum_of};
import package::lib::pack::Pack;
import package::lib::ranking::{PADDED_CLASSES, rank, sh_merits};
import package::lib::reduce::{Thread, workgroup_sum};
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
// LANES threads share a row of the matrix, and then one thread finishes it.
const TURN_ROWS = THREADS / LANES;
const LANE_PACKS = (ROW_PACKS + LANES - 1) / LANES;
const LAYER_TURNS = (WIDTH + TURN_ROWS - 1) / TURN_ROWS;
const TURNS = 2 * LAYER_TURNS + (CLASSES + TURN_ROWS - 1) / TURN_ROWS;

// Each layer reads one and writes the other. They are zero past WIDTH.
var<workgroup> sh_vectors: array<array<f32, 4 * ROW_QUADS>, 2>;
var<workgroup> sh_parts: array<array<f32, TURN_ROWS>, LANES>;
var<workgroup> sh_logits: array<f32, PADDED_CLASSES>;

// A turn takes TURN_ROWS rows of one layer.
struct Turn {
    layer: u32,
    first_row: u32,
}

fn turn_at(index: u32) -> Turn {
    let layer = min(index / LAYER_TURNS, 2);
    return Turn(layer, (index - layer * LAYER_TURNS) * TURN_ROWS);
}

// Rows past the end stand for the last one.
fn matrix_row(turn: Turn, row: u32) -> u32 {
    return min(turn.layer * WIDTH + turn.first_row + row, 2 * WIDTH + CLASSES - 1);
}

fn share_of_row(row: u32, lane: u32) -> array<Pack, LANE_PACKS> {
    var packs: array<Pack, LANE_PACKS>;
    @unroll for (var index = 0u; index < LANE_PACKS; index++) {
        let pack = index * LANES + lane;
        packs[index] = pack_at(0, row, select(min(pack, ROW_PACKS - 1), pack, ROW_PACKS % LANES == 0));
    }
    return packs;
}

fn share_of_product(packs: ptr<function, array<Pack, LANE_PACKS>>, vector: u32, lane: u32) -> f32 {
    var sums = vec4(0.0);
    @unroll for (var index = 0u; index < LANE_PACKS; index++) {
        let pack = index * LANES + lane;
        if ROW_PACKS % LANES == 0 || pack < ROW_PACKS {
            @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
                let weights = code_quad((*packs)[index], quad);
                @unroll for (var column = 0u; column < 4; column++) {
                    sums[column] += weights[column] * sh_vectors[vector][4 * (pack * PACK_QUADS + quad) + column];
                }
            }
        }
    }
    return sum_of(sums);
}

// With erf from Abramowitz and Stegun, 7.1.26, which is right to 1.5e-7.
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return x * select(tail, 1.0 - tail, x > 0.0);
}

// Makes the first layer's input but for the norm's factor, which it returns. Every thread must call this.
fn remember(row: u32, thread: Thread) -> f32 {
    var squares = 0.0;
    for (var quad = thread.index; quad < ROW_QUADS; quad += THREADS) {
        var gained = vec4(0.0);
        if quad < QUADS {
            var state = input[row * ROW_QUADS + quad];
            @if(REMEMBERS) state += table[MEMORY_GAIN + quad] * memory[row * ROW_QUADS + quad];
            gained = state * table[NORM_GAIN + quad];
            memory[row * ROW_QUADS + quad] = state;
            squares += dot(state, state);
        }
        @unroll for (var column = 0u; column < 4; column++) {
            sh_vectors[0][4 * quad + column] = gained[column];
            sh_vectors[1][4 * quad + column] = 0.0;
        }
    }
    return inverseSqrt(workgroup_sum(thread, squares) / f32(WIDTH) + EPSILON);
}

// One row of a turn, from the lanes' shares.
fn finish(turn: Turn, turn_row: u32, norm_factor: f32, bias: f32) {
    let row = turn.first_row + turn_row;
    var product = 0.0;
    @unroll for (var lane = 0u; lane < LANES; lane++) {
        product += sh_parts[lane][turn_row];
    }
    if turn.layer < 2 && row < WIDTH {
        sh_vectors[1 - turn.layer][row] = gelu(product * select(1.0, norm_factor, turn.layer == 0) + bias);
    }
    if turn.layer == 2 && row < CLASSES {
        sh_logits[row] = product;
        sh_merits[row] = bias;
    }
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
fn main(@builtin(workgroup_id) id: vec3<u32>, own: Thread) {
    let thread = own.index;
    var norm_factor: f32;
    var bias: f32;
    // A turn's weights are on their way while the turn before it is finished.
    for (var index = 0u; index < TURNS; index++) {
        let turn = turn_at(index);
        var packs = share_of_row(matrix_row(turn, thread / LANES), thread % LANES);
        if index == 0 {
            norm_factor = remember(id.x, own);
        } else if thread < TURN_ROWS {
            finish(turn_at(index - 1), thread, norm_factor, bias);
        }
        let row = matrix_row(turn, thread);
        bias = table[BIASES + row / 4][row % 4];
        workgroupBarrier();
        sh_parts[thread % LANES][thread / LANES] = share_of_product(&packs, turn.layer % 2, thread % LANES);
        workgroupBarrier();
    }

    if thread < TURN_ROWS {
        finish(turn_at(TURNS - 1), thread, 1.0, bias);
    }
    workgroupBarrier();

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
