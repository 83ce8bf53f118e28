//! The runner submits scheduled steps to the GPU and brings their results back, without waiting for it.
//!
//! The GPU should never wait for the host. A sampled token stays on the GPU, where the next step reads it, so that step
//! can be submitted before the token has been read back. Up to [`STEPS_AHEAD`] steps are therefore under way at a time,
//! and one more for each earlier pipeline stage. Each is an [`InFlightStep`], and passes through up to four queues:
//!
//! 1. `drafting`: the draft's steps have been submitted, and the host waits for the draft tokens. Only a verify step
//!    stops here, and only if a grammar or an earlier stage needs those tokens.
//! 2. `pipeline`: the step is in the earlier stages of a model that is split over devices.
//! 3. `awaiting_masks`: the forward pass has been submitted, but sampling waits for a grammar's masks. Those depend on
//!    the tokens of all earlier steps, so they are computed once the last queue is empty, while the forward pass runs.
//! 4. `in_flight`: everything has been submitted, and the step waits for its fence.
//!
//! A plain step on one device goes straight to the last queue. [`Runner::submit`] puts a step into the first queue that
//! it needs, [`Runner::advance`] moves steps on, and [`Runner::collect`] takes them out. Steps never overtake one
//! another: while one is in the first or the third queue, the runner takes no new step.
//!
//! Under tensor parallelism every step goes through `pipeline`, which sends it to the other ranks. The forward pass then
//! blocks at each collective, so this device has only one step at a time.
//!
//! Between two steps the cache may be [resized](Runner::start_resize). That waits for the first three queues to empty,
//! and no new step is taken until it is over.
//!
//! The dispatches themselves come from the [`ModelRunner`], which records a plan for each part of a step and replays it.

mod buffers;
mod config;
mod in_flight;
mod limiter;
mod model_runner;
mod pipeline_client;
mod plan_key;
mod precompile;
mod recording;

use std::collections::VecDeque;

pub use buffers::{StepBufferShape, StepBuffers};
pub use config::{StageConfig, name_part};
pub use in_flight::Cost;
use in_flight::{InFlightStep, ReadbackBuffers};
pub use limiter::SubmissionLimiter;
pub use model_runner::{LoadedModel, ModelRunner};
pub use pipeline_client::PipelineClient;
#[cfg(not(target_arch = "wasm32"))]
pub use pipeline_client::{MicroBatch, Transport};
#[cfg(test)]
pub use plan_key::ForwardMode;
pub use plan_key::PlanCall;
#[cfg(not(target_arch = "wasm32"))]
pub use plan_key::PlanKey;
pub use precompile::Precompile;
pub use recording::{ModelMemory, PlanSource};
use web_time::Instant;

use super::batch::{PenaltyHistory, SampleMask, ScheduledBatch, SequenceOutputs, StepOutput};
use super::cache::{CacheSize, Resize};
use crate::Result;
use crate::gpu::{Fence, Gpu, Profile, Readback, Resizing, Spares};
use crate::kernels::Sampler;
use crate::parallel::pause;

/// With a second step queued, the GPU has work while the host reads the results of the first.
const STEPS_AHEAD: usize = 2;
/// A browser takes several milliseconds to report one step and to start another, so while steps are short it gets this
/// many more. They have a price: all that run past a reply's end are wasted, and a recurrent state cannot be kept there.
const EXTRA_STEPS: usize = if cfg!(target_arch = "wasm32") { 2 } else { 0 };
const SHORT_STEP_SECONDS: f64 = 0.01;

/// A step that waits for the GPU to pass a fence.
struct FencedStep {
    step: InFlightStep,
    fence: Fence,
}

pub struct Runner {
    pub gpu: Gpu,
    pub model: ModelRunner,
    pub profile: Option<Profile>,
    /// What the last collected step took.
    pub last_cost: Cost,
    limiter: SubmissionLimiter,
    /// Each step under way holds one set of buffers, so their number bounds the number of steps.
    spare_readbacks: Vec<ReadbackBuffers>,
    /// So many of the spare sets are not used, since the last step was not short.
    withheld_readbacks: usize,
    /// Where the sampler's recent tokens arrive for the step in `drafting`.
    draft_readback: Readback,
    drafting: Option<FencedStep>,
    pipeline: Option<PipelineClient>,
    awaiting_masks: Option<InFlightStep>,
    in_flight: VecDeque<FencedStep>,
    /// The change of the cache's size that has been asked for, and this device's work on it once that has begun.
    resize: Option<Resize>,
    resizing: Option<Resizing>,
    /// There are none until they are first tended, since nothing else would free them.
    spares: Option<Spares>,
    /// Whether a forward pass was broken off. The ranks of tensor parallelism are then out of step.
    has_broken_off: bool,
}

impl Runner {
    pub fn new(gpu: &Gpu, model: ModelRunner, pipeline: Option<PipelineClient>) -> Result<Self> {
        let own_steps = if model.is_sharded() { 1 } else { STEPS_AHEAD + EXTRA_STEPS };
        let depth = own_steps + pipeline.as_ref().map_or(0, |pipeline| pipeline.stages);
        Ok(Self {
            gpu: gpu.clone(),
            spare_readbacks: (0..depth).map(|_| ReadbackBuffers::new(gpu, &model)).collect::<Result<_>>()?,
            withheld_readbacks: EXTRA_STEPS,
            draft_readback: gpu.readback(model.buffers.sampler.recent_tokens.bytes())?,
            model,
            limiter: SubmissionLimiter::new(gpu.caps()),
            profile: None,
            last_cost: Cost::default(),
            drafting: None,
            pipeline,
            awaiting_masks: None,
            in_flight: VecDeque::new(),
            resize: None,
            resizing: None,
            spares: None,
            has_broken_off: false,
        })
    }

    /// If another step can be submitted, returns the most rows of prefill that it should have.
    pub fn prefill_budget(&self) -> Option<usize> {
        if self.spare_readbacks.len() <= self.withheld_readbacks
            || self.drafting.is_some()
            || self.awaiting_masks.is_some()
            || self.is_resizing()
        {
            return None;
        }
        // No watchdog guards a CPU, and fixed chunks keep its results repeatable.
        Some(if self.gpu.caps().software { usize::MAX } else { self.limiter.chunk() })
    }

    /// Takes a change of the cache's size in the place of a step.
    pub fn start_resize(&mut self, resize: Resize) {
        self.resize = Some(resize);
    }

    /// While the GPU has steps to run, prepares a little for a cache of the `expected` size.
    pub fn tend_spares(&mut self, expected: Option<CacheSize>) {
        if !self.in_flight.is_empty() && !self.is_resizing() {
            self.model.tend_spares(self.spares.get_or_insert_default(), expected);
        }
    }

    pub fn drop_spares(&mut self) {
        self.spares.iter_mut().for_each(|spares| *spares = Spares::default());
    }

    /// Whether no step and no resize is under way.
    pub fn is_idle(&self) -> bool {
        let is_piped = self.pipeline.as_ref().is_some_and(PipelineClient::has_steps);
        let is_waiting = is_piped || self.drafting.is_some() || self.awaiting_masks.is_some();
        !is_waiting && self.in_flight.is_empty() && !self.is_resizing()
    }

    pub fn is_resizing(&self) -> bool {
        self.resize.is_some()
    }

    /// Goes on with a resize, if there is one. At its end, says whether all devices have made it.
    pub fn poll_resize(&mut self) -> Result<Option<bool>> {
        let is_busy = self.awaiting_masks.is_some() || self.pipeline.as_ref().is_some_and(PipelineClient::has_steps);
        let Some(resize) = self.resize.filter(|_| !is_busy) else { return Ok(None) };
        let resizing = self.resizing.get_or_insert_with(|| {
            self.model.start_resize(resize, self.spares.as_mut().map(std::mem::take).unwrap_or_default())
        });
        let Some(has_succeeded) = self.model.poll_resize(resize, resizing)? else { return Ok(None) };
        self.resize = None;
        if let (Some(ended), Some(spares)) = (self.resizing.take(), &mut self.spares) {
            *spares = ended.spares;
        }
        match &mut self.pipeline {
            Some(pipeline) if has_succeeded || resize.size.is_zero() => pipeline.resize(resize).map(Some),
            _ => Ok(Some(has_succeeded)),
        }
    }

    pub fn submit(&mut self, batch: ScheduledBatch) -> Result<()> {
        let mut step = InFlightStep::new(batch, self.spare_readbacks.pop().unwrap_or_default());
        for (index, draft) in std::mem::take(&mut step.batch.draft_steps).into_iter().enumerate() {
            let is_first = index == 0;
            self.model.write_step(&draft.step, &draft.copies);
            let limit = self.limiter.dispatches_per_submission(&draft.step);
            let commands = self.gpu.commands().in_submissions_of(limit).starting_soon(is_first);
            let mut commands = commands.profiled(self.profile.as_mut());
            step.encode(&mut self.model, &mut commands, &PlanCall::draft_step(&draft, is_first))?;
            step.submit(commands);
        }
        let host_needs_drafts = step.batch.is_verify_step() && (step.batch.needs_masks() || self.pipeline.is_some());
        if !host_needs_drafts {
            return self.send_to_first_stage(step);
        }
        let recent = &self.model.buffers.sampler.recent_tokens;
        let mut commands = self.gpu.commands();
        commands.download(recent, &self.draft_readback, recent.bytes());
        self.drafting = Some(FencedStep { step, fence: commands.submit() });
        Ok(())
    }

    /// Moves on the steps that waited for something. `masks` gets a step's sequences and their recent tokens, once all
    /// steps before it have been collected.
    pub fn advance(&mut self, mut masks: impl FnMut(&[SequenceOutputs], &[u32]) -> Vec<SampleMask>) -> Result<()> {
        if has_passed(self.drafting.as_mut(), &self.gpu)?
            && let Some(FencedStep { mut step, .. }) = self.drafting.take()
        {
            step.recent_tokens =
                self.draft_readback.take(self.model.buffers.sampler.recent_tokens.bytes() as usize / 4)?;
            // The host's own tokens are written only with the forward pass, so the copy lacks them.
            for token in &step.batch.host_tokens {
                step.recent_tokens[Sampler::recent_index(token.slot, token.position)] = token.token;
            }
            self.send_to_first_stage(step)?;
        }
        loop {
            if self.in_flight.is_empty()
                && let Some(mut step) = self.awaiting_masks.take()
            {
                for SampleMask { sample, allowed } in masks(&step.batch.sequences, &step.recent_tokens) {
                    self.model.buffers.sampler.set_mask(&self.gpu, sample, allowed);
                }
                let fence = step.submit_sampling(&self.gpu, &mut self.model, self.gpu.commands())?;
                self.in_flight.push_back(FencedStep { step, fence });
            }
            if self.awaiting_masks.is_some() {
                return Ok(());
            }
            let Some(pipeline) = &mut self.pipeline else { return Ok(()) };
            let Some((step, inputs)) = pipeline.receive()? else { return Ok(()) };
            self.forward(step, &inputs).inspect_err(|_| self.has_broken_off = true)?;
        }
    }

    /// Returns once a step is done, or a step or a resize can move on.
    pub async fn wait(&mut self) -> Result<()> {
        if let Some(resizing) = &mut self.resizing {
            return resizing.wait(&self.gpu).await;
        }
        let mut oldest = self.in_flight.front_mut().or(self.drafting.as_mut());
        if let Some(pipeline) = &mut self.pipeline
            && pipeline.has_steps()
            && self.awaiting_masks.is_none()
        {
            // Either the earlier stages or this device may be ready first, so both are polled.
            let start = Instant::now();
            while !pipeline.has_arrival()? && !has_passed(oldest.as_deref_mut(), &self.gpu)? {
                pause(start);
            }
        } else if let Some(oldest) = oldest {
            oldest.fence.wait(&self.gpu).await?;
        }
        Ok(())
    }

    /// Returns the results of the oldest step, if it is done.
    pub fn collect(&mut self) -> Result<Option<StepOutput>> {
        let is_done = has_passed(self.in_flight.front_mut(), &self.gpu)?;
        let Some(FencedStep { step, .. }) = self.in_flight.pop_front_if(|_| is_done) else { return Ok(None) };
        let seconds = step.started.map(|started| self.limiter.seconds_since(started));
        self.limiter.finished(&step.batch.step, step.cost.dispatches, step.started);
        self.withheld_readbacks = if seconds.is_some_and(|it| it < SHORT_STEP_SECONDS) { 0 } else { EXTRA_STEPS };
        self.last_cost = step.cost;
        let (output, readbacks) = step.read_results(&self.model, seconds)?;
        self.spare_readbacks.push(readbacks);
        if let Some(pipeline) = &mut self.pipeline {
            pipeline.note_accepted_rows(&output);
        }
        Ok(Some(output))
    }

    fn send_to_first_stage(&mut self, step: InFlightStep) -> Result<()> {
        let embeddings = step.batch.embedded_rows(self.model.buffers.residual.stride() as usize);
        match &mut self.pipeline {
            Some(pipeline) => pipeline.send(step, embeddings),
            None => self.forward(step, &embeddings),
        }
    }

    /// Submits this device's layers and the LM head. `inputs` are the intermediate tensors from the stage before, or
    /// the prompt's embeddings.
    fn forward(&mut self, mut in_flight: InFlightStep, inputs: &[u8]) -> Result<()> {
        let ScheduledBatch { step, copies, .. } = &in_flight.batch;
        self.model.write_step(step, copies);
        self.model.write_inputs(step.rows.len(), inputs)?;
        self.prepare_sampler(&in_flight.batch);
        let calls = [&PlanCall::copies_and_layers(step, copies)[..], &[PlanCall::head(step)]].concat();
        let limit = self.limiter.dispatches_per_submission(step);
        let commands = self.gpu.commands().in_submissions_of(limit).starting_soon(self.in_flight.is_empty());
        let mut commands = commands.profiled(self.profile.as_mut());
        in_flight.encode(&mut self.model, &mut commands, &calls)?;
        if in_flight.batch.needs_masks() {
            in_flight.submit(commands);
            self.awaiting_masks = Some(in_flight);
        } else {
            let fence = in_flight.submit_sampling(&self.gpu, &mut self.model, commands)?;
            if self.pipeline.is_some() {
                self.model.pre_encode(&in_flight.batch.step);
            }
            self.in_flight.push_back(FencedStep { step: in_flight, fence });
        }
        Ok(())
    }

    fn prepare_sampler(&self, batch: &ScheduledBatch) {
        let sampler = &self.model.buffers.sampler;
        sampler.request_logprobs(&self.gpu, &batch.logprob_requests);
        for token in &batch.host_tokens {
            sampler.set_token(&self.gpu, token.slot, token.position, token.token);
        }
        for init in &batch.sampler_inits {
            if let Some(PenaltyHistory { prompt, completion }) = &init.history {
                sampler.init_penalties(&self.gpu, init.table_row, prompt, completion);
            }
            sampler.set_logit_bias(&self.gpu, init.table_row, &init.logit_bias);
        }
    }
}

/// The other ranks of the last stage wait for this one in every step that they have been sent. MPI cannot cancel that
/// wait, so the steps are run to their end.
impl Drop for Runner {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.model.is_sharded()
            && !self.has_broken_off
            && let Some(pipeline) = self.pipeline.as_mut().filter(|pipeline| pipeline.has_steps())
        {
            match pipeline.receive() {
                Ok(Some((step, inputs))) => self.has_broken_off = self.forward(step, &inputs).is_err(),
                Ok(None) => pause(start),
                Err(_) => return,
            }
        }
    }
}

/// Whether there is a step, and the GPU has passed its fence.
fn has_passed(step: Option<&mut FencedStep>, gpu: &Gpu) -> Result<bool> {
    match step {
        Some(step) => step.fence.has_passed(gpu),
        None => Ok(false),
    }
}
