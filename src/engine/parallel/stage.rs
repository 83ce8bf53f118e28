//! Some consecutive layers, or a shard of them, on a device other than the engine's.
//! A stage knows nothing of sequences but what each step says.

use std::collections::VecDeque;

use web_time::Instant;

use crate::Result;
use crate::engine::cache::{Copies, Resize};
use crate::engine::runner::{MicroBatch, ModelRunner, PlanCall, PlanKey, SubmissionLimiter, Transport};
use crate::gpu::{Fence, Gpu, Readback, Spares};
use crate::kernels::{Bucket, Step};

pub struct Stage {
    gpu: Gpu,
    model: ModelRunner,
    limiter: SubmissionLimiter,
    in_flight: VecDeque<InFlightMicroBatch>,
    spare_readbacks: Vec<Vec<Readback>>,
}

struct InFlightMicroBatch {
    micro_batch: MicroBatch,
    /// There is one buffer for each tensor that goes to the next stage.
    readbacks: Vec<Readback>,
    fence: Fence,
    dispatches: usize,
    /// When the stage took the micro-batch up, unless it has compiled plans since.
    started: Option<Instant>,
}

impl Stage {
    pub(in crate::engine) fn new(gpu: &Gpu, model: ModelRunner) -> Self {
        let limiter = SubmissionLimiter::new(gpu.caps());
        Self { gpu: gpu.clone(), model, limiter, in_flight: VecDeque::new(), spare_readbacks: Vec::new() }
    }

    /// Names the device and its part of the model.
    pub fn name(&self) -> String {
        format!("{} with {}", self.gpu.summary().name, self.model.config().part())
    }

    /// Whether a micro-batch has been submitted and not collected.
    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Under tensor parallelism, this returns only once the other ranks have had the same micro-batch.
    pub fn submit(&mut self, mut micro_batch: MicroBatch) -> Result<()> {
        // Later stages need not grow once one has failed to, but all must give their memory back.
        if let Some(resize) = micro_batch.resize.filter(|_| !micro_batch.has_failed_to_grow) {
            micro_batch.has_failed_to_grow = !self.resize(resize)? && !resize.size.is_zero();
        }
        let MicroBatch { rollback, step, copies, tensors, .. } = &micro_batch;
        if let Some(verify_step) = rollback {
            self.roll_back(verify_step)?;
        }
        let (rows, started, compiled_before) = (step.rows.len(), Instant::now(), self.model.compiled_count());
        self.model.write_step(step, copies);
        self.model.write_inputs(rows, tensors)?;
        let limit = self.limiter.dispatches_per_submission(step);
        let mut commands = self.gpu.commands().in_submissions_of(limit).starting_soon(self.in_flight.is_empty());
        self.model.encode(&mut commands, &PlanCall::copies_and_layers(step, copies))?;
        if self.model.has_head() {
            self.model.encode(&mut commands, &[PlanCall::head(step)])?;
        }

        let outputs = &self.model.outputs;
        let readbacks = match self.spare_readbacks.pop() {
            Some(readbacks) => readbacks,
            None => outputs.iter().map(|tensor| self.gpu.readback(tensor.buffer.bytes())).collect::<Result<_>>()?,
        };
        if rows > 0 {
            for (tensor, readback) in outputs.iter().zip(&readbacks) {
                commands.download(&tensor.buffer, readback, (rows * tensor.row_bytes) as u64);
            }
        }
        let dispatches = commands.dispatches();
        let started = (self.model.compiled_count() == compiled_before).then_some(started);
        let fence = commands.submit();
        self.model.pre_encode(step);
        self.in_flight.push_back(InFlightMicroBatch { micro_batch, readbacks, fence, dispatches, started });
        Ok(())
    }

    /// Takes the oldest micro-batch if the GPU is done with it, and returns it with this stage's intermediate tensors in it.
    /// A rank of the last stage returns only those that asked for a resize.
    pub fn collect(&mut self) -> Result<Option<MicroBatch>> {
        let Some(oldest) = self.in_flight.front_mut() else { return Ok(None) };
        let is_done = oldest.fence.has_passed(&self.gpu)?;
        let Some(done) = self.in_flight.pop_front_if(|_| is_done) else { return Ok(None) };
        let InFlightMicroBatch { mut micro_batch, readbacks, dispatches, started, .. } = done;
        let rows = micro_batch.step.rows.len();
        self.limiter.finished(&micro_batch.step, dispatches, started);
        micro_batch.tensors.clear();
        if rows > 0 {
            for (tensor, readback) in self.model.outputs.iter().zip(&readbacks) {
                micro_batch.tensors.append(&mut readback.take(rows * tensor.row_bytes)?);
            }
        }
        self.spare_readbacks.push(readbacks);
        Ok(Some(micro_batch).filter(|done| !self.model.has_head() || done.resize.is_some()))
    }

    /// Changes the size of the cache, and says whether it could.
    fn resize(&mut self, resize: Resize) -> Result<bool> {
        let mut resizing = self.model.start_resize(resize, Spares::default());
        loop {
            if let Some(has_succeeded) = self.model.poll_resize(resize, &mut resizing)? {
                return Ok(has_succeeded);
            }
            pollster::block_on(resizing.wait(&self.gpu))?;
        }
    }

    /// Takes the rejected draft tokens of a verify step out of the recurrent state, if these layers have any.
    fn roll_back(&mut self, verify_step: &Step) -> Result<()> {
        let dims = verify_step.extent();
        let mut commands = self.gpu.commands();
        self.model.encode(&mut commands, &[PlanKey::Rollback(Bucket::of(dims.rows)).with_dims(dims)])?;
        if commands.dispatches() > 0 {
            self.model.write_step(verify_step, &Copies::default());
            commands.submit();
        }
        Ok(())
    }
}

/// The transport through stages that are all in this process. There must be at least one.
impl Transport for Vec<Stage> {
    fn send(&mut self, micro_batch: MicroBatch) -> Result<()> {
        self[0].submit(micro_batch)
    }

    fn receive(&mut self) -> Result<Option<MicroBatch>> {
        let mut finished = None;
        for stage in self {
            if let Some(micro_batch) = finished {
                stage.submit(micro_batch)?;
            }
            finished = stage.collect()?;
        }
        Ok(finished)
    }
}
