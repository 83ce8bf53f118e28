// Which tokens a workgroup of a product has, and which weights they meet: those of a dense matrix, of one head,
// of one choice's expert, or of the expert of a run of sorted choices.

import constants::{FIRST_EXPERT, HEADS, INPUT_SHARE, OUTPUT_HEAD_STRIDE, OUTPUT_STRIDE, SHARD_EXPERTS, TILE_TOKENS, WEIGHT_ROWS};
import package::lib::moe_routing::{Choice, Run};

@group(0) @binding(10) var<storage> choices: array<Choice>;
@group(0) @binding(11) var<storage> runs: array<Run>;
@group(0) @binding(12) var<storage> order: array<u32>; // choices, by expert

struct Tile {
    first: u32,
    tokens: u32, // 0 if the shard has nothing to do here
    expert_row: u32, // where the expert starts in the shard
    expert: u32,
}

fn tile_at(index: u32) -> Tile {
    @if(SORTED) return expert_tile(runs[index]);
    @elif(EXPERTS) return expert_tile(Run(choices[index].expert, index, 1));
    @elif(BY_HEAD) return expert_tile(Run(index % HEADS, index / HEADS * TILE_TOKENS, TILE_TOKENS));
    @else return Tile(index * TILE_TOKENS, TILE_TOKENS, 0, 0);
}

fn expert_tile(run: Run) -> Tile {
    let expert = run.expert - FIRST_EXPERT;
    return Tile(run.first, select(0, run.count, expert < SHARD_EXPERTS), expert * WEIGHT_ROWS, run.expert);
}

// Tokens past the tile's last stand for that one.
fn output_row(tile: Tile, token: u32) -> u32 {
    @if(SORTED) return order[tile.first + min(token, tile.tokens - 1)];
    @else return tile.first + token;
}

fn output_start(tile: Tile, token: u32) -> u32 {
    let row = output_row(tile, token);
    @if(BY_HEAD) return row * OUTPUT_STRIDE + tile.expert * OUTPUT_HEAD_STRIDE;
    @else return row / HEADS * OUTPUT_STRIDE + row % HEADS * OUTPUT_HEAD_STRIDE;
}

// INPUT_SHARE choices read the same row.
fn input_row(tile: Tile, token: u32) -> u32 {
    @if(EXPERTS) return output_row(tile, token) / INPUT_SHARE;
    @elif(BY_HEAD) return output_row(tile, token) * HEADS + tile.expert;
    @else return output_row(tile, token);
}
