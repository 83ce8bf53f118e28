// Copies some rows of each head out of a matrix, transposed or not, into a stack of f16 or f32 matrices with one for each
// head. It runs once, for every pair of a source shard and a target shard. A thread copies two neighbours.

import constants::{
    FIRST_HEAD, FIRST_ROW, FIRST_WEIGHT_ROW, HEAD_ROWS, HEADS, TARGET_COLUMNS, TARGET_PITCH, TARGET_ROWS, WEIGHT_ROWS,
};
import package::format::PACK_QUADS;
import package::lib::grid::{Folded, unfolded};
import package::lib::math::to_halves;
import package::lib::pack::row_scale;
import package::lib::weights::{pack_at, weight_quad};

@group(0) @binding(4) var<storage, read_write> words: array<u32>; // [HEADS, TARGET_ROWS, TARGET_PITCH] weights

fn weight(row: u32, column: u32) -> f32 {
    return weight_quad(pack_at(0, row, column / 4 / PACK_QUADS), column / 4 % PACK_QUADS)[column % 4] * row_scale(row);
}

@compute @workgroup_size(256)
fn main(grid: Folded, @builtin(local_invocation_index) thread: u32) {
    let first = 2 * (unfolded(grid) * 256 + thread);
    let head = first / TARGET_PITCH / TARGET_ROWS;
    let at = vec2(first / TARGET_PITCH % TARGET_ROWS, first % TARGET_PITCH);
    // Rows come in even numbers everywhere, so two neighbouring ones are in the same shard.
    @if(TRANSPOSED) let source = vec4(at.y, at.x, at.y + 1, at.x);
    @if(!TRANSPOSED) let source = vec4(at.x, at.y, at.x, at.y + 1);
    let rows = source.xz + (FIRST_HEAD + head) * HEAD_ROWS + FIRST_ROW - FIRST_WEIGHT_ROW;
    if head >= HEADS || at.y >= TARGET_COLUMNS || rows.x >= WEIGHT_ROWS {
        return;
    }
    let pair = vec2(weight(rows.x, source.y), weight(rows.y, source.w));
    @if(EXACT) {
        words[first] = bitcast<u32>(pair.x);
        words[first + 1] = bitcast<u32>(pair.y);
    }
    @else {
        words[first / 2] = to_halves(vec4(pair, pair)).x;
    }
}
