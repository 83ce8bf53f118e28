// GEMM on packed int8 dot products (DP4a): a quantised weight matrix times many tokens, for GPUs without cooperative
// matrices. The activations are int8 with a scale for each block of 32 columns, and the weights have a scale for each
// group of 16. With OFFSETS they also have an offset, which multiplies the sum of the group's activations.
// `lib/gemm_tile.wgsl` describes the tiling.

import constants::{STAGE_BLOCKS, THREAD_ROWS, THREAD_TOKENS, TILE_ROWS, TILE_TOKENS};
import package::format::{INT8_FACTOR, PACK_VEC4S, decode_int8};
import package::lib::gemm_tile::{
    BLOCK_PACKS, INPUT_ITERS, ROW_BLOCKS, THREADS, WEIGHT_ITERS, has_tokens, next_packs, prefetch_weights, row_slot,
    split_blocks, staged_block, store_pair, token_slot,
};
import package::lib::grid::unfold_group;
import package::lib::matmul_tile::{Tile, input_row, tile_at};
import package::lib::pack::{offset_dot, sum_of_int8};
import package::lib::split_k::k_split;
import package::lib::weights::decode_scales;

@group(0) @binding(5) var<storage> int8_values: array<vec4<u32>>; // [tokens, ROW_BLOCKS, 2]
@group(0) @binding(8) var<storage> scales: array<f32>; // [tokens, ROW_BLOCKS]

// A block is two groups of 16 values, and a group fills one vec4<u32>.
const PACK_GROUPS = PACK_VEC4S / 4;

// The rows are padded against bank conflicts.
var<workgroup> sh_weights: array<array<vec4<u32>, TILE_ROWS + 2>, 2 * STAGE_BLOCKS>;
var<workgroup> sh_weight_scales: array<array<vec2<f32>, TILE_ROWS>, STAGE_BLOCKS>;
var<workgroup> sh_inputs: array<array<vec4<u32>, TILE_TOKENS + 2>, 2 * STAGE_BLOCKS>;
var<workgroup> sh_input_scales: array<array<f32, TILE_TOKENS>, STAGE_BLOCKS>;
var<workgroup> sh_weight_offsets: array<array<vec2<f32>, TILE_ROWS>, STAGE_BLOCKS>;
var<workgroup> sh_input_sums: array<array<vec2<f32>, TILE_TOKENS>, STAGE_BLOCKS>;

struct InputBlock {
    groups: array<vec4<u32>, 2>,
    scale: f32,
}

// These registers hold where this thread's staged tokens start, in blocks, and what was prefetched of them.
var<private> input_starts: array<u32, INPUT_ITERS>;
var<private> next_inputs: array<InputBlock, INPUT_ITERS>;

fn prefetch(tile: Tile, first_row: u32, first_block: u32, thread: u32) {
    prefetch_weights(tile, first_row, first_block, thread);
    @unroll for (var iter = 0u; iter < INPUT_ITERS; iter++) {
        let block = input_starts[iter] + first_block;
        next_inputs[iter] = InputBlock(array(int8_values[2 * block], int8_values[2 * block + 1]), scales[block]);
    }
}

// Unpacks the prefetched weights to int8, and puts both operands into workgroup memory.
fn stage(thread: u32) {
    @unroll for (var iter = 0u; iter < WEIGHT_ITERS; iter++) {
        let staged = staged_block(thread, iter, TILE_ROWS);
        var group_scales = vec2(0.0);
        @unroll for (var group = 0u; group < 2; group++) {
            let pack = decode_scales(next_packs[iter][group / PACK_GROUPS]);
            let first = group % PACK_GROUPS * 4;
            sh_weights[2 * staged.block + group][staged.slot] = vec4(
                decode_int8(pack, first), decode_int8(pack, first + 1),
                decode_int8(pack, first + 2), decode_int8(pack, first + 3));
            group_scales[group] = pack.scales[group % PACK_GROUPS];
            @if(OFFSETS) sh_weight_offsets[staged.block][staged.slot][group] = pack.offsets[group % PACK_GROUPS];
        }
        sh_weight_scales[staged.block][staged.slot] = group_scales;
    }
    @unroll for (var iter = 0u; iter < INPUT_ITERS; iter++) {
        let staged = staged_block(thread, iter, TILE_TOKENS);
        sh_inputs[2 * staged.block][staged.slot] = next_inputs[iter].groups[0];
        sh_inputs[2 * staged.block + 1][staged.slot] = next_inputs[iter].groups[1];
        sh_input_scales[staged.block][staged.slot] = next_inputs[iter].scale;
        @if(OFFSETS) sh_input_sums[staged.block][staged.slot] = group_sums(next_inputs[iter]) * INT8_FACTOR;
    }
}

// Returns the sum of the activations of each of a block's groups.
fn group_sums(block: InputBlock) -> vec2<f32> {
    var sums = vec2(0);
    @unroll for (var word = 0u; word < 8; word++) {
        sums[word / 4] += sum_of_int8(block.groups[word / 4][word % 4]);
    }
    return vec2<f32>(sums) * block.scale;
}

// An integer under 2^22 that is added to the bits of this f32 adds itself to its value. That saves a conversion for
// each group, and a tenth of the kernel's time. Taking it out again rounds a block's sum by about one, where quantising
// the activations has already rounded it by ten or more.
const MAGIC = 12582912.0;

// Returns the dot product of two groups, plus MAGIC.
fn group_dot(weights: vec4<u32>, inputs: vec4<u32>) -> f32 {
    var sum = bitcast<i32>(f32(MAGIC));
    @unroll for (var word = 0u; word < 4; word++) {
        sum += dot4I8Packed(weights[word], inputs[word]);
    }
    return bitcast<f32>(sum);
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
            var weights = array<array<vec4<u32>, 2>, THREAD_ROWS>();
            // The third component takes MAGIC out of both groups' products again.
            var weight_scales = array<vec3<f32>, THREAD_ROWS>();
            @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                let slot = row_slot(thread, row);
                weights[row] = array(sh_weights[2 * block][slot], sh_weights[2 * block + 1][slot]);
                let pair = sh_weight_scales[block][slot];
                weight_scales[row] = vec3(pair, -MAGIC * (pair.x + pair.y));
            }
            @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
                if has_tokens(tile, token) {
                    let slot = token_slot(thread, token);
                    let inputs = array(sh_inputs[2 * block][slot], sh_inputs[2 * block + 1][slot]);
                    let input_scale = sh_input_scales[block][slot];
                    @unroll for (var row = 0u; row < THREAD_ROWS; row++) {
                        let scale = weight_scales[row];
                        let first = fma(group_dot(weights[row][0], inputs[0]), scale.x, scale.z);
                        let both = fma(group_dot(weights[row][1], inputs[1]), scale.y, first);
                        sums[token][row] = fma(both, input_scale, sums[token][row]);
                        @if(OFFSETS) sums[token][row] +=
                            offset_dot(sh_weight_offsets[block][row_slot(thread, row)], sh_input_sums[block][slot]);
                    }
                }
            }
        }
        workgroupBarrier();
    }

    @unroll for (var token = 0u; token < THREAD_TOKENS; token++) {
        @unroll for (var pair = 0u; pair < THREAD_ROWS / 2; pair++) {
            let results = vec2(sums[token][2 * pair], sums[token][2 * pair + 1]) / INT8_FACTOR;
            store_pair(tile, split, first_row, thread, token, 2 * pair, results);
        }
    }
}
