// Small numeric helpers.

// This finite value stands for minus infinity, which WGSL does not promise to have.
const NEG_INF = -1e30f;

fn max_of(values: vec4<f32>) -> f32 {
    return max(max(values.x, values.y), max(values.z, values.w));
}

fn sum_of(values: vec4<f32>) -> f32 {
    return (values.x + values.y) + (values.z + values.w);
}

// Returns `sum + dot(one, other)`, in four instructions and not five.
fn add_dot(sum: f32, one: vec4<f32>, other: vec4<f32>) -> f32 {
    return sum + one.x * other.x + one.y * other.y + one.z * other.z + one.w * other.w;
}

// Computes log(1 + e) as 2·atanh(e / (2 + e)), by its series, because `log` has no digits left where `e` is small.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let z = e / (2.0 + e);
    let zz = z * z;
    let series = 1.0 + zz * (1.0 / 3 + zz * (0.2 + zz * (1.0 / 7 + zz * (1.0 / 9 + zz * (1.0 / 11 + zz / 13)))));
    return max(x, 0.0) + 2.0 * z * series;
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// GELU in its tanh form, written with `(1 + tanh(z)) / 2 = sigmoid(2z)`.
fn gelu(x: f32) -> f32 {
    return x * sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x));
}

// The exact GELU, with erf from Abramowitz and Stegun, formula 7.1.26, which is accurate to 1.5e-7.
fn exact_gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return x * select(tail, 1.0 - tail, x > 0.0);
}

// Packs four values as f16 into two words, which needs no f16 feature. Values out of range saturate.
fn pack_f16(values: vec4<f32>) -> vec2<u32> {
    let bounded = clamp(values, vec4(-65504.0), vec4(65504.0));
    return vec2(pack2x16float(bounded.xy), pack2x16float(bounded.zw));
}

fn unpack_f16(halves: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y));
}
