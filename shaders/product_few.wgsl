// A matrix times 1 to 16 tokens, at the speed of memory. A workgroup owns TILE_ROWS weight rows. Its threads walk along
// them a pack at a time, each keeping a sum for every row and token, and add their sums up at the end.

import constants::{BUNDLE, THREADS, TILE_ROWS, TILE_TOKENS};
import package::format::PACK_QUADS;
import package::lib::epilogue::{bias_of, ending_of, finish_pair, scale_of};
import package::lib::grid::{Folded, unfolded};
import package::lib::inputs::pack_product;
import package::lib::loads::together;
import package::lib::pack::codes;
import package::lib::placement::{input_row, tile_at};
import package::lib::reduce::{MOST_TEAMS, SEGMENT, Thread, team, team_sum, teams};
import package::lib::weights::{Fetched, ROW_PACKS, ROW_QUADS, decoded, fetch_pack};

const PAIRS = TILE_TOKENS * TILE_ROWS / 2;

var<workgroup> sh_sums: array<array<vec2<f32>, PAIRS>, MOST_TEAMS>;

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
    // Biases go in first. Were they needed only at the end, a driver would not ask memory for them until then.
    var sums: array<array<f32, TILE_ROWS>, TILE_TOKENS>;
    @if(BIAS) @unroll for (var sum = 0u; sum < 2 * PAIRS; sum++) {
        sums[sum / TILE_ROWS][sum % TILE_ROWS] = f32(thread.index == 0) * bias_of(first_row + sum % TILE_ROWS);
    }
    for (var first = 0u; first + thread.index < ROW_PACKS && first < ROW_PACKS; first += BUNDLE * THREADS) {
        var fetched: array<array<Fetched, TILE_ROWS>, BUNDLE>;
        var row_scales: array<f32, TILE_ROWS>;
        if together(first + thread.index, arrayLength(&codes)) {
            @unroll for (var row = 0u; row < TILE_ROWS; row++) {
                @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
                    let column = min(first + turn * THREADS + thread.index, ROW_PACKS - 1);
                    fetched[turn][row] = fetch_pack(tile.expert_row, first_row + row, column);
                }
                row_scales[row] = scale_of(tile, first_row + row);
            }
        }
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            let column = first + turn * THREADS + thread.index;
            if turn == 0 || ROW_PACKS % (BUNDLE * THREADS) == 0 || column < ROW_PACKS {
                @unroll for (var row = 0u; row < TILE_ROWS; row++) {
                    var pack = decoded(fetched[turn][row]);
                    pack.scales *= row_scales[row];
                    @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
                        sums[token][row] += pack_product(pack, input_row(tile, token) * ROW_QUADS + column * PACK_QUADS);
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
    if SEGMENT > 1 {
        for (var item = thread.index; item < PAIRS * MOST_TEAMS / SEGMENT; item += THREADS) {
            sh_sums[item / PAIRS * SEGMENT][item % PAIRS] = added_up(item % PAIRS, item / PAIRS * SEGMENT, SEGMENT, 1);
        }
        workgroupBarrier();
    }
    if thread.index < PAIRS {
        finish_pair(ending, added_up(own_pair, 0, teams(thread) / SEGMENT, SEGMENT));
    }
}

fn added_up(pair: u32, first_team: u32, count: u32, step: u32) -> vec2<f32> {
    var total = vec2(0.0);
    for (var other = 0u; other < count; other++) {
        total += sh_sums[first_team + other * step][pair];
    }
    return total;
}
