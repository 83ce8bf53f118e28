// Batched GEMV: a weight matrix times a tile of 2 to 16 tokens, where reading the activations for every row would take
// longer than reading the weights. So a workgroup stages each activation once in workgroup memory, and all its rows
// share it.
//
// A workgroup has THREAD_GROUPS thread groups, one below the other. Each is LANES threads that stride side by side
// along THREAD_ROWS weight rows.

import constants::{LANES, THREAD_GROUPS, THREAD_ROWS, TILE_TOKENS};
import package::format::PACK_VEC4S;
import package::lib::epilogue::{apply_epilogue, bias_of, load_epilogue, scale_of};
import package::lib::gemv_input::{PACK_WORDS, PackInput, load_pack_input, pack_dot};
import package::lib::grid::{FoldedGrid, linear_workgroup_id};
import package::lib::matmul_tile::{Tile, has_token, input_row, tile_at};
import package::lib::pack::Pack;
import package::lib::prefetch::opaque_true;
import package::lib::weights::{ROW_PACKS, ROW_VEC4S, RawPack, decode_scales, fetch_pack, row_packs};

const THREADS = THREAD_GROUPS * LANES;
const TILE_ROWS = THREAD_GROUPS * THREAD_ROWS;
// Each thread group stages the activations of this many tokens.
const GROUP_TOKENS = (TILE_TOKENS + THREAD_GROUPS - 1) / THREAD_GROUPS;
// In the final reduction, a 16-byte word holds a thread's sums for two tokens and two rows. Each round reduces four
// words of every thread.
const ROUNDS = (TILE_TOKENS * THREAD_ROWS + 15) / 16;
const ROUND_TOKENS = TILE_TOKENS / ROUNDS;
const ROUND_PAIRS = ROUND_TOKENS * TILE_ROWS / 2;
const SUM_PITCH = LANES + 1; // padded against bank conflicts
const WORDS = max(TILE_TOKENS * PACK_WORDS * LANES, ROUND_PAIRS / 2 * SUM_PITCH);

// This memory first holds the activations, [TILE_TOKENS, PACK_WORDS, LANES], and at the end the sums, [ROUND_TOKENS /
// 2, TILE_ROWS / 2, SUM_PITCH].
var<workgroup> sh_words: array<vec4<u32>, WORDS>;
var<workgroup> sh_scales: array<array<f32, LANES>, TILE_TOKENS>;

// These registers hold what was prefetched for the next iteration.
var<private> next_packs: array<RawPack, THREAD_ROWS>;
var<private> next_inputs: array<PackInput, GROUP_TOKENS>;

// Where thread groups outnumber tokens, the spare groups stage the last token again, which is quicker than a branch.
fn staged_token(group_index: u32, iter: u32) -> u32 {
    return min(iter * THREAD_GROUPS + group_index, TILE_TOKENS - 1);
}

// Prefetches one pack of each of this thread's rows, with its activations. `column` is clamped to the last pack.
fn fetch(tile: Tile, first_row: u32, group_index: u32, column: u32) {
    let pack = min(column, ROW_PACKS - 1);
    @unroll for (var iter = 0u; iter < GROUP_TOKENS; iter++) {
        next_inputs[iter] =
            load_pack_input(input_row(tile, staged_token(group_index, iter)) * ROW_VEC4S + pack * PACK_VEC4S);
    }
    @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
        next_packs[row] = fetch_pack(tile.expert_row, first_row + row, pack);
    }
}

fn stage(group_index: u32, lane: u32) {
    @unroll for (var iter = 0u; iter < GROUP_TOKENS; iter++) {
        let token = staged_token(group_index, iter);
        @unroll for (var word = 0u; word < PACK_WORDS; word++) {
            sh_words[(token * PACK_WORDS + word) * LANES + lane] = next_inputs[iter].words[word];
        }
        @if(INT8) sh_scales[token][lane] = next_inputs[iter].scale;
    }
}

fn staged(token: u32, lane: u32) -> PackInput {
    var inputs: PackInput;
    @unroll for (var word = 0u; word < PACK_WORDS; word++) {
        inputs.words[word] = sh_words[(token * PACK_WORDS + word) * LANES + lane];
    }
    @if(INT8) inputs.scale = sh_scales[token][lane];
    return inputs;
}

// Reduces one pair over a thread group. A pair is half a word: one token's sums for two rows.
fn sum_of_lanes(pair: u32) -> vec2<f32> {
    var total = vec2(0.0);
    @unroll for (var lane = 0u; lane < LANES; lane++) {
        let offset = pair / 2 * SUM_PITCH + lane;
        total += bitcast<vec2<f32>>(vec2(sh_words[offset][pair % 2 * 2], sh_words[offset][pair % 2 * 2 + 1]));
    }
    return total;
}

@compute @workgroup_size(THREADS)
fn main(grid: FoldedGrid, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_at(grid.group.z);
    if tile.tokens == 0 {
        return;
    }
    let tile_row = linear_workgroup_id(grid) * TILE_ROWS;
    let group_index = thread / LANES;
    let lane = thread % LANES;
    let first_row = tile_row + group_index * THREAD_ROWS;

    var row_scales: array<f32, THREAD_ROWS>;
    if opaque_true(0, row_packs()) {
        fetch(tile, first_row, group_index, lane);
        @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
            row_scales[row] = scale_of(tile, first_row + row);
        }
    }
    var sums: array<array<f32, THREAD_ROWS>, TILE_TOKENS>;
    for (var first = 0u; first < row_packs(); first += LANES) {
        stage(group_index, lane);
        var packs: array<Pack, THREAD_ROWS>;
        @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
            packs[row] = decode_scales(next_packs[row]);
        }
        if first + LANES < row_packs() {
            fetch(tile, first_row, group_index, first + LANES + lane);
        }
        workgroupBarrier();
        if ROW_PACKS % LANES == 0 || first + lane < ROW_PACKS {
            @unroll for (var token = 0u; token < TILE_TOKENS; token++) {
                if has_token(tile, token) {
                    let inputs = staged(token, lane);
                    @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                        sums[token][row] += pack_dot(packs[row], inputs);
                    }
                }
            }
        }
        workgroupBarrier();
    }

    // Each of the first ROUND_PAIRS threads applies the epilogue to one pair in each round.
    let pair_row = tile_row + thread % TILE_ROWS / 2 * 2;
    let pair_token = thread % ROUND_PAIRS / TILE_ROWS * 2 + thread % 2;
    @unroll for (var round = 0u; round < ROUNDS; round++) {
        let epilogue = load_epilogue(tile, round * ROUND_TOKENS + pair_token, pair_row);
        @unroll for (var word = 0u; word < ROUND_TOKENS * THREAD_ROWS / 4; word++) {
            let two_tokens = 2 * word / THREAD_ROWS;
            let token = round * ROUND_TOKENS + 2 * two_tokens;
            let row = 2 * word % THREAD_ROWS;
            let four = vec4(sums[token][row], sums[token][row + 1], sums[token + 1][row], sums[token + 1][row + 1]);
            let offset = (two_tokens * TILE_ROWS + group_index * THREAD_ROWS + row) / 2 * SUM_PITCH + lane;
            sh_words[offset] = bitcast<vec4<u32>>(four * vec2(row_scales[row], row_scales[row + 1]).xyxy);
        }
        workgroupBarrier();
        if thread < ROUND_PAIRS {
            let biases = vec2(bias_of(tile, pair_row), bias_of(tile, pair_row + 1));
            apply_epilogue(epilogue, sum_of_lanes(thread) + biases);
        }
        if round + 1 < ROUNDS {
            workgroupBarrier();
        }
    }
}
