// A matrix times many tokens on cooperative matrices. A workgroup stages DEPTH columns of its tokens and weight rows
// in f16, having asked memory for them one stage earlier. Each of its TOKEN_TEAMS × ROW_TEAMS subgroups keeps
// TOKEN_FRAGMENTS × ROW_FRAGMENTS fragments of sums.

import constants::{COLUMNS, DEPTH, ROW_FRAGMENTS, ROW_TEAMS, THREADS, TILE_TOKENS, TOKEN_FRAGMENTS, TOKEN_TEAMS};
import package::format::PACK_QUADS;
import package::lib::epilogue::{ending_of, finish_pair};
import package::lib::fragments::{CELL, Cell, Left, QUAD_CELLS, Right, SIDE, Sums, cell_of};
import package::lib::pack::Pack;
import package::lib::placement::{Tile, input_row, tile_at};
import package::lib::weights::{ROW_QUADS, pack_at, weight_quad};

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every loop for divergent, and files cooperative operations under this rule.
diagnostic(off, derivative_uniformity);

@group(0) @binding(4) var<storage> halves: array<vec4<f16>>; // [tokens, ROW_QUADS]
@group(0) @binding(5) var<storage> scales: array<f32>; // [tokens]

const TEAMS = TOKEN_TEAMS * ROW_TEAMS;
const TILE_ROWS = ROW_TEAMS * ROW_FRAGMENTS * SIDE;
// The padding spreads a fragment's rows over the banks of workgroup memory.
const PITCH = (DEPTH + 8) / CELL;
const STAGE_QUADS = DEPTH / 4;
const STAGE_PACKS = STAGE_QUADS / PACK_QUADS;
const QUADS = TILE_TOKENS * STAGE_QUADS;
const PACKS = TILE_ROWS * STAGE_PACKS;
const THREAD_QUADS = (QUADS + THREADS - 1) / THREADS;
const THREAD_PACKS = (PACKS + THREADS - 1) / THREADS;

var<workgroup> sh_inputs: array<Cell, TILE_TOKENS * PITCH>;
var<workgroup> sh_weights: array<Cell, TILE_ROWS * PITCH>;
var<workgroup> sh_sums: array<f32, TEAMS * SIDE * SIDE>;

// This thread's share of the next stage.
var<private> next_inputs: array<vec4<f16>, THREAD_QUADS>;
var<private> next_packs: array<Pack, THREAD_PACKS>;

fn fetch(tile: Tile, first_row: u32, first_quad: u32, thread: u32) {
    @unroll for (var turn = 0u; turn < THREAD_PACKS; turn++) {
        let item = turn * THREADS + thread;
        if PACKS % THREADS == 0 || item < PACKS {
            let pack = first_quad / PACK_QUADS + item % STAGE_PACKS;
            next_packs[turn] = pack_at(tile.expert_row, first_row + item / STAGE_PACKS, pack);
        }
    }
    @unroll for (var turn = 0u; turn < THREAD_QUADS; turn++) {
        let item = turn * THREADS + thread;
        if QUADS % THREADS == 0 || item < QUADS {
            next_inputs[turn] = halves[input_row(tile, item / STAGE_QUADS) * ROW_QUADS + first_quad + item % STAGE_QUADS];
        }
    }
}

fn stage(thread: u32) {
    @unroll for (var turn = 0u; turn < THREAD_PACKS; turn++) {
        let item = turn * THREADS + thread;
        if PACKS % THREADS == 0 || item < PACKS {
            @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
                let place = item / STAGE_PACKS * PITCH + (item % STAGE_PACKS * PACK_QUADS + quad) * QUAD_CELLS;
                let weights = vec4<f16>(weight_quad(next_packs[turn], quad));
                @unroll for (var cell = 0u; cell < QUAD_CELLS; cell++) {
                    sh_weights[place + cell] = cell_of(weights, cell);
                }
            }
        }
    }
    @unroll for (var turn = 0u; turn < THREAD_QUADS; turn++) {
        let item = turn * THREADS + thread;
        if QUADS % THREADS == 0 || item < QUADS {
            let place = item / STAGE_QUADS * PITCH + item % STAGE_QUADS * QUAD_CELLS;
            @unroll for (var cell = 0u; cell < QUAD_CELLS; cell++) {
                sh_inputs[place + cell] = cell_of(next_inputs[turn], cell);
            }
        }
    }
}

// The token and the weight row at which a team's fragment starts, within the tile.
fn corner(team: u32, token_fragment: u32, row_fragment: u32) -> vec2<u32> {
    let first = vec2(team / ROW_TEAMS * TOKEN_FRAGMENTS, team % ROW_TEAMS * ROW_FRAGMENTS);
    return (first + vec2(token_fragment, row_fragment)) * SIDE;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let tile = tile_at(group.x);
    if tile.tokens == 0 {
        return;
    }
    let first_row = group.y * TILE_ROWS;
    // A driver that chooses smaller subgroups than it might makes more of them; those repeat the others' work.
    let team = subgroup % TEAMS;

    var sums: array<array<Sums, ROW_FRAGMENTS>, TOKEN_FRAGMENTS>;
    fetch(tile, first_row, 0, thread);
    for (var next_quad = STAGE_QUADS; next_quad <= ROW_QUADS; next_quad += STAGE_QUADS) {
        stage(thread);
        workgroupBarrier();
        fetch(tile, first_row, min(next_quad, ROW_QUADS - STAGE_QUADS), thread);
        @unroll for (var slice = 0u; slice < DEPTH / SIDE; slice++) {
            let column = slice * SIDE / CELL;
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

    // A fragment's elements can be reached only through memory.
    @unroll for (var down = 0u; down < TOKEN_FRAGMENTS; down++) {
        @unroll for (var across = 0u; across < ROW_FRAGMENTS; across++) {
            coopStoreT(sums[down][across], &sh_sums[team * SIDE * SIDE], SIDE);
            workgroupBarrier();
            for (var place = 2 * thread; place < TEAMS * SIDE * SIDE; place += 2 * THREADS) {
                let at = corner(place / (SIDE * SIDE), down, across) + vec2(place / SIDE % SIDE, place % SIDE);
                let pair = vec2(sh_sums[place], sh_sums[place + 1]) * scales[input_row(tile, at.x)];
                finish_pair(ending_of(tile, at.x, first_row + at.y), pair);
            }
            workgroupBarrier();
        }
    }
}
