// A matrix times 1 to 16 tokens, at the speed of memory. A workgroup owns TILE_ROWS weight rows. Its threads walk along
// them a pack at a time, each keeping a sum for every row and token, and add their sums up at the end.
//
// With NORM there is one token and no bias. Every workgroup reads all of the input anyway, so it measures it too, and
// divides its sums by the root mean square.

import constants::{THREADS, TILE_ROWS, TILE_TOKENS};
@if(NORM) import constants::{EPSILON, WIDTH};
import package::format::PACK_QUADS;
import package::lib::epilogue::{bias_of, ending_of, finish_pair, scale_of};
import package::lib::grid::{Folded, unfolded};
import package::lib::gemv_input::{inputs_at, pack_product, pack_squares};
import package::lib::prefetch::together;
import package::lib::pack::codes;
import package::lib::matmul_tile::{input_row, tile_at};
import package::lib::reduce::{MOST_TEAMS, SEGMENT, Thread, team, team_sum, teams};
import package::lib::weights::{Fetched, ROW_PACKS, ROW_QUADS, decoded, fetch_pack};

const PAIRS = TILE_TOKENS * TILE_ROWS / 2;
// The input's squares are added up as one more pair.
@if(NORM) const TOTALS = PAIRS + 1;
@if(!NORM) const TOTALS = PAIRS;

var<workgroup> sh_sums: array<array<vec2<f32>, TOTALS>, MOST_TEAMS>;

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
    var squares = 0.0;
    for (var first = 0u; first + thread.index < ROW_PACKS && first < ROW_PACKS; first += THREADS) {
        let column = first + thread.index;
        var fetched: array<Fetched, TILE_ROWS>;
        var row_scales: array<f32, TILE_ROWS>;
        if together(column, arrayLength(&codes)) {
            @unroll for (var row = 0u; row < TILE_ROWS; row++) {
                fetched[row] = fetch_pack(tile.expert_row, first_row + row, column);
                row_scales[row] = scale_of(tile, first_row + row);
            }
        }
        @if(NORM) squares += pack_squares(column * PACK_QUADS);
        @unroll for (var row = 0u; row < TILE_ROWS; row++) {
            var pack = decoded(fetched[row]);
            pack.scales *= row_scales[row];
            @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
                sums[token][row] += pack_product(pack, inputs_at(input_row(tile, token) * ROW_QUADS + column * PACK_QUADS));
            }
        }
    }

    @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
        @unroll for (var pair = 0u; pair < TILE_ROWS / 2; pair++) {
            let both = vec2(team_sum(sums[token][2 * pair]), team_sum(sums[token][2 * pair + 1]));
            sh_sums[team(thread)][token * TILE_ROWS / 2 + pair] = both;
        }
    }
    @if(NORM) sh_sums[team(thread)][PAIRS] = vec2(team_sum(squares));
    workgroupBarrier();
    if SEGMENT > 1 {
        for (var item = thread.index; item < TOTALS * MOST_TEAMS / SEGMENT; item += THREADS) {
            let first_team = item / TOTALS * SEGMENT;
            sh_sums[first_team][item % TOTALS] = added_up(item % TOTALS, first_team, SEGMENT, 1);
        }
        workgroupBarrier();
    }
    if thread.index < PAIRS {
        let segments = teams(thread) / SEGMENT;
        var products = added_up(own_pair, 0, segments, SEGMENT);
        @if(NORM) products *= inverseSqrt(added_up(PAIRS, 0, segments, SEGMENT).x / f32(WIDTH) + EPSILON);
        finish_pair(ending, products);
    }
}

fn added_up(pair: u32, first_team: u32, count: u32, step: u32) -> vec2<f32> {
    var total = vec2(0.0);
    for (var other = 0u; other < count; other++) {
        total += sh_sums[first_team + other * step][pair];
    }
    return total;
}
