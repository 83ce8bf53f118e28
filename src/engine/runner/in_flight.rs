//! A step from its submission to its results.

use web_time::Instant;

use super::model_runner::ModelRunner;
use super::plan_key::{DraftPlanKey, PlanCall, PlanKey};
use crate::Result;
use crate::engine::batch::{ScheduledBatch, StepOutput};
use crate::engine::request::Logprobs;
use crate::gpu::{Buffer, Commands, Fence, Gpu, Readback};
use crate::kernels::{Bucket, DynamicDims, LogprobRequest, LogprobResult, TOKEN_NONE};

/// What a step takes, in things that can be counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub dispatches: usize,
    /// The bytes of weights that its kernels read.
    pub weight_bytes: u64,
}

/// The buffers in which one step's results arrive. Each is made when it is first needed, and serves later steps too.
#[derive(Default)]
pub struct ReadbackBuffers {
    sampled: Option<Readback>,
    logits: Option<Readback>,
    logprobs: Option<Readback>,
}

impl ReadbackBuffers {
    /// Makes the buffer for sampled tokens at once, so that a decode step creates none.
    pub fn new(gpu: &Gpu, model: &ModelRunner) -> Result<Self> {
        Ok(Self { sampled: Some(gpu.readback(model.buffers.sampler.sampled_tokens.bytes())?), ..Self::default() })
    }
}

pub struct InFlightStep {
    pub batch: ScheduledBatch,
    /// A copy of the sampler's recent tokens, with the draft tokens of a verify step, if the host needs those.
    pub recent_tokens: Vec<u32>,
    readbacks: ReadbackBuffers,
    pub cost: Cost,
    /// When the host took the step up. It is `None` if plans were compiled since, which spoils the step's timing.
    pub started: Option<Instant>,
}

impl InFlightStep {
    pub fn new(batch: ScheduledBatch, readbacks: ReadbackBuffers) -> Self {
        Self { batch, recent_tokens: Vec::new(), readbacks, cost: Cost::default(), started: Some(Instant::now()) }
    }

    /// Adds the dispatches of some plans to `commands`.
    pub fn encode(&mut self, model: &mut ModelRunner, commands: &mut Commands, calls: &[PlanCall]) -> Result<()> {
        let compiled_before = model.compiled_count();
        model.encode(commands, calls)?;
        if model.compiled_count() != compiled_before {
            self.started = None;
        }
        Ok(())
    }

    pub fn submit(&mut self, commands: Commands) -> Fence {
        self.cost.dispatches += commands.dispatches();
        self.cost.weight_bytes += commands.weight_bytes();
        commands.submit()
    }

    /// Adds all that follows the logits to `commands`, and submits them. The results can be read after the fence.
    pub fn submit_sampling(&mut self, gpu: &Gpu, model: &mut ModelRunner, mut commands: Commands) -> Result<Fence> {
        let dims = self.batch.step.extent();
        let verified = if self.batch.is_verify_step() { dims } else { DynamicDims::default() };
        let samples = self.batch.step.samples.len();
        let logprobs = self.batch.logprob_requests.len();
        let sampling = [
            PlanKey::Sample.with_rows(samples),
            PlanKey::RejectionSampling.with_dims(verified),
            PlanKey::Logprobs.with_rows(logprobs),
        ];
        self.encode(model, &mut commands, &sampling)?;

        let logit_bytes = 4 * self.reported_logit_rows() * model.buffers.logits.stride() as usize;
        let logprob_bytes = logprobs * size_of::<LogprobResult>();
        let (buffers, readbacks) = (&model.buffers, &mut self.readbacks);
        download(gpu, &mut commands, &buffers.sampler.sampled_tokens, &mut readbacks.sampled, 4 * samples)?;
        download(gpu, &mut commands, &buffers.logits.buffer, &mut readbacks.logits, logit_bytes)?;
        download(gpu, &mut commands, &buffers.sampler.logprob_results, &mut readbacks.logprobs, logprob_bytes)?;
        let fence = self.submit(commands);

        if model.speculates() {
            // The rollback and the draft's extension come after the fence, so the host reads the tokens meanwhile.
            let bucket = Bucket::of(dims.rows);
            let mut commands = gpu.commands();
            let follow_up = [
                PlanKey::Rollback(bucket).with_dims(verified),
                PlanKey::Draft(DraftPlanKey::Extend(bucket)).with_dims(dims),
            ];
            self.encode(model, &mut commands, &follow_up)?;
            if commands.dispatches() > 0 {
                self.submit(commands);
            }
        }
        Ok(fence)
    }

    /// Reads the results, once the fence of [`submit_sampling`](Self::submit_sampling) has passed, and gives the
    /// buffers back.
    pub fn read_results(self, model: &ModelRunner, seconds: Option<f64>) -> Result<(StepOutput, ReadbackBuffers)> {
        let vocab_size = model.buffers.logits.width as usize;
        let stride = model.buffers.logits.stride() as usize;
        let logits: Vec<f32> = read(&self.readbacks.logits, self.reported_logit_rows() * stride)?;
        let ScheduledBatch { step, logprob_requests, sequences, shape, .. } = self.batch;
        let logprobs: Vec<LogprobResult> = read(&self.readbacks.logprobs, logprob_requests.len())?;
        let output = StepOutput {
            sampled: read(&self.readbacks.sampled, step.samples.len())?,
            logits: logits.chunks(stride).map(|row| row[..vocab_size].to_vec()).collect(),
            logprobs: logprobs.iter().zip(logprob_requests).map(|(result, asked)| unpack(result, asked)).collect(),
            sequences,
            shape,
            seconds,
        };
        Ok((output, self.readbacks))
    }

    /// The number of output rows up to the last one whose logits a request has asked for.
    fn reported_logit_rows(&self) -> usize {
        let with_logits = self.batch.sequences.iter().filter(|outputs| !outputs.logits.is_empty());
        with_logits.map(|outputs| outputs.first_output + outputs.logits.len()).max().unwrap_or(0)
    }
}

/// Copies the first `bytes` of `source` to `target`, which is made if this is its first use.
fn download(
    gpu: &Gpu,
    commands: &mut Commands,
    source: &Buffer,
    target: &mut Option<Readback>,
    bytes: usize,
) -> Result<()> {
    if bytes > 0 {
        let readback = match target {
            Some(readback) => readback,
            None => target.insert(gpu.readback(source.bytes())?),
        };
        commands.download(source, readback, bytes as u64);
    }
    Ok(())
}

fn read<T: bytemuck::Pod>(readback: &Option<Readback>, count: usize) -> Result<Vec<T>> {
    match readback {
        Some(readback) if count > 0 => readback.take(count),
        _ => Ok(Vec::new()),
    }
}

fn unpack(result: &LogprobResult, request: LogprobRequest) -> Logprobs {
    let top = result.tokens.into_iter().zip(result.logprobs).take(request.top_logprobs as usize);
    Logprobs { chosen: result.chosen, likeliest: top.filter(|(token, _)| *token != TOKEN_NONE).collect() }
}
