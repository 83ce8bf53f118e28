//! Gets values to the kernels and back.

use std::cell::Cell;

use pollster::block_on;

use crate::gpu::{Buffer, Caps, Plan};
use crate::kernels::{
    BLOCK, Bucket, DynamicDims, ExpertCounts, Format, Heads, KvCache, KvFormat, MAX_ROWS, Matrix, PAGE_TOKENS,
    PlanConfig, Precision, Rope, Routing, Row, Segment, Span, Step, Tensor, Workspace,
};
use crate::testing::{Random, gpu, relative_error};
use crate::weights::{dequantise, quantise};

pub const FORMATS: [Format; 8] = [
    Format::F32,
    Format::F16,
    Format::Bf16,
    Format::Q8,
    Format::Q4,
    Format::Fp8,
    Format::BlockFp8 { block_columns: 48 },
    Format::Nvfp4,
];

// The limits on a row's relative error follow the narrowest type that its values pass through.

/// Sums have a few thousand terms, each rounded by 6e-8.
pub const F32_LIMIT: f64 = 1e-5;
/// Two factors are rounded by up to 5e-4 each, and a gate doubles that.
pub const F16_LIMIT: f64 = 2e-3;
/// A sum that is kept in f16 for 16 terms is rounded 17 times more, by amounts that grow with it. The variance is then
/// 11.5 times that of one rounding, where two rounded factors give 2, so the error is 2.4 times as large.
pub const F16_SUMS_LIMIT: f64 = 2.4 * F16_LIMIT;
/// Steps of 1/127 of a block's peak are 0.4% of uniform values and 0.6% of normalised ones; a gate can triple that.
pub const INT8_LIMIT: f64 = 2e-2;

pub fn matmul_limit(caps: Caps, format: Format, precision: Precision) -> f64 {
    match precision {
        Precision::Fast if caps.packed_dot && format.has_integer_codes() => INT8_LIMIT,
        Precision::Fast if caps.cooperative.is_some() => F16_LIMIT,
        Precision::Fast if caps.packed_f16 && format.has_integer_codes() => F16_SUMS_LIMIT,
        _ => F32_LIMIT,
    }
}

/// Returns the limit for values that have been through the KV cache.
pub fn cache_limit(format: KvFormat) -> f64 {
    match format {
        KvFormat::F32 => F32_LIMIT,
        KvFormat::F16 => F16_LIMIT,
        // No gate follows the cache.
        KvFormat::Q8 => INT8_LIMIT / 2.0,
    }
}

/// Returns the settings for a cache in `kv_format`: in exact precision for f32, and else in fast precision.
pub fn cache_config(caps: Caps, kv_format: KvFormat, bucket: Bucket) -> PlanConfig {
    let precision = if kv_format == KvFormat::F32 { Precision::Exact } else { Precision::Fast };
    PlanConfig { kv_format, ..PlanConfig::new(caps, precision, bucket) }
}

#[track_caller]
pub fn assert_close(found: &[Vec<f32>], expected: &[Vec<f64>], limit: f64, case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (row, (found, expected)) in found.iter().zip(expected).enumerate() {
        let error = relative_error(found, expected, 0.0);
        assert!(error <= limit, "{case}: row {row} is off by {error:.2e}, over {limit:e}");
    }
}

thread_local! {
    static LEAST_GRID_FOLDS: Cell<u32> = const { Cell::new(1) };
}

pub fn new_workspace(pages: usize) -> Workspace {
    let mut workspace = Workspace::new(gpu(), pages).unwrap();
    workspace.least_grid_folds = LEAST_GRID_FOLDS.get();
    workspace
}

/// Runs `check` with every foldable grid folded, as if its shapes were too large for one axis.
pub fn with_folded_grids(check: impl FnOnce()) {
    LEAST_GRID_FOLDS.set(4);
    check();
    LEAST_GRID_FOLDS.set(1);
}

pub fn tensor(label: &'static str, width: u32) -> Tensor {
    Tensor::new(gpu(), label, MAX_ROWS, width).unwrap()
}

pub fn tensor_per_expert(label: &'static str, width: u32, routing: &Routing) -> Tensor {
    let tensor = Tensor::new(gpu(), label, MAX_ROWS * routing.top_k as usize, width).unwrap();
    Tensor { rows_per_token: routing.top_k, ..tensor }
}

pub fn run(plan: &Plan<DynamicDims>, extent: DynamicDims) {
    let mut commands = gpu().commands();
    commands.run(plan, &extent);
    commands.submit();
}

pub fn write_rows(tensor: &Tensor, rows: &[Vec<f32>]) {
    gpu().write(&tensor.buffer, 0, &rows.iter().flat_map(|row| padded(row)).collect::<Vec<_>>());
}

/// Reads a tensor's rows, and checks that the padding is still zero, which the next kernel relies on.
#[track_caller]
pub fn read_rows(tensor: &Tensor, rows: usize) -> Vec<Vec<f32>> {
    let (width, stride) = (tensor.width as usize, tensor.stride() as usize);
    let values: Vec<f32> = block_on(gpu().read(&tensor.buffer, rows * stride)).unwrap();
    let padding_is_zero = values.chunks(stride).flat_map(|row| &row[width..]).all(|value| *value == 0.0);
    assert!(padding_is_zero, "the padding of `{}` was written", tensor.label);
    values.chunks(stride).map(|row| row[..width].to_vec()).collect()
}

pub fn vector(values: &[f32]) -> Buffer {
    gpu().buffer_with("a vector", &padded(values)).unwrap()
}

fn padded(values: &[f32]) -> Vec<f32> {
    let mut padded = values.to_vec();
    padded.resize(values.len().next_multiple_of(BLOCK as usize), 0.0);
    padded
}

/// Returns a matrix and the rows that it stands for. With `shard_rows`, a binding holds only so many of them.
pub fn random_matrix(
    random: &mut Random,
    format: Format,
    [rows, columns]: [u32; 2],
    shard_rows: Option<u32>,
) -> (Matrix, Vec<Vec<f32>>) {
    random_experts(random, format, [1, rows, columns], shard_rows)
}

/// Returns a stack of matrices and the rows that it stands for, counted through all of them.
pub fn random_experts(
    random: &mut Random,
    format: Format,
    shape: [u32; 3],
    shard_rows: Option<u32>,
) -> (Matrix, Vec<Vec<f32>>) {
    random_biased_experts(random, format, shape, shard_rows, None)
}

/// Does the same for a stack that has these `[experts, rows]` biases, if there are any.
pub fn random_biased_experts(
    random: &mut Random,
    format: Format,
    [experts, rows, columns]: [u32; 3],
    shard_rows: Option<u32>,
    biases: Option<&[f32]>,
) -> (Matrix, Vec<Vec<f32>>) {
    let caps = gpu().caps();
    let of_rows = |rows: u64| {
        (rows * format.code_bytes(columns))
            .max(rows * format.group_scale_bytes(columns) + size_of_val(format.grid()) as u64)
    };
    let binding_bytes = shard_rows.map_or(caps.binding_bytes, |rows| of_rows(rows.into()));
    let device = gpu().with_caps(Caps { binding_bytes, ..caps });
    let counts = ExpertCounts { total: experts, resident: experts, have_biases: biases.is_some() };
    let segments = [Segment::whole(format, experts, rows)];
    let matrix = Matrix::allocate_segments(&device, "a matrix", &segments, counts, rows, columns).unwrap();
    if let Some(biases) = biases {
        matrix.write_expert_biases(gpu(), biases);
    }
    assert_eq!(matrix.shards.len() > 1, shard_rows.is_some());
    let values = random.values((experts * rows * columns) as usize, 3.0 / (columns as f32).sqrt());
    let packed = quantise(format, columns, &values);
    matrix.write_rows(gpu(), 0, &packed);
    (matrix, dequantise(format, columns, &packed).chunks(columns as usize).map(<[f32]>::to_vec).collect())
}

/// Adds the rows of one more sequence, whose sequence slot is its place in the step.
pub fn add_span(step: &mut Step, position: u32, tokens: &[u32], pages: &[u32]) {
    let [first_row, span, block_table] =
        [step.rows.len(), step.spans.len(), step.block_tables.len()].map(|count| count as u32);
    let rows = tokens.len() as u32;
    step.spans.push(Span {
        first_row,
        rows,
        position,
        block_table,
        sequence_slot: span,
        state_out: 1,
        ..bytemuck::Zeroable::zeroed()
    });
    step.rows.extend(tokens.iter().zip(position..).map(|(&token, position)| Row {
        token,
        position,
        span,
        block_table,
    }));
    step.block_tables.extend(pages);
}

/// Returns a pool for one head that starts as NaN in any format, as if an earlier sequence had left that behind.
pub fn stale_pool(head_size: u32, pages: usize, format: KvFormat) -> Buffer {
    let words = vec![u32::MAX; pages * PAGE_TOKENS * format.head_bytes(head_size) as usize / 4];
    gpu().buffer_with("a pool", &words).unwrap()
}

/// A pool for the keys, and one for the values.
pub struct StalePools(pub [Buffer; 2]);

impl StalePools {
    pub fn new(heads: Heads, pages: usize, format: KvFormat) -> Self {
        Self([(); 2].map(|()| stale_pool(heads.size, heads.kv as usize * pages, format)))
    }

    pub fn cache(&self) -> KvCache<'_> {
        KvCache { keys: &self.0[0], values: &self.0[1] }
    }
}

pub fn dot(one: &[f32], other: &[f64]) -> f64 {
    one.iter().zip(other).map(|(one, other)| f64::from(*one) * other).sum()
}

pub fn plus(values: &[f64], bias: &[f32]) -> Vec<f64> {
    values.iter().zip(bias).map(|(value, bias)| value + f64::from(*bias)).collect()
}

/// Returns the indices of the `count` highest scores. Ties, as of the two zeros, go to the lower number.
pub fn best(scores: &[f64], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|one, other| scores[*other].partial_cmp(&scores[*one]).unwrap());
    order[..count].to_vec()
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let highest = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score - highest).exp()).sum();
    scores.iter().map(|score| (score - highest).exp() / total).collect()
}

/// `Σ softmax(score) · value`
pub fn attention(scored_values: impl Iterator<Item = (f64, Vec<f64>)>) -> Vec<f64> {
    let (scores, values): (Vec<_>, Vec<_>) = scored_values.unzip();
    let weights = softmax(&scores);
    let mixed = |channel: usize| values.iter().zip(&weights).map(|(value, weight)| value[channel] * weight).sum();
    (0..values[0].len()).map(mixed).collect()
}

/// Returns a RoPE whose factors are far enough from 1 to show when they are left out.
pub fn rope(channels: u32) -> Rope {
    let frequencies = (0..channels / 2).map(|pair| 1e3f64.powf(-2.0 * f64::from(pair) / f64::from(channels)));
    Rope { frequencies: frequencies.collect(), attention_factor: 1.2, softmax_factor: 1.4 }
}

/// Rotates the first channels of a head, in interleaved pairs or else in pairs of one from each half of them.
pub fn apply_rope(head: &[f64], position: u32, rope: &Rope, interleaved: bool) -> Vec<f64> {
    let mut rotated = head.to_vec();
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let [first, second] =
            if interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + rope.frequencies.len()] };
        let (sin, cos) = (f64::from(position) * frequency).sin_cos();
        rotated[first] = f64::from(rope.attention_factor) * (head[first] * cos - head[second] * sin);
        rotated[second] = f64::from(rope.attention_factor) * (head[second] * cos + head[first] * sin);
    }
    rotated
}

pub fn rms_norm(values: &[f64], gain: &[f32], epsilon: f32) -> Vec<f64> {
    let mean_square = values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64;
    let size = (mean_square + f64::from(epsilon)).sqrt();
    values.iter().zip(gain).map(|(value, gain)| value * f64::from(*gain) / size).collect()
}

pub fn sigmoid(value: f64) -> f64 {
    1.0 / (1.0 + (-value).exp())
}

pub fn silu(value: f64) -> f64 {
    value * sigmoid(value)
}

/// GELU with erf, by a series whose terms are all positive.
pub fn exact_gelu(value: f64) -> f64 {
    let x = value / std::f64::consts::SQRT_2;
    let terms = (1..400).scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1))));
    value * (1.0 + std::f64::consts::FRAC_2_SQRT_PI * (-x * x).exp() * terms.sum::<f64>()) / 2.0
}

pub fn gelu(value: f64) -> f64 {
    let argument = (2.0 / std::f64::consts::PI).sqrt() * (value + 0.044715 * value.powi(3));
    value * (1.0 + argument.tanh()) / 2.0
}
