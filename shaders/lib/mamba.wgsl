// What the Mamba-2 kernels share: the layout of the input projection, of the table and of the state, and the time step Δ.
//
// The recurrence of one head is S ← exp(Δ·A)·S + Δ·x·Bᵀ, with the output y = S·C + D·x. A row of the input has the gate
// z, then x, B, C and dt.

import constants::{CHANNELS, CONV_KERNEL, GROUPS, HEADS, HEAD_SIZE, INPUT_STRIDE, STATE_SIZE};
import package::lib::causal_conv::{input, table};
import package::lib::math::softplus;
import package::lib::step::Span;

@group(0) @binding(4) var<storage, read_write> ssm_state: array<f32>; // [state slots, HEADS, HEAD_SIZE, STATE_SIZE]

// The channels of the convolution are x, then B, then C.
const INNER = HEADS * HEAD_SIZE;
// The chunked scan takes this many tokens at a time.
const CHUNK = 32u;

// The offsets in `table`, as the host lays it out. After the convolution's weights and bias, dt_bias, −A = exp(A_log)
// and D each have one value for each head.
const DT_BIAS_OFFSET = (CONV_KERNEL + 1) * CHANNELS;
const NEG_A_OFFSET = DT_BIAS_OFFSET + HEADS;
const D_OFFSET = NEG_A_OFFSET + HEADS;

fn group_of(head: u32) -> u32 {
    return head / (HEADS / GROUPS);
}

fn b_offset(group: u32) -> u32 {
    return INNER + group * STATE_SIZE;
}

fn c_offset(group: u32) -> u32 {
    return INNER + (GROUPS + group) * STATE_SIZE;
}

// Returns the index of S[p, n] in the SSM state. `p` is clamped to the head's last channel.
fn state_index(slot: u32, head: u32, p: u32, n: u32) -> u32 {
    return ((slot * HEADS + head) * HEAD_SIZE + min(p, HEAD_SIZE - 1)) * STATE_SIZE + n;
}

fn initial_state(span: Span, head: u32, p: u32, n: u32) -> f32 {
    return select(ssm_state[state_index(span.state_in, head, p, n)], 0.0, span.position == 0);
}

struct TimeStep {
    dt: f32, // Δ
    decay: f32, // exp(Δ·A)
}

fn load_time_step(step_row: u32, head: u32) -> TimeStep {
    let dt = softplus(input[step_row * INPUT_STRIDE + INNER + CHANNELS + head] + table[DT_BIAS_OFFSET + head]);
    return TimeStep(dt, exp(-dt * table[NEG_A_OFFSET + head]));
}
