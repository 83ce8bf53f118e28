// Split-K: K_SPLITS workgroups along z share the columns of one output tile, so that a matmul with few tiles still
// fills the GPU. Each writes its partial sums as if it had PART_ROWS tokens of its own, and `split_k_reduce` adds them
// up. With one split, all of this compiles to nothing.

import constants::{K_SPLITS, PART_ROWS};
import package::lib::epilogue::bias_of;
import package::lib::matmul_tile::Tile;

fn k_split(group_z: u32) -> u32 {
    return group_z % K_SPLITS;
}

// A split's columns, in the caller's unit. `end` is exclusive.
struct ColumnRange {
    start: u32,
    end: u32,
}

// Shares out a row of `length` units, which the kernel goes through `step` at a time.
fn split_columns(split: u32, length: u32, step: u32) -> ColumnRange {
    let steps = (length + step - 1) / step;
    return ColumnRange(split * steps / K_SPLITS * step, min((split + 1) * steps / K_SPLITS * step, length));
}

// Returns the tile that a split's results are stored as.
fn output_tile(tile: Tile, split: u32) -> Tile {
    return Tile(tile.first + split * PART_ROWS, tile.tokens, tile.expert_row, tile.expert);
}

// Returns the biases of the weight rows `row` and `row + 1`. Only the first split adds them.
fn split_biases(tile: Tile, split: u32, row: u32) -> vec2<f32> {
    return f32(split == 0) * vec2(bias_of(tile, row), bias_of(tile, row + 1));
}
