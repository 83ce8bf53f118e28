//! The runner's end of pipeline parallelism: it sends steps to the earlier stages of a split model, and gets back their
//! intermediate tensors. `engine/parallel` has the stages themselves.
#![cfg_attr(target_arch = "wasm32", allow(dead_code, reason = "a browser offers one device"))]

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use web_time::Instant;

use super::in_flight::InFlightStep;
use crate::Result;
use crate::engine::batch::StepOutput;
use crate::engine::cache::{Copies, Resize};
use crate::kernels::{Sampler, Step, TOKEN_PLACEHOLDER};

/// A step on its way through the stages.
#[derive(Default, Serialize, Deserialize)]
pub struct MicroBatch {
    /// The verify step just before this one, if there was one, with its spans cut to the rows that were accepted.
    pub rollback: Option<Step>,
    pub step: Step,
    pub copies: Copies,
    /// A change of the cache's size, which comes with an empty step. A stage that cannot make it takes it out.
    pub resize: Option<Resize>,
    /// The step's rows of each intermediate tensor, one tensor after the other. The first stage gets only a prompt's
    /// embeddings.
    #[serde(skip)]
    pub tensors: Vec<u8>,
}

/// Takes micro-batches through the earlier stages, and gives them back in the same order.
pub trait Transport: Send {
    fn send(&mut self, micro_batch: MicroBatch) -> Result<()>;

    /// Returns the oldest micro-batch if it has passed all stages. It does not wait.
    fn receive(&mut self) -> Result<Option<MicroBatch>>;
}

pub struct PipelineClient {
    transport: Box<dyn Transport>,
    /// The number of stages before the engine's own.
    pub stages: usize,
    /// The steps that have been sent and not received, the oldest first.
    steps: VecDeque<InFlightStep>,
    /// The micro-batch of the oldest step, once it has come back.
    arrived: Option<MicroBatch>,
    /// The last step, if it verified draft tokens. It goes with the next micro-batch, by when its spans have been cut.
    rollback: Option<Step>,
}

impl PipelineClient {
    pub fn new(transport: impl Transport + 'static, stages: usize) -> Self {
        Self { transport: Box::new(transport), stages, steps: VecDeque::new(), arrived: None, rollback: None }
    }

    pub(super) fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    pub(super) fn send(&mut self, in_flight: InFlightStep, embeddings: Vec<u8>) -> Result<()> {
        let batch = &in_flight.batch;
        let mut step = batch.step.clone();
        // Only the last device has the draft tokens, so their placeholders are filled in.
        for row in step.rows.iter_mut().filter(|row| row.token == TOKEN_PLACEHOLDER) {
            let slot = step.spans[row.span as usize].sequence_slot;
            row.token = in_flight.recent_tokens[Sampler::recent_index(slot, row.position as usize)];
        }
        let rollback = self.rollback.take();
        if batch.is_verify_step() {
            self.rollback = Some(step.clone());
        }
        self.transport.send(MicroBatch {
            rollback,
            step,
            copies: batch.copies.clone(),
            resize: None,
            tensors: embeddings,
        })?;
        self.steps.push_back(in_flight);
        Ok(())
    }

    /// Has the earlier stages change the size of their caches, and says whether all of them could. No step may be in
    /// the stages. This waits for them, as sending a step to another process does.
    pub(super) fn resize(&mut self, resize: Resize) -> Result<bool> {
        if resize.size.is_zero() {
            // The recurrent states that it would roll back are dropped.
            self.rollback = None;
        }
        self.transport.send(MicroBatch { resize: Some(resize), ..MicroBatch::default() })?;
        let start = Instant::now();
        loop {
            if let Some(micro_batch) = self.transport.receive()? {
                return Ok(micro_batch.resize.is_some());
            }
            pause(start);
        }
    }

    /// Whether the oldest step has passed all earlier stages.
    pub(super) fn has_arrival(&mut self) -> Result<bool> {
        if self.arrived.is_none() && self.has_steps() {
            self.arrived = self.transport.receive()?;
        }
        Ok(self.arrived.is_some())
    }

    /// Returns the oldest step and its intermediate tensors, if it has passed all earlier stages.
    pub(super) fn receive(&mut self) -> Result<Option<(InFlightStep, Vec<u8>)>> {
        self.has_arrival()?;
        let Some(micro_batch) = self.arrived.take() else { return Ok(None) };
        Ok(self.steps.pop_front().map(|step| (step, micro_batch.tensors)))
    }

    /// Cuts the spans of the last verify step to the rows that were accepted.
    pub(super) fn note_accepted_rows(&mut self, output: &StepOutput) {
        if output.is_verify_step()
            && let Some(step) = &mut self.rollback
        {
            for (span, outputs) in step.spans.iter_mut().zip(&output.sequences) {
                span.rows = outputs.accepted_tokens(&output.sampled).len() as u32;
            }
        }
    }
}

/// Pauses a loop that polls several things and so can block on none. It lengthens a wait by a twentieth at most.
pub fn pause(idle_since: Instant) {
    const LONGEST_SPIN: Duration = Duration::from_millis(5);
    const LONGEST_SLEEP: Duration = Duration::from_millis(2);
    let idle = idle_since.elapsed();
    if idle < LONGEST_SPIN {
        std::thread::yield_now();
    } else {
        std::thread::sleep(LONGEST_SLEEP.min(idle / 20));
    }
}
