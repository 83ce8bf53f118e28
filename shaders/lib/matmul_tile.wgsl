// Maps a matmul's workgroup to its tokens and its weights. The weights are those of:
//   a dense matrix      by default; with PARTIAL_TILES, the last tile ends at the step's last token
//   one head            with BY_HEAD
//   one expert          with EXPERTS, for one MoE assignment or, with SORTED, for a tile that `moe_align` made

import constants::{
    ASSIGNMENTS_PER_INPUT, FIRST_EXPERT, HEADS, OUTPUT_HEAD_STRIDE, OUTPUT_STRIDE, SHARD_EXPERTS, TILE_TOKENS,
    WEIGHT_ROWS,
};
import package::lib::moe_routing::{Assignment, ExpertTile};
import package::lib::step::batch;

@group(0) @binding(10) var<storage> assignments: array<Assignment>; // [rows, experts for each row]
@group(0) @binding(11) var<storage> expert_tiles: array<ExpertTile>; // [tiles], from `moe_align`
@group(0) @binding(12) var<storage> sorted_assignments: array<u32>; // [assignments]: their indices, sorted by expert

struct Tile {
    first: u32, // the tile's first token or assignment
    tokens: u32, // 0 if the tile's expert is not in this shard of the weights
    expert_row: u32, // the expert's first weight row in the shard
    expert: u32,
}

fn tile_at(index: u32) -> Tile {
    @if(SORTED) return tile_in_shard(expert_tiles[index]);
    @elif(EXPERTS) return tile_in_shard(ExpertTile(assignments[index].expert, index, 1));
    @elif(BY_HEAD) return tile_in_shard(ExpertTile(index % HEADS, index / HEADS * TILE_TOKENS, TILE_TOKENS));
    @elif(PARTIAL_TILES) return Tile(index * TILE_TOKENS, min(token_count() - index * TILE_TOKENS, TILE_TOKENS), 0, 0);
    @else return Tile(index * TILE_TOKENS, TILE_TOKENS, 0, 0);
}

fn token_count() -> u32 {
    @if(OUTPUT_ROWS) return batch.output_count;
    @else return batch.row_count;
}

// Returns whether a tile has a token at this index. A kernel may skip the work on those that it lacks.
fn has_token(tile: Tile, token: u32) -> bool {
    @if(SORTED || PARTIAL_TILES) return token == 0 || token < tile.tokens;
    @else return true;
}

fn tile_in_shard(group: ExpertTile) -> Tile {
    let expert = group.expert - FIRST_EXPERT;
    return Tile(group.first, select(0, group.count, expert < SHARD_EXPERTS), expert * WEIGHT_ROWS, group.expert);
}

// Returns the output row of one of a tile's tokens. In a tile that may be partly filled, `token` is clamped to the
// last one.
fn output_row(tile: Tile, token: u32) -> u32 {
    @if(SORTED) return sorted_assignments[tile.first + min(token, tile.tokens - 1)];
    @elif(PARTIAL_TILES) return tile.first + min(token, tile.tokens - 1);
    @else return tile.first + token;
}

fn output_start(tile: Tile, token: u32) -> u32 {
    let row = output_row(tile, token);
    @if(BY_HEAD) return row * OUTPUT_STRIDE + tile.expert * OUTPUT_HEAD_STRIDE;
    @else return row / HEADS * OUTPUT_STRIDE + row % HEADS * OUTPUT_HEAD_STRIDE;
}

// Returns the input row of one of a tile's tokens. ASSIGNMENTS_PER_INPUT consecutive assignments read the same row.
fn input_row(tile: Tile, token: u32) -> u32 {
    @if(EXPERTS) return output_row(tile, token) / ASSIGNMENTS_PER_INPUT;
    @elif(BY_HEAD) return output_row(tile, token) * HEADS + tile.expert;
    @else return output_row(tile, token);
}
