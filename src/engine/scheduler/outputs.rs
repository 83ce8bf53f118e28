//! What the scheduler does with the GPU's results.

use std::mem::take;

use super::Scheduler;
use crate::Result;
use crate::engine::batch::{SampleMask, SequenceOutputs, StepOutput};
use crate::engine::request::{Event, FinishReason, RequestId};
use crate::engine::sequence::{RunningSequence, Sequence};
use crate::engine::speculation::Acceptance;
use crate::kernels::Sampler;

impl Scheduler {
    /// Computes the mask of each sample that is under a grammar. All earlier steps must have been accounted for. In a
    /// verify step, `recent` is a copy of the sampler's recent tokens, which has the draft tokens.
    pub fn masks(
        &mut self,
        sequences: &[SequenceOutputs],
        recent: &[u32],
        events: &mut Vec<(RequestId, Event)>,
    ) -> Vec<SampleMask> {
        let mut masks = Vec::new();
        for SequenceOutputs { id, samples, .. } in sequences.iter().filter(|outputs| !outputs.samples.is_empty()) {
            let Some(RunningSequence { sequence, cache }) = find_running(&mut self.running, *id) else { continue };
            let positions = (sequence.tokens.len()..).take(samples.len() - 1);
            let draft_tokens = positions.map(|position| recent[Sampler::recent_index(cache.slot, position)]);
            match sequence.masks(draft_tokens) {
                Ok(found) => {
                    let numbered = (samples.start as u32..).zip(found);
                    masks.extend(numbered.map(|(sample, allowed)| SampleMask { sample, allowed }));
                }
                Err(error) => {
                    events.push((*id, Event::Failed { message: error.to_string() }));
                    self.remove(*id);
                }
            }
        }
        masks
    }

    /// Turns a step's results into events, and ends the sequences that are finished.
    pub fn update_from_output(&mut self, mut output: StepOutput, events: &mut Vec<(RequestId, Event)>) {
        self.roll_back_rejected_drafts(&output);
        for outputs in take(&mut output.sequences) {
            let id = outputs.id;
            // A sequence may have been preempted since the step was scheduled, or have ended.
            let running = self.running.iter_mut().map(|running| &mut running.sequence);
            let Some(sequence) = running.chain(&mut self.waiting).find(|it| it.id == id) else { continue };
            let last_event = match report(sequence, &outputs, &mut output, |event| events.push((id, event))) {
                Ok(None) => continue,
                Ok(Some(reason)) => Event::Finished { reason, cached_tokens: sequence.cached_tokens.unwrap_or(0) },
                Err(error) => Event::Failed { message: error.to_string() },
            };
            events.push((id, last_event));
            self.remove(id);
        }
    }

    /// Takes back the rows of rejected draft tokens, whose recurrent state the GPU has already rolled back, and tells
    /// the draft-length controller how the step went.
    fn roll_back_rejected_drafts(&mut self, output: &StepOutput) {
        let (Some(speculator), Some(shape)) = (&mut self.speculator, output.shape) else { return };
        let mut acceptances = Vec::new();
        for outputs in output.sequences.iter().filter(|outputs| outputs.samples.len() > 1) {
            let proposed = outputs.samples.len() - 1;
            let accepted = outputs.accepted_tokens(&output.sampled).len() - 1;
            acceptances.push(Acceptance { class: outputs.draft_class, proposed, accepted });
            self.drafted += proposed as u64;
            self.accepted += accepted as u64;
            if let Some(RunningSequence { sequence, cache }) = find_running(&mut self.running, outputs.id) {
                sequence.pending_tokens -= proposed - accepted;
                cache.num_computed_tokens -= proposed - accepted;
            }
        }
        // In a model that is split over devices, a plain step has only some of the sequences.
        let steps_for_all = shape.sequences as f64 / output.sequences.len() as f64;
        speculator.controller.learn(shape, output.seconds.map(|seconds| seconds * steps_for_all), &acceptances);
        if shape.is_verify_step() {
            self.awaits_verify_step = false;
        }
    }
}

fn find_running(running: &mut [RunningSequence], id: RequestId) -> Option<&mut RunningSequence> {
    running.iter_mut().find(|running| running.sequence.id == id)
}

/// Emits one sequence's events from a step, appends its new tokens, and says whether it has finished.
fn report(
    sequence: &mut Sequence,
    outputs: &SequenceOutputs,
    step: &mut StepOutput,
    mut emit: impl FnMut(Event),
) -> Result<Option<FinishReason>> {
    for (position, row) in outputs.logits.clone().zip(outputs.first_output..) {
        emit(Event::Logits { position, logits: take(&mut step.logits[row]) });
    }
    let mut all_logprobs = step.logprobs[outputs.first_logprob..].iter_mut().map(take);
    for (position, logprobs) in outputs.prompt_logprobs.clone().zip(&mut all_logprobs) {
        emit(Event::PromptLogprobs { position, logprobs });
    }
    for &id in outputs.accepted_tokens(&step.sampled) {
        let finish_reason = sequence.append(id)?;
        let logprobs = if sequence.request.logprobs.is_some() { all_logprobs.next() } else { None };
        emit(Event::Token { id, logprobs });
        if finish_reason.is_some() {
            return Ok(finish_reason);
        }
    }
    Ok(outputs.finishes.then_some(FinishReason::Length))
}
