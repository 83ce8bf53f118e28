// How the int8 and the f16 GEMM divide their work. A workgroup computes a tile of TILE_TOKENS tokens by TILE_ROWS
// weight rows, and each of its threads accumulates THREAD_TOKENS by THREAD_ROWS of those results in registers. Both
// operands pass through workgroup memory, STAGE_BLOCKS blocks of 32 columns at a time.
//
// A thread's rows and tokens are strided over the tile, so that neighbouring threads read neighbouring addresses.

import constants::{COLUMNS, STAGE_BLOCKS, THREAD_ROWS, THREAD_TOKENS, TILE_ROWS, TILE_TOKENS};
import package::format::PACK_VEC4S;
import package::lib::epilogue::{apply_epilogue, load_epilogue, scale_of};
import package::lib::matmul_tile::{Tile, has_token};
import package::lib::split_k::{ColumnRange, output_tile, split_biases, split_columns};
import package::lib::weights::{RawPack, fetch_pack, row_packs};

const ROW_LANES = TILE_ROWS / THREAD_ROWS;
const TOKEN_LANES = TILE_TOKENS / THREAD_TOKENS;
const THREADS = ROW_LANES * TOKEN_LANES;
const ROW_BLOCKS = COLUMNS / 32;
const BLOCK_PACKS = 8 / PACK_VEC4S;
// Each thread stages this many blocks of weights and of activations.
const WEIGHT_ITERS = (TILE_ROWS * STAGE_BLOCKS + THREADS - 1) / THREADS;
const INPUT_ITERS = (TILE_TOKENS * STAGE_BLOCKS + THREADS - 1) / THREADS;

// One block that a thread stages: the slot of its row or token in the tile, and its place in the stage.
struct StagedBlock {
    slot: u32,
    block: u32,
}

// Where there are more threads than blocks, the spare ones stage the last block again, which is quicker than a branch.
fn staged_block(thread: u32, iter: u32, slots: u32) -> StagedBlock {
    let item = min(iter * THREADS + thread, slots * STAGE_BLOCKS - 1);
    return StagedBlock(item / STAGE_BLOCKS, item % STAGE_BLOCKS);
}

fn row_slot(thread: u32, own_row: u32) -> u32 {
    return own_row * ROW_LANES + thread % ROW_LANES;
}

fn token_slot(thread: u32, own_token: u32) -> u32 {
    return own_token * TOKEN_LANES + thread / ROW_LANES;
}

// Returns the row of the tile that a slot holds. The epilogue takes pairs of rows, so a thread's rows come in pairs.
fn row_in_slot(slot: u32) -> u32 {
    let own_row = slot / ROW_LANES;
    return 2 * (own_row / 2 * ROW_LANES + slot % ROW_LANES) + own_row % 2;
}

// Returns whether any thread has a token at this index. Most tiles of an expert are only partly filled.
fn has_tokens(tile: Tile, own_token: u32) -> bool {
    return has_token(tile, own_token * TOKEN_LANES);
}

// Returns a split's blocks, in a way that keeps a driver from unrolling the main loop.
fn split_blocks(split: u32) -> ColumnRange {
    return split_columns(split, row_packs() / BLOCK_PACKS, STAGE_BLOCKS);
}

// These registers hold the weights that were prefetched for the next stage.
var<private> next_packs: array<array<RawPack, BLOCK_PACKS>, WEIGHT_ITERS>;

fn prefetch_weights(tile: Tile, first_row: u32, first_block: u32, thread: u32) {
    @unroll for (var iter = 0u; iter < WEIGHT_ITERS; iter++) {
        let staged = staged_block(thread, iter, TILE_ROWS);
        @unroll for (var pack = 0u; pack < BLOCK_PACKS; pack++) {
            let column = (first_block + staged.block) * BLOCK_PACKS + pack;
            next_packs[iter][pack] = fetch_pack(tile.expert_row, first_row + row_in_slot(staged.slot), column);
        }
    }
}

// Applies the epilogue to one token's sums for the thread's rows `own_row` and `own_row + 1`.
fn store_pair(tile: Tile, split: u32, first_row: u32, thread: u32, own_token: u32, own_row: u32, sums: vec2<f32>) {
    let row = first_row + row_in_slot(row_slot(thread, own_row));
    let products = sums * vec2(scale_of(tile, row), scale_of(tile, row + 1)) + split_biases(tile, split, row);
    apply_epilogue(load_epilogue(output_tile(tile, split), token_slot(thread, own_token), row), products);
}
