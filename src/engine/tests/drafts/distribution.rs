//! Sampled replies follow the target's distribution, whatever is proposed.

use std::collections::BTreeMap;

use super::*;
use crate::{Request, Sampling};

/// The first token is sampled in a plain step, and the others are drafted for a verify step.
const TOKENS: usize = 3;
const TOP_K: usize = 3;
const REPLIES: u64 = 600;
/// With the 26 degrees of freedom of 27 replies, chance exceeds this once in 1,000 times.
const CHI_SQUARE_LIMIT: f64 = 54.05;

struct Case {
    engine: Engine,
    prompt: Vec<u32>,
    sampling: Sampling,
}

impl Case {
    /// A bias keeps the draft and the target to the same four tokens.
    fn new(name: &str, draft: Draft, prompt: &[u32], biased: &[u32]) -> Self {
        let logit_bias = biased.iter().map(|token| (*token, 100.0)).collect();
        let sampling = Sampling { temperature: 5.0, top_k: TOP_K as u32, logit_bias, ..Sampling::default() };
        Self { engine: load_with(&Fixture::named(name), draft, TOKENS - 1), prompt: prompt.to_vec(), sampling }
    }

    /// Each reply that can come, with its probability.
    fn expected(&mut self) -> Vec<(Vec<u32>, f64)> {
        let mut replies = vec![(Vec::new(), 1.0)];
        for _ in 0..TOKENS {
            let sequels = |(reply, chance): (Vec<u32>, f64)| {
                let mut logits = logits(&mut self.engine, &[&self.prompt[..], &reply].concat(), 512).pop().unwrap();
                for (token, bias) in &self.sampling.logit_bias {
                    logits[*token as usize] += bias;
                }
                let weight = |logit: f32| f64::from(logit / self.sampling.temperature).exp();
                let mut weights: Vec<(u32, f64)> = (0..).zip(logits.into_iter().map(weight)).collect();
                weights.sort_by(|one, other| other.1.total_cmp(&one.1));
                weights.truncate(TOP_K);
                let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
                weights
                    .into_iter()
                    .map(move |(token, weight)| ([&reply[..], &[token]].concat(), chance * weight / total))
            };
            replies = replies.into_iter().flat_map(sequels).collect();
        }
        replies
    }

    fn chi_square(&mut self, tamper: fn(&Engine, &mut ScheduledBatch)) -> f64 {
        let (mut counts, before) = (BTreeMap::<Vec<u32>, f64>::new(), self.engine.occupancy());
        for first_seed in (0..REPLIES).step_by(5) {
            let request = |seed| Request {
                sampling: Sampling { seed, ..self.sampling.clone() },
                ..generate(&self.prompt, TOKENS + 1)
            };
            let ids: Vec<_> =
                (first_seed..first_seed + 5).map(|seed| self.engine.submit(request(seed)).unwrap()).collect();
            let mut events = Vec::new();
            while !self.engine.is_idle() {
                step(&mut self.engine, &mut events, tamper);
            }
            for id in ids {
                *counts.entry(Outcome::of(id, &events).tokens[..TOKENS].to_vec()).or_default() += 1.0;
            }
        }
        let after = self.engine.occupancy();
        let [drafted, accepted] = [after.drafted - before.drafted, after.accepted - before.accepted];
        assert!(accepted > REPLIES / 20 && drafted - accepted > REPLIES / 20, "{accepted} of {drafted} were accepted");
        let term = |(reply, chance): (Vec<u32>, f64)| {
            let expected = chance * REPLIES as f64;
            (counts.remove(&reply).unwrap_or(0.0) - expected).powi(2) / expected
        };
        let sum = self.expected().into_iter().map(term).sum();
        if counts.is_empty() { sum } else { f64::INFINITY }
    }
}

const BIASED: [u32; 4] = [5, 70, 130, 201];

#[test]
fn with_another_model_but_not_if_its_tokens_do_not_follow_their_stated_distribution() {
    let mut case = Case::new("llama", model_draft("qwen2"), &[17, 4, 99], &BIASED);
    let sound = case.chi_square(|_, _| {});
    let broken = case.chi_square(|_, batch| {
        for params in batch.draft_steps.iter_mut().flat_map(|it| &mut it.step.samples) {
            params.seed = [1, 2];
        }
    });
    assert!(sound < CHI_SQUARE_LIMIT && broken > CHI_SQUARE_LIMIT, "{sound} with the rule, {broken} without");
}

#[test]
fn with_look_up() {
    let found = Case::new("llama", Draft::Ngram, &[5, 70, 130, 201, 5, 130, 70], &BIASED).chi_square(|_, _| {});
    assert!(found < CHI_SQUARE_LIMIT, "{found}");
}

#[test]
fn with_a_block() {
    let fixture = Fixture::named("ricursive-ripple");
    let prompt = reference::expected::<u32>(&fixture.folder.join("draft"), "prompt_ids").unwrap();
    let found = Case::new(&fixture.name, own_draft(&fixture), &prompt[0], &[]).chi_square(|_, _| {});
    assert!(found < CHI_SQUARE_LIMIT, "{found}");
}
