//! Checks the matmuls of one weight format.
//!
//! The matrix is seeded noise. The embedding kernel decodes it, which a known checksum vouches for, and each matmul
//! must then agree with the host's sums over those weights.

use super::{LABEL, run};
use crate::gpu::{Allocator, Caps, Gpu, Variant};
use crate::kernels::{
    Bucket, DynamicDims, EmbeddedToken, Epilogue, Format, Grouped, MAX_ROWS, MatmulInput, Matrix, Offsets, PlanConfig,
    Precision, Recorder, Sampler, SamplerRows, Step, Tensor, Workspace, embedding, matmul,
};
use crate::{Error, Result};

/// Every weight format, with its name and the [`checksum`] of its matrix. A failed check gives a new format's.
pub const CHECKED_FORMATS: &[(&str, Format, f32)] = &[
    ("f32", Format::F32, 13.519),
    ("f16", Format::F16, -8.381),
    ("bf16", Format::Bf16, -9.605),
    ("q8", Format::Q8, -4.134),
    ("q4", Format::Q4, 6.049),
    ("5-bit q4", Format::Grouped(Grouped { group: 16, offsets: Offsets::None, ..Grouped::Q5_K }), -6.136),
    ("FP8", Format::Fp8, -3.636),
    ("block FP8", Format::BlockFp8 { block_columns: 128 }, -3.636),
    ("NVFP4", Format::Nvfp4, 0.113),
    ("Q8_0", Format::Grouped(Grouped::Q8_0), 8.223),
    ("Q6_K", Format::Grouped(Grouped::Q6_K), -5.349),
    ("Q5_K", Format::Grouped(Grouped::Q5_K), -17.023),
    ("Q5_1", Format::Grouped(Grouped::Q5_1), -6.342),
    ("Q5_0", Format::Grouped(Grouped::Q5_0), -1.181),
    ("Q4_K", Format::Grouped(Grouped::Q4_K), -7.806),
    ("Q4_0", Format::Grouped(Grouped::Q4_0), -12.178),
    ("Q3_K", Format::Grouped(Grouped::Q3_K), 13.358),
    ("IQ4_XS", Format::Grouped(Grouped::IQ4_XS), 0.099),
    ("IQ4_NL", Format::Grouped(Grouped::IQ4_NL), -5.772),
    ("IQ3_S", Format::Grouped(Grouped::IQ3_S), -4.919),
    ("MXFP4", Format::Grouped(Grouped::MXFP4), 4.048),
    ("zero-point INT4", Format::Grouped(Grouped { group: 128, offsets: Offsets::ZeroPoint, ..Grouped::Q4_0 }), 8.051),
];

/// The matrix is large enough for every subgroup of a cooperative tile to have a part, and for a batched GEMV.
const ROWS: usize = 128;
const COLUMNS: usize = 1024;
/// A step has at most so many tokens, which is more than a tile and no whole number of them.
const MAX_TOKENS: usize = 70;

/// Returns values between -1 and 1, in no order that a wrong index would keep.
fn scrambled(count: usize) -> impl Iterator<Item = f32> {
    (1..=count as u32)
        .map(|index| (index.wrapping_mul(index).wrapping_mul(0x9e37_79b9) >> 8) as f32 / 8_388_608.0 - 1.0)
}

fn dot(one: impl IntoIterator<Item = f32>, other: &[f32]) -> f32 {
    one.into_iter().zip(other).map(|(one, other)| f64::from(one) * f64::from(*other)).sum::<f64>() as f32
}

/// A weighted sum of all weights. It is about 8 in size, and one weight is about 0.03.
fn checksum(weights: &[f32]) -> f32 {
    dot(scrambled(weights.len()), weights)
}

/// Multiplies a matrix in `format` in each of `buckets`.
pub async fn check_format(
    gpu: &Gpu,
    caps: Caps,
    precision: Precision,
    format: Format,
    buckets: &[Bucket],
) -> Result<()> {
    let matrix = Matrix::allocate(gpu, LABEL, format, ROWS as u32, COLUMNS as u32)?;
    matrix.randomise(gpu, 1)?;
    let weights = decode(gpu, PlanConfig::new(caps, precision, Bucket::Large), &matrix).await?;
    let found = checksum(&weights);
    let known = CHECKED_FORMATS.iter().find(|(_, listed, _)| *listed == format).map(|(_, _, checksum)| *checksum);
    let is_right = known.map_or(found.is_normal(), |known| (found - known).abs() < 0.01);
    if !is_right {
        return Err(Error::Device(format!("decoded weights have the wrong checksum, {found:.3}")));
    }

    let most_tokens = buckets.iter().map(|bucket| bucket.capacity() as usize).max().unwrap_or(0).min(MAX_TOKENS);
    let inputs: Vec<f32> = scrambled(most_tokens * COLUMNS).collect();
    let products =
        |input: &[f32]| weights.chunks(COLUMNS).map(|row| dot(row.iter().copied(), input)).collect::<Vec<_>>();
    let expected: Vec<f32> = inputs.chunks(COLUMNS).flat_map(products).collect();
    let typical = (dot(expected.iter().copied(), &expected) / expected.len() as f32).sqrt();
    // Rounding the inputs to int8 moves a sum by about 0.4% of the typical one, and a lost block by 18%.
    let tolerance = typical * if precision == Precision::Exact { 0.001 } else { 0.04 };
    for bucket in buckets {
        let tokens = most_tokens.min(bucket.capacity() as usize);
        let config = PlanConfig::new(caps, precision, *bucket);
        let found = multiply(gpu, config, &matrix, &inputs[..tokens * COLUMNS]).await?;
        let is_wrong = |(found, expected): &(&f32, &f32)| found.is_nan() || (*found - *expected).abs() > tolerance;
        if let Some((found, expected)) = found.iter().zip(&expected).find(is_wrong) {
            let rows = bucket.capacity();
            return Err(Error::Device(format!("the matmul for batches of {rows} gave {found:.3}, not {expected:.3}")));
        }
    }
    Ok(())
}

/// Returns the variants that [`check_format`] needs, so that those of many formats can be compiled in parallel.
pub fn format_variants(caps: Caps, precision: Precision, format: Format, buckets: &[Bucket]) -> Result<Vec<Variant>> {
    let allocator = &Allocator::counting(caps);
    let matrix = Matrix::allocate_experts(allocator, LABEL, format, 1, ROWS as u32, COLUMNS as u32)?;
    let mut workspace = Workspace::new(allocator, 1)?;
    let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, precision, Bucket::Large));
    record_decoding(&mut recorder, allocator, &matrix)?;
    let mut variants: Vec<Variant> = recorder.variants().cloned().collect();
    for bucket in buckets {
        let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, precision, *bucket));
        record_matmul(&mut recorder, allocator, &matrix)?;
        variants.extend(recorder.variants().cloned());
    }
    Ok(variants)
}

/// Returns the output.
fn record_decoding(recorder: &mut Recorder, allocator: &Allocator, matrix: &Matrix) -> Result<Tensor> {
    let output = Tensor::new(allocator, LABEL, MAX_ROWS, COLUMNS as u32)?;
    let sampler = Sampler::with_rows(allocator, 1, SamplerRows { scores: 1, tables: 1 }, ROWS as u32)?;
    embedding(recorder, matrix, EmbeddedToken::Own, &sampler, &output)?;
    Ok(output)
}

/// Returns the input and the output.
fn record_matmul(recorder: &mut Recorder, allocator: &Allocator, matrix: &Matrix) -> Result<[Tensor; 2]> {
    let input = Tensor::new(allocator, LABEL, MAX_ROWS, COLUMNS as u32)?;
    let output = Tensor::new(allocator, LABEL, MAX_ROWS, ROWS as u32)?;
    matmul(recorder, matrix, &mut MatmulInput::plain(&input).at_outputs(), Epilogue::Store, &output)?;
    Ok([input, output])
}

/// Returns `[ROWS, COLUMNS]` weights.
async fn decode(gpu: &Gpu, config: PlanConfig, matrix: &Matrix) -> Result<Vec<f32>> {
    let mut step = Step::default();
    step.add_span(0, 0, 0, 0..ROWS as u32);
    let mut workspace = Workspace::new(gpu, 1)?;
    workspace.write_step(&step);
    let mut recorder = Recorder::new(&mut workspace, config);
    let output = record_decoding(&mut recorder, &gpu.into(), matrix)?;
    run(gpu, recorder, step.extent()).await?;
    gpu.read(&output.buffer, ROWS * COLUMNS).await
}

/// Returns `[tokens, ROWS]` products.
async fn multiply(gpu: &Gpu, config: PlanConfig, matrix: &Matrix, inputs: &[f32]) -> Result<Vec<f32>> {
    let tokens = inputs.len() / COLUMNS;
    let mut workspace = Workspace::new(gpu, 1)?;
    workspace.write_step(&Step { outputs: (0..tokens as u32).collect(), ..Default::default() });
    let mut recorder = Recorder::new(&mut workspace, config);
    let [input, output] = record_matmul(&mut recorder, &gpu.into(), matrix)?;
    gpu.write(&input.buffer, 0, inputs);
    run(gpu, recorder, DynamicDims::of_rows(tokens)).await?;
    gpu.read(&output.buffer, tokens * ROWS).await
}
