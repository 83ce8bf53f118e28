// The embedding look-up, in one shard of the table. It embeds each row's token or, with NEXT, the token after it. A
// thread dequantises one pack.
//
// Under tensor parallelism the table starts at FIRST_TOKEN. With ZERO_OTHERS, the row of a token that is not in the shard
// becomes zeros, unless KEEP_GIVEN is set and the host has written its embedding.

import constants::{FIRST_TOKEN, FIRST_WEIGHT_ROW, THREADS, WEIGHT_ROWS, WIDTH};
import package::format::PACK_VEC4S;
import package::lib::pack::row_scale;
import package::lib::step::{TOKEN_NONE, TOKEN_PLACEHOLDER, batch, recent_index};
import package::lib::weights::{ROW_PACKS, ROW_VEC4S, dequantize, load_pack};

@group(0) @binding(4) var<storage> recent_tokens: array<u32>; // [sequence slots, RECENT_TOKENS]
@group(0) @binding(5) var<storage, read_write> output: array<vec4<f32>>; // [rows, ROW_VEC4S]

// Returns the token to embed. In place of TOKEN_PLACEHOLDER it takes the token that the GPU sampled for that position.
fn token_of(row: u32) -> u32 {
    let own = batch.rows[row];
    let span = batch.spans[own.span];
    @if(NEXT) {
        let is_last = row + 1 >= span.first_row + span.rows;
        let token = select(batch.rows[row + u32(!is_last)].token, TOKEN_PLACEHOLDER, is_last);
        return select(token, recent_tokens[recent_index(span.sequence_slot, own.position + 1)],
            token == TOKEN_PLACEHOLDER);
    }
    @else return select(own.token, recent_tokens[recent_index(span.sequence_slot, own.position)],
        own.token == TOKEN_PLACEHOLDER);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = token_of(id.y);
    // The id of a token in an earlier shard wraps around here, and so is out of range too.
    let weight_row = token - FIRST_TOKEN - FIRST_WEIGHT_ROW;
    @if(KEEP_GIVEN) if token == TOKEN_NONE {
        return;
    }
    @if(ZERO_OTHERS) if weight_row >= WEIGHT_ROWS && id.x < ROW_PACKS {
        @unroll for (var vec4_idx = 0u; vec4_idx < PACK_VEC4S; vec4_idx++) {
            output[id.y * ROW_VEC4S + id.x * PACK_VEC4S + vec4_idx] = vec4(0.0);
        }
    }
    if weight_row >= WEIGHT_ROWS || id.x >= ROW_PACKS {
        return;
    }
    let pack = load_pack(0, weight_row, id.x);
    @unroll for (var vec4_idx = 0u; vec4_idx < PACK_VEC4S; vec4_idx++) {
        let offset = id.x * PACK_VEC4S + vec4_idx;
        let inside = 4 * offset + vec4(0u, 1u, 2u, 3u) < vec4(WIDTH);
        output[id.y * ROW_VEC4S + offset] =
            select(vec4(0.0), dequantize(pack, vec4_idx) * row_scale(weight_row), inside);
    }
}
