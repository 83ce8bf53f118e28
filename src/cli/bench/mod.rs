//! `warpweft-bench`

mod embedding;
mod report;
mod workload;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use report::{AllReduce, Report};
use workload::{Phase, Workload};

use super::output::parse_arguments;
use super::{ModelArgs, exit_with, init_logger, job, print, print_json, progress_bars};
use crate::embedding::Task;
use crate::engine::{KernelTime, MAX_SEQUENCES, MAX_STEP_ROWS, copy_bytes_per_second};
use crate::{Checkpoint, Draft, Engine, EngineOptions, Error, Gpu, HubFiles, Occupancy, Result};

/// Timings are discarded for this long, since an idle GPU runs at a low clock.
const WARM_UP: Duration = Duration::from_secs(1);
const PROFILED_TOKENS: usize = 4;
/// No timing uses this round, so the prefix cache holds none of its tokens.
const FRESH_ROUND: usize = usize::MAX - 1;
const VERIFIED_STEPS: usize = 16;

/// Times the engine on a checkpoint, or on random weights.
#[derive(Debug, Parser)]
#[command(name = "warpweft-bench", version)]
struct BenchArgs {
    /// A config.json, for random weights of that shape
    #[arg(long, value_name = "FILE", conflicts_with = "model")]
    config: Option<PathBuf>,
    /// Keep only the config's first layers
    #[arg(long, value_name = "N", requires = "config", value_parser = value_parser!(u32).range(1..))]
    layers: Option<u32>,
    /// Tokens to prefill; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 512)]
    prompt: u32,
    /// Tokens to decode; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 128)]
    generate: u32,
    /// Tokens that are in the cache before the timing starts
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Sequences at once; more than one decode from depth + prompt. Several sizes, with commas, give a result each
    #[arg(long, value_name = "N,…", default_value = "1", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_SEQUENCES as i64))]
    batch: Vec<u32>,
    /// Timings to take the median of
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    repeat: u32,
    /// Also time steps of N rows of one sequence, with all their logits; with --draft, whole verify steps of N rows too
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_STEP_ROWS as i64))]
    verify: Option<u32>,
    /// Time one GPU's share under tensor parallelism over N, with real round trips through the host
    #[arg(long, value_name = "N", conflicts_with_all = ["split", "parallel"], value_parser = value_parser!(u32).range(2..=64))]
    one_rank_of: Option<u32>,
    /// Add the time and bandwidth of each kernel
    #[arg(long)]
    profile: bool,
    /// Print each result as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// Runs the `warpweft-bench` program.
pub fn main() -> ExitCode {
    let mut args = parse_arguments::<BenchArgs>();
    init_logger();
    let draft_config = args.model.draft.take_if(|draft| args.config.is_some() && Path::new(draft).is_file());
    exit_with(pollster::block_on(job::run(&args.model, args.checkpoint(), &args.model.lora, async {
        let checkpoint = args.checkpoint().await?;
        if Task::of(&checkpoint).await? != Task::Generate {
            return embedding::run(&args, &checkpoint).await;
        }
        let mut loaded = load(&args, draft_config).await?;
        for (index, batch) in args.batch.iter().enumerate() {
            // After the first batch size, the GPU has idled only for a moment.
            let warm_up = if index == 0 { WARM_UP } else { WARM_UP / 10 };
            let report = measure(&args, &mut loaded, *batch as usize, warm_up).await?;
            if args.json { print_json(&serde_json::json!(report))? } else { print(report)? }
        }
        Ok(())
    })))
}

impl BenchArgs {
    async fn checkpoint(&self) -> Result<Checkpoint> {
        match &self.config {
            Some(config) => Checkpoint::random(config, self.layers).await,
            None => self.model.checkpoint(HubFiles::All).await,
        }
    }

    /// Returns the workloads of the prefill, decode and verify phases.
    fn workloads(&self, batch: usize, has_draft: bool) -> [Workload; 3] {
        let [prompt, generate, depth] = [self.prompt, self.generate, self.depth].map(|count| count as usize);
        // Random weights find all tokens about equally likely, so sampling would accept any draft's tokens.
        let temperature = if has_draft { 0.0 } else { 1.0 };
        let prefill = Workload { sequences: batch, depth, tokens: prompt, phase: Phase::Prefill, temperature };
        let decode_depth = if batch > 1 { depth + prompt } else { depth };
        let decode =
            Workload { depth: decode_depth, tokens: generate, phase: Phase::Decode { draft_tokens: None }, ..prefill };
        let rows = self.verify.unwrap_or(0) as usize;
        let verify =
            Workload { sequences: 1, depth, tokens: rows * VERIFIED_STEPS, phase: Phase::Verify { rows }, temperature };
        [prefill, decode, verify]
    }
}

/// An engine that has room for the largest batch.
struct Loaded {
    engine: Engine,
    gpus: Vec<Gpu>,
    has_draft: bool,
    seconds: f64,
}

/// `draft_config` is the config file of a draft model with random weights.
async fn load(args: &BenchArgs, draft_config: Option<String>) -> Result<Loaded> {
    let batch = args.batch.iter().copied().max().unwrap_or(1) as usize;
    let (checkpoint, gpus) = (args.checkpoint().await?, args.model.gpus().await?);
    let mut options = EngineOptions { max_sequences: batch, ..args.model.engine_options().await? };
    if let Some(config) = draft_config {
        options.draft = Some(Draft::Checkpoint(Checkpoint::random(config, None).await?));
    }
    let has_draft = options.draft.is_some();
    options.context = options.context.or(args.workloads(batch, has_draft).map(Workload::context).into_iter().max());
    // The rounds rely on what `fill_cache` has left, however long they take.
    options.cache_idle = Duration::MAX;
    let start = Instant::now();
    let engine = match (args.one_rank_of, &gpus[..]) {
        (None, _) => job::load(&gpus, &checkpoint, &options).await?,
        (Some(ranks), [gpu]) if !job::is_split_over_ranks() => {
            Engine::load_first_rank(gpu, ranks as usize, &checkpoint, &options, &mut progress_bars()).await?
        }
        (Some(_), _) => return Err(Error::request("--one-rank-of takes one --device, and no MPI job")),
    };
    Ok(Loaded { engine, gpus, has_draft, seconds: start.elapsed().as_secs_f64() })
}

async fn measure(args: &BenchArgs, loaded: &mut Loaded, batch: usize, warm_up: Duration) -> Result<Report> {
    let Loaded { engine, gpus, has_draft, seconds: load_s } = loaded;
    let gpu = &gpus[gpus.len() - 1];
    let [prefill, decode, verify] = args.workloads(batch, *has_draft);
    let rows = args.verify.unwrap_or(0) as usize;

    let prefill_tps = tokens_per_second(engine, prefill, args.repeat, warm_up).await?;
    let decode_tps = tokens_per_second(engine, decode, args.repeat, warm_up).await?;
    let cost = decode_tps.map(|_| engine.last_cost());
    let Occupancy { drafted, accepted, .. } = engine.occupancy();
    let verify_tps = tokens_per_second(engine, verify, args.repeat, warm_up).await?;
    let round_s = if *has_draft && rows > 1 { round_seconds(engine, verify, rows - 1).await? } else { None };
    let mut report = Report {
        adapter: gpu.summary().name.clone(),
        batch,
        prefill_tps,
        decode_tps,
        verify_step_s: verify_tps.map(|tps| rows as f64 / tps),
        round_s,
        acceptance: (drafted > 0).then(|| accepted as f64 / drafted as f64),
        dispatches_per_token: cost.map(|cost| cost.dispatches),
        bytes_per_token: cost.map(|cost| cost.weight_bytes / batch as u64),
        gpu_bytes: gpus.iter().map(Gpu::allocated_bytes).sum(),
        copy_bytes_per_s: copy_bytes_per_second(gpu).await?,
        load_s: *load_s,
        all_reduce: None,
        prefill_profile: None,
        decode_profile: None,
        verify_profile: None,
    };
    if let Some(ranks) = args.one_rank_of.map(|ranks| ranks as usize) {
        report.all_reduce = Some(AllReduce {
            ranks,
            decode_s: engine.all_reduce_seconds(ranks, batch).await?,
            prefill_s: engine.all_reduce_seconds(ranks, MAX_STEP_ROWS).await?,
        });
    }
    if args.profile {
        report.prefill_profile =
            profile(engine, Workload { tokens: prefill.tokens.min(MAX_STEP_ROWS), sequences: 1, ..prefill }).await?;
        // Halfway through the reply, where the context is as long as it is on average.
        let half = decode.tokens / 2;
        let halfway = Workload { depth: decode.depth + half, tokens: half.min(PROFILED_TOKENS), ..decode };
        report.decode_profile = profile(engine, halfway).await?;
        report.verify_profile = profile(engine, Workload { tokens: rows, ..verify }).await?;
    }
    Ok(report)
}

async fn tokens_per_second(
    engine: &mut Engine,
    workload: Workload,
    repeat: u32,
    warm_up: Duration,
) -> Result<Option<f64>> {
    if workload.tokens == 0 {
        return Ok(None);
    }
    // A round gives its time, and whether the cache grew in it.
    let mut timed = async |round: usize| -> Result<(Duration, bool)> {
        workload.fill_cache(engine).await?;
        let (start, resizes) = (Instant::now(), engine.occupancy().resizes);
        workload.run(engine, round).await?;
        Ok((start.elapsed(), engine.occupancy().resizes > resizes))
    };
    // The first round compiles the plans, and the GPU idles meanwhile.
    let mut discarded = if timed(0).await?.0 > 10 * WARM_UP { warm_up } else { Duration::ZERO };
    let mut times = Vec::new();
    for round in 1.. {
        let (time, has_grown) = timed(round).await?;
        if discarded < warm_up || has_grown {
            discarded += time;
        } else {
            times.push(time.as_secs_f64());
        }
        if times.len() == repeat as usize {
            break;
        }
    }
    Ok(Some((workload.sequences * workload.tokens) as f64 / median(times)))
}

/// Returns the median time from one verify step's tokens to the next's, with the draft and the read-back.
async fn round_seconds(engine: &mut Engine, verify: Workload, draft_tokens: usize) -> Result<Option<f64>> {
    let rounds = Workload { phase: Phase::Decode { draft_tokens: Some(draft_tokens) }, ..verify };
    rounds.fill_cache(engine).await?;
    rounds.submit(engine, FRESH_ROUND - 1)?;
    let mut times = Vec::new();
    while !engine.is_idle() {
        let (start, drafted) = (Instant::now(), engine.occupancy().drafted);
        engine.next_events().await?;
        if engine.occupancy().drafted - drafted == draft_tokens as u64 {
            times.push(start.elapsed().as_secs_f64());
        }
    }
    Ok((!times.is_empty()).then(|| median(times)))
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    f64::midpoint(times[(times.len() - 1) / 2], times[times.len() / 2])
}

async fn profile(engine: &mut Engine, workload: Workload) -> Result<Option<Vec<KernelTime>>> {
    if workload.tokens == 0 {
        return Ok(None);
    }
    workload.fill_cache(engine).await?;
    engine.start_profile()?;
    workload.run(engine, FRESH_ROUND).await?;
    engine.finish_profile().await.map(Some)
}
