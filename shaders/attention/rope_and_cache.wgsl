// QK-norm, RoPE and the KV cache write, in one dispatch. It takes the heads out of a fused QKV projection, normalises
// (NORM) and rotates (ROTARY) the queries and keys, and writes the keys and values to the paged KV cache. A thread
// computes one vec4, and a workgroup has whole heads.
//
// With GATES, each head of queries is followed by an output gate, which is passed over. VALUE_NORM normalises the values
// without a weight, TEMPERATURE scales the queries by their position, and QUERIES_ONLY leaves the cache alone. With
// SPLIT_K, a row is the queries, the keys and the values alone, and this kernel first adds up its partial sums.

import constants::{
    ATTENTION_FACTOR, EPSILON, FIRST_VALUE_VEC4, FIRST_VEC4, HEADS, HEAD_VEC4S, INPUT_VEC4S, KV_HEADS, QUERY_VEC4S,
    ROTARY_PAIRS, TEMPERATURE_BETA, TEMPERATURE_PERIOD, THREADS, VALUE_INPUT_VEC4S,
};
import package::lib::kv_cache::kv_offset;
import package::lib::kv_write::{encode_in_block, store_key, store_value};
import package::lib::rope::{rope, rope_partner};
@if(SPLIT_K) import package::lib::split_k_result::{reduce_parts, store_result};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_VEC4S]: queries and keys, from FIRST_VEC4
// The values start at FIRST_VALUE_VEC4 of each row.
@group(0) @binding(2) var<storage> value_input: array<vec4<f32>>; // [rows, VALUE_INPUT_VEC4S]
@group(0) @binding(3) var<storage> norm_weights: array<f32>; // [2, head size]: the weights of q_norm and k_norm
@group(0) @binding(4) var<storage, read_write> queries: array<vec4<f32>>; // [rows, QUERY_VEC4S]

var<workgroup> sh_squares: array<f32, THREADS>;
var<workgroup> sh_input: array<vec4<f32>, THREADS>; // with SPLIT_K: the workgroup's part of its row

fn load_input(offset: u32) -> vec4<f32> {
    @if(SPLIT_K) return sh_input[offset % INPUT_VEC4S % THREADS];
    @else return input[offset];
}

fn load_channel(source: u32, channel: u32) -> f32 {
    @if(SPLIT_K) return sh_input[(source + channel / 4) % INPUT_VEC4S % THREADS][channel % 4];
    @else return input[source + channel / 4][channel % 4];
}

// Returns where a head of queries or of keys starts in its row.
fn head_start(head: u32) -> u32 {
    @if(GATES) return FIRST_VEC4 + (head + min(head, HEADS)) * HEAD_VEC4S;
    @else return FIRST_VEC4 + head * HEAD_VEC4S;
}

fn norm_factor(squares: f32) -> f32 {
    return inverseSqrt(squares / f32(4 * HEAD_VEC4S) + EPSILON);
}

// Returns the sum of `own` over the threads of this thread's head. Every thread must call this.
fn sum_over_head(thread: u32, own: f32) -> f32 {
    sh_squares[thread] = own;
    workgroupBarrier();
    var sum = 0.0;
    for (var other = 0u; other < HEAD_VEC4S; other++) {
        sum += sh_squares[thread / HEAD_VEC4S * HEAD_VEC4S + other];
    }
    return sum;
}

fn weighted_channel(source: u32, head: u32, channel: u32) -> f32 {
    let value = load_channel(source, channel);
    @if(NORM) return value * norm_weights[select(4 * HEAD_VEC4S, 0, head < HEADS) + channel];
    @else return value;
}

// With WORKGROUP_SQUARES, dividing by the root mean square is left to the caller.
fn norm_and_rope(source: u32, head: u32, vec4_idx: u32, position: u32) -> vec4<f32> {
    var result: vec4<f32>;
    @unroll for (var lane = 0u; lane < 4; lane++) {
        let channel = 4 * vec4_idx + lane;
        result[lane] = weighted_channel(source, head, channel);
        @if(ROTARY) if channel < 2 * ROTARY_PAIRS {
            result[lane] = ATTENTION_FACTOR
                * rope(channel, position, result[lane], weighted_channel(source, head, rope_partner(channel)));
        }
    }
    @if(NORM && !WORKGROUP_SQUARES) {
        var squares = 0.0;
        for (var other = source; other < source + HEAD_VEC4S; other++) {
            squares += dot(load_input(other), load_input(other));
        }
        result *= norm_factor(squares);
    }
    return result;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = batch.rows[id.y];
    let head = id.x / HEAD_VEC4S;
    let vec4_idx = id.x % HEAD_VEC4S;
    let kv_head = (max(head, HEADS) - HEADS) % KV_HEADS;
    @if(!QUERIES_ONLY) let offset = kv_offset(row.block_table, row.position, kv_head);
    @if(QUERIES_ONLY) let is_rotated = head < HEADS;
    @else let is_rotated = head < HEADS + KV_HEADS;
    @if(SPLIT_K) {
        sh_input[thread] = reduce_parts(id.y, id.x);
        store_result(id.y, id.x, sh_input[thread]);
        workgroupBarrier();
    }
    var channels: vec4<f32>;
    var stored: vec4<f32>;
    if is_rotated {
        let source = id.y * INPUT_VEC4S + head_start(head);
        channels = norm_and_rope(source, head, vec4_idx, row.position);
        @if(WORKGROUP_SQUARES) stored = load_input(source + vec4_idx);
    } else {
        @if(SPLIT_K) channels = sh_input[thread];
        @else channels = value_input[id.y * VALUE_INPUT_VEC4S + FIRST_VALUE_VEC4 + kv_head * HEAD_VEC4S + vec4_idx];
        stored = channels;
    }
    @if(WORKGROUP_SQUARES) {
        let factor = norm_factor(sum_over_head(thread, dot(stored, stored)));
        @if(VALUE_NORM) channels *= factor;
        @else channels *= select(1.0, factor, is_rotated);
    }
    @if(TEMPERATURE) if head < HEADS && row.position >= TEMPERATURE_PERIOD {
        channels *= 1.0 + TEMPERATURE_BETA * log(f32(1 + row.position / TEMPERATURE_PERIOD));
    }
    @if(!QUERIES_ONLY) let encoded = encode_in_block(thread, vec4_idx, channels);
    if head < HEADS {
        queries[id.y * QUERY_VEC4S + id.x] = channels;
    } else if head < HEADS + KV_HEADS {
        @if(!QUERIES_ONLY) store_key(offset, vec4_idx, encoded);
    } else if head < HEADS + 2 * KV_HEADS {
        @if(!QUERIES_ONLY) store_value(offset, vec4_idx, encoded);
    }
}
