// What the Gated DeltaNet kernels share: the layout of the input projection, of the table and of the state, and the
// gates α and β.
//
// The recurrence of one value head is S ← α·S + k·dᵀ with d = β·(v − α·Sᵀk), and its output is o = Sᵀq of the new S.
// The key has length 1, and the query 1 / sqrt(KEY_SIZE). A row of the input has the gate z, then q, k, v, b and a.

import constants::{CHANNELS, CONV_KERNEL, FIRST_CHANNEL, INPUT_STRIDE, KEY_HEADS, KEY_SIZE, VALUE_HEADS, VALUE_SIZE};
import package::lib::causal_conv::{input, table};
import package::lib::math::{sigmoid, softplus};
import package::lib::step::MAX_ROWS;

// [state slots, VALUE_HEADS, KEY_SIZE, VALUE_VEC4S]
@group(0) @binding(4) var<storage, read_write> delta_state: array<vec4<f32>>;

const KEY_VEC4S = KEY_SIZE / 4;
const VALUE_VEC4S = VALUE_SIZE / 4;

// The offsets in `table`, as the host lays it out. After the convolution's weights comes the norm's weight, which all
// heads share. dt_bias and exp(A_log) each have one value for each value head.
const NORM_OFFSET = CONV_KERNEL * CHANNELS;
const DT_BIAS_OFFSET = NORM_OFFSET + VALUE_SIZE;
const RATE_OFFSET = DT_BIAS_OFFSET + VALUE_HEADS;

// The chunked form takes this many tokens at a time.
const CHUNK = 32u;
const CHUNK_VEC4S = CHUNK / 4;

// `delta_chunk_solve` leaves these vec4s for each token and value head: a row of each of its two matrices, and then the
// token's factors.
const UPDATE_ROW = 0u;
const OUTPUT_ROW = CHUNK_VEC4S;
const FACTORS = 2 * CHUNK_VEC4S;

fn solved_index(head: u32, step_row: u32) -> u32 {
    return (head * MAX_ROWS + step_row) * (FACTORS + 1);
}

fn key_head_of(head: u32) -> u32 {
    @if(TILED_HEADS) return head % KEY_HEADS;
    @else return head / (VALUE_HEADS / KEY_HEADS);
}

// Returns whether a value head is the first of those that share a key head.
fn is_first_of_key_head(head: u32) -> bool {
    @if(TILED_HEADS) return head < KEY_HEADS;
    @else return head % (VALUE_HEADS / KEY_HEADS) == 0;
}

// These three return where a value head's query, key and value start among the convolution's channels.
fn query_channel(head: u32) -> u32 {
    return key_head_of(head) * KEY_SIZE;
}

fn key_channel(head: u32) -> u32 {
    return (KEY_HEADS + key_head_of(head)) * KEY_SIZE;
}

fn value_channel(head: u32) -> u32 {
    return 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE;
}

fn state_index(slot: u32, head: u32, key: u32, value_vec4: u32) -> u32 {
    return ((slot * VALUE_HEADS + head) * KEY_SIZE + key) * VALUE_VEC4S + value_vec4;
}

// These two return the factor that normalises a key or a query, from the sum of its squares. The kernels apply it to
// their products, so that no pass has to normalise first.
fn key_scale(squares: f32) -> f32 {
    return inverseSqrt(squares + 1e-6);
}

fn query_scale(squares: f32) -> f32 {
    return key_scale(squares) * inverseSqrt(f32(KEY_SIZE));
}

struct Gates {
    decay: f32, // α
    beta: f32,
}

fn load_gates(step_row: u32, head: u32) -> Gates {
    let b = step_row * INPUT_STRIDE + FIRST_CHANNEL + CHANNELS + head;
    let dt = softplus(input[b + VALUE_HEADS] + table[DT_BIAS_OFFSET + head]);
    return Gates(exp(-dt * table[RATE_OFFSET + head]), sigmoid(input[b]));
}
