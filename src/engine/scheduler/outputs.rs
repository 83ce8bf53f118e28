//! What the scheduler does with the GPU's answers.

use std::mem::take;

use super::Scheduler;
use crate::engine::batch::{SequenceOutputs, StepOutput};
use crate::engine::speculation::Acceptance;
use crate::engine::{Event, FinishReason, RequestId};
use crate::kernels::Sampler;

impl Scheduler {
    /// For each draw under a grammar: its index, and a bit for each token that it may take. All earlier steps must have
    /// been accounted for. In a round, `recent` is the sampler's, with the proposals.
    pub fn masks(
        &mut self,
        sequences: &[SequenceOutputs],
        recent: &[u32],
        events: &mut Vec<(RequestId, Event)>,
    ) -> Vec<(u32, Vec<u32>)> {
        let mut masks = Vec::new();
        for SequenceOutputs { id, draws, .. } in sequences.iter().filter(|claim| !claim.draws.is_empty()) {
            let Some((sequence, seat)) = self.running.iter_mut().find(|(it, _)| it.id == *id) else { continue };
            let positions = (sequence.tokens.len()..).take(draws.len() - 1);
            match sequence.masks(positions.map(|position| recent[Sampler::recent_index(seat.number, position)])) {
                Ok(found) => masks.extend((draws.start as u32..).zip(found)),
                Err(error) => {
                    events.push((*id, Event::Failed { message: error.to_string() }));
                    self.remove(*id);
                }
            }
        }
        masks
    }

    /// Turns a step's results into events.
    pub fn update_from_output(&mut self, mut results: StepOutput, events: &mut Vec<(RequestId, Event)>) {
        self.wind_back(&results);
        for claim in results.sequences {
            let running = self.running.iter_mut().map(|(sequence, _)| sequence);
            let Some(sequence) = running.chain(&mut self.waiting).find(|it| it.id == claim.id) else { continue };
            let accepted_tokens = claim.accepted_tokens(&results.drawn);
            let mut report = |event| events.push((claim.id, event));
            for (position, output) in claim.logits.zip(claim.first_output..) {
                report(Event::Logits { position, logits: take(&mut results.logits[output]) });
            }
            let mut answers = results.logprobs[claim.first_inquiry..].iter_mut().map(take);
            for (position, logprobs) in claim.logprobs.zip(&mut answers) {
                report(Event::PromptLogprobs { position, logprobs });
            }
            let mut outcomes = accepted_tokens.iter().map(|&id| {
                sequence.accept(id).inspect(|_| {
                    report(Event::Token { id, logprobs: sequence.request.logprobs.and_then(|_| answers.next()) });
                })
            });
            let end = outcomes.find_map(Result::transpose).or(claim.completes.then_some(Ok(FinishReason::Length)));
            report(match end {
                None => continue,
                Some(Ok(reason)) => Event::Finished { reason, cached_tokens: sequence.cached_tokens.unwrap_or(0) },
                Some(Err(error)) => Event::Failed { message: error.to_string() },
            });
            self.remove(claim.id);
        }
    }

    /// Takes back the rows of rejected proposals, whose fixed state the GPU has already undone, and tells the governor.
    fn wind_back(&mut self, results: &StepOutput) {
        let Some((speculator, shape)) = self.speculator.as_mut().zip(results.shape) else { return };
        let mut acceptances = Vec::new();
        for claim @ SequenceOutputs { id, draws, class, .. } in
            results.sequences.iter().filter(|claim| claim.draws.len() > 1)
        {
            let (proposed, accepted) = (draws.len() - 1, claim.accepted_tokens(&results.drawn).len() - 1);
            acceptances.push(Acceptance { class: *class, proposed, accepted });
            (self.drafted, self.accepted) = (self.drafted + proposed as u64, self.accepted + accepted as u64);
            if let Some((sequence, seat)) = self.running.iter_mut().find(|(it, _)| it.id == *id) {
                sequence.unread -= proposed - accepted;
                seat.num_computed_tokens -= proposed - accepted;
            }
        }
        // In a model that is split, a plain step has only some of the sequences.
        let steps_for_all = shape.sequences as f64 / results.sequences.len() as f64;
        speculator.controller.learn(shape, results.seconds.map(|seconds| seconds * steps_for_all), &acceptances);
        self.awaits_verify_step &= shape.length == 0;
    }
}
