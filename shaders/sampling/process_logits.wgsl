// Turns logits into scores, by biases, penalties, temperature and masks, and runs the race within each chunk.

import constants::{QUADS, THREADS, VOCABULARY};
import package::lib::grid::unfold_group;
import package::lib::math::{LOWEST, max_of, sum_of};
import package::lib::gumbel_max::{CHUNKS, Chunk, IN_PROMPT, is_penalised, quad_winner, tokens_of, workgroup_winner};
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};
import package::lib::step::{DRAW_BIASED, DRAW_MASKED, Draw, batch, recent_index};

@group(0) @binding(1) var<storage> logits: array<vec4<f32>>; // [outputs, QUADS]
@group(0) @binding(2) var<storage> seen: array<vec4<u32>>; // [seats, QUADS]
@group(0) @binding(3) var<storage, read_write> chunks: array<Chunk>; // [draws, CHUNKS]
@group(0) @binding(4) var<storage> biases: array<vec4<f32>>; // [seats, QUADS]
@group(0) @binding(5) var<storage> masks: array<u32>; // [draws, QUADS / 8]
@group(0) @binding(6) var<storage, read_write> all_scores: array<vec4<f32>>; // [slots, QUADS]
@group(0) @binding(7) var<storage> recent: array<u32>; // [seats, RECENT_TOKENS]

fn scored(draw: Draw, quad: u32) -> vec4<f32> {
    var scores = logits[draw.output * QUADS + quad];
    if (draw.flags & DRAW_BIASED) != 0 {
        scores += biases[draw.seat * QUADS + quad];
    }
    if is_penalised(draw) {
        var marks = seen[draw.seat * QUADS + quad];
        for (var position = draw.position - draw.proposals_before; position < draw.position; position++) {
            marks += vec4<u32>(tokens_of(quad) == vec4(recent[recent_index(draw.seat, position)]));
        }
        let in_reply = vec4<f32>(marks & vec4(~IN_PROMPT));
        let lowered = select(scores / draw.repetition_penalty, scores * draw.repetition_penalty, scores < vec4(0.0));
        scores = select(scores, lowered, marks != vec4(0u));
        scores -= draw.presence_penalty * min(in_reply, vec4(1.0)) + draw.frequency_penalty * in_reply;
    }
    return scores / select(1.0, draw.temperature, draw.temperature > 0.0);
}

fn allowed(draw: Draw, index: u32, quad: u32) -> vec4<bool> {
    var bits = 15u;
    if (draw.flags & DRAW_MASKED) != 0 {
        bits = masks[(index * QUADS + quad) / 8] >> (4 * (quad % 8));
    }
    return ((vec4(bits) & vec4(1u, 2u, 4u, 8u)) != vec4(0u)) & (tokens_of(quad) < vec4(VOCABULARY));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, thread: Thread) {
    let group = unfold_group(folded);
    @if(FOLD_X) if group.x >= CHUNKS {
        return;
    }
    let draw = batch.draws[group.y];
    let quad = group.x * THREADS + thread.index;
    var scores = vec4(LOWEST);
    if quad < QUADS {
        scores = select(scores, scored(draw, quad), allowed(draw, group.y, quad));
        all_scores[draw.slot * QUADS + quad] = scores;
    }
    let best = workgroup_max(thread, max_of(scores));
    let mass = workgroup_sum(thread, sum_of(exp(scores - best)));
    let winner = workgroup_winner(thread.index, quad_winner(draw, quad, scores));
    if thread.index == 0 {
        chunks[group.y * CHUNKS + group.x] = Chunk(best, mass, winner);
    }
}
