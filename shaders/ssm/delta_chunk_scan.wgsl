// Gated DeltaNet for prefill spans, in the chunked form that `delta_chunk_solve` explains and prepares. All tokens of a
// chunk are computed at once, in three matrix products, and only the state passes from chunk to chunk.
//
// The state's columns are independent, so a workgroup handles SLICE of them, for one value head of one span. A thread
// computes one vec4 of one token, and then four rows of one vec4 of the state.

import constants::{CHANNEL_VEC4S, KEY_BATCH, KEY_SIZE, OUTPUT_STRIDE, SLICE};
import package::lib::delta_net::{
    CHUNK, CHUNK_VEC4S, FACTORS, KEY_VEC4S, OUTPUT_ROW, UPDATE_ROW, VALUE_VEC4S, delta_state, key_channel,
    query_channel, solved_index, state_index, value_channel,
};
import package::lib::prefetch::opaque_true;
import package::lib::step::batch;

@group(0) @binding(5) var<storage> channels: array<vec4<f32>>; // [rows, CHANNEL_VEC4S]
@group(0) @binding(6) var<storage> solved: array<vec4<f32>>; // [VALUE_HEADS, MAX_ROWS, FACTORS + 1]
@group(0) @binding(7) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_STRIDE / 4]

const SLICE_VEC4S = SLICE / 4;
const THREADS = CHUNK * SLICE_VEC4S;
// The keys of so many tokens are loaded together.
const TOKEN_BATCH = 16u;

var<workgroup> sh_state: array<array<vec4<f32>, SLICE_VEC4S>, KEY_SIZE>;
var<workgroup> sh_residuals: array<array<vec4<f32>, SLICE_VEC4S>, CHUNK>; // r
var<workgroup> sh_updates: array<array<vec4<f32>, SLICE_VEC4S>, CHUNK>; // U·r

// Returns `sum + matrix * weights`, in sixteen instructions and not twenty.
fn add_product(sum: vec4<f32>, matrix: mat4x4<f32>, weights: vec4<f32>) -> vec4<f32> {
    return sum + matrix[0] * weights.x + matrix[1] * weights.y + matrix[2] * weights.z + matrix[3] * weights.w;
}

struct StateProducts {
    with_key: vec4<f32>,
    with_query: vec4<f32>,
}

// Returns one vec4 of Sᵀk and of Sᵀq, for the key and the query of a row as they are before their scales.
fn multiply_state(row: u32, head: u32, own: u32) -> StateProducts {
    var sums: StateProducts;
    for (var first = 0u; first < KEY_VEC4S; first += KEY_BATCH) {
        var keys: array<vec4<f32>, KEY_BATCH>;
        var queries: array<vec4<f32>, KEY_BATCH>;
        if opaque_true(first, arrayLength(&channels)) {
            @unroll for (var i = 0u; i < KEY_BATCH; i++) {
                keys[i] = channels[row * CHANNEL_VEC4S + key_channel(head) / 4 + first + i];
                queries[i] = channels[row * CHANNEL_VEC4S + query_channel(head) / 4 + first + i];
            }
        }
        @unroll for (var i = 0u; i < KEY_BATCH; i++) {
            let key = 4 * (first + i);
            let state =
                mat4x4(sh_state[key][own], sh_state[key + 1][own], sh_state[key + 2][own], sh_state[key + 3][own]);
            sums.with_key = add_product(sums.with_key, state, keys[i]);
            sums.with_query = add_product(sums.with_query, state, queries[i]);
        }
    }
    return sums;
}

// Advances one vec4 of four rows of the state to the end of the chunk.
fn advance_state(first_row: u32, last_row: u32, head: u32, key_vec4: u32, own: u32) {
    let decay = solved[solved_index(head, min(first_row + CHUNK - 1, last_row)) + FACTORS].z;
    var added: array<vec4<f32>, 4>;
    for (var first = 0u; first < CHUNK; first += TOKEN_BATCH) {
        var keys: array<vec4<f32>, TOKEN_BATCH>;
        if opaque_true(first, arrayLength(&channels)) {
            @unroll for (var i = 0u; i < TOKEN_BATCH; i++) {
                let row = min(first_row + first + i, last_row);
                keys[i] = channels[row * CHANNEL_VEC4S + key_channel(head) / 4 + key_vec4];
            }
        }
        @unroll for (var i = 0u; i < TOKEN_BATCH; i++) {
            let update = sh_updates[first + i][own];
            @unroll for (var lane = 0u; lane < 4; lane++) {
                added[lane] += keys[i][lane] * update;
            }
        }
    }
    @unroll for (var lane = 0u; lane < 4; lane++) {
        sh_state[4 * key_vec4 + lane][own] = decay * sh_state[4 * key_vec4 + lane][own] + added[lane];
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = batch.spans[batch.sorted_spans[batch.decode_span_count + id.z].span];
    let head = id.y;
    let token = thread / SLICE_VEC4S;
    let own = thread % SLICE_VEC4S;
    let has_column = id.x * SLICE_VEC4S + own < VALUE_VEC4S;
    let column = min(id.x * SLICE_VEC4S + own, VALUE_VEC4S - 1);
    for (var key = token; key < KEY_SIZE; key += CHUNK) {
        var initial = vec4(0.0);
        if span.position > 0 {
            initial = delta_state[state_index(span.state_in, head, key, column)];
        }
        sh_state[key][own] = initial;
    }
    workgroupBarrier();

    let last_row = span.first_row + span.rows - 1;
    for (var first_row = span.first_row; first_row <= last_row; first_row += CHUNK) {
        // Past the end of a short chunk its last token is repeated, and U and O have zeros in those columns.
        let inside = first_row + token <= last_row;
        let row = min(first_row + token, last_row);
        let from_state = multiply_state(row, head, own);

        var value: vec4<f32>;
        var factors: vec4<f32>;
        var update_row: array<vec4<f32>, CHUNK_VEC4S>;
        var output_row: array<vec4<f32>, CHUNK_VEC4S>;
        if opaque_true(row, arrayLength(&solved)) {
            value = channels[row * CHANNEL_VEC4S + value_channel(head) / 4 + column];
            factors = solved[solved_index(head, row) + FACTORS];
            @unroll for (var i = 0u; i < CHUNK_VEC4S; i++) {
                update_row[i] = solved[solved_index(head, row) + UPDATE_ROW + i];
                output_row[i] = solved[solved_index(head, row) + OUTPUT_ROW + i];
            }
        }
        sh_residuals[token][own] = value - factors.x * from_state.with_key;
        workgroupBarrier();

        var update = vec4(0.0);
        var result = factors.y * from_state.with_query;
        @unroll for (var i = 0u; i < CHUNK_VEC4S; i++) {
            let residuals = mat4x4(sh_residuals[4 * i][own], sh_residuals[4 * i + 1][own],
                sh_residuals[4 * i + 2][own], sh_residuals[4 * i + 3][own]);
            update = add_product(update, residuals, update_row[i]);
            result = add_product(result, residuals, output_row[i]);
        }
        sh_updates[token][own] = select(vec4(0.0), update, inside);
        if inside && has_column {
            output[row * (OUTPUT_STRIDE / 4) + head * VALUE_VEC4S + column] = result;
        }
        workgroupBarrier();

        for (var key_vec4 = token; key_vec4 < KEY_VEC4S; key_vec4 += CHUNK) {
            advance_state(first_row, last_row, head, key_vec4, own);
        }
        workgroupBarrier();
    }

    if has_column {
        for (var key = token; key < KEY_SIZE; key += CHUNK) {
            delta_state[state_index(span.state_out, head, key, column)] = sh_state[key][own];
        }
    }
}
