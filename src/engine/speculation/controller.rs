//! The draft-length controller. It chooses how many tokens to draft, from how often draft tokens have been accepted
//! and how long verify steps have taken.
//!
//! Time is counted in plain decode steps. A verify step that is not expected to pay is an experiment, and runs on a
//! credit that plain steps slowly earn back. So a bad draft costs little, and is taken up again if it improves.

use std::collections::{HashMap, VecDeque};

use super::ngram::LONGEST_MATCH;
use crate::engine::batch::StepShape;

/// This many verify steps have the default draft length, whatever comes of them.
const WARM_UP_STEPS: u64 = 6;
/// The time that experiments may lose in a row.
const MAX_CREDIT: f64 = 12.0;
/// The credit that each plain step earns.
const CREDIT_PER_STEP: f64 = 0.02;
/// The time that a draft token is taken to cost before any verify step has been timed.
const NOMINAL_COST: f64 = 0.06;
/// The weight of a draft token's outcome falls by this factor with each later one.
const DECAY: f64 = 0.97;
/// Plain steps get slower as the context grows, so they are timed again after this many verify steps.
const STEPS_BETWEEN_TIMINGS: u32 = 64;
const KEPT_TIMINGS: usize = 6;
const ENOUGH_TIMINGS: usize = 3;

/// What could be drafted for one sequence.
#[derive(Clone, Copy, Debug)]
pub struct DraftBudget {
    /// Draft tokens of one class are taken to be equally good. With n-gram look-up, it is the length of the match.
    pub class: usize,
    pub max_length: usize,
}

/// How one sequence's draft tokens fared in a verify step.
#[derive(Clone, Copy, Debug)]
pub struct Acceptance {
    pub class: usize,
    pub proposed: usize,
    pub accepted: usize,
}

/// Decaying counts of the draft tokens of one class.
#[derive(Clone, Copy)]
struct Outcomes {
    accepted: f64,
    rejected: f64,
}

impl Outcomes {
    fn count(&mut self, is_accepted: bool) {
        self.accepted *= DECAY;
        self.rejected *= DECAY;
        if is_accepted {
            self.accepted += 1.0;
        } else {
            self.rejected += 1.0;
        }
    }
}

pub struct DraftLengthController {
    default_length: usize,
    /// If this is set, every draft has this length, as far as its budget allows.
    pub pinned_length: Option<usize>,
    verify_steps: u64,
    verify_steps_since_timing: u32,
    credit: f64,
    /// The outcomes of each class of draft tokens.
    outcomes: [Outcomes; LONGEST_MATCH + 1],
    /// The latest durations of steps of each shape, the newest first.
    seconds: HashMap<StepShape, VecDeque<f64>>,
}

impl DraftLengthController {
    pub fn new(default_length: usize) -> Self {
        Self {
            default_length,
            pinned_length: None,
            verify_steps: 0,
            verify_steps_since_timing: 0,
            credit: MAX_CREDIT,
            outcomes: [Outcomes { accepted: 1.0, rejected: 1.0 }; LONGEST_MATCH + 1],
            seconds: HashMap::new(),
        }
    }

    /// The most draft tokens that any of these sequences should get; 0 asks for a plain step.
    pub fn length(&self, budgets: &[DraftBudget]) -> usize {
        let sequences = budgets.len();
        let max_length = budgets.iter().map(|budget| budget.max_length).max().unwrap_or(0);
        if let Some(length) = self.pinned_length {
            return length.min(max_length);
        }
        if self.verify_steps < WARM_UP_STEPS {
            return self.default_length.min(max_length);
        }
        if self.plain_seconds(sequences).is_none() || self.verify_steps_since_timing >= STEPS_BETWEEN_TIMINGS {
            return 0;
        }
        match self.best_length(budgets) {
            Some((length, speed_up)) if speed_up > 1.0 || self.credit > 0.0 => length,
            _ => 0,
        }
    }

    /// Does what [`length`](Self::length) does, but makes no experiment. Those would hold up a prefill for nothing.
    pub fn winning_length(&self, budgets: &[DraftBudget]) -> usize {
        if self.pinned_length.is_some() {
            return self.length(budgets);
        }
        let is_informed = self.verify_steps >= WARM_UP_STEPS && self.plain_seconds(budgets.len()).is_some();
        self.best_length(budgets).filter(|(_, speed_up)| is_informed && *speed_up > 1.0).map_or(0, |(length, _)| length)
    }

    /// The draft length that promises the most tokens a second, and its speed-up over plain steps.
    fn best_length(&self, budgets: &[DraftBudget]) -> Option<(usize, f64)> {
        let sequences = budgets.len();
        let speed_up = |length: usize| {
            let tokens: f64 = budgets.iter().map(|it| self.expected_tokens(it.class, length.min(it.max_length))).sum();
            tokens / sequences as f64 / self.cost(StepShape { sequences, length })
        };
        let max_length = budgets.iter().map(|budget| budget.max_length).max()?;
        let speed_ups = (1..=max_length).map(|length| (length, speed_up(length)));
        speed_ups.max_by(|(_, one), (_, other)| one.total_cmp(other))
    }

    /// Learns from a step that has finished. `seconds` is `None` if the step's duration says nothing of later ones.
    pub fn learn(&mut self, shape: StepShape, seconds: Option<f64>, acceptances: &[Acceptance]) {
        let earned;
        if shape.is_verify_step() {
            let cost = match (seconds, self.plain_seconds(shape.sequences)) {
                (Some(seconds), Some(plain)) => seconds / plain,
                _ => self.cost(shape),
            };
            let accepted: usize = acceptances.iter().map(|acceptance| acceptance.accepted).sum();
            earned = 1.0 + accepted as f64 / shape.sequences as f64 - cost;
            self.verify_steps += 1;
            self.verify_steps_since_timing = self.verify_steps_since_timing.saturating_add(1);
        } else {
            earned = CREDIT_PER_STEP;
            self.verify_steps_since_timing = 0;
        }
        self.credit = (self.credit + earned).clamp(-MAX_CREDIT, MAX_CREDIT);
        for &Acceptance { class, proposed, accepted } in acceptances {
            // The draft tokens after the first rejected one were never judged.
            for index in 0..proposed.min(accepted + 1) {
                self.outcomes[class].count(index < accepted);
            }
        }
        if let Some(seconds) = seconds {
            let timings = self.seconds.entry(timing_key(shape)).or_default();
            timings.truncate(KEPT_TIMINGS - 1);
            timings.push_front(seconds);
        }
    }

    /// The mean number of tokens that a sequence gains from a verify step with `length` draft tokens.
    fn expected_tokens(&self, class: usize, length: usize) -> f64 {
        let Outcomes { accepted, rejected } = self.outcomes[class];
        let acceptance_rate = accepted / (accepted + rejected);
        (0..=length as i32).map(|run| acceptance_rate.powi(run)).sum()
    }

    /// The duration of a verify step, in plain steps. A length that has not been timed is scaled from the nearest one
    /// that has.
    fn cost(&self, shape: StepShape) -> f64 {
        let sequences = timing_key(shape).sequences;
        let timed = self.seconds.keys().filter(|other| other.sequences == sequences && other.is_verify_step());
        let nearest = timed.min_by_key(|other| (other.length.abs_diff(shape.length), other.length));
        let cost_per_token = match (nearest, self.plain_seconds(shape.sequences)) {
            (Some(other), Some(plain)) => (typical(&self.seconds[other]) / plain - 1.0).max(0.0) / other.length as f64,
            _ => NOMINAL_COST,
        };
        1.0 + cost_per_token * shape.length as f64
    }

    fn plain_seconds(&self, sequences: usize) -> Option<f64> {
        let timings = self.seconds.get(&timing_key(StepShape { sequences, length: 0 }));
        timings.filter(|timings| timings.len() >= ENOUGH_TIMINGS).map(typical).filter(|seconds| *seconds > 0.0)
    }
}

/// Rounds the number of sequences up to three significant bits. In a large batch it changes all the time, and steps
/// with nearly as many sequences take nearly as long.
fn timing_key(shape: StepShape) -> StepShape {
    let unit = shape.sequences.next_power_of_two().div_ceil(8);
    StepShape { sequences: shape.sequences.next_multiple_of(unit), ..shape }
}

/// The mean of the timings, without the longest if there are several: a busy host makes a step seem slow.
fn typical(timings: &VecDeque<f64>) -> f64 {
    let sum: f64 = timings.iter().sum();
    let longest = timings.iter().copied().fold(0.0, f64::max);
    if timings.len() > 1 { (sum - longest) / (timings.len() - 1) as f64 } else { sum }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    /// Generates so many tokens on a made-up clock. Returns the speed-up and the last draft's length.
    fn speed(
        controller: &mut DraftLengthController,
        tokens: usize,
        chance: f32,
        cost: impl Fn(f64) -> f64,
    ) -> (f64, usize) {
        let (mut random, mut made, mut time, mut last_length) = (Random::new(1), 0, 0.0, 0);
        while made < tokens {
            let length = controller.length(&[DraftBudget { class: 0, max_length: 15 }]);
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
        for (default_length, cost) in costs {
            let controller = &mut DraftLengthController::new(default_length);
            assert!(speed(controller, 512, 0.0, cost).0 > 0.93);
            assert!(speed(controller, 5000, 0.0, cost).0 > 0.975);
            assert!(speed(controller, 1000, 0.9, cost).0 > 1.25);
        }
    }

    #[test]
    fn beside_a_prefill_only_a_draft_that_wins_runs() {
        let budgets = [DraftBudget { class: 0, max_length: 3 }];
        let controller = &mut DraftLengthController::new(3);
        assert_eq!([controller.length(&budgets), controller.winning_length(&budgets)], [3, 0]);
        speed(controller, 300, 0.9, |k| 1.0 + 0.1 * k);
        assert_eq!(controller.winning_length(&budgets), 3);
        speed(controller, 1000, 0.0, |k| 1.0 + 0.1 * k);
        assert_eq!(controller.winning_length(&budgets), 0);
    }

    #[test]
    fn the_length_follows_the_acceptance_and_the_cost() {
        let length = |chance, each: f64| speed(&mut DraftLengthController::new(3), 3000, chance, |k| 1.0 + each * k).1;
        assert!(length(0.95, 0.05) >= 10);
        assert!((2..=6).contains(&length(0.6, 0.05)));
        assert!(length(0.6, 0.35) <= 2);
    }
}
