// A matrix times many tokens on cooperative matrices. A workgroup stages DEPTH columns of its tokens and weight rows
// in f16, having asked memory for them a stage earlier. Each of its TOKEN_TEAMS × ROW_TEAMS subgroups keeps
// TOKEN_FRAGMENTS × ROW_FRAGMENTS fragments of sums. Small tiles have DEPTH_TEAMS times as many subgroups, which share
// out the columns.
//
// Memory serves short runs badly, so a row's packs are fetched for STAGES stages at once. The order of the columns does
// not matter to a sum: a stage takes one piece of each pack, which gives every thread a share in it.

import constants::{DEPTH, DEPTH_TEAMS, ROW_FRAGMENTS, ROW_TEAMS, STAGES, THREADS, TILE_TOKENS, TOKEN_FRAGMENTS, TOKEN_TEAMS};
import package::format::PACK_QUADS;
import package::lib::epilogue::{Ending, bias_of, ending_of, finish_pair, scale_of};
import package::lib::coopmat::{CELL, Cell, Left, Octet, QUAD_CELLS, Right, SIDE, Sums, cell_of, quad_of};
import package::lib::grid::unfold_group;
import package::lib::matmul_tile::{Tile, input_row, tile_at};
import package::lib::weights::{Fetched, ROW_PACKS, ROW_QUADS, decoded, fetch_pack, half_weight_quad, row_packs};

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every loop for divergent, and files cooperative operations under this rule.
diagnostic(off, derivative_uniformity);

@group(0) @binding(4) var<storage> halves: array<Octet>; // [tokens, ROW_QUADS / 2], each quad in the order `xzyw`
@group(0) @binding(5) var<storage> scales: array<f32>; // [tokens]

const TEAMS = TOKEN_TEAMS * ROW_TEAMS;
const TILE_ROWS = ROW_TEAMS * ROW_FRAGMENTS * SIDE;
// The padding spreads a fragment's rows over the banks of workgroup memory.
const PITCH = (DEPTH + 8) / CELL;
const STAGE_QUADS = DEPTH / 4;
const PIECE_QUADS = PACK_QUADS / STAGES;
const FETCH_PACKS = STAGE_QUADS / PIECE_QUADS;
const STAGE_OCTETS = STAGE_QUADS / 2;
const OCTETS = TILE_TOKENS * STAGE_OCTETS;
const PACKS = TILE_ROWS * FETCH_PACKS;
const THREAD_OCTETS = (OCTETS + THREADS - 1) / THREADS;
const THREAD_PACKS = (PACKS + THREADS - 1) / THREADS;
const THREAD_SCALES = (TILE_TOKENS + TILE_ROWS + THREADS - 1) / THREADS;
const SUMS = TEAMS * SIDE * SIDE;
const THREAD_PAIRS = (SUMS / 2 + THREADS - 1) / THREADS;

var<workgroup> sh_inputs: array<Cell, TILE_TOKENS * PITCH>;
var<workgroup> sh_weights: array<Cell, TILE_ROWS * PITCH>;
var<workgroup> sh_sums: array<f32, DEPTH_TEAMS * SUMS>;
var<workgroup> sh_scales: array<f32, TILE_TOKENS + TILE_ROWS>; // of the tokens, then of the weight rows

// This thread's share of what is staged next, and where the rows of its inputs start.
var<private> next_packs: array<Fetched, THREAD_PACKS>;
var<private> next_inputs: array<Octet, THREAD_OCTETS>;
var<private> input_starts: array<u32, THREAD_OCTETS>;

// Pieces of two quads are staged faster if neighbouring threads' stores fall into different banks of workgroup memory. So
// the pieces' first quads lie before their second ones, and neighbours get rows that lie apart.
const SCATTERS = PIECE_QUADS == 2;

// The row of a tile that is staged as number `index`.
fn staged_row(index: u32) -> u32 {
    const SPACING = clamp(FETCH_PACKS / 2, 1, 8);
    return select(index, index / 8 * 8 + index % (8 / SPACING) * SPACING + index % 8 / (8 / SPACING), SCATTERS);
}

// The first cell, in that row, of a stage's quad number `first + offset`. A piece of two quads starts at `first`.
fn staged_quad(first: u32, offset: u32) -> u32 {
    return select(first + offset, offset * FETCH_PACKS + first / 2, SCATTERS) * QUAD_CELLS;
}

fn fetch_packs(tile: Tile, first_row: u32, first_pack: u32, thread: u32) {
    @unroll for (var turn = 0u; turn < THREAD_PACKS; turn++) {
        let item = turn * THREADS + thread;
        let pack = min(first_pack + item % FETCH_PACKS, ROW_PACKS - 1);
        next_packs[turn] = fetch_pack(tile.expert_row, first_row + staged_row(item / FETCH_PACKS), pack);
    }
}

// Which quad of a stage this thread's inputs start at. THREADS is a multiple of STAGE_OCTETS, so all its tokens agree.
fn own_quad(thread: u32) -> u32 {
    return 2 * (thread % STAGE_OCTETS);
}

fn fetch_inputs(first_pack: u32, piece: u32, thread: u32) {
    let pack = min(first_pack + own_quad(thread) / PIECE_QUADS, ROW_PACKS - 1);
    let quad = pack * PACK_QUADS + piece * PIECE_QUADS + own_quad(thread) % PIECE_QUADS;
    @unroll for (var turn = 0u; turn < THREAD_OCTETS; turn++) {
        next_inputs[turn] = halves[input_starts[turn] + quad / 2];
    }
}

fn stage(first_pack: u32, piece: u32, thread: u32) {
    @unroll for (var turn = 0u; turn < THREAD_PACKS; turn++) {
        let item = turn * THREADS + thread;
        if PACKS % THREADS == 0 || item < PACKS {
            @unroll for (var quad = 0u; quad < PIECE_QUADS; quad++) {
                let place = staged_row(item / FETCH_PACKS) * PITCH + staged_quad(item % FETCH_PACKS * PIECE_QUADS, quad);
                let weights = half_weight_quad(decoded(next_packs[turn]), piece * PIECE_QUADS + quad);
                @unroll for (var cell = 0u; cell < QUAD_CELLS; cell++) {
                    sh_weights[place + cell] = cell_of(weights, cell);
                }
            }
        }
    }
    let within_row = ROW_PACKS % FETCH_PACKS == 0 || first_pack + own_quad(thread) / PIECE_QUADS < ROW_PACKS;
    @unroll for (var turn = 0u; turn < THREAD_OCTETS; turn++) {
        let item = turn * THREADS + thread;
        if OCTETS % THREADS == 0 || item < OCTETS {
            let octet = select(Octet(), next_inputs[turn], within_row);
            @unroll for (var cell = 0u; cell < 2 * QUAD_CELLS; cell++) {
                let place = staged_row(item / STAGE_OCTETS) * PITCH + staged_quad(own_quad(thread), cell / QUAD_CELLS);
                sh_inputs[place + cell % QUAD_CELLS] = cell_of(quad_of(octet, cell / QUAD_CELLS), cell % QUAD_CELLS);
            }
        }
    }
}

// The token and the weight row at which a team's fragment starts, within the tile.
fn corner(team: u32, token_fragment: u32, row_fragment: u32) -> vec2<u32> {
    let first = vec2(team / ROW_TEAMS * TOKEN_FRAGMENTS, team % ROW_TEAMS * ROW_FRAGMENTS);
    return (first + vec2(token_fragment, row_fragment)) * SIDE;
}

// The same for a place in `sh_sums`.
fn sum_at(place: u32, token_fragment: u32, row_fragment: u32) -> vec2<u32> {
    return corner(place / (SIDE * SIDE), token_fragment, row_fragment) + vec2(place / SIDE % SIDE, place % SIDE);
}

fn stored_pair(place: u32) -> vec2<f32> {
    var pair = vec2(sh_sums[place], sh_sums[place + 1]);
    @unroll for (var depth_team = 1u; depth_team < DEPTH_TEAMS; depth_team++) {
        pair += vec2(sh_sums[depth_team * SUMS + place], sh_sums[depth_team * SUMS + place + 1]);
    }
    return pair;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) folded: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let group = unfold_group(folded);
    let tile = tile_at(group.x);
    if tile.tokens == 0 {
        return;
    }
    let first_row = group.y * TILE_ROWS;
    // A driver that chooses smaller subgroups than it might makes more of them; those repeat the others' work.
    let team = subgroup % TEAMS;
    let depth_team = subgroup / TEAMS % DEPTH_TEAMS;

    fetch_packs(tile, first_row, 0, thread);
    @unroll for (var turn = 0u; turn < THREAD_OCTETS; turn++) {
        let token = staged_row(min(turn * THREADS + thread, OCTETS - 1) / STAGE_OCTETS);
        input_starts[turn] = input_row(tile, token) * (ROW_QUADS / 2);
    }
    fetch_inputs(0, 0, thread);
    var sums: array<array<Sums, ROW_FRAGMENTS>, TOKEN_FRAGMENTS>;
    for (var first_pack = 0u; first_pack < row_packs(); first_pack += FETCH_PACKS) {
        @unroll for (var piece = 0u; piece < STAGES; piece++) {
            stage(first_pack, piece, thread);
            workgroupBarrier();
            // The branch also keeps a driver from moving these loads down to their use.
            let next_first = first_pack + (piece + 1) / STAGES * FETCH_PACKS;
            if next_first < row_packs() {
                if piece == STAGES - 1 {
                    fetch_packs(tile, first_row, next_first, thread);
                }
                fetch_inputs(next_first, (piece + 1) % STAGES, thread);
            }
            @unroll for (var slice = 0u; slice < DEPTH / SIDE / DEPTH_TEAMS; slice++) {
                let column = (slice * DEPTH_TEAMS + depth_team) * SIDE / CELL;
                var weights: array<Right, ROW_FRAGMENTS>;
                @unroll for (var across = 0u; across < ROW_FRAGMENTS; across++) {
                    weights[across] = coopLoad<Right>(&sh_weights[corner(team, 0, across).y * PITCH + column], PITCH);
                }
                @unroll for (var down = 0u; down < TOKEN_FRAGMENTS; down++) {
                    let inputs = coopLoadT<Left>(&sh_inputs[corner(team, down, 0).x * PITCH + column], PITCH);
                    @unroll for (var across = 0u; across < ROW_FRAGMENTS; across++) {
                        sums[down][across] = coopMultiplyAdd(inputs, weights[across], sums[down][across]);
                    }
                }
            }
            workgroupBarrier();
        }
    }

    @unroll for (var turn = 0u; turn < THREAD_SCALES; turn++) {
        let item = min(turn * THREADS + thread, TILE_TOKENS + TILE_ROWS - 1);
        let of_token = scales[input_row(tile, item % TILE_TOKENS)];
        let of_row = scale_of(tile, first_row + max(item, TILE_TOKENS) - TILE_TOKENS);
        sh_scales[item] = select(of_row, of_token, item < TILE_TOKENS);
    }
    // A fragment's elements can be reached only through memory.
    @unroll for (var down = 0u; down < TOKEN_FRAGMENTS; down++) {
        @unroll for (var across = 0u; across < ROW_FRAGMENTS; across++) {
            var endings: array<Ending, THREAD_PAIRS>;
            @unroll for (var turn = 0u; turn < THREAD_PAIRS; turn++) {
                let at = sum_at(2 * (turn * THREADS + thread) % SUMS, down, across);
                endings[turn] = ending_of(tile, at.x, first_row + at.y);
            }
            coopStoreT(sums[down][across], &sh_sums[depth_team * SUMS + team * SIDE * SIDE], SIDE);
            workgroupBarrier();
            @unroll for (var turn = 0u; turn < THREAD_PAIRS; turn++) {
                let place = 2 * (turn * THREADS + thread);
                if SUMS % (2 * THREADS) == 0 || place < SUMS {
                    let at = sum_at(place, down, across);
                    let factors = sh_scales[at.x] * vec2(sh_scales[TILE_TOKENS + at.y], sh_scales[TILE_TOKENS + at.y + 1]);
                    let biases = vec2(bias_of(first_row + at.y), bias_of(first_row + at.y + 1));
                    finish_pair(endings[turn], stored_pair(place) * factors + biases);
                }
            }
            workgroupBarrier();
        }
    }
}
