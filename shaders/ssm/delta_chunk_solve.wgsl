// The part of Gated DeltaNet's chunked form that needs no state, for all chunks of the prefill spans at once. A
// workgroup handles one chunk of one value head. Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2025).
//
// Let S be the state before the chunk, γ_i the decay from there to token i, and γ_ij that from token j to token i. With
// r_j = v_j − γ_j·Sᵀk_j, the delta rule gives d_i = Σ_j γ_ij·T_ij·r_j, where T solves the triangular system
// T_ij = β_i·(δ_ij − Σ_{l<i} (k_i·k_l)·T_lj). So both the outputs and the state after the last token n are linear in r:
//
//     o_i = γ_i·Sᵀq_i + Σ_j O_ij·r_j        O_ij = γ_ij·Σ_{l≤i} (q_i·k_l)·T_lj
//     S' = γ_n·S + Σ_i k_i·(Σ_j U_ij·r_j)ᵀ    U_ij = γ_nj·T_ij
//
// This kernel writes U and O, and for each token γ times the key's scale, γ times the query's scale, and γ. Each decay
// is a product of factors below 1. Unlike a difference of cumulative sums of logarithms, it cannot overflow or cancel.

import constants::CHANNEL_VEC4S;
import package::lib::delta_net::{
    CHUNK, CHUNK_VEC4S, FACTORS, Gates, KEY_VEC4S, OUTPUT_ROW, UPDATE_ROW, key_channel, key_scale, load_gates,
    query_channel, query_scale, solved_index,
};
import package::lib::math::add_dot;
import package::lib::prefetch::opaque_true;
import package::lib::step::{batch, prefill_row};

@group(0) @binding(5) var<storage> channels: array<vec4<f32>>; // [rows, CHANNEL_VEC4S]
@group(0) @binding(6) var<storage, read_write> solved: array<f32>; // [VALUE_HEADS, MAX_ROWS, 4 * (FACTORS + 1)]

// Each thread computes a tile of 4 × 4 products.
const THREADS = 2 * CHUNK_VEC4S * CHUNK_VEC4S;

// These two have a row for each of the chunk's keys, and then one for each of its queries.
var<workgroup> sh_products: array<array<vec4<f32>, CHUNK_VEC4S>, 2 * CHUNK>; // with each key, normalised
var<workgroup> sh_scales: array<f32, 2 * CHUNK>;
var<workgroup> sh_gates: array<Gates, CHUNK>;

// The rows of the step from a chunk's first to the end of its span. There are none if `first` is not below `end`.
struct ChunkRows {
    first: u32,
    end: u32,
}

// The first indices are for the first chunk of each prefill span. Each later one stands for every CHUNK-th prefill row,
// and for the chunk after the one that has this row. That reaches each chunk once, since a full chunk has one such row.
fn find_chunk(index: u32) -> ChunkRows {
    let prefill_spans = batch.span_count - batch.decode_span_count;
    if index < prefill_spans {
        let span = batch.spans[batch.sorted_spans[batch.decode_span_count + index].span];
        return ChunkRows(span.first_row, span.first_row + span.rows);
    }
    let row = prefill_row((index - prefill_spans) * CHUNK);
    let span = batch.spans[batch.rows[row].span];
    return ChunkRows(row - (row - span.first_row) % CHUNK + CHUNK, span.first_row + span.rows);
}

// Fills one tile of `sh_products`. Past the end of a short chunk, its last token is repeated.
fn multiply_tile(rows: ChunkRows, head: u32, row_tile: u32, column_tile: u32) {
    let has_queries = row_tile >= CHUNK_VEC4S;
    let own_tokens = min(vec4(rows.first + 4 * (row_tile % CHUNK_VEC4S)) + vec4(0, 1, 2, 3), vec4(rows.end - 1));
    let key_tokens = min(vec4(rows.first + 4 * column_tile) + vec4(0, 1, 2, 3), vec4(rows.end - 1));
    let own_offsets = own_tokens * CHANNEL_VEC4S + select(key_channel(head), query_channel(head), has_queries) / 4;
    let key_offsets = key_tokens * CHANNEL_VEC4S + key_channel(head) / 4;

    var sums: array<vec4<f32>, 4>;
    var own_squares = vec4(0.0);
    var key_squares = vec4(0.0);
    for (var vec4_idx = 0u; vec4_idx < KEY_VEC4S; vec4_idx++) {
        var own: array<vec4<f32>, 4>;
        var keys: array<vec4<f32>, 4>;
        if opaque_true(vec4_idx, arrayLength(&channels)) {
            @unroll for (var i = 0u; i < 4; i++) {
                own[i] = channels[own_offsets[i] + vec4_idx];
                keys[i] = channels[key_offsets[i] + vec4_idx];
            }
        }
        @unroll for (var i = 0u; i < 4; i++) {
            own_squares[i] = add_dot(own_squares[i], own[i], own[i]);
            key_squares[i] = add_dot(key_squares[i], keys[i], keys[i]);
            @unroll for (var j = 0u; j < 4; j++) {
                sums[i][j] = add_dot(sums[i][j], own[i], keys[j]);
            }
        }
    }

    let key_scales =
        vec4(key_scale(key_squares.x), key_scale(key_squares.y), key_scale(key_squares.z), key_scale(key_squares.w));
    @unroll for (var i = 0u; i < 4; i++) {
        let scale = select(key_scale(own_squares[i]), query_scale(own_squares[i]), has_queries);
        sh_products[4 * row_tile + i][column_tile] = scale * key_scales * sums[i];
        if column_tile == 0 {
            sh_scales[4 * row_tile + i] = scale;
        }
    }
}

// Finds column `j` of T by forward substitution, and writes that column of O and of U, and the factors of token `j`.
fn solve_column(rows: ChunkRows, head: u32, j: u32) {
    // The entries that are still to be found are zero, so whole vec4s of products can be taken without a mask.
    var column: array<vec4<f32>, CHUNK_VEC4S>;
    var decay_to_j = 1.0;
    var decay_from_j = 1.0;
    @unroll for (var i = 0u; i < CHUNK; i++) {
        let gates = sh_gates[i];
        decay_to_j *= select(1.0, gates.decay, i <= j);
        decay_from_j *= select(gates.decay, 1.0, i <= j);
        var recalled = 0.0;
        @unroll for (var vec4_idx = 0u; vec4_idx < CHUNK_VEC4S; vec4_idx++) {
            if 4 * vec4_idx < i {
                recalled += dot(sh_products[i][vec4_idx], column[vec4_idx]);
            }
        }
        column[i / 4][i % 4] = gates.beta * (f32(i == j) - recalled);
        var queried = 0.0;
        @unroll for (var vec4_idx = 0u; vec4_idx < CHUNK_VEC4S; vec4_idx++) {
            if 4 * vec4_idx <= i {
                queried += dot(sh_products[CHUNK + i][vec4_idx], column[vec4_idx]);
            }
        }
        if rows.first + i < rows.end {
            solved[4 * (solved_index(head, rows.first + i) + OUTPUT_ROW) + j] = decay_from_j * queried;
        }
    }
    // U includes the scale of k_i, since the scan multiplies by keys that are not normalised.
    @unroll for (var i = 0u; i < CHUNK; i++) {
        if rows.first + i < rows.end {
            solved[4 * (solved_index(head, rows.first + i) + UPDATE_ROW) + j] =
                sh_scales[i] * decay_from_j * column[i / 4][i % 4];
        }
    }
    if rows.first + j < rows.end {
        let factors = 4 * (solved_index(head, rows.first + j) + FACTORS);
        solved[factors] = decay_to_j * sh_scales[j];
        solved[factors + 1] = decay_to_j * sh_scales[CHUNK + j];
        solved[factors + 2] = decay_to_j;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = id.x;
    let rows = find_chunk(id.y);
    if rows.first >= rows.end {
        return;
    }
    if thread < CHUNK {
        // A short chunk is padded with tokens that leave the state as it is.
        var gates = Gates(1.0, 0.0);
        if rows.first + thread < rows.end {
            gates = load_gates(rows.first + thread, head);
        }
        sh_gates[thread] = gates;
    }
    multiply_tile(rows, head, thread / CHUNK_VEC4S, thread % CHUNK_VEC4S);
    workgroupBarrier();
    if thread < CHUNK {
        solve_column(rows, head, thread);
    }
}
