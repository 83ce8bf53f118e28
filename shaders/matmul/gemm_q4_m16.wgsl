// A 4-bit matrix times 16 tokens on cooperative matrices. With so few tokens, the time goes into moving values through
// workgroup memory, so only the weights pass through it: fragments of the inputs are loaded as `prepare` has tiled them.
//
// A workgroup has two strips of 16 weight rows. In a round, each of its four subgroups has a chunk of 128 columns, and
// keeps those inputs for both strips. A chunk is 8 tiles of 16 × 16, and tile q has quad q of each of its four packs. Few
// tiles are staged at a time, since the less memory a workgroup takes, the more of them run at once.
//
// The workgroups along z share out the rounds. Each writes its part of the sums as if it had 16 tokens of its own.

import constants::THREADS;
import package::lib::epilogue::{Ending, bias_of, ending_of, finish_pair, scale_of};
import package::lib::coopmat::{Left, Right, SIDE, Sums};
import package::lib::grid::{Folded, unfolded};
import package::lib::prefetch::together;
import package::lib::pack::codes;
import package::lib::matmul_tile::tile_at;
import package::lib::weights::{Fetched, ROW_PACKS, decoded, fetch_pack, half_weight_quad};

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every loop for divergent, and files cooperative operations under this rule.
diagnostic(off, derivative_uniformity);

@group(0) @binding(4) var<storage> halves: array<vec4<f16>>; // [chunks, 8, 16 tokens, 4], zero past the last column
@group(0) @binding(5) var<storage> scales: array<f32>; // [tokens]

const STRIPS = 2u;
const TEAMS = 4u;
const CHUNK_TILES = 8u;
const CHUNK_PACKS = 4u;
const STAGE_TILES = 2u;
const STRIP_STAGES = CHUNK_TILES / STAGE_TILES;
const ROUND_PACKS = CHUNK_PACKS * TEAMS; // of one row
const ROUNDS = (ROW_PACKS + ROUND_PACKS - 1) / ROUND_PACKS;
const THREAD_PACKS = 16 * ROUND_PACKS / THREADS;
const THREAD_PAIRS = (128 + THREADS - 1) / THREADS;
// The padding spreads a fragment's rows over the banks of workgroup memory.
const PITCH = STAGE_TILES * ROUND_PACKS + 2;
// A tile is PARTS × PARTS fragments.
const PARTS = 16 / SIDE;
// So many teams' sums are in workgroup memory at a time.
const STORING_TEAMS = 2u;

// Stages take turns with its two halves, so that one barrier is enough for each.
var<workgroup> sh_weights: array<vec4<f16>, 2 * 16 * PITCH>; // [2, 16 rows, STAGE_TILES, ROUND_PACKS]
var<workgroup> sh_sums: array<f32, STORING_TEAMS * 256>; // [STORING_TEAMS, 16 tokens, 16 rows]

alias Share = array<Fetched, THREAD_PACKS>; // one thread's, of a strip
alias StripSums = array<Sums, PARTS * PARTS>; // [parts of the tokens, parts of the rows]

fn fetch(first_row: u32, first_pack: u32, end: u32, thread: u32) -> array<Share, STRIPS> {
    var shares: array<Share, STRIPS>;
    if first_pack < end {
        @unroll for (var turn = 0u; turn < STRIPS * THREAD_PACKS; turn++) {
            let item = turn * THREADS + thread;
            let pack = min(first_pack + item % ROUND_PACKS, ROW_PACKS - 1);
            shares[turn / THREAD_PACKS][turn % THREAD_PACKS] = fetch_pack(0, first_row + item / ROUND_PACKS, pack);
        }
    }
    return shares;
}

// Where a row of a chunk's tile is staged.
fn staged(tile: u32, row: u32) -> u32 {
    return (tile / STAGE_TILES % 2 * 16 + row) * PITCH + tile % STAGE_TILES * ROUND_PACKS;
}

fn stage(share: Share, first_tile: u32, thread: u32) {
    @unroll for (var turn = 0u; turn < THREAD_PACKS; turn++) {
        let item = turn * THREADS + thread;
        @unroll for (var next = 0u; next < STAGE_TILES; next++) {
            let weights = half_weight_quad(decoded(share[turn]), first_tile + next);
            sh_weights[staged(first_tile + next, item / ROUND_PACKS) + item % ROUND_PACKS] = weights;
        }
    }
}

// Where a fragment starts in a tile whose lines are `pitch` apart, and whose elements have `width` values each.
fn corner(part: u32, pitch: u32, width: u32) -> u32 {
    return part / PARTS * SIDE * pitch + part % PARTS * SIDE / width;
}

@compute @workgroup_size(THREADS)
fn main(grid: Folded, @builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) subgroup: u32) {
    let first_row = unfolded(grid) * 16 * STRIPS;
    // A driver that chooses smaller subgroups than it might makes more of them; those repeat the others' work.
    let team = subgroup % TEAMS;
    let split = grid.group.z;
    let start = split * ROUNDS / grid.groups.z * ROUND_PACKS;
    let end = (split + 1) * ROUNDS / grid.groups.z * ROUND_PACKS;
    var next_shares = fetch(first_row, start, end, thread);
    var sums: array<StripSums, STRIPS>;
    for (var first_pack = start; first_pack < end; first_pack += ROUND_PACKS) {
        var inputs: array<array<Left, PARTS * PARTS>, CHUNK_TILES>;
        @unroll for (var tile = 0u; tile < CHUNK_TILES; tile++) {
            let source = ((first_pack / CHUNK_PACKS + team) * CHUNK_TILES + tile) * 16 * CHUNK_PACKS;
            @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
                inputs[tile][part] = coopLoadT<Left>(&halves[source + corner(part, CHUNK_PACKS, 4)], CHUNK_PACKS);
            }
        }
        let shares = next_shares;
        next_shares = fetch(first_row, first_pack + ROUND_PACKS, end, thread);
        @unroll for (var turn = 0u; turn < STRIPS * STRIP_STAGES; turn++) {
            let strip = turn / STRIP_STAGES;
            let first_tile = turn % STRIP_STAGES * STAGE_TILES;
            stage(shares[strip], first_tile, thread);
            workgroupBarrier();
            @unroll for (var next = 0u; next < STAGE_TILES; next++) {
                @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
                    let source = staged(first_tile + next, 0) + team * CHUNK_PACKS + corner(part, PITCH, 4);
                    let weights = coopLoad<Right>(&sh_weights[source], PITCH);
                    @unroll for (var down = 0u; down < PARTS; down++) {
                        let own = inputs[first_tile + next][down * PARTS + part % PARTS];
                        let sum = down * PARTS + part / PARTS;
                        sums[strip][sum] = coopMultiplyAdd(own, weights, sums[strip][sum]);
                    }
                }
            }
        }
    }
    @unroll for (var strip = 0u; strip < STRIPS; strip++) {
        finish(sums[strip], first_row + 16 * strip, split, team, thread);
    }
}

// Adds up the teams' sums. A fragment's elements can be reached only through memory.
fn finish(sums: StripSums, first_row: u32, split: u32, team: u32, thread: u32) {
    let row = first_row + 2 * thread % 16;
    var endings: array<Ending, THREAD_PAIRS>;
    var factors: array<vec2<f32>, THREAD_PAIRS>;
    if together(0, arrayLength(&codes)) {
        @unroll for (var turn = 0u; turn < THREAD_PAIRS; turn++) {
            let token = (turn * THREADS + thread) / 8;
            endings[turn] = ending_of(tile_at(split), token % 16, row);
            factors[turn] = vec2(scale_of(tile_at(0), row), scale_of(tile_at(0), row + 1)) * scales[token % 16];
        }
    }
    var pairs: array<vec2<f32>, THREAD_PAIRS>;
    for (var storing = 0u; storing < TEAMS / STORING_TEAMS; storing++) {
        if team / STORING_TEAMS == storing {
            @unroll for (var part = 0u; part < PARTS * PARTS; part++) {
                coopStoreT(sums[part], &sh_sums[team % STORING_TEAMS * 256 + corner(part, 16, 1)], 16u);
            }
        }
        workgroupBarrier();
        @unroll for (var turn = 0u; turn < THREAD_PAIRS; turn++) {
            @unroll for (var other = 0u; other < STORING_TEAMS; other++) {
                let place = 256 * other + 2 * (turn * THREADS + thread) % 256;
                pairs[turn] += vec2(sh_sums[place], sh_sums[place + 1]);
            }
        }
        workgroupBarrier();
    }
    let biases = f32(split == 0) * vec2(bias_of(row), bias_of(row + 1));
    @unroll for (var turn = 0u; turn < THREAD_PAIRS; turn++) {
        if turn * THREADS + thread < 128 {
            finish_pair(endings[turn], pairs[turn] * factors[turn] + biases);
        }
    }
}
