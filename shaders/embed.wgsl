// Looks up each row's token in one shard of the embedding table. A thread decodes a pack.

import constants::{FIRST_WEIGHT_ROW, THREADS, WEIGHT_ROWS, WIDTH};
import package::format::PACK_QUADS;
import package::lib::pack::row_scale;
import package::lib::step::{TOKEN_FED, batch};
import package::lib::weights::{ROW_PACKS, ROW_QUADS, pack_at, weight_quad};

@group(0) @binding(4) var<storage> last_tokens: array<u32>; // [seats]
@group(0) @binding(5) var<storage, read_write> output: array<vec4<f32>>; // [rows, ROW_QUADS]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = batch.rows[id.y];
    var token = row.token;
    if token == TOKEN_FED {
        token = last_tokens[batch.spans[row.span].seat];
    }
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
