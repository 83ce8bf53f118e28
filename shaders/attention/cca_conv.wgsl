// Compressed convolutional attention, from the fused projection to the queries and the cache. A workgroup takes one
// query or key head through both convolutions, the means, the norm and RoPE, for TILE rows of one sequence. One more
// workgroup places those rows' values, of which the second half comes from the token before.

import constants::{FIRST_TAPS, HEAD_QUADS, HEADS, INPUT_QUADS, KV_HEADS, QUERY_QUADS, ROTARY_PAIRS, SECOND_TAPS, SLICES, TILE};
import package::lib::kv_cache::{Cached, cached_head, to_cached};
import package::lib::math::sum_of;
import package::lib::rope::{partner, turn_of};
import package::lib::step::{Span, batch};

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_QUADS]: queries, keys, values now, values late
@group(0) @binding(2) var<storage> table: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> state: array<vec4<f32>>; // [slots, STATE_QUADS]
@group(0) @binding(4) var<storage, read_write> queries: array<vec4<f32>>; // [rows, QUERY_QUADS]
@group(0) @binding(5) var<storage, read_write> keys: array<Cached>;
@group(0) @binding(6) var<storage, read_write> values: array<Cached>;

const THREADS = SLICES * HEAD_QUADS;
const GROUP_HEADS = HEADS / KV_HEADS;
const MIXED_QUADS = (HEADS + KV_HEADS) * HEAD_QUADS;
const VALUE_QUADS = KV_HEADS * HEAD_QUADS;
const LATE_QUADS = VALUE_QUADS / 2;
// A slot has the last HISTORY rows of queries and keys as they were projected, and the last late values.
const HISTORY = FIRST_TAPS + SECOND_TAPS - 2;
const STATE_QUADS = HISTORY * MIXED_QUADS + LATE_QUADS;

// The parts of the table, as `ConvolutionWeights` lays them out.
const PROJECTION_BIAS = 0u; // [MIXED_QUADS + VALUE_QUADS]
const FIRST_BIAS = MIXED_QUADS + VALUE_QUADS;
const SECOND_BIAS = FIRST_BIAS + MIXED_QUADS;
const FIRST_WEIGHTS = SECOND_BIAS + MIXED_QUADS; // [FIRST_TAPS, MIXED_QUADS]
const SECOND_WEIGHTS = FIRST_WEIGHTS + FIRST_TAPS * MIXED_QUADS; // [head size, SECOND_TAPS, MIXED_QUADS]
const TEMPERATURES = SECOND_WEIGHTS + 4 * HEAD_QUADS * SECOND_TAPS * MIXED_QUADS; // [KV_HEADS] floats

var<workgroup> sh_first: array<array<vec4<f32>, HEAD_QUADS>, TILE + SECOND_TAPS - 1>;
var<workgroup> sh_parts: array<vec4<f32>, THREADS>;
var<workgroup> sh_heads: array<array<vec4<f32>, HEAD_QUADS>, TILE>;

// Rows past the span's last stand for that one.
fn projected(span: Span, row: u32, quad: u32) -> vec4<f32> {
    return input[(span.first_row + min(row, span.rows - 1)) * INPUT_QUADS + quad] + table[PROJECTION_BIAS + quad];
}

// A quad of the queries and keys, where rows are counted from the start of the history. Both places are read, since a
// branch would make each load wait for the one before.
fn recalled(span: Span, row: u32, quad: u32) -> vec4<f32> {
    let fresh = projected(span, max(row, HISTORY) - HISTORY, quad);
    let kept = state[span.state_in * STATE_QUADS + select(0, row * MIXED_QUADS + quad, row < HISTORY)];
    return select(select(kept, vec4(0.0), span.position == 0), fresh, row >= HISTORY);
}

fn value(span: Span, row: u32, quad: u32) -> vec4<f32> {
    let is_late = quad >= LATE_QUADS;
    if !is_late || row > 0 {
        return projected(span, row - u32(is_late), MIXED_QUADS + quad);
    }
    let remembered = state[span.state_in * STATE_QUADS + HISTORY * MIXED_QUADS + quad - LATE_QUADS];
    return select(remembered, table[PROJECTION_BIAS + MIXED_QUADS + quad], span.position == 0);
}

fn place_values(span: Span, first: u32, thread: u32) {
    for (var item = thread; item < min(TILE, span.rows - first) * VALUE_QUADS; item += THREADS) {
        let row = first + item / VALUE_QUADS;
        let quad = item % VALUE_QUADS;
        let place = cached_head(span.page_list, span.position + row, quad / HEAD_QUADS) + quad % HEAD_QUADS;
        values[place] = to_cached(value(span, row, quad));
    }
}

fn save_state(span: Span, thread: u32) {
    let slot = span.state_out * STATE_QUADS;
    for (var item = thread; item < HISTORY * MIXED_QUADS; item += THREADS) {
        state[slot + item] = recalled(span, span.rows + item / MIXED_QUADS, item % MIXED_QUADS);
    }
    for (var quad = thread; quad < LATE_QUADS; quad += THREADS) {
        state[slot + HISTORY * MIXED_QUADS + quad] = value(span, span.rows, LATE_QUADS + quad);
    }
}

// Half the key head of a query head or half the mean of a key head's queries, plus half the head itself.
fn shortcut(span: Span, row: u32, head: u32, quad: u32) -> vec4<f32> {
    let is_query = head < HEADS;
    var others = vec4(0.0);
    @unroll for (var member = 0u; member < GROUP_HEADS; member++) {
        let other = select((head - HEADS) * GROUP_HEADS + member, HEADS + head / GROUP_HEADS, is_query);
        others += projected(span, row, other * HEAD_QUADS + quad) / f32(GROUP_HEADS);
    }
    return 0.5 * (others + projected(span, row, head * HEAD_QUADS + quad));
}

fn first_convolution(span: Span, row: u32, quad: u32) -> vec4<f32> {
    var sum = table[FIRST_BIAS + quad];
    @unroll for (var tap = 0u; tap < FIRST_TAPS; tap++) {
        sum += table[FIRST_WEIGHTS + tap * MIXED_QUADS + quad] * recalled(span, row + tap, quad);
    }
    return sum;
}

// For each tap: from the quad `source` of a head to the quad `channels` of all heads.
fn second_weights(source: u32, channels: u32) -> array<mat4x4<f32>, SECOND_TAPS> {
    var weights: array<mat4x4<f32>, SECOND_TAPS>;
    @unroll for (var tap = 0u; tap < SECOND_TAPS; tap++) {
        @unroll for (var lane = 0u; lane < 4; lane++) {
            weights[tap][lane] = table[SECOND_WEIGHTS + ((4 * source + lane) * SECOND_TAPS + tap) * MIXED_QUADS + channels];
        }
    }
    return weights;
}

// All that finishing a quad of a head has to read from memory, so that it can be asked for early.
struct Ending {
    place: u32, // in the queries or in the keys
    temperature: f32,
    turns: array<vec2<f32>, 4>,
}

fn ending_of(span: Span, row: u32, head: u32, quad: u32) -> Ending {
    let position = span.position + min(row, span.rows - 1);
    let kv_head = max(head, HEADS) - HEADS;
    var ending: Ending;
    let query_start = (span.first_row + row) * QUERY_QUADS + head * HEAD_QUADS;
    ending.place = select(cached_head(span.page_list, position, kv_head), query_start, head < HEADS) + quad;
    ending.temperature = select(table[TEMPERATURES + kv_head / 4][kv_head % 4], 1.0, head < HEADS);
    @if(ROTARY) @unroll for (var lane = 0u; lane < 4; lane++) {
        ending.turns[lane] = turn_of(4 * quad + lane, position);
    }
    return ending;
}

// One quad of the head in `sh_heads[row]`, normalised and turned.
fn encoded(row: u32, quad: u32, ending: Ending) -> vec4<f32> {
    var squares = vec4(0.0);
    @unroll for (var other = 0u; other < HEAD_QUADS; other++) {
        squares += sh_heads[row][other] * sh_heads[row][other];
    }
    var result = sh_heads[row][quad];
    @if(ROTARY) @unroll for (var lane = 0u; lane < 4; lane++) {
        let other = min(partner(4 * quad + lane), 4 * HEAD_QUADS - 1);
        result[lane] = dot(ending.turns[lane], vec2(result[lane], sh_heads[row][other / 4][other % 4]));
    }
    return result * (ending.temperature * sqrt(f32(4 * HEAD_QUADS) / (sum_of(squares) + 1e-12)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = batch.spans[group.z];
    let head = group.x;
    let first = group.y * TILE;
    if first >= span.rows {
        return;
    }
    if head == HEADS + KV_HEADS {
        place_values(span, first, thread);
        if first == 0 {
            save_state(span, thread);
        }
        return;
    }

    let quad = thread % HEAD_QUADS;
    let slice = thread / HEAD_QUADS;
    let channels = head * HEAD_QUADS + quad;
    // The second convolution's weights are the most to read, so the first of them are asked for at once.
    var weights = second_weights(slice, channels);
    // Different slices of threads take the first convolution's rows, the shortcuts' and the endings.
    for (var task = SLICES - 1 - slice; task < 2 * TILE + SECOND_TAPS - 1; task += SLICES) {
        if task < TILE {
            sh_heads[task][quad] = table[SECOND_BIAS + channels] + shortcut(span, first + task, head, quad);
        } else {
            sh_first[task - TILE][quad] = first_convolution(span, first + task - TILE, channels);
        }
    }
    var ending: Ending;
    if slice < TILE {
        ending = ending_of(span, first + slice, head, quad);
    }
    workgroupBarrier();

    // Each slice takes its share of the second convolution's input channels.
    var parts: array<vec4<f32>, TILE>;
    for (var source = slice; source < HEAD_QUADS; source += SLICES) {
        @unroll for (var tap = 0u; tap < SECOND_TAPS; tap++) {
            @unroll for (var row = 0u; row < TILE; row++) {
                parts[row] += weights[tap] * sh_first[row + tap][source];
            }
        }
        if SLICES < HEAD_QUADS {
            weights = second_weights(min(source + SLICES, HEAD_QUADS - 1), channels);
        }
    }
    @unroll for (var row = 0u; row < TILE; row++) {
        sh_parts[thread] = parts[row];
        workgroupBarrier();
        if slice == 0 {
            var sum = sh_heads[row][quad];
            @unroll for (var other = 0u; other < SLICES; other++) {
                sum += sh_parts[other * HEAD_QUADS + quad];
            }
            sh_heads[row][quad] = sum;
        }
        workgroupBarrier();
    }

    for (var row = slice; row < min(TILE, span.rows - first); row += SLICES) {
        if row > slice {
            ending = ending_of(span, first + row, head, quad);
        }
        let result = encoded(row, quad, ending);
        if head < HEADS {
            queries[ending.place] = result;
        } else {
            keys[ending.place] = to_cached(result);
        }
    }
}
