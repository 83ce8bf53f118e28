//! Chooses how many tokens to propose, from how often proposals have stood and how long rounds have taken.
//!
//! Time is counted in plain steps. Rounds that are not expected to pay are experiments, and are run on credit.

use std::collections::{HashMap, VecDeque};

use super::ngram::LONGEST_MATCH;

/// So many rounds have the draft's natural length, whatever comes of them.
const OPENING_ROUNDS: u64 = 6;
/// What experiments may lose in a row.
const MOST_CREDIT: f64 = 12.0;
/// What each plain step earns for them.
const CREDIT_A_STEP: f64 = 0.02;
/// What a proposal is taken to cost before any round has been timed.
const NOMINAL_COST: f64 = 0.06;
/// A verdict's weight falls by this factor with each later one.
const MEMORY: f64 = 0.97;
/// Plain steps get slower with the context, so they are timed again after so many rounds.
const ROUNDS_BETWEEN_TIMINGS: u32 = 64;
const KEPT_TIMINGS: usize = 6;
const ENOUGH_TIMINGS: usize = 3;

/// The kind of a step in which every sequence replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub sequences: usize,
    /// The most proposals of one of them; 0 in a plain step.
    pub length: usize,
}

/// What could be proposed for one sequence.
#[derive(Clone, Copy, Debug)]
pub struct DraftBudget {
    /// Proposals of one class are taken to be equally good. For a look-up it is the length of the match.
    pub class: usize,
    pub most: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Acceptance {
    pub class: usize,
    pub proposed: usize,
    pub accepted: usize,
}

pub struct DraftLengthController {
    natural_length: usize,
    /// If set, every round is as long as this allows.
    pub pinned_length: Option<usize>,
    rounds: u64,
    rounds_since_timing: u32,
    credit: f64,
    /// For each class, the weights of acceptances and of rejections.
    records: [[f64; 2]; LONGEST_MATCH + 1],
    seconds: HashMap<StepShape, VecDeque<f64>>,
}

impl DraftLengthController {
    pub fn new(natural_length: usize) -> Self {
        Self {
            natural_length,
            pinned_length: None,
            rounds: 0,
            rounds_since_timing: 0,
            credit: MOST_CREDIT,
            records: [[1.0; 2]; LONGEST_MATCH + 1],
            seconds: HashMap::new(),
        }
    }

    /// The most proposals that any of these sequences should get; 0 for a plain step.
    pub fn length(&self, prospects: &[DraftBudget]) -> usize {
        let (sequences, most) = (prospects.len(), prospects.iter().map(|it| it.most).max().unwrap_or(0));
        if let Some(length) = self.pinned_length.or((self.rounds < OPENING_ROUNDS).then_some(self.natural_length)) {
            return length.min(most);
        }
        if self.plain_seconds(sequences).is_none() || self.rounds_since_timing >= ROUNDS_BETWEEN_TIMINGS {
            return 0;
        }
        let speed = |length: usize| {
            let tokens: f64 = prospects.iter().map(|it| self.expected_tokens(it.class, length.min(it.most))).sum();
            tokens / sequences as f64 / self.cost(StepShape { sequences, length })
        };
        let best = (1..=most).map(|length| (length, speed(length))).max_by(|one, other| one.1.total_cmp(&other.1));
        best.filter(|(_, speed)| *speed > 1.0 || self.credit > 0.0).map_or(0, |(length, _)| length)
    }

    /// `seconds` is `None` if the step's time says nothing of later ones.
    pub fn learn(&mut self, shape: StepShape, seconds: Option<f64>, acceptances: &[Acceptance]) {
        let mut earned = CREDIT_A_STEP;
        if shape.length > 0 {
            let cost = seconds.zip(self.plain_seconds(shape.sequences)).map(|(seconds, plain)| seconds / plain);
            let accepted: usize = acceptances.iter().map(|verdict| verdict.accepted).sum();
            earned = 1.0 + accepted as f64 / shape.sequences as f64 - cost.unwrap_or_else(|| self.cost(shape));
            self.rounds += 1;
        }
        self.rounds_since_timing = if shape.length > 0 { self.rounds_since_timing.saturating_add(1) } else { 0 };
        self.credit = (self.credit + earned).clamp(-MOST_CREDIT, MOST_CREDIT);
        for &Acceptance { class, proposed, accepted } in acceptances {
            // Proposals after the first that failed were never judged.
            for outcome in (0..proposed.min(accepted + 1)).map(|index| usize::from(index == accepted)) {
                self.records[class] = self.records[class].map(|weight| weight * MEMORY);
                self.records[class][outcome] += 1.0;
            }
        }
        if let Some(seconds) = seconds {
            let timings = self.seconds.entry(shape).or_default();
            timings.truncate(KEPT_TIMINGS - 1);
            timings.push_front(seconds);
        }
    }

    fn expected_tokens(&self, class: usize, proposals: usize) -> f64 {
        let [accepted, rejected] = self.records[class];
        (0..=proposals as i32).map(|run| (accepted / (accepted + rejected)).powi(run)).sum()
    }

    /// A length that has not been timed is scaled from the nearest that has.
    fn cost(&self, shape: StepShape) -> f64 {
        let timed = self.seconds.keys().filter(|other| other.sequences == shape.sequences && other.length > 0);
        let nearest = timed.min_by_key(|other| (other.length.abs_diff(shape.length), other.length));
        let each = nearest.zip(self.plain_seconds(shape.sequences)).map_or(NOMINAL_COST, |(other, plain)| {
            (typical(&self.seconds[other]) / plain - 1.0).max(0.0) / other.length as f64
        });
        1.0 + each * shape.length as f64
    }

    fn plain_seconds(&self, sequences: usize) -> Option<f64> {
        let timings = self.seconds.get(&StepShape { sequences, length: 0 });
        timings.filter(|timings| timings.len() >= ENOUGH_TIMINGS).map(typical).filter(|seconds| *seconds > 0.0)
    }
}

/// The mean, without the longest if there are several: a host that was busy elsewhere makes a step seem slow.
fn typical(timings: &VecDeque<f64>) -> f64 {
    let (sum, longest) = (timings.iter().sum::<f64>(), timings.iter().copied().fold(0.0, f64::max));
    if timings.len() > 1 { (sum - longest) / (timings.len() - 1) as f64 } else { sum }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    /// Generates so many tokens on a made-up clock. Gives the tokens a plain step's time, and the last round's length.
    fn speed(
        controller: &mut DraftLengthController,
        tokens: usize,
        chance: f32,
        cost: impl Fn(f64) -> f64,
    ) -> (f64, usize) {
        let (mut random, mut made, mut time, mut last_length) = (Random::new(1), 0, 0.0, 0);
        while made < tokens {
            let length = controller.length(&[DraftBudget { class: 0, most: 15 }]);
            let accepted = (0..length).take_while(|_| random.chance(chance)).count();
            let seconds = if length > 0 { cost(length as f64) } else { 1.0 };
            controller.learn(
                StepShape { sequences: 1, length },
                Some(seconds),
                &[Acceptance { class: 0, proposed: length, accepted }],
            );
            (made, time) = (made + accepted + 1, time + seconds);
            last_length = if length > 0 { length } else { last_length };
        }
        (made as f64 / time, last_length)
    }

    #[test]
    fn a_draft_that_is_always_wrong_loses_little_and_is_taken_up_again_when_it_improves() {
        type Cost = fn(f64) -> f64;
        let costs: [(usize, Cost); 3] = [(3, |k| 1.1 + 0.4 * k), (7, |k| 1.05 + 0.07 * k), (15, |k| 1.2 + 0.08 * k)];
        for (natural_length, cost) in costs {
            let controller = &mut DraftLengthController::new(natural_length);
            assert!(speed(controller, 512, 0.0, cost).0 > 0.93);
            assert!(speed(controller, 5000, 0.0, cost).0 > 0.975);
            assert!(speed(controller, 1000, 0.9, cost).0 > 1.25);
        }
    }

    #[test]
    fn the_length_follows_the_acceptance_and_the_cost() {
        let length = |chance, each: f64| speed(&mut DraftLengthController::new(3), 3000, chance, |k| 1.0 + each * k).1;
        assert!(length(0.95, 0.05) >= 10);
        assert!((2..=6).contains(&length(0.6, 0.05)));
        assert!(length(0.6, 0.35) <= 2);
    }
}
