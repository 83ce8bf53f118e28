// Which tokens a workgroup of a product has, and which weights they meet: those of a dense matrix, of one choice's
// expert, or of the expert of a run of sorted choices.

import constants::{FIRST_EXPERT, INPUT_SHARE, SHARD_EXPERTS, TILE_TOKENS, WEIGHT_ROWS};
import package::lib::choices::{Choice, Run};

@group(0) @binding(10) var<storage> choices: array<Choice>;
@group(0) @binding(11) var<storage> runs: array<Run>;
@group(0) @binding(12) var<storage> order: array<u32>; // choices, by expert

struct Tile {
    first: u32,
    tokens: u32, // 0 if the shard has nothing to do here
    expert_row: u32, // where the expert starts in the shard
}

fn tile_at(index: u32) -> Tile {
    @if(SORTED) return expert_tile(runs[index]);
    @elif(EXPERTS) return expert_tile(Run(choices[index].expert, index, 1));
    @else return Tile(index * TILE_TOKENS, TILE_TOKENS, 0);
}

fn expert_tile(run: Run) -> Tile {
    let expert = run.expert - FIRST_EXPERT;
    return Tile(run.first, select(0, run.count, expert < SHARD_EXPERTS), expert * WEIGHT_ROWS);
}

// Tokens past the tile's last stand for that one.
fn output_row(tile: Tile, token: u32) -> u32 {
    @if(SORTED) return order[tile.first + min(token, tile.tokens - 1)];
    @else return tile.first + token;
}

// INPUT_SHARE choices read the same row.
fn input_row(tile: Tile, token: u32) -> u32 {
    @if(EXPERTS) return output_row(tile, token) / INPUT_SHARE;
    @else return output_row(tile, token);
}
