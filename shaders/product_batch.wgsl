// A 4-bit matrix times 16 tokens on cooperative matrices. With so few tokens, the time goes into moving values through
// workgroup memory, so only the weights pass through it: fragments of the inputs are loaded as `prepare` has tiled them.
//
// A workgroup has STRIPS strips of 16 weight rows. Each of its four subgroups has a chunk of 128 columns at a time, and
// keeps those inputs for all strips. A chunk is 8 tiles of 16 × 16, and tile q has quad q of each of its four packs. Half
// of the tiles are staged at a time, since the less memory a workgroup takes, the more of them run at once.

import constants::{STRIPS, THREADS};
import package::lib::epilogue::{Ending, bias_of, ending_of, finish_pair, scale_of};
import package::lib::fragments::{Left, Right, SIDE, Sums};
import package::lib::grid::{Folded, unfolded};
import package::lib::loads::together;
import package::lib::pack::codes;
import package::lib::placement::tile_at;
import package::lib::weights::{Fetched, ROW_PACKS, decoded, fetch_pack, half_weight_quad, row_packs};

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every loop for divergent, and files cooperative operations under this rule.
diagnostic(off, derivative_uniformity);

@group(0) @binding(4) var<storage> halves: array<vec4<f16>>; // [chunks, 8, 16 tokens, 4], zero past the last column
@group(0) @binding(5) var<storage> scales: array<f32>; // [tokens]

const TEAMS = 4u;
const CHUNK_TILES = 8u;
const CHUNK_PACKS = 4u;
const STAGE_TILES = CHUNK_TILES / 2;
const STAGE_PACKS = CHUNK_PACKS * TEAMS; // of one row
const THREAD_PACKS = 16 * STAGE_PACKS / THREADS;
const THREAD_PAIRS = (128 + THREADS - 1) / THREADS;
// The padding spreads a fragment's rows over the banks of workgroup memory.
const PITCH = STAGE_TILES * STAGE_PACKS + 2;
// A tile is PARTS × PARTS fragments.
const PARTS = 16 / SIDE;

var<workgroup> sh_weights: array<vec4<f16>, 16 * PITCH>; // [16 rows, STAGE_TILES, STAGE_PACKS]
var<workgroup> sh_sums: array<f32, TEAMS * 256>; // [TEAMS, 16 tokens, 16 rows]

alias Share = array<Fetched, THREAD_PACKS>; // one thread's, of a strip

fn fetch(first_row: u32, first_pack: u32, thread: u32) -> array<Share, STRIPS> {
    var shares: array<Share, STRIPS>;
    if first_pack < row_packs() {
        @unroll for (var turn = 0u; turn < STRIPS * THREAD_PACKS; turn++) {
            let item = turn * THREADS + thread;
            let pack = min(first_pack + item % STAGE_PACKS, ROW_PACKS - 1);
            shares[turn / THREAD_PACKS][turn % THREAD_PACKS] = fetch_pack(0, first_row + item / STAGE_PACKS, pack);
        }
    }
    return shares;
}

fn stage(share: Share, first_tile: u32, thread: u32) {
    @unroll for (var turn = 0u; turn < THREAD_PACKS; turn++) {
        let item = turn * THREADS + thread;
        @unroll for (var tile = 0u; tile < STAGE_TILES; tile++) {
            let weights = half_weight_quad(decoded(share[turn]), first_tile + tile);
            sh_weights[item / STAGE_PACKS * PITCH + tile * STAGE_PACKS + item % STAGE_PACKS] = weights;
        }
    }
}

// Where a fragment starts in a tile whose lines are `pitch` apart, and whose elements have `width` values each.
fn corner(down: u32, across: u32, pitch: u32, width: u32) -> u32 {
    return down * SIDE * pitch + across * SIDE / width;
}

@compute @workgroup_size(THREADS)
fn main(grid: Folded, @builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) subgroup: u32) {
    let first_row = unfolded(grid) * 16 * STRIPS;
    // A driver that chooses smaller subgroups than it might makes more of them; those repeat the others' work.
    let team = subgroup % TEAMS;
    var next_shares = fetch(first_row, 0, thread);
    var sums: array<array<Sums, PARTS * PARTS>, STRIPS>; // [STRIPS, parts of the tokens, parts of the rows]
    for (var first_pack = 0u; first_pack < row_packs(); first_pack += STAGE_PACKS) {
        var inputs: array<array<Left, PARTS * PARTS>, CHUNK_TILES>;
        @unroll for (var tile = 0u; tile < CHUNK_TILES; tile++) {
            let start = ((first_pack / CHUNK_PACKS + team) * CHUNK_TILES + tile) * 16 * CHUNK_PACKS;
            @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
                let source = start + corner(part / PARTS, part % PARTS, CHUNK_PACKS, 4);
                inputs[tile][part] = coopLoadT<Left>(&halves[source], CHUNK_PACKS);
            }
        }
        let shares = next_shares;
        next_shares = fetch(first_row, first_pack + STAGE_PACKS, thread);
        @unroll for (var half = 0u; half < 2 * STRIPS; half++) {
            stage(shares[half / 2], half % 2 * STAGE_TILES, thread);
            workgroupBarrier();
            @unroll for (var tile = 0u; tile < STAGE_TILES; tile++) {
                @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
                    let source = tile * STAGE_PACKS + team * CHUNK_PACKS + corner(part / PARTS, part % PARTS, PITCH, 4);
                    let weights = coopLoad<Right>(&sh_weights[source], PITCH);
                    @unroll for (var down = 0u; down < PARTS; down++) {
                        let own = inputs[half % 2 * STAGE_TILES + tile][down * PARTS + part % PARTS];
                        let sum = down * PARTS + part / PARTS;
                        sums[half / 2][sum] = coopMultiplyAdd(own, weights, sums[half / 2][sum]);
                    }
                }
            }
            workgroupBarrier();
        }
    }

    // A fragment's elements can be reached only through memory.
    @unroll for (var strip = 0u; strip < STRIPS; strip++) {
        @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
            coopStoreT(sums[strip][part], &sh_sums[256 * team + corner(part / PARTS, part % PARTS, 16, 1)], 16u);
        }
        @unroll for (var turn = 0u; turn < THREAD_PAIRS; turn++) {
            finish(first_row + 16 * strip, 2 * (turn * THREADS + thread));
        }
        workgroupBarrier();
    }
}

// The pair at `place` in each team's sums, once all have stored theirs.
fn finish(first_row: u32, place: u32) {
    let token = place / 16 % 16;
    let row = first_row + place % 16;
    var ending: Ending;
    var factors: vec2<f32>;
    if together(0, arrayLength(&codes)) {
        ending = ending_of(tile_at(0), token, row);
        factors = vec2(scale_of(tile_at(0), row), scale_of(tile_at(0), row + 1)) * scales[token];
    }
    workgroupBarrier();
    if place < 256 {
        var pair = vec2(0.0);
        @unroll for (var team = 0u; team < TEAMS; team++) {
            pair += vec2(sh_sums[256 * team + place], sh_sums[256 * team + place + 1]);
        }
        finish_pair(ending, pair * factors + vec2(bias_of(row), bias_of(row + 1)));
    }
}
