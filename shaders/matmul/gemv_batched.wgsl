// A large matrix times 2 to 16 tokens, where reading the inputs would take longer than reading the weights. So a
// workgroup reads each input once, into its memory. A line is LANES threads that walk side by side along THREAD_ROWS rows,
// and LINES of them lie one below the other.

import constants::{LANES, LINES, THREAD_ROWS, TILE_TOKENS};
import package::format::PACK_QUADS;
import package::lib::epilogue::{bias_of, ending_of, finish_pair, scale_of};
import package::lib::grid::{Folded, unfolded};
import package::lib::gemv_input::{Inputs, PACK_WORDS, inputs_at, pack_product};
import package::lib::prefetch::together;
import package::lib::pack::Pack;
import package::lib::matmul_tile::{Tile, input_row, tile_at};
import package::lib::weights::{Fetched, ROW_PACKS, ROW_QUADS, decoded, fetch_pack, row_packs};

const THREADS = LINES * LANES;
const TILE_ROWS = LINES * THREAD_ROWS;
// A line stages the inputs of so many tokens.
const LINE_TOKENS = (TILE_TOKENS + LINES - 1) / LINES;
// At the end a word holds a thread's sums for two tokens and two rows. Each round adds up four words of every thread.
const ROUNDS = (TILE_TOKENS * THREAD_ROWS + 15) / 16;
const ROUND_TOKENS = TILE_TOKENS / ROUNDS;
const ROUND_PAIRS = ROUND_TOKENS * TILE_ROWS / 2;
const SUM_PITCH = LANES + 1; // padded against bank conflicts
const WORDS = max(TILE_TOKENS * PACK_WORDS * LANES, ROUND_PAIRS / 2 * SUM_PITCH);

// The inputs, [TILE_TOKENS, PACK_WORDS, LANES]; then the sums, [ROUND_TOKENS / 2, TILE_ROWS / 2, SUM_PITCH].
var<workgroup> sh_words: array<vec4<u32>, WORDS>;
var<workgroup> sh_scales: array<array<f32, LANES>, TILE_TOKENS>;

var<private> next_packs: array<Fetched, THREAD_ROWS>;
var<private> next_inputs: array<Inputs, LINE_TOKENS>;

// Where lines outnumber tokens, the spare ones stage the last again, which is quicker than a branch.
fn staged_token(line: u32, turn: u32) -> u32 {
    return min(turn * LINES + line, TILE_TOKENS - 1);
}

// Columns past the last stand for that one.
fn fetch(tile: Tile, first_row: u32, line: u32, column: u32) {
    let pack = min(column, ROW_PACKS - 1);
    @unroll for (var turn = 0u; turn < LINE_TOKENS; turn++) {
        next_inputs[turn] = inputs_at(input_row(tile, staged_token(line, turn)) * ROW_QUADS + pack * PACK_QUADS);
    }
    @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
        next_packs[row] = fetch_pack(0, first_row + row, pack);
    }
}

fn stage(line: u32, lane: u32) {
    @unroll for (var turn = 0u; turn < LINE_TOKENS; turn++) {
        let token = staged_token(line, turn);
        @unroll for (var word = 0u; word < PACK_WORDS; word++) {
            sh_words[(token * PACK_WORDS + word) * LANES + lane] = next_inputs[turn].words[word];
        }
        @if(BYTES) sh_scales[token][lane] = next_inputs[turn].scale;
    }
}

fn staged(token: u32, lane: u32) -> Inputs {
    var inputs: Inputs;
    @unroll for (var word = 0u; word < PACK_WORDS; word++) {
        inputs.words[word] = sh_words[(token * PACK_WORDS + word) * LANES + lane];
    }
    @if(BYTES) inputs.scale = sh_scales[token][lane];
    return inputs;
}

// A pair is half a word: one token's sums for two rows.
fn sum_of_lanes(pair: u32) -> vec2<f32> {
    var total = vec2(0.0);
    @unroll for (var lane = 0u; lane < LANES; lane++) {
        let place = pair / 2 * SUM_PITCH + lane;
        total += bitcast<vec2<f32>>(vec2(sh_words[place][pair % 2 * 2], sh_words[place][pair % 2 * 2 + 1]));
    }
    return total;
}

@compute @workgroup_size(THREADS)
fn main(grid: Folded, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_at(grid.group.z);
    let tile_row = unfolded(grid) * TILE_ROWS;
    let line = thread / LANES;
    let lane = thread % LANES;
    let first_row = tile_row + line * THREAD_ROWS;

    var row_scales: array<f32, THREAD_ROWS>;
    if together(0, row_packs()) {
        fetch(tile, first_row, line, lane);
        @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
            row_scales[row] = scale_of(tile, first_row + row);
        }
    }
    var sums: array<array<f32, THREAD_ROWS>, TILE_TOKENS>;
    for (var first = 0u; first < row_packs(); first += LANES) {
        stage(line, lane);
        var packs: array<Pack, THREAD_ROWS>;
        @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
            packs[row] = decoded(next_packs[row]);
        }
        if first + LANES < row_packs() {
            fetch(tile, first_row, line, first + LANES + lane);
        }
        workgroupBarrier();
        if ROW_PACKS % LANES == 0 || first + lane < ROW_PACKS {
            @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
                let inputs = staged(token, lane);
                @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                    sums[token][row] += pack_product(packs[row], inputs);
                }
            }
        }
        workgroupBarrier();
    }

    // The first ROUND_PAIRS threads each finish a pair.
    let pair_row = tile_row + thread % TILE_ROWS / 2 * 2;
    let pair_token = thread % ROUND_PAIRS / TILE_ROWS * 2 + thread % 2;
    @unroll for (var round = 0u; round < ROUNDS; round++) {
        let ending = ending_of(tile, round * ROUND_TOKENS + pair_token, pair_row);
        @unroll for (var word = 0u; word < ROUND_TOKENS * THREAD_ROWS / 4; word++) {
            let two_tokens = 2 * word / THREAD_ROWS;
            let token = round * ROUND_TOKENS + 2 * two_tokens;
            let row = 2 * word % THREAD_ROWS;
            let four = vec4(sums[token][row], sums[token][row + 1], sums[token + 1][row], sums[token + 1][row + 1]);
            let place = (two_tokens * TILE_ROWS + line * THREAD_ROWS + row) / 2 * SUM_PITCH + lane;
            sh_words[place] = bitcast<vec4<u32>>(four * vec2(row_scales[row], row_scales[row + 1]).xyxy);
        }
        workgroupBarrier();
        if thread < ROUND_PAIRS {
            finish_pair(ending, sum_of_lanes(thread) + vec2(bias_of(pair_row), bias_of(pair_row + 1)));
        }
        if round + 1 < ROUNDS {
            workgroupBarrier();
        }
    }
}
