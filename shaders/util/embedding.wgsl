// Looks up each row's token, or with NEXT the token after it, in one shard of the embedding table. A thread decodes a pack.

import constants::{FIRST_WEIGHT_ROW, THREADS, WEIGHT_ROWS, WIDTH};
import package::format::PACK_QUADS;
import package::lib::pack::row_scale;
import package::lib::step::{TOKEN_FED, batch, recent_index};
import package::lib::weights::{ROW_PACKS, ROW_QUADS, pack_at, weight_quad};

@group(0) @binding(4) var<storage> recent: array<u32>; // [seats, RECENT_TOKENS]
@group(0) @binding(5) var<storage, read_write> output: array<vec4<f32>>; // [rows, ROW_QUADS]

fn token_of(row: u32) -> u32 {
    let own = batch.rows[row];
    let span = batch.spans[own.span];
    @if(NEXT) {
        let is_last = row + 1 >= span.first_row + span.rows;
        let token = select(batch.rows[row + u32(!is_last)].token, TOKEN_FED, is_last);
        return select(token, recent[recent_index(span.seat, own.position + 1)], token == TOKEN_FED);
    }
    @else return select(own.token, recent[recent_index(span.seat, own.position)], own.token == TOKEN_FED);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = token_of(id.y);
    // A token of an earlier shard wraps around, and is out of range too.
    let weight_row = token - FIRST_WEIGHT_ROW;
    if weight_row >= WEIGHT_ROWS || id.x >= ROW_PACKS {
        return;
    }
    let pack = pack_at(0, weight_row, id.x);
    @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
        let place = id.x * PACK_QUADS + quad;
        let inside = 4 * place + vec4(0u, 1u, 2u, 3u) < vec4(WIDTH);
        output[id.y * ROW_QUADS + place] = select(vec4(0.0), weight_quad(pack, quad) * row_scale(weight_row), inside);
    }
}
