//! The weight format and the context that the desktop app and the web page propose for a model.
//!
//! Whether something fits is for the engine's [`MemoryPlan`] to say. This module only chooses among what does.

use crate::engine::{MemoryPlan, SMALLEST_DEFAULT_CONTEXT};
use crate::{Inspection, Quant};

/// This context is enough for a long chat or a few pages of a file. A proposal gives up a finer format before it.
const WANTED_CONTEXT: usize = 8192;
/// A proposal assumes this much memory of a GPU that does not say.
const ASSUMED_BUDGET_BYTES: u64 = 4_000_000_000;

/// How a model is to be loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub quant: Quant,
    pub context: usize,
}

/// One weight format of a model.
pub struct Format<'a> {
    pub memory: &'a MemoryPlan,
    /// The longest context within the budget, or 0 if the model does not fit. Without a budget, it is the model's limit.
    pub longest_context: usize,
}

/// How a model fits a GPU.
pub struct Fit<'a> {
    /// The formats, with the largest first. One that is no smaller than the weights as stored is left out.
    pub formats: Vec<Format<'a>>,
    /// This is `None` if nothing fits. Without a budget there is always a proposal.
    pub proposal: Option<Choice>,
}

impl<'a> Fit<'a> {
    /// Fits `model` into `budget`, which is the GPU's free memory in bytes, if that is known.
    pub fn new(model: &'a Inspection, budget: Option<u64>) -> Self {
        let mut plans: Vec<&MemoryPlan> = model.plans.iter().collect();
        plans.dedup_by(|later, earlier| later.weight_bytes >= earlier.weight_bytes);

        let wanted_context = WANTED_CONTEXT.min(model.max_context);
        let mut proposal = propose(&plans, wanted_context, budget.unwrap_or(ASSUMED_BUDGET_BYTES));
        if proposal.is_none() && budget.is_none() {
            proposal = plans.last().map(|smallest| Choice { quant: smallest.quant, context: wanted_context });
        }

        let budget = budget.unwrap_or(u64::MAX);
        let format = |memory: &'a MemoryPlan| {
            let longest_context = if memory.fits(budget) { memory.longest_context(budget) } else { 0 };
            Format { memory, longest_context }
        };
        Self { formats: plans.into_iter().map(format).collect(), proposal }
    }
}

/// Proposes the finest format that leaves room for `wanted_context`, or else the smallest with a shorter context.
fn propose(plans: &[&MemoryPlan], wanted_context: usize, budget: u64) -> Option<Choice> {
    // q8 answers almost as the stored weights do and reads half the bytes, so nothing larger is proposed.
    let candidates = &plans[plans.iter().position(|plan| plan.quant == Quant::Q8).unwrap_or(0)..];
    let roomy = candidates.iter().find(|plan| plan.default_context(budget) >= wanted_context);
    let plan = roomy.or(candidates.last()).filter(|plan| plan.fits(budget))?;
    let context = plan.default_context(budget).max(SMALLEST_DEFAULT_CONTEXT).min(wanted_context);
    Some(Choice { quant: plan.quant, context })
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::*;
    use crate::EngineOptions;
    use crate::runtime::catalogue::entries;

    #[test]
    fn a_smaller_budget_costs_first_the_format_and_then_the_context() {
        let options = EngineOptions { max_sequences: 1, ..EngineOptions::default() };
        let mut model = block_on(entries()[0].inspect(&options)).unwrap();
        let [q8, q4] =
            [Quant::Q8, Quant::Q4].map(|quant| model.plans.iter().find(|plan| plan.quant == quant).unwrap().clone());
        let proposal = |budget| Fit::new(&model, budget).proposal.map(|choice| (choice.quant, choice.context));
        assert_eq!(proposal(None), Some((Quant::Q8, 8192)));
        assert_eq!(proposal(Some(2 * q8.total_bytes(8192))), Some((Quant::Q8, 8192)));
        assert_eq!(proposal(Some(q8.total_bytes(8192) - 1)), Some((Quant::Q4, 8192)));
        let (quant, context) = proposal(Some(q4.total_bytes(4096))).unwrap();
        assert!(quant == Quant::Q4 && (3500..4096).contains(&context), "{quant} {context}");
        assert_eq!(proposal(Some(q4.total_bytes(256))), Some((Quant::Q4, 256)));
        assert_eq!(proposal(Some(q4.total_bytes(256) - 1)), None);

        // A checkpoint that is already quantised has one format under two names.
        let mut as_stored = q8.clone();
        as_stored.quant = Quant::None;
        model.plans = vec![as_stored, q8.clone()];
        let fit = Fit::new(&model, Some(q8.total_bytes(4096)));
        assert_eq!(
            Vec::from_iter(fit.formats.iter().map(|it| (it.memory.quant, it.longest_context))),
            [(Quant::None, 4096)]
        );
        assert_eq!(fit.proposal.unwrap().quant, Quant::None);
    }
}
