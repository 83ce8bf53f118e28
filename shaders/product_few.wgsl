// A matrix times 1 to 16 tokens, at the speed of memory. A workgroup owns TILE_ROWS weight rows. Its threads walk along
// them a pack at a time, each keeping a sum for every row and token, and add their sums up at the end.

import constants::{BUNDLE, THREADS, TILE_ROWS, TILE_TOKENS};
import package::format::{BYTE_FACTOR, PACK_QUADS, byte_quad, code_quad};
import package::lib::epilogue::{bias_of, ending_of, finish_pair, scale_of};
import package::lib::grid::{Folded, unfolded};
import package::lib::pack::{GROUP_QUADS, Pack};
import package::lib::placement::{input_row, tile_at};
import package::lib::reduce::{MOST_TEAMS, Thread, team, team_sum, teams};
import package::lib::weights::{ROW_PACKS, ROW_QUADS, pack_at};

@group(0) @binding(4) var<storage> floats: array<vec4<f32>>; // [tokens, ROW_QUADS]
@group(0) @binding(5) var<storage> bytes: array<vec4<u32>>; // [tokens, ROW_QUADS / 4]
@group(0) @binding(8) var<storage> scales: array<f32>; // [tokens, ROW_QUADS / 8]

const PACK_GROUPS = (PACK_QUADS + GROUP_QUADS - 1) / GROUP_QUADS;
const PAIRS = TILE_TOKENS * TILE_ROWS / 2;

var<workgroup> sh_sums: array<array<vec2<f32>, PAIRS>, MOST_TEAMS>;

// A pack times the inputs that start at `first_quad`.
@if(BYTES)
fn pack_product(pack: Pack, first_quad: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var group = 0u; group < PACK_GROUPS; group++) {
        let inputs = bytes[first_quad / 4 + group];
        var whole = 0;
        @unroll for (var quad = 0u; quad < GROUP_QUADS; quad++) {
            whole += dot4I8Packed(byte_quad(pack, group * GROUP_QUADS + quad), inputs[quad]);
        }
        sum += f32(whole) * pack.scales[group];
    }
    return sum * (scales[first_quad / 8] / BYTE_FACTOR);
}

@if(!BYTES)
fn pack_product(pack: Pack, first_quad: u32) -> f32 {
    var sums = vec2(0.0);
    @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
        sums[quad / GROUP_QUADS] += dot(code_quad(pack, quad), floats[first_quad + quad]);
    }
    return dot(sums, pack.scales);
}

@compute @workgroup_size(THREADS)
fn main(grid: Folded, thread: Thread) {
    let tile = tile_at(grid.group.z);
    if tile.tokens == 0 {
        return;
    }
    let first_row = unfolded(grid) * TILE_ROWS;
    // The first PAIRS threads will each finish a pair.
    let own_pair = thread.index % PAIRS;
    let ending = ending_of(tile, 2 * own_pair / TILE_ROWS, first_row + 2 * own_pair % TILE_ROWS);
    // Biases and scales go in first. Were they needed only at the end, a driver would not ask memory for them until then.
    var sums: array<array<f32, TILE_ROWS>, TILE_TOKENS>;
    @if(BIAS) @unroll for (var sum = 0u; sum < 2 * PAIRS; sum++) {
        sums[sum / TILE_ROWS][sum % TILE_ROWS] = f32(thread.index == 0) * bias_of(first_row + sum % TILE_ROWS);
    }
    for (var first = thread.index; first < ROW_PACKS; first += BUNDLE * THREADS) {
        // All of a bundle's loads are under way before any is needed.
        var packs: array<array<Pack, TILE_ROWS>, BUNDLE>;
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            @unroll for (var row = 0u; row < TILE_ROWS; row++) {
                packs[turn][row] = pack_at(tile.expert_row, first_row + row, min(first + turn * THREADS, ROW_PACKS - 1));
                packs[turn][row].scales *= scale_of(tile, first_row + row);
            }
        }
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            let column = first + turn * THREADS;
            if turn == 0 || ROW_PACKS % (BUNDLE * THREADS) == 0 || column < ROW_PACKS {
                @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
                    let first_quad = input_row(tile, token) * ROW_QUADS + column * PACK_QUADS;
                    @unroll for (var row = 0u; row < TILE_ROWS; row++) {
                        sums[token][row] += pack_product(packs[turn][row], first_quad);
                    }
                }
            }
        }
    }

    @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
        @unroll for (var pair = 0u; pair < TILE_ROWS / 2; pair++) {
            let both = vec2(team_sum(sums[token][2 * pair]), team_sum(sums[token][2 * pair + 1]));
            sh_sums[team(thread)][token * TILE_ROWS / 2 + pair] = both;
        }
    }
    workgroupBarrier();
    if thread.index < PAIRS {
        var total = vec2(0.0);
        for (var other = 0u; other < teams(thread); other++) {
            total += sh_sums[other][own_pair];
        }
        finish_pair(ending, total);
    }
}
