// Finishes a draw: finds the winner of all chunks, and if top-k, top-p or min-p might rule it out, finds their cut
// and runs the race again among the tokens that are left.

import constants::{QUADS, THREADS};
import package::lib::truncation::{DEEPEST, DEPTHS_IN_A_NAT, Law, depths_under};
import package::lib::math::LOWEST;
import package::lib::gumbel_max::{CHUNKS, Chunk, NOBODY, faster, is_penalised, quad_winner, workgroup_winner};
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};
import package::lib::step::{DRAW_PROPOSES, DRAW_VERIFIES, DRAW_WEIGHED, Draw, TOKEN_NONE, batch, recent_index};

@group(0) @binding(1) var<storage> all_scores: array<vec4<f32>>; // [slots, QUADS]
@group(0) @binding(2) var<storage> chunks: array<Chunk>; // [draws, CHUNKS]
@group(0) @binding(3) var<storage, read_write> seen: array<u32>; // [seats, 4 * QUADS]
@group(0) @binding(4) var<storage, read_write> recent: array<u32>; // [seats, RECENT_TOKENS]
@group(0) @binding(5) var<storage, read_write> drawn: array<u32>; // [draws]
@group(0) @binding(6) var<storage, read_write> laws: array<Law>; // [slots]

// The whole distribution, in the integers that atomics can add.
const WHOLE_MASS = 2147483648.0;

var<workgroup> sh_bins: array<atomic<u32>, 256>;
var<workgroup> sh_mass: atomic<u32>;
var<workgroup> sh_found: vec2<u32>;
var<workgroup> sh_is_best: u32;

struct Field {
    first_quad: u32,
    first_chunk: u32,
    best: f32,
}

fn depths(field: Field, scores: vec4<f32>) -> vec4<u32> {
    return depths_under(field.best, scores);
}

// Whether the chunk of this quad has any token within the cut.
fn reaches(field: Field, quad: u32, cut: u32) -> bool {
    return depths(field, vec4(chunks[field.first_chunk + quad / THREADS].best)).x <= cut;
}

// The scores of a quad, with LOWEST for those under the cut.
fn kept(field: Field, quad: u32, cut: u32) -> vec4<f32> {
    let scores = all_scores[field.first_quad + quad];
    return select(vec4(LOWEST), scores, depths(field, scores) <= vec4(cut));
}

// Integers, so that their sums are the same in any order.
fn masses(field: Field, scores: vec4<f32>, peak_mass: f32) -> vec4<u32> {
    return vec4<u32>(peak_mass * exp(scores - field.best) + 0.5);
}

// Every thread must call this.
fn mass_within(field: Field, thread: u32, cut: u32, peak_mass: f32) -> u32 {
    workgroupBarrier();
    atomicStore(&sh_mass, 0u);
    workgroupBarrier();
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        if reaches(field, quad, cut) {
            atomicAdd(&sh_mass, dot(masses(field, kept(field, quad, cut), peak_mass), vec4(1u)));
        }
    }
    workgroupBarrier();
    return atomicLoad(&sh_mass);
}

// The least cut that keeps `goal`, found a byte at a time. A token counts as its mass, or as 1 if `peak_mass` is 0.
fn cut_for(field: Field, thread: u32, goal: u32, peak_mass: f32) -> u32 {
    var cut = DEEPEST;
    var missing = goal;
    for (var byte = 0u; byte < 3; byte++) {
        let shift = 16 - 8 * byte;
        for (var bin = thread; bin < 256; bin += THREADS) {
            atomicStore(&sh_bins[bin], 0u);
        }
        workgroupBarrier();
        for (var quad = thread; quad < QUADS; quad += THREADS) {
            if reaches(field, quad, cut) {
                let scores = all_scores[field.first_quad + quad];
                let bins = depths(field, scores) >> vec4(shift);
                let counts = select(masses(field, scores, peak_mass), vec4(1u), peak_mass == 0.0);
                for (var lane = 0u; lane < 4; lane++) {
                    if bins[lane] / 256 == (cut >> shift) / 256 {
                        atomicAdd(&sh_bins[bins[lane] % 256], counts[lane]);
                    }
                }
            }
        }
        workgroupBarrier();
        if thread == 0 {
            var bin = 0u;
            for (; bin < 255 && atomicLoad(&sh_bins[bin]) < missing; bin++) {
                missing -= atomicLoad(&sh_bins[bin]);
            }
            sh_found = vec2(cut - ((255 - bin) << shift), missing);
        }
        let found = workgroupUniformLoad(&sh_found);
        cut = found.x;
        missing = found.y;
    }
    return cut;
}

// The best token's part of WHOLE_MASS, before any cut.
fn peak_mass_of(field: Field, thread: Thread) -> f32 {
    var own_mass = 0.0;
    for (var chunk = thread.index; chunk < CHUNKS; chunk += THREADS) {
        own_mass += chunks[field.first_chunk + chunk].mass * exp(chunks[field.first_chunk + chunk].best - field.best);
    }
    return WHOLE_MASS / workgroup_sum(thread, own_mass);
}

fn cut_of(draw: Draw, field: Field, thread: u32, peak_mass: f32) -> u32 {
    var cut = DEEPEST;
    if draw.top_k > 0 {
        cut = cut_for(field, thread, draw.top_k, 0.0);
    }
    if draw.top_p < 1.0 {
        var kept_mass = WHOLE_MASS;
        if draw.top_k > 0 {
            kept_mass = f32(mass_within(field, thread, cut, peak_mass));
        }
        cut = min(cut, cut_for(field, thread, u32(draw.top_p * kept_mass), peak_mass));
    }
    if draw.min_p > 0.0 {
        cut = min(cut, u32(max(-log(draw.min_p), 0.0) * DEPTHS_IN_A_NAT));
    }
    return cut;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let draw = batch.draws[group.x];
    var own_best = LOWEST;
    var own_winner = NOBODY;
    for (var chunk = thread.index; chunk < CHUNKS; chunk += THREADS) {
        own_best = max(own_best, chunks[group.x * CHUNKS + chunk].best);
        own_winner = faster(own_winner, chunks[group.x * CHUNKS + chunk].winner);
    }
    let field = Field(draw.slot * QUADS, group.x * CHUNKS, workgroup_max(thread, own_best));
    var token = workgroup_winner(thread.index, own_winner).token;

    let is_filtered = draw.top_k > 0 || draw.top_p < 1.0 || draw.min_p > 0.0;
    let is_weighed = (draw.flags & DRAW_WEIGHED) != 0;
    var law = Law(field.best, DEEPEST, 0.0);
    if token != TOKEN_NONE && (is_filtered || is_weighed) {
        // The best token passes every filter, and most often it is the winner.
        sh_is_best = u32(all_scores[field.first_quad + token / 4][token % 4] == field.best);
        let may_be_cut = workgroupUniformLoad(&sh_is_best) == 0 && is_filtered;
        if may_be_cut || is_weighed {
            let peak_mass = peak_mass_of(field, thread);
            law.cut = cut_of(draw, field, thread.index, peak_mass);
            law.peak = peak_mass / WHOLE_MASS;
            if is_weighed && is_filtered {
                law.peak = peak_mass / f32(mass_within(field, thread.index, law.cut, peak_mass));
            }
        }
        if may_be_cut {
            own_winner = NOBODY;
            for (var quad = thread.index; quad < QUADS; quad += THREADS) {
                if reaches(field, quad, law.cut) {
                    own_winner = faster(own_winner, quad_winner(draw, quad, kept(field, quad, law.cut)));
                }
            }
            token = workgroup_winner(thread.index, own_winner).token;
        }
    }

    if thread.index == 0 {
        drawn[group.x] = token;
        laws[draw.slot] = law;
        if (draw.flags & DRAW_PROPOSES) != 0 {
            // A draft that fails must not fail its target.
            recent[recent_index(draw.seat, draw.position)] = select(token, 0, token == TOKEN_NONE);
        } else if (draw.flags & DRAW_VERIFIES) == 0 {
            recent[recent_index(draw.seat, draw.position)] = token;
            if token != TOKEN_NONE && is_penalised(draw) {
                seen[draw.seat * 4 * QUADS + token] += 1;
            }
        }
    }
}
