//! Tries each optional feature on small inputs with known results, before a model's answers depend on it.

use std::borrow::Cow;

use super::{
    Bucket, Causality, DynamicDims, Epilogue, Format, GROUP, Heads, KvCache, MAX_ROWS, MatmulInput, Matrix, PackedRows,
    PlanConfig, Precision, QkTransform, Recorder, Row, Span, Step, Tensor, Workspace, flash_attention, matmul,
    rope_and_cache,
};
use crate::gpu::{Caps, Gpu};
use crate::{Error, Result};

/// The matrix is large enough for every subgroup of a cooperative tile to have a part.
const ROWS: usize = 128;
const COLUMNS: usize = 1024;
const LABEL: &str = "the self-check";

/// Returns the device's capabilities, without those that give wrong numbers or do not compile.
pub async fn working_caps(gpu: &Gpu, precision: Precision) -> Result<Caps> {
    gpu.check()?;
    let (mut caps, plain) = (gpu.caps(), gpu.caps().plain());
    let passed = |name: &str, outcome: Result<()>| {
        let Err(fault) = outcome else { return true };
        log::warn!("not using {name}, which failed a self-check: {fault}");
        gpu.clear_fault();
        false
    };
    if caps.subgroups {
        caps.subgroups = passed("subgroups", check_matmul(gpu, Caps { subgroups: true, ..plain }, 1).await);
    }
    if caps.packed_dot && precision == Precision::Fast {
        caps.packed_dot = passed("int8 dot products", check_matmul(gpu, Caps { packed_dot: true, ..plain }, 2).await);
    }
    if caps.cooperative.is_some() && precision == Precision::Fast {
        let trial = Caps { cooperative: caps.cooperative, ..plain };
        let outcome = check_matmul(gpu, trial, ROWS).await.and(check_attention(gpu, trial).await);
        if !passed("cooperative matrices", outcome) {
            caps.cooperative = None;
        }
    }
    // Without cooperative matrices, prefill runs on int8 too.
    if caps.packed_dot && caps.cooperative.is_none() && precision == Precision::Fast {
        caps.packed_dot =
            passed("int8 dot products", check_matmul(gpu, Caps { packed_dot: true, ..plain }, ROWS).await);
    }
    // Nothing plainer could take this kernel's place. Some drivers report success for work that they did not do.
    check_matmul(gpu, plain, 1).await.map_err(|fault| {
        Error::Device(format!("{} cannot be used, since it failed a self-check: {fault}", gpu.summary().name))
    })?;
    Ok(caps)
}

/// Returns values from about `-period / 2` to `period / 2`, in no order that a wrong index would keep.
fn wave(index: usize, period: usize) -> f32 {
    ((index % period).pow(2) % period) as f32 - (period / 2) as f32
}

fn expect_near(found: f32, expected: f32, tolerance: f32) -> Result<()> {
    if (found - expected).abs() <= tolerance {
        Ok(())
    } else {
        Err(Error::Device(format!("a sum came out as {found}, not {expected}")))
    }
}

async fn check_attention(gpu: &Gpu, caps: Caps) -> Result<()> {
    const TOKENS: usize = 32;
    const SIZE: usize = 32;
    let heads = Heads { query: 2, kv: 1, size: SIZE as u32, window: None };
    // Each token has two queries, a key and a value.
    let values: Vec<f32> = (0..TOKENS * 4 * SIZE).map(|index| wave(index, 251) / 128.0).collect();
    let head = |token: usize, head: usize| &values[(4 * token + head) * SIZE..][..SIZE];
    let step = Step {
        rows: (0..TOKENS as u32).map(|position| Row { token: 0, position, span: 0, block_table: 0 }).collect(),
        spans: vec![Span { rows: TOKENS as u32, ..bytemuck::Zeroable::zeroed() }],
        block_tables: vec![0],
        ..Step::default()
    };
    let mut workspace = Workspace::new(gpu, 1)?;
    workspace.write_step(&step);
    let pool = || gpu.buffer(LABEL, (2 * TOKENS * SIZE) as u64);
    let cache = KvCache { keys: &pool()?, values: &pool()? };
    let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::Large));
    let qkv = Tensor::new(gpu, LABEL, MAX_ROWS, 4 * heads.size)?;
    gpu.write(&qkv.buffer, 0, &values);
    let queries = rope_and_cache(&mut recorder, &qkv, None, heads, QkTransform::default(), cache)?;
    let output = flash_attention(&mut recorder, &queries, heads, cache, Causality::Causal)?.tensor;
    let mut commands = gpu.commands();
    commands.run(&recorder.compile()?, &step.extent());
    commands.submit();

    let found: Vec<f32> = gpu.read(&output.buffer, TOKENS * 2 * SIZE).await?;
    for (query, found) in found.chunks(SIZE).enumerate() {
        let score = |key| head(query / 2, query % 2).iter().zip(head(key, 2)).map(|(a, b)| a * b).sum::<f32>();
        let weights: Vec<f32> = (0..=query / 2).map(|key| (score(key) / (SIZE as f32).sqrt()).exp()).collect();
        for (channel, found) in found.iter().enumerate() {
            let mixed: f32 = weights.iter().enumerate().map(|(key, weight)| weight * head(key, 3)[channel]).sum();
            expect_near(*found, mixed / weights.iter().sum::<f32>(), 0.01)?;
        }
    }
    Ok(())
}

async fn check_matmul(gpu: &Gpu, caps: Caps, tokens: usize) -> Result<()> {
    let codes: Vec<i8> = (0..ROWS * COLUMNS).map(|index| wave(index, 251) as i8).collect();
    // Each block reaches 127, so that every encoding holds these exactly.
    let inputs: Vec<f32> =
        (0..tokens * COLUMNS).map(|index| if index % 32 == 0 { 127.0 } else { wave(index, 241) }).collect();

    let matrix = Matrix::allocate(gpu, LABEL, Format::Q8, ROWS as u32, COLUMNS as u32)?;
    let scale_of_one = 0x70;
    let packed = PackedRows {
        codes: Cow::Borrowed(bytemuck::cast_slice(&codes)),
        group_scales: vec![scale_of_one; codes.len() / GROUP as usize],
        row_scales: vec![1.0; ROWS],
    };
    matrix.write_rows(gpu, 0, &packed);
    let mut workspace = Workspace::new(gpu, 1)?;
    workspace.write_step(&Step { outputs: (0..tokens as u32).collect(), ..Default::default() });
    let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(tokens as u32)));
    let input = Tensor::new(gpu, LABEL, MAX_ROWS, COLUMNS as u32)?;
    let output = Tensor::new(gpu, LABEL, MAX_ROWS, ROWS as u32)?;
    gpu.write(&input.buffer, 0, &inputs);
    matmul(&mut recorder, &matrix, &mut MatmulInput::plain(&input).at_outputs(), Epilogue::Store, &output)?;
    let mut commands = gpu.commands();
    commands.run(&recorder.compile()?, &DynamicDims::of_rows(tokens));
    commands.submit();

    let stride = output.stride() as usize;
    let found: Vec<f32> = gpu.read(&output.buffer, tokens * stride).await?;
    for (input, found) in inputs.chunks(COLUMNS).zip(found.chunks(stride)) {
        for (row, found) in codes.chunks(COLUMNS).zip(found) {
            let expected: f32 = row.iter().zip(input).map(|(code, input)| f32::from(*code) * input).sum();
            // Sums are about 200,000, and one term is about 4,000.
            expect_near(*found, expected, 500.0)?;
        }
    }
    Ok(())
}
