// A router that is a small MLP with a memory of the blocks before. One workgroup takes a row from the router's input
// to its choices:
//   s = input (+ memory gain ⊙ the last block's s);   p = softmax(W3 · gelu(W2 · gelu(W1 · rms(s) + b1) + b2))

import constants::{CHOSEN, CLASSES, EPSILON, QUADS, ROW_QUADS, THREADS};
import package::lib::choices::Choice;
import package::lib::maths::LOWEST;
import package::lib::ranking::{rank, sh_merits};

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, ROW_QUADS]
@group(0) @binding(2) var<storage> table: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> memory: array<vec4<f32>>; // [rows, ROW_QUADS]
@group(0) @binding(4) var<storage, read_write> choices: array<Choice>; // [rows, CHOSEN]

// The parts of the table, as `MlpRouterWeights` lays them out. Matrices are [inputs, outputs], each with its bias.
const CLASS_QUADS = (CLASSES + 3) / 4;
const FIRST = 0u;
const SECOND = FIRST + (4 * QUADS + 1) * QUADS;
const THIRD = SECOND + (4 * QUADS + 1) * QUADS;
const BALANCE = THIRD + 4 * QUADS * CLASS_QUADS;
const MEMORY_GAIN = BALANCE + CLASS_QUADS;

var<workgroup> sh_vector: array<vec4<f32>, max(QUADS, CLASS_QUADS)>;
var<workgroup> sh_parts: array<vec4<f32>, THREADS>;

// Quad `thread` of the matrix at `start` times `sh_vector`. Slices of threads share the inputs among them.
fn product(start: u32, output_quads: u32, thread: u32) -> vec4<f32> {
    let slices = min(THREADS / output_quads, min(QUADS, 16));
    var part = vec4(0.0);
    for (var turn = 0u; turn < (QUADS + slices - 1) / slices; turn++) {
        let quad = turn * slices + thread / output_quads;
        let first = start + 4 * min(quad, QUADS - 1) * output_quads + thread % output_quads;
        let weights = mat4x4(table[first], table[first + output_quads], table[first + 2 * output_quads], table[first + 3 * output_quads]);
        part += weights * select(vec4(0.0), sh_vector[min(quad, QUADS - 1)], quad < QUADS);
    }
    sh_parts[thread] = part;
    workgroupBarrier();
    var sum = vec4(0.0);
    if thread < output_quads {
        for (var slice = 0u; slice < slices; slice++) {
            sum += sh_parts[slice * output_quads + thread];
        }
    }
    return sum;
}

// With erf from Abramowitz and Stegun, 7.1.26, which is right to 1.5e-7.
fn gelu(x: vec4<f32>) -> vec4<f32> {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return x * select(tail, 1.0 - tail, x > vec4(0.0));
}

fn hidden_layer(start: u32, input_scale: f32, thread: u32) {
    let bias = table[start + 4 * QUADS * QUADS + thread % QUADS];
    let sum = product(start, QUADS, thread);
    if thread < QUADS {
        sh_vector[thread] = gelu(sum * input_scale + bias);
    }
    workgroupBarrier();
}

fn logit(expert: u32) -> f32 {
    return sh_vector[expert / 4][expert % 4];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = id.x;
    if thread < QUADS {
        var state = input[row * ROW_QUADS + thread];
        @if(REMEMBERS) {
            state += table[MEMORY_GAIN + thread] * memory[row * ROW_QUADS + thread];
        }
        memory[row * ROW_QUADS + thread] = state;
        sh_vector[thread] = state;
    }
    workgroupBarrier();
    // The norm's gain is part of the first matrix, so only its divisor is left.
    var squares = 0.0;
    if thread < QUADS {
        for (var quad = 0u; quad < QUADS; quad++) {
            squares += dot(sh_vector[quad], sh_vector[quad]);
        }
    }
    hidden_layer(FIRST, inverseSqrt(squares / f32(4 * QUADS) + EPSILON), thread);
    hidden_layer(SECOND, 1.0, thread);
    let logits = product(THIRD, CLASS_QUADS, thread);
    if thread < CLASS_QUADS {
        sh_vector[thread] = logits;
    }
    workgroupBarrier();

    var chance = 0.0;
    if thread < CLASSES {
        var best = LOWEST;
        var total = 0.0;
        for (var other = 0u; other < CLASSES; other++) {
            best = max(best, logit(other));
        }
        for (var other = 0u; other < CLASSES; other++) {
            total += exp(logit(other) - best);
        }
        chance = exp(logit(thread) - best) / total;
        sh_merits[thread] = chance + table[BALANCE + thread / 4][thread % 4];
    }
    workgroupBarrier();
    if thread < CLASSES {
        let place = rank(thread);
        if place < CHOSEN {
            choices[row * CHOSEN + place] = Choice(thread, chance);
        }
    }
}
