//! What the scheduler does with the GPU's results.

use std::mem::take;

use super::Scheduler;
use crate::Result;
use crate::engine::batch::{SampleMask, SequenceOutputs, StepOutput};
use crate::engine::request::{Event, FinishReason, RequestId};
use crate::engine::sequence::{RunningSequence, Sequence};
use crate::engine::speculation::Acceptance;
use crate::kernels::Sampler;

/// A mask that takes less than this is not worth a step without its sequence.
const QUICK_MASK_SECONDS: f64 = 1e-3;

impl Scheduler {
    /// Computes the mask of each sample that is under a grammar. All earlier steps must have been accounted for. In a
    /// verify step, `recent` is a copy of the sampler's recent tokens, which has the draft tokens.
    pub fn masks(
        &mut self,
        sequences: &[SequenceOutputs],
        recent: &[u32],
        events: &mut Vec<(RequestId, Event)>,
    ) -> Vec<SampleMask> {
        let spawn = self.spawn_masks;
        let sampling = sequences.iter().filter(|outputs| !outputs.samples.is_empty());
        for SequenceOutputs { id, samples, .. } in sampling.clone() {
            // Only a verify step needs the slot, and its sequences are all running.
            let slot = self.running_index(*id).map_or(0, |index| self.running[index].cache.slot);
            if let Some(Sequence { tokens, masker: Some(masker), .. }) = self.find(*id) {
                let positions = (tokens.len()..).take(samples.len() - 1);
                masker.start(positions.map(|position| recent[Sampler::recent_index(slot, position)]).collect(), spawn);
            }
        }
        let mut masks = Vec::new();
        for SequenceOutputs { id, samples, .. } in sampling {
            let Some(Sequence { masker: Some(masker), .. }) = self.find(*id) else { continue };
            match masker.take() {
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
        self.steps_in_flight -= 1;
        if let Some(seconds) = output.seconds {
            // A step lasts at least as long as its masks, so only those that are well within it count as hidden.
            self.mask_patience = QUICK_MASK_SECONDS.max(seconds / 2.0);
        }
        self.roll_back_rejected_drafts(&output);
        for outputs in take(&mut output.sequences) {
            let id = outputs.id;
            let Some(sequence) = self.find(id) else { continue };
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
            if let Ok(index) = self.running.binary_search_by_key(&outputs.id, |running| running.sequence.id) {
                let RunningSequence { sequence, cache } = &mut self.running[index];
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
