// The front half of compressed convolutional attention (CCA): from the fused projection to the queries and the KV cache
// write.
//
// A workgroup takes one query or key head, for TILE rows of the step, through a depthwise convolution, a
// convolution grouped by head, the query-key mean, the L2 norm and RoPE. One more workgroup writes those rows' values,
// whose last SHIFTED_VEC4S are shifted: they come from the token before.
//
// With SPLIT, TILE is 1 and PARTS workgroups share the input channels of the grouped convolution. The last of them goes
// on alone.

import constants::{
    FIRST_KERNEL, HEADS, HEAD_VEC4S, INPUT_VEC4S, KV_HEADS, QUERY_VEC4S, PARTS, ROTARY_PAIRS, SECOND_KERNEL,
    SHIFTED_VEC4S, SLICES, THREADS, TILE,
};
import package::lib::kv_cache::kv_offset;
import package::lib::kv_write::{encode_in_block, store_key, store_value};
import package::lib::math::sum_of;
import package::lib::prefetch::opaque_true;
import package::lib::rope::{Frequency, rope_coefficients, rope_partner};
@if(SPLIT) import package::lib::split_sum::{collect_parts, deposit_part};
import package::lib::step::{Span, batch};

// A row of the input holds the queries, the keys, the unshifted values and the values to be shifted.
@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_VEC4S]
@group(0) @binding(2) var<storage> table: array<vec4<f32>>; // the layer's small parameters; see the offsets below
@group(0) @binding(3) var<storage, read_write> state: array<vec4<f32>>; // [state slots, STATE_VEC4S]
@group(0) @binding(4) var<storage, read_write> queries: array<vec4<f32>>; // [rows, QUERY_VEC4S]

const GROUP_HEADS = HEADS / KV_HEADS;
const QK_VEC4S = (HEADS + KV_HEADS) * HEAD_VEC4S;
const VALUE_VEC4S = KV_HEADS * HEAD_VEC4S;
const UNSHIFTED_VEC4S = VALUE_VEC4S - SHIFTED_VEC4S;
// A state slot holds the last CONV_STATE_ROWS rows of projected queries and keys, and the last row's values to be
// shifted.
const CONV_STATE_ROWS = FIRST_KERNEL + SECOND_KERNEL - 2;
const STATE_VEC4S = CONV_STATE_ROWS * QK_VEC4S + max(SHIFTED_VEC4S, 1);

// The offsets in `table`, as the host lays it out. FIRST is the depthwise convolution, and SECOND the grouped one.
const PROJECTION_BIAS = 0u; // [QK_VEC4S + VALUE_VEC4S]
const FIRST_BIAS = QK_VEC4S + VALUE_VEC4S;
const SECOND_BIAS = FIRST_BIAS + QK_VEC4S;
const FIRST_WEIGHTS = SECOND_BIAS + QK_VEC4S; // [FIRST_KERNEL, QK_VEC4S]
const SECOND_WEIGHTS = FIRST_WEIGHTS + FIRST_KERNEL * QK_VEC4S; // [head size, SECOND_KERNEL, QK_VEC4S]
// [ROTARY_PAIRS]: the high and the low 16 bits of a frequency's whole number, and its fraction
const FREQUENCIES = SECOND_WEIGHTS + 4 * HEAD_VEC4S * SECOND_KERNEL * QK_VEC4S;
const TEMPERATURES = FREQUENCIES + ROTARY_PAIRS; // [KV_HEADS] floats

var<workgroup> sh_depthwise: array<array<vec4<f32>, HEAD_VEC4S>, TILE * SECOND_KERNEL>;
var<workgroup> sh_products: array<vec4<f32>, THREADS>;
var<workgroup> sh_channels: array<f32, THREADS>;
var<workgroup> sh_heads: array<array<vec4<f32>, HEAD_VEC4S>, TILE>;

// A row of the step, as its span and its index in that.
struct SpanRow {
    span: Span,
    row: u32,
}

// `step_row` is clamped to the step's last one.
fn span_row(step_row: u32) -> SpanRow {
    @if(ONE_ROW) {
        return SpanRow(batch.spans[0], 0);
    }
    @else {
        let clamped = min(step_row, batch.row_count - 1);
        let span = batch.spans[batch.rows[clamped].span];
        return SpanRow(span, clamped - span.first_row);
    }
}

// Returns one vec4 of the projection, with its bias.
fn projected(span: Span, row: u32, vec4_idx: u32) -> vec4<f32> {
    return input[(span.first_row + row) * INPUT_VEC4S + vec4_idx] + table[PROJECTION_BIAS + vec4_idx];
}

// What one vec4 of the queries and keys is chosen from. All of it is read, since a branch would make each load wait for
// the one before.
struct ConvSources {
    projection: vec4<f32>,
    bias: vec4<f32>,
    from_state: vec4<f32>,
}

// Rows count from the start of the convolution state.
fn load_conv_sources(span: Span, row: u32, vec4_idx: u32) -> ConvSources {
    return ConvSources(
        input[(span.first_row + max(row, CONV_STATE_ROWS) - CONV_STATE_ROWS) * INPUT_VEC4S + vec4_idx],
        table[PROJECTION_BIAS + vec4_idx],
        state[span.state_in * STATE_VEC4S + select(0, row * QK_VEC4S + vec4_idx, row < CONV_STATE_ROWS)],
    );
}

fn conv_input(span: Span, row: u32, sources: ConvSources) -> vec4<f32> {
    let earlier = select(sources.from_state, vec4(0.0), span.position == 0);
    return select(earlier, sources.projection + sources.bias, row >= CONV_STATE_ROWS);
}

fn value(span: Span, row: u32, vec4_idx: u32) -> vec4<f32> {
    let is_shifted = vec4_idx >= UNSHIFTED_VEC4S;
    if !is_shifted || row > 0 {
        return projected(span, row - u32(is_shifted), QK_VEC4S + vec4_idx);
    }
    let from_state = state[span.state_in * STATE_VEC4S + CONV_STATE_ROWS * QK_VEC4S + vec4_idx - UNSHIFTED_VEC4S];
    return select(from_state, table[PROJECTION_BIAS + QK_VEC4S + vec4_idx], span.position == 0);
}

// Every thread must call this.
fn write_values(first: u32, rows: u32, thread: u32) {
    for (var first_item = 0u; first_item < rows * VALUE_VEC4S; first_item += THREADS) {
        let item = first_item + thread;
        let own = span_row(first + item / VALUE_VEC4S);
        let offset = kv_offset(own.span.block_table, own.span.position + own.row, item % VALUE_VEC4S / HEAD_VEC4S);
        let encoded = encode_in_block(thread, item % HEAD_VEC4S, value(own.span, own.row, item % VALUE_VEC4S));
        if item < rows * VALUE_VEC4S {
            store_value(offset, item % HEAD_VEC4S, encoded);
        }
    }
}

// `thread` counts through all parts.
fn save_state(span: Span, thread: u32) {
    let slot = span.state_out * STATE_VEC4S;
    for (var item = thread; item < CONV_STATE_ROWS * QK_VEC4S; item += PARTS * THREADS) {
        let row = span.rows + item / QK_VEC4S;
        state[slot + item] = conv_input(span, row, load_conv_sources(span, row, item % QK_VEC4S));
    }
    for (var vec4_idx = thread; vec4_idx < SHIFTED_VEC4S; vec4_idx += PARTS * THREADS) {
        state[slot + CONV_STATE_ROWS * QK_VEC4S + vec4_idx] = value(span, span.rows, UNSHIFTED_VEC4S + vec4_idx);
    }
}

// Returns the mean of a head and its counterpart, plus the grouped convolution's bias. A query head's counterpart is its
// key head, and a key head's is the mean of its query heads.
fn biased_qk_mean(span: Span, row: u32, head: u32, vec4_idx: u32) -> vec4<f32> {
    let is_query = head < HEADS;
    // The head itself comes after the members of its counterpart.
    var projections: array<vec4<f32>, GROUP_HEADS + 1>;
    var biases: array<vec4<f32>, GROUP_HEADS + 1>;
    var conv_bias: vec4<f32>;
    if opaque_true(vec4_idx, arrayLength(&table)) {
        conv_bias = table[SECOND_BIAS + head * HEAD_VEC4S + vec4_idx];
        @unroll for (var member = 0u; member < GROUP_HEADS + 1; member++) {
            let other = select((head - HEADS) * GROUP_HEADS + member, HEADS + head / GROUP_HEADS, is_query);
            let column = select(other, head, member == GROUP_HEADS) * HEAD_VEC4S + vec4_idx;
            projections[member] = input[(span.first_row + row) * INPUT_VEC4S + column];
            biases[member] = table[PROJECTION_BIAS + column];
        }
    }
    var others = vec4(0.0);
    @unroll for (var member = 0u; member < GROUP_HEADS; member++) {
        others += (projections[member] + biases[member]) / f32(GROUP_HEADS);
    }
    return conv_bias + 0.5 * (others + projections[GROUP_HEADS] + biases[GROUP_HEADS]);
}

fn depthwise_conv(span: Span, row: u32, vec4_idx: u32) -> vec4<f32> {
    var sum: vec4<f32>;
    var weights: array<vec4<f32>, FIRST_KERNEL>;
    var sources: array<ConvSources, FIRST_KERNEL>;
    if opaque_true(vec4_idx, arrayLength(&table)) {
        sum = table[FIRST_BIAS + vec4_idx];
        @unroll for (var k = 0u; k < FIRST_KERNEL; k++) {
            weights[k] = table[FIRST_WEIGHTS + k * QK_VEC4S + vec4_idx];
            sources[k] = load_conv_sources(span, row + k, vec4_idx);
        }
    }
    @unroll for (var k = 0u; k < FIRST_KERNEL; k++) {
        sum += weights[k] * conv_input(span, row + k, sources[k]);
    }
    return sum;
}

// Returns, for each position of the kernel, the 4 × 4 weights from vec4 `source` of a head to vec4 `channels` of all
// heads.
fn grouped_conv_weights(source: u32, channels: u32) -> array<mat4x4<f32>, SECOND_KERNEL> {
    var weights: array<mat4x4<f32>, SECOND_KERNEL>;
    @unroll for (var k = 0u; k < SECOND_KERNEL; k++) {
        @unroll for (var lane = 0u; lane < 4; lane++) {
            weights[k][lane] = table[SECOND_WEIGHTS + ((4 * source + lane) * SECOND_KERNEL + k) * QK_VEC4S + channels];
        }
    }
    return weights;
}

// All that the last phase reads from memory for one vec4 of a head, so that it can be loaded early.
struct Epilogue {
    key_offset: u32,
    temperature: f32,
    rotations: array<vec2<f32>, 4>,
}

fn load_epilogue(own: SpanRow, head: u32, vec4_idx: u32) -> Epilogue {
    let position = own.span.position + own.row;
    let kv_head = max(head, HEADS) - HEADS;
    var epilogue: Epilogue;
    epilogue.key_offset = kv_offset(own.span.block_table, position, kv_head);
    epilogue.temperature = select(table[TEMPERATURES + kv_head / 4][kv_head % 4], 1.0, head < HEADS);
    @if(ROTARY) @unroll for (var lane = 0u; lane < 4; lane++) {
        let stored = table[FREQUENCIES + (4 * vec4_idx + lane) % ROTARY_PAIRS];
        let frequency = Frequency((u32(stored.x) << 16) | u32(stored.y), stored.z);
        epilogue.rotations[lane] = rope_coefficients(frequency, 4 * vec4_idx + lane, position);
    }
    return epilogue;
}

// Returns one vec4 of the head in `sh_heads[row]`, after the norm and RoPE.
fn norm_and_rope(row: u32, vec4_idx: u32, epilogue: Epilogue) -> vec4<f32> {
    var squares = vec4(0.0);
    @unroll for (var other = 0u; other < HEAD_VEC4S; other++) {
        squares += sh_heads[row][other] * sh_heads[row][other];
    }
    var result = sh_heads[row][vec4_idx];
    @if(ROTARY) @unroll for (var lane = 0u; lane < 4; lane++) {
        let other = min(rope_partner(4 * vec4_idx + lane), 4 * HEAD_VEC4S - 1);
        result[lane] = dot(epilogue.rotations[lane], vec2(result[lane], sh_heads[row][other / 4][other % 4]));
    }
    return result * (epilogue.temperature * sqrt(f32(4 * HEAD_VEC4S) / (sum_of(squares) + 1e-12)));
}

// Adds the slices' products to one row of `sh_heads`. Every thread must call this.
fn add_slices(row: u32, thread: u32, own: vec4<f32>) {
    sh_products[thread] = own;
    workgroupBarrier();
    if thread < HEAD_VEC4S {
        var sum = sh_heads[row][thread];
        @unroll for (var slice = 0u; slice < SLICES; slice++) {
            sum += sh_products[slice * HEAD_VEC4S + thread];
        }
        sh_heads[row][thread] = sum;
    }
    workgroupBarrier();
}

// Does the same for the slices of all parts, in the workgroup that is the last, and returns whether this one is. There
// are four slices, so that a thread has one channel.
@if(SPLIT)
fn add_parts(sum: u32, part: u32, thread: u32, own: vec4<f32>) -> bool {
    sh_products[thread] = own;
    workgroupBarrier();
    var term = 0.0;
    @unroll for (var slice = 0u; slice < SLICES; slice++) {
        term += sh_products[slice * HEAD_VEC4S + thread / 4][thread % 4];
    }
    if !deposit_part(sum, part, thread, term) {
        return false;
    }
    sh_channels[thread] = collect_parts(sum, thread);
    workgroupBarrier();
    if thread < HEAD_VEC4S {
        let first = 4 * thread;
        sh_heads[0][thread] +=
            vec4(sh_channels[first], sh_channels[first + 1], sh_channels[first + 2], sh_channels[first + 3]);
    }
    workgroupBarrier();
    return true;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = group.x;
    let part = group.z;
    let first = group.y * TILE;
    let rows = select(min(TILE, batch.row_count - first), 1, TILE == 1);
    if head == HEADS + KV_HEADS {
        if part == PARTS - 1 {
            write_values(first, rows, thread);
        }
        for (var row = 0u; row < rows; row++) {
            let own = span_row(first + row);
            if own.row == 0 {
                save_state(own.span, part * THREADS + thread);
            }
        }
        return;
    }

    let vec4_idx = thread % HEAD_VEC4S;
    let slice = thread / HEAD_VEC4S;
    let channels = head * HEAD_VEC4S + vec4_idx;
    let first_source = part * SLICES + slice;
    let first_in_tile = span_row(first);
    // The grouped convolution's weights are the largest read. With SPLIT, a thread has the registers to load them early.
    // They follow the load of the span, on which all other loads depend, because a driver would wait for both together.
    var weights: array<mat4x4<f32>, SECOND_KERNEL>;
    @if(SPLIT) if opaque_true(first_in_tile.span.state_in, arrayLength(&state)) {
        weights = grouped_conv_weights(min(first_source, HEAD_VEC4S - 1), channels);
    }
    // Different slices of threads compute the depthwise convolution and the means, and load the epilogues.
    // With constant bounds, a loop of one iteration disappears. Before a real one, a driver waits for the weights.
    for (var first_task = 0u; first_task < TILE * (SECOND_KERNEL + 1); first_task += SLICES) {
        let task = first_task + SLICES - 1 - slice;
        let row = task % TILE;
        let k = task / TILE;
        var own = first_in_tile;
        if row > 0 {
            own = span_row(first + row);
        }
        if k == SECOND_KERNEL {
            sh_heads[row][vec4_idx] = biased_qk_mean(own.span, own.row, head, vec4_idx);
        } else if k < SECOND_KERNEL {
            sh_depthwise[row * SECOND_KERNEL + k][vec4_idx] = depthwise_conv(own.span, own.row + k, channels);
        }
    }
    @if(!SPLIT) {
        weights = grouped_conv_weights(min(first_source, HEAD_VEC4S - 1), channels);
    }
    var epilogue: Epilogue;
    if slice < TILE {
        epilogue = load_epilogue(span_row(first + slice), head, vec4_idx);
    }
    workgroupBarrier();

    // Each slice of threads takes a part of the grouped convolution's input channels.
    var products: array<vec4<f32>, TILE>;
    for (var source = first_source; source < HEAD_VEC4S; source += PARTS * SLICES) {
        @unroll for (var k = 0u; k < SECOND_KERNEL; k++) {
            @unroll for (var row = 0u; row < TILE; row++) {
                products[row] += weights[k] * sh_depthwise[row * SECOND_KERNEL + k][source];
            }
        }
        if PARTS * SLICES < HEAD_VEC4S {
            weights = grouped_conv_weights(min(source + PARTS * SLICES, HEAD_VEC4S - 1), channels);
        }
    }
    @if(SPLIT) {
        if !add_parts(first * (HEADS + KV_HEADS) + head, part, thread, products[0]) {
            return;
        }
    }
    @else {
        @unroll for (var row = 0u; row < TILE; row++) {
            add_slices(row, thread, products[row]);
        }
    }

    for (var first_row = 0u; first_row < rows; first_row += SLICES) {
        let row = first_row + slice;
        var result = vec4(0.0);
        if row < rows {
            if first_row > 0 {
                epilogue = load_epilogue(span_row(first + row), head, vec4_idx);
            }
            result = norm_and_rope(row, vec4_idx, epilogue);
        }
        let encoded = encode_in_block(thread, vec4_idx, result);
        if row < rows && head < HEADS {
            queries[(first + row) * QUERY_VEC4S + channels] = result;
        } else if row < rows {
            store_key(epilogue.key_offset, vec4_idx, encoded);
        }
    }
}
