// A matrix times many tokens, in f32 and with no optional feature. A workgroup owns 64 weight rows of 64 tokens and
// stages 32 columns of both at a time; a thread keeps the sums of 2 pairs of rows for 8 tokens.

import package::format::PACK_QUADS;
import package::lib::epilogue::{ending_of, finish_pair, products_of};
import package::lib::grid::unfold_group;
import package::lib::matmul_tile::{input_row, tile_at};
import package::lib::weights::{ROW_QUADS, pack_at, weight_quad};

@group(0) @binding(4) var<storage> floats: array<vec4<f32>>; // [tokens, ROW_QUADS]

const THREADS = 128u;
const TILE = 64u;
const STAGE_QUADS = 8u;
const STAGE_PACKS = STAGE_QUADS / PACK_QUADS;
const THREAD_TOKENS = 8u;

// The even rows come first and then the odd ones, so that neighbouring threads read neighbouring places.
var<workgroup> sh_weights: array<array<vec4<f32>, TILE>, STAGE_QUADS>;
var<workgroup> sh_inputs: array<array<vec4<f32>, STAGE_QUADS>, TILE>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = unfold_group(folded);
    let tile = tile_at(group.x);
    if tile.tokens == 0 {
        return;
    }
    let first_row = group.y * TILE;
    let pair = thread % 16;
    let own_tokens = thread / 16 * THREAD_TOKENS;

    var sums: array<vec4<f32>, THREAD_TOKENS>;
    for (var first_quad = 0u; first_quad < ROW_QUADS; first_quad += STAGE_QUADS) {
        for (var item = thread; item < TILE * STAGE_PACKS; item += THREADS) {
            let place = item % TILE;
            let row = first_row + place % 32 * 2 + place / 32;
            let pack = pack_at(tile.expert_row, row, first_quad / PACK_QUADS + item / TILE);
            @unroll for (var quad = 0u; quad < PACK_QUADS; quad++) {
                sh_weights[item / TILE * PACK_QUADS + quad][place] = weight_quad(pack, quad);
            }
        }
        for (var item = thread; item < TILE * STAGE_QUADS; item += THREADS) {
            let token = item / STAGE_QUADS;
            let quad = item % STAGE_QUADS;
            sh_inputs[token][quad] = floats[input_row(tile, token) * ROW_QUADS + first_quad + quad];
        }
        workgroupBarrier();
        for (var quad = 0u; quad < STAGE_QUADS; quad++) {
            let staged = &sh_weights[quad];
            let rows = transpose(mat4x4((*staged)[pair], (*staged)[pair + 32], (*staged)[pair + 16], (*staged)[pair + 48]));
            @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
                let x = sh_inputs[own_tokens + token][quad];
                sums[token] = sums[token] + rows[0] * x.x + rows[1] * x.y + rows[2] * x.z + rows[3] * x.w;
            }
        }
        workgroupBarrier();
    }

    @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
        let row = first_row + 2 * pair;
        finish_pair(ending_of(tile, own_tokens + token, row), products_of(tile, row, sums[token].xy));
        finish_pair(ending_of(tile, own_tokens + token, row + 32), products_of(tile, row + 32, sums[token].zw));
    }
}
