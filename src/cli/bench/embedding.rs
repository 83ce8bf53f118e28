//! Times an embedding model or a cross-encoder: `--batch` texts of `--prompt` tokens each, up to their results on the host.

use std::time::Instant;

use super::report::ProfileTable;
use super::{BenchArgs, WARM_UP};
use crate::cli::{print, print_json, progress_bars, size};
use crate::engine::{PoolingEngine, PoolingInput};
use crate::{Checkpoint, Result};

pub async fn run(args: &BenchArgs, checkpoint: &Checkpoint) -> Result<()> {
    let (gpu, options, tokens) = (args.model.gpu().await?, args.model.engine_options().await?, args.prompt as usize);
    let mut engine = PoolingEngine::load(&gpu, checkpoint, &options, tokens.max(1), &mut progress_bars()).await?;
    let shape = engine.shape();
    for batch in args.batch.iter().map(|batch| *batch as usize) {
        let ids = |text: usize| {
            (0..tokens).map(|position| ((text * 7919 + position * 104_729) % shape.vocab_size) as u32).collect()
        };
        let inputs: Vec<_> = (0..batch).map(|text| PoolingInput::new(ids(text), shape.width)).collect();
        // The first run compiles the shaders.
        engine.run(&inputs).await?;
        let (warming_up, mut seconds) = (Instant::now(), Vec::new());
        while seconds.len() < args.repeat as usize {
            let (is_warm, start) = (warming_up.elapsed() > WARM_UP, Instant::now());
            engine.run(&inputs).await?;
            seconds.extend(is_warm.then(|| start.elapsed().as_secs_f64()));
        }
        seconds.sort_by(f64::total_cmp);
        let texts_per_s = batch as f64 / seconds[seconds.len() / 2];
        let (adapter, prefill_tps, gpu_bytes) =
            (&gpu.summary().name, texts_per_s * tokens as f64, gpu.allocated_bytes());
        let profile = if args.profile { Some(engine.profile(&inputs).await?) } else { None };
        if args.json {
            print_json(&serde_json::json!({
                "adapter": adapter,
                "batch": batch,
                "prefill_tps": prefill_tps,
                "texts_per_s": texts_per_s,
                "gpu_bytes": gpu_bytes,
                "prefill_profile": profile,
            }))?;
        } else {
            let rates = format!("{texts_per_s:.1} texts/s, {prefill_tps:.1} tokens/s, in batches of {batch}");
            print(format_args!("adapter  {adapter}, {} in use\nembed    {rates}\n", size::show(gpu_bytes)))?;
            if let Some(kernels) = &profile {
                print(ProfileTable { phase: "embed", kernels })?;
            }
        }
    }
    Ok(())
}
