// A large matrix times 2 to 16 tokens, where reading the inputs would take longer than reading the weights. So threads
// that run together read the same inputs: LANES of them lie side by side along a row, and ROW_GROUPS such lines lie one
// below the other, each with THREAD_ROWS rows. A workgroup has SLICES of these, one after the other along the rows.

import constants::{LANES, ROW_GROUPS, SLICES, THREAD_ROWS, TILE_TOKENS};
import package::format::PACK_QUADS;
import package::lib::epilogue::{bias_of, ending_of, finish_pair, scale_of};
import package::lib::grid::{Folded, unfolded};
import package::lib::inputs::pack_product;
import package::lib::pack::Pack;
import package::lib::placement::{input_row, tile_at};
import package::lib::weights::{Fetched, ROW_QUADS, decoded, fetch_pack, row_packs};

const THREADS = LANES * ROW_GROUPS * SLICES;
const ROW_THREADS = LANES * SLICES;
const TILE_ROWS = ROW_GROUPS * THREAD_ROWS;
// Sums are added up in pairs, and in rounds of so many tokens as workgroup memory has room for.
const TOKEN_PAIRS = TILE_ROWS / 2;
const ROUNDS = (TILE_TOKENS * THREAD_ROWS + 15) / 16;
const ROUND_TOKENS = TILE_TOKENS / ROUNDS;
const ROUND_PAIRS = ROUND_TOKENS * TOKEN_PAIRS;
const PAIRS = TILE_TOKENS * TOKEN_PAIRS;

// The padding spreads the pairs over the banks of workgroup memory.
var<workgroup> sh_thread_sums: array<array<vec2<f32>, ROW_THREADS + 1>, ROUND_PAIRS>;
var<workgroup> sh_slice_sums: array<array<vec2<f32>, PAIRS>, SLICES>;

@compute @workgroup_size(THREADS)
fn main(grid: Folded, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_at(grid.group.z);
    let tile_row = unfolded(grid) * TILE_ROWS;
    let own_row = thread / LANES % ROW_GROUPS * THREAD_ROWS;
    let along = thread / (LANES * ROW_GROUPS) * LANES + thread % LANES;

    var next_packs: array<Fetched, THREAD_ROWS>;
    var row_scales: array<f32, THREAD_ROWS>;
    if along < row_packs() {
        @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
            next_packs[row] = fetch_pack(0, tile_row + own_row + row, along);
            row_scales[row] = scale_of(tile, tile_row + own_row + row);
        }
    }
    var sums: array<array<f32, THREAD_ROWS>, TILE_TOKENS>;
    for (var column = along; column < row_packs(); column += ROW_THREADS) {
        var packs: array<Pack, THREAD_ROWS>;
        @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
            packs[row] = decoded(next_packs[row]);
            packs[row].scales *= row_scales[row];
        }
        if column + ROW_THREADS < row_packs() {
            @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                next_packs[row] = fetch_pack(0, tile_row + own_row + row, column + ROW_THREADS);
            }
        }
        @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
            let first_quad = input_row(tile, token) * ROW_QUADS + column * PACK_QUADS;
            @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                sums[token][row] += pack_product(packs[row], first_quad);
            }
        }
    }

    @unroll for (var round = 0u; round < ROUNDS; round++) {
        @unroll for (var token = 0u; token < ROUND_TOKENS; token++) {
            @unroll for (var pair = 0u; pair < THREAD_ROWS / 2; pair++) {
                let both = vec2(sums[round * ROUND_TOKENS + token][2 * pair], sums[round * ROUND_TOKENS + token][2 * pair + 1]);
                sh_thread_sums[token * TOKEN_PAIRS + own_row / 2 + pair][along] = both;
            }
        }
        workgroupBarrier();
        for (var item = thread; item < ROUND_PAIRS * SLICES; item += THREADS) {
            var total = vec2(0.0);
            @unroll for (var lane = 0u; lane < LANES; lane++) {
                total += sh_thread_sums[item % ROUND_PAIRS][item / ROUND_PAIRS * LANES + lane];
            }
            sh_slice_sums[item / ROUND_PAIRS][round * ROUND_PAIRS + item % ROUND_PAIRS] = total;
        }
        workgroupBarrier();
    }
    for (var pair = thread; pair < PAIRS; pair += THREADS) {
        let row = tile_row + 2 * (pair % TOKEN_PAIRS);
        var total = vec2(bias_of(row), bias_of(row + 1));
        @unroll for (var slice = 0u; slice < SLICES; slice++) {
            total += sh_slice_sums[slice][pair];
        }
        finish_pair(ending_of(tile, pair / TOKEN_PAIRS, row), total);
    }
}
