// Prepares the weight absorption of MLA. It dequantises some rows of each head of `kv_b_proj` into a stack of f16 or
// f32 (EXACT) matrices, one for each head, which may be TRANSPOSED. It runs once for each pair of a source shard and a
// target shard, and not in every step. A thread copies two neighbouring weights.

import constants::{
    FIRST_HEAD, FIRST_ROW, FIRST_WEIGHT_ROW, HEADS, HEAD_ROWS, TARGET_COLUMNS, TARGET_PITCH, TARGET_ROWS, WEIGHT_ROWS,
};
import package::format::PACK_VEC4S;
import package::lib::grid::{FoldedGrid, linear_workgroup_id};
import package::lib::math::pack_f16;
import package::lib::pack::row_scale;
import package::lib::weights::{dequantize, load_pack};

@group(0) @binding(4) var<storage, read_write> words: array<u32>; // [HEADS, TARGET_ROWS, TARGET_PITCH] weights

fn weight(row: u32, column: u32) -> f32 {
    return dequantize(load_pack(0, row, column / 4 / PACK_VEC4S), column / 4 % PACK_VEC4S)[column % 4] * row_scale(row);
}

@compute @workgroup_size(256)
fn main(grid: FoldedGrid, @builtin(local_invocation_index) thread: u32) {
    let first = 2 * (linear_workgroup_id(grid) * 256 + thread);
    let head = first / TARGET_PITCH / TARGET_ROWS;
    let at = vec2(first / TARGET_PITCH % TARGET_ROWS, first % TARGET_PITCH);
    // All row counts are even, so two neighbouring rows are always in the same shard.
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
        words[first / 2] = pack_f16(vec4(pair, pair)).x;
    }
}
