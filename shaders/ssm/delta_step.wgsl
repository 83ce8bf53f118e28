// Gated DeltaNet for decode spans, one token after the other: the convolution, the delta rule, the gated norm and its
// quantisation, in one dispatch. The state is read once and written once.
//
// A workgroup handles one value head of one span, and keeps its state in registers. The state's rows are cut into PARTS,
// and a thread has one vec4 of each row of its part. The output is taken from the old state, as α·Sᵀq + (k·q)·d, so
// that all sums over the parts need only one barrier.

import constants::{EPSILON, INPUT_STRIDE, KEY_SIZE, OUTPUT_STRIDE, PARTS, THREADS, VALUE_SIZE};
import package::lib::causal_conv::{ConvWindow, conv_silu, input, load_conv_window, save_conv_state, table};
import package::lib::delta_net::{
    Gates, NORM_OFFSET, VALUE_VEC4S, delta_state, is_first_of_key_head, key_channel, key_scale, load_gates,
    query_channel, query_scale, state_index, value_channel,
};
import package::lib::int8_output::store_int8;
import package::lib::math::silu;
import package::lib::prefetch::opaque_true;
import package::lib::step::batch;

@group(0) @binding(5) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_STRIDE / 4]

const PART_KEYS = KEY_SIZE / PARTS;
// The workgroup convolves ITEMS channels: the query, the key and the value.
const FIRST_VALUE = 2 * KEY_SIZE;
const ITEMS = FIRST_VALUE + VALUE_SIZE;
const CONV_ITERS = (ITEMS + THREADS - 1) / THREADS;

var<workgroup> sh_convolved: array<f32, ITEMS>;
// These three have each part's terms of Sᵀk, of Sᵀq, and of q·q, k·k and q·k.
var<workgroup> sh_recalled: array<vec4<f32>, THREADS>;
var<workgroup> sh_queried: array<vec4<f32>, THREADS>;
var<workgroup> sh_products: array<vec3<f32>, PARTS>;
var<workgroup> sh_squares: array<f32, VALUE_VEC4S>;

fn channel_of(item: u32, head: u32) -> u32 {
    let of_key_head = select(key_channel(head) - KEY_SIZE, query_channel(head), item < KEY_SIZE) + item;
    return select(value_channel(head) - FIRST_VALUE + item, of_key_head, item < FIRST_VALUE);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    @if(SORTED_SPANS) let span = batch.spans[batch.sorted_spans[id.y].span];
    @else let span = batch.spans[id.y];
    let head = id.x;
    let column = thread % VALUE_VEC4S;
    // Threads past the last part compute what it does, and store nothing.
    let first_key = min(thread / VALUE_VEC4S, PARTS - 1) * PART_KEYS;
    let has_part = thread < PARTS * VALUE_VEC4S;
    let has_output = thread < VALUE_VEC4S;

    var state: array<vec4<f32>, PART_KEYS>;
    if span.position > 0 {
        @unroll for (var key = 0u; key < PART_KEYS; key++) {
            state[key] = delta_state[state_index(span.state_in, head, first_key + key, column)];
        }
    }
    for (var row = 0u; row < span.rows; row++) {
        let step_row = span.first_row + row;
        var windows: array<ConvWindow, CONV_ITERS>;
        var gates: Gates;
        var z: vec4<f32>;
        var norm_weight: vec4<f32>;
        if opaque_true(row, arrayLength(&input)) {
            @unroll for (var iter = 0u; iter < CONV_ITERS; iter++) {
                windows[iter] = load_conv_window(span, row, channel_of(min(iter * THREADS + thread, ITEMS - 1), head));
            }
            @unroll for (var lane = 0u; lane < 4; lane++) {
                z[lane] = input[step_row * INPUT_STRIDE + head * VALUE_SIZE + 4 * column + lane];
                norm_weight[lane] = table[NORM_OFFSET + 4 * column + lane];
            }
            gates = load_gates(step_row, head);
        }
        @unroll for (var iter = 0u; iter < CONV_ITERS; iter++) {
            if iter * THREADS + thread < ITEMS {
                sh_convolved[iter * THREADS + thread] = conv_silu(windows[iter]);
            }
        }
        workgroupBarrier();

        var recalled = vec4(0.0);
        var queried = vec4(0.0);
        var products = vec3(0.0);
        @unroll for (var key = 0u; key < PART_KEYS; key++) {
            let q = sh_convolved[first_key + key];
            let k = sh_convolved[KEY_SIZE + first_key + key];
            recalled += k * state[key];
            queried += q * state[key];
            products += vec3(q, k, q) * vec3(q, k, k);
        }
        sh_recalled[thread] = recalled;
        sh_queried[thread] = queried;
        if has_part && column == 0 {
            sh_products[thread / VALUE_VEC4S] = products;
        }
        workgroupBarrier();

        recalled = vec4(0.0);
        products = vec3(0.0);
        @unroll for (var part = 0u; part < PARTS; part++) {
            recalled += sh_recalled[part * VALUE_VEC4S + column];
            products += sh_products[part];
        }
        let first = FIRST_VALUE + 4 * column;
        let v = vec4(sh_convolved[first], sh_convolved[first + 1], sh_convolved[first + 2], sh_convolved[first + 3]);
        // This is d times the key's scale, since the key that it multiplies is not normalised.
        let update = key_scale(products.y) * gates.beta * (v - gates.decay * key_scale(products.y) * recalled);
        @unroll for (var key = 0u; key < PART_KEYS; key++) {
            state[key] = gates.decay * state[key] + sh_convolved[KEY_SIZE + first_key + key] * update;
        }
        var result = vec4(0.0);
        if has_output {
            @unroll for (var part = 0u; part < PARTS; part++) {
                result += sh_queried[part * VALUE_VEC4S + column];
            }
            result = query_scale(products.x) * (gates.decay * result + products.z * update);
            sh_squares[column] = dot(result, result);
        }
        // The stores of the state can be under way while the norm is computed.
        if has_part && row == span.rows - 1 {
            @unroll for (var key = 0u; key < PART_KEYS; key++) {
                delta_state[state_index(span.state_out, head, first_key + key, column)] = state[key];
            }
        }
        workgroupBarrier();

        let offset = step_row * (OUTPUT_STRIDE / 4) + head * VALUE_VEC4S + column;
        if has_output {
            var squares = 0.0;
            @unroll for (var other = 0u; other < VALUE_VEC4S; other++) {
                squares += sh_squares[other];
            }
            let gate = vec4(silu(z.x), silu(z.y), silu(z.z), silu(z.w));
            result *= inverseSqrt(squares / f32(VALUE_SIZE) + EPSILON) * norm_weight * gate;
            output[offset] = result;
        }
        @if(INT8) store_int8(thread, offset, result, has_output);
    }

    for (var item = select(FIRST_VALUE, 0, is_first_of_key_head(head)) + thread; item < ITEMS; item += THREADS) {
        save_conv_state(span, channel_of(item, head));
    }
}
