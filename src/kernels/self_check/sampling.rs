//! Checks the sampler on logits from which each filter keeps known tokens.

use std::collections::BTreeSet;

use bytemuck::Zeroable;

use super::{LABEL, run};
use crate::gpu::{Caps, Gpu};
use crate::kernels::{
    Bucket, DynamicDims, PlanConfig, Precision, Recorder, SampleParams, Sampler, SamplerRows, Step, Tensor, Workspace,
    sample,
};
use crate::{Error, Result};

/// The vocabulary takes more than one workgroup.
const VOCABULARY: u32 = 1101;
/// The likeliest tokens, each with its weight. Every other has 1, so most draws need their filter.
const CONTENDERS: [(u32, f32); 4] = [(700, 40.0), (1100, 39.0), (0, 38.0), (63, 37.0)];
/// With these seeds, so many draws meet each token that a filter keeps.
const DRAWS: usize = 24;

pub async fn check_sampling(gpu: &Gpu, caps: Caps) -> Result<()> {
    let plain = SampleParams { temperature: 1.0, top_p: 1.0, repetition_penalty: 1.0, ..SampleParams::zeroed() };
    // Each filter, with the number of contenders that it keeps.
    let filters = [
        ("greedy sampling", SampleParams { temperature: 0.0, ..plain }, 1),
        ("top-k", SampleParams { top_k: 3, ..plain }, 3),
        ("top-p", SampleParams { top_p: 0.05, ..plain }, 2),
        ("min-p", SampleParams { min_p: 0.94, ..plain }, 3),
    ];
    let draws = filters.iter().flat_map(|(_, params, _)| [*params; DRAWS]).zip(0..);
    let samples: Vec<_> = draws
        .map(|(params, index)| SampleParams { score_row: index, sequence_slot: index, seed: [index, 0], ..params })
        .collect();
    let count = samples.len();

    let mut values = vec![0.0; VOCABULARY as usize];
    for (token, weight) in CONTENDERS {
        values[token as usize] = weight.ln();
    }
    let logits = Tensor::new(gpu, LABEL, 1, VOCABULARY)?;
    gpu.write(&logits.buffer, 0, &values);
    let sampler = Sampler::with_rows(gpu, count, SamplerRows { scores: count, tables: 1 }, VOCABULARY)?;
    let mut workspace = Workspace::new(gpu, 1)?;
    workspace.write_step(&Step { samples, ..Step::default() });
    let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::Large));
    sample(&mut recorder, &logits, &sampler)?;
    run(gpu, recorder, DynamicDims::of_rows(count)).await?;

    let tokens: Vec<u32> = gpu.read(&sampler.sampled_tokens, count).await?;
    for ((name, _, kept), drawn) in filters.into_iter().zip(tokens.chunks(DRAWS)) {
        let expected: BTreeSet<u32> = CONTENDERS[..kept].iter().map(|(token, _)| *token).collect();
        let drawn: BTreeSet<u32> = drawn.iter().copied().collect();
        if drawn != expected {
            return Err(Error::Device(format!("{name} drew the tokens {drawn:?}, not {expected:?}")));
        }
    }
    Ok(())
}
