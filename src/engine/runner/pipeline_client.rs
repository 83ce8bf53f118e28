//! The runner's end of a model on several devices: it sends steps to the others, and gets back the intermediate tensors of
//! the earlier stages. `engine/parallel` has those devices' own side.
//!
//! Each rank of tensor parallelism has a pipeline of its own, through that rank of every stage. The first rank's leads back
//! to the engine's device. The others end at the other ranks of the last stage, and bring back only the outcome of a resize.
#![cfg_attr(target_arch = "wasm32", allow(dead_code, reason = "a browser offers one device"))]

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use web_time::Instant;

use super::in_flight::InFlightStep;
use crate::Result;
use crate::engine::batch::StepOutput;
use crate::engine::cache::{Copies, Resize};
use crate::kernels::{Sampler, Step, TOKEN_PLACEHOLDER};
use crate::parallel::pause;

/// A step on its way through the stages.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MicroBatch {
    /// The verify step just before this one, if there was one, with its spans cut to the rows that were accepted.
    pub rollback: Option<Step>,
    pub step: Step,
    pub copies: Copies,
    /// A change of the cache's size, which comes with an empty step.
    pub resize: Option<Resize>,
    /// Whether some stage could not make that change.
    pub has_failed_to_grow: bool,
    /// The step's rows of each intermediate tensor, one tensor after the other. The first stage gets only a prompt's
    /// embeddings.
    #[serde(skip)]
    pub tensors: Vec<u8>,
}

/// Passes micro-batches on, and takes them in. They keep their order.
pub trait Transport: Send {
    fn send(&mut self, micro_batch: MicroBatch) -> Result<()>;

    /// Returns the oldest micro-batch that has arrived. It does not wait.
    fn receive(&mut self) -> Result<Option<MicroBatch>>;
}

/// A pipeline with no stage before the engine's own.
impl Transport for VecDeque<MicroBatch> {
    fn send(&mut self, micro_batch: MicroBatch) -> Result<()> {
        self.push_back(micro_batch);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<MicroBatch>> {
        Ok(self.pop_front())
    }
}

pub struct PipelineClient {
    /// The pipeline of each rank.
    transports: Vec<Box<dyn Transport>>,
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
    pub fn new(transports: Vec<Box<dyn Transport>>, stages: usize) -> Self {
        Self { transports, stages, steps: VecDeque::new(), arrived: None, rollback: None }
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
        let copies = batch.copies.clone();
        self.send_to_all(MicroBatch { rollback, step, copies, tensors: embeddings, ..MicroBatch::default() })?;
        self.steps.push_back(in_flight);
        Ok(())
    }

    /// Has the other devices change the size of their caches, and says whether all of them could. No step may be in
    /// the stages. This waits for them, as sending a step to another process does.
    pub(super) fn resize(&mut self, resize: Resize) -> Result<bool> {
        if resize.size.is_zero() {
            // The recurrent states that it would roll back are dropped.
            self.rollback = None;
        }
        self.send_to_all(MicroBatch { resize: Some(resize), ..MicroBatch::default() })?;
        let (start, mut has_succeeded) = (Instant::now(), true);
        for transport in &mut self.transports {
            has_succeeded &= loop {
                match transport.receive()? {
                    Some(micro_batch) => break !micro_batch.has_failed_to_grow,
                    None => pause(start),
                }
            };
        }
        Ok(has_succeeded)
    }

    fn send_to_all(&mut self, micro_batch: MicroBatch) -> Result<()> {
        for transport in &mut self.transports[1..] {
            transport.send(micro_batch.clone())?;
        }
        self.transports[0].send(micro_batch)
    }

    /// Whether the oldest step has passed all earlier stages.
    pub(super) fn has_arrival(&mut self) -> Result<bool> {
        if self.arrived.is_none() && self.has_steps() {
            self.arrived = self.transports[0].receive()?;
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
