// GEMM on packed f16 arithmetic: a quantised weight matrix times many tokens, for GPUs that have neither cooperative
// matrices nor fast int8 dot products. Products are summed in f16 for one block of 32 columns, and the blocks in f32.
// `lib/gemm_tile.wgsl` describes the tiling.

import constants::{STAGE_BLOCKS, THREAD_ROWS, THREAD_TOKENS, TILE_ROWS, TILE_TOKENS};
import package::format::{MAX_WEIGHT, PACK_VEC4S};
import package::lib::gemm_tile::{
    BLOCK_PACKS, INPUT_ITERS, ROW_BLOCKS, THREADS, WEIGHT_ITERS, has_tokens, next_packs, prefetch_weights, row_slot,
    split_blocks, staged_block, store_pair, token_slot,
};
import package::lib::grid::unfold_group;
import package::lib::matmul_tile::{Tile, input_row, tile_at};
import package::lib::pack::Pack;
import package::lib::quantize::F16_ABSMAX;
import package::lib::split_k::k_split;
import package::lib::weights::{decode_scales, dequantize_f16};

enable f16;

@group(0) @binding(5) var<storage> f16_values: array<vec4<u32>>; // [tokens, ROW_BLOCKS, BLOCK_WORDS]
@group(0) @binding(8) var<storage> scales: array<f32>; // [tokens]

// A word here is a vec4<u32>, which holds 8 values.
const BLOCK_WORDS = 4u;
// Weights are scaled to at most 16 and activations to at most 128. Each half of a packed sum has 16 terms, so it stays
// under 32,768, and cannot overflow.
const WEIGHT_FACTOR = 16.0 / MAX_WEIGHT;
const INPUT_FACTOR = 128.0 / F16_ABSMAX;

// The rows are padded against bank conflicts.
var<workgroup> sh_weights: array<array<vec4<u32>, TILE_ROWS + 1>, BLOCK_WORDS * STAGE_BLOCKS>;
var<workgroup> sh_inputs: array<array<vec4<u32>, TILE_TOKENS + 1>, BLOCK_WORDS * STAGE_BLOCKS>;

// These registers hold where this thread's staged tokens start, in blocks, and what was prefetched of them.
var<private> input_starts: array<u32, INPUT_ITERS>;
var<private> next_inputs: array<array<vec4<u32>, BLOCK_WORDS>, INPUT_ITERS>;

fn prefetch(tile: Tile, first_row: u32, first_block: u32, thread: u32) {
    prefetch_weights(tile, first_row, first_block, thread);
    @unroll for (var iter = 0u; iter < INPUT_ITERS; iter++) {
        @unroll for (var word = 0u; word < BLOCK_WORDS; word++) {
            next_inputs[iter][word] = f16_values[(input_starts[iter] + first_block) * BLOCK_WORDS + word];
        }
    }
}

fn as_pair(bits: u32) -> vec2<f16> {
    return bitcast<vec2<f16>>(bits);
}

fn as_word(low: vec4<f16>, high: vec4<f16>) -> vec4<u32> {
    return vec4(bitcast<u32>(low.xy), bitcast<u32>(low.zw), bitcast<u32>(high.xy), bitcast<u32>(high.zw));
}

fn scaled_weights(pack: Pack, vec4_idx: u32) -> vec4<f16> {
    return dequantize_f16(pack, vec4_idx) * f16(WEIGHT_FACTOR);
}

// Dequantises the prefetched weights, and puts both operands into workgroup memory.
fn stage(thread: u32) {
    @unroll for (var iter = 0u; iter < WEIGHT_ITERS; iter++) {
        let staged = staged_block(thread, iter, TILE_ROWS);
        @unroll for (var word = 0u; word < BLOCK_WORDS; word++) {
            let pack = decode_scales(next_packs[iter][2 * word / PACK_VEC4S]);
            let first = 2 * word % PACK_VEC4S;
            sh_weights[staged.block * BLOCK_WORDS + word][staged.slot] =
                as_word(scaled_weights(pack, first), scaled_weights(pack, first + 1));
        }
    }
    @unroll for (var iter = 0u; iter < INPUT_ITERS; iter++) {
        let staged = staged_block(thread, iter, TILE_TOKENS);
        @unroll for (var word = 0u; word < BLOCK_WORDS; word++) {
            let bits = next_inputs[iter][word];
            sh_inputs[staged.block * BLOCK_WORDS + word][staged.slot] = as_word(
                vec4(as_pair(bits.x), as_pair(bits.y)) * f16(INPUT_FACTOR),
                vec4(as_pair(bits.z), as_pair(bits.w)) * f16(INPUT_FACTOR));
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let workgroup = unfold_group(folded);
    let tile = tile_at(workgroup.x);
    if tile.tokens == 0 {
        return;
    }
    let first_row = workgroup.y * TILE_ROWS;
    @unroll for (var iter = 0u; iter < INPUT_ITERS; iter++) {
        let staged = staged_block(thread, iter, TILE_TOKENS);
        input_starts[iter] = input_row(tile, staged.slot) * ROW_BLOCKS + staged.block;
    }

    var sums: array<array<f32, THREAD_ROWS>, THREAD_TOKENS>;
    let split = k_split(workgroup.z);
    let blocks = split_blocks(split);
    prefetch(tile, first_row, blocks.start, thread);
    for (var first_block = blocks.start; first_block < blocks.end; first_block += STAGE_BLOCKS) {
        stage(thread);
        if first_block + STAGE_BLOCKS < blocks.end {
            prefetch(tile, first_row, first_block + STAGE_BLOCKS, thread);
        }
        workgroupBarrier();
        for (var block = 0u; block < STAGE_BLOCKS; block++) {
            var weights = array<array<vec4<u32>, BLOCK_WORDS>, THREAD_ROWS>();
            @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                @unroll for (var word = 0u; word < BLOCK_WORDS; word++) {
                    weights[row][word] = sh_weights[block * BLOCK_WORDS + word][row_slot(thread, row)];
                }
            }
            @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
                if has_tokens(tile, token) {
                    var block_sums = array<vec2<f16>, THREAD_ROWS>();
                    @unroll for (var word = 0u; word < BLOCK_WORDS; word++) {
                        let inputs = sh_inputs[block * BLOCK_WORDS + word][token_slot(thread, token)];
                        @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                            @unroll for (var pair = 0u; pair < 4; pair++) {
                                let weight_pair = as_pair(weights[row][word][pair]);
                                block_sums[row] = fma(weight_pair, as_pair(inputs[pair]), block_sums[row]);
                            }
                        }
                    }
                    @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                        sums[token][row] += f32(block_sums[row].x + block_sums[row].y);
                    }
                }
            }
        }
        workgroupBarrier();
    }

    @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
        let scale = scales[input_row(tile, token_slot(thread, token))] / (WEIGHT_FACTOR * INPUT_FACTOR);
        @unroll for (var pair = 0u; pair < THREAD_ROWS / 2; pair++) {
            let results = vec2(sums[token][2 * pair], sums[token][2 * pair + 1]) * scale;
            store_pair(tile, split, first_row, thread, token, 2 * pair, results);
        }
    }
}
