//! The models that the windows offer, and the format and context that they propose for any model.

use std::sync::LazyLock;

use crate::engine::SMALLEST_DEFAULT_CONTEXT;
use crate::kernels::PAGE_TOKENS;
use crate::{Checkpoint, EngineOptions, Inspection, Quant, Result, inspect};

/// Enough for a long chat or a few pages of a file. A proposal gives up a finer format before it gives up this.
const WANTED_CONTEXT: usize = 8192;
/// What a proposal takes a GPU to have that does not say.
const ASSUMED_BUDGET_BYTES: u64 = 4_000_000_000;

macro_rules! embedded {
    ($($file:literal),* $(,)?) => { [$(($file, include_str!(concat!("../../models/", $file)))),*] };
}

const CONFIGS: &[(&str, &str)] = &embedded![
    "nemotron-3-nano-30b-a3b.json",
    "nemotron-3-nano-4b.json",
    "qwen3-0.6b.json",
    "ripple-65b-preview.json",
    "sarvam-105b.json",
    "sarvam-30b.json",
    "smollm2-135m.json",
    "smollm2-360m.json",
    "zaya1-8b.json",
];

/// One model of `models/catalogue.json`.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Entry {
    /// On the hub.
    pub id: String,
    pub name: String,
    pub about: String,
    /// A file in `models/`.
    config: String,
    /// Of the weights. An estimate from the config, unless the model was `tried`.
    pub download_bytes: u64,
    /// Whether the released weights have been run.
    pub tried: bool,
}

/// Returns the catalogue, with the smallest model first.
pub fn entries() -> &'static [Entry] {
    static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("../../models/catalogue.json")).expect("the catalogue is valid")
    });
    &ENTRIES
}

impl Entry {
    /// The model's shape and memory, without any download.
    pub async fn inspect(&self, options: &EngineOptions) -> Result<Inspection> {
        let (_, config) = CONFIGS.iter().find(|(file, _)| *file == self.config).expect("every config is embedded");
        inspect(&Checkpoint::of_shape(&self.id, config), options).await
    }
}

/// How a model is to be loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub quant: Quant,
    pub context: usize,
}

/// One way to hold a model's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub quant: Quant,
    pub weight_bytes: u64,
    /// The longest context within the budget; 0 if the model does not fit. Without a budget, the model's own limit.
    pub longest_context: usize,
}

/// How a model fits a GPU.
#[derive(Clone, Debug)]
pub struct Fit {
    /// The largest first. One that would be no smaller than the weights as stored is left out.
    pub formats: Vec<Format>,
    /// `None` if nothing fits. Without a budget there is always one.
    pub proposal: Option<Choice>,
}

impl Fit {
    /// `budget` is the GPU's free memory in bytes, if that is known.
    pub fn new(model: &Inspection, budget: Option<u64>) -> Self {
        let formats = formats_within(model, budget);
        let proposal = match budget {
            Some(_) => propose(model, &formats),
            None => propose(model, &formats_within(model, Some(ASSUMED_BUDGET_BYTES))).or_else(|| {
                Some(Choice { quant: formats.last()?.quant, context: WANTED_CONTEXT.min(model.max_context) })
            }),
        };
        Self { formats, proposal }
    }
}

impl Format {
    /// Weights, scratch and the cache of one whole context.
    pub fn total_bytes(&self, model: &Inspection, context: usize) -> u64 {
        let cache_bytes = model.cache_bytes_per_token.saturating_mul(context.next_multiple_of(PAGE_TOKENS) as u64);
        self.weight_bytes.saturating_add(model.scratch_bytes).saturating_add(cache_bytes)
    }
}

fn formats_within(model: &Inspection, budget: Option<u64>) -> Vec<Format> {
    let page_bytes = model.cache_bytes_per_token * PAGE_TOKENS as u64;
    // Other programs come and go, so a twentieth is left to them.
    let usable = budget.map_or(u64::MAX, |budget| budget - budget / 20);
    let format = |&(quant, weight_bytes): &(Quant, u64)| {
        let spare = usable.checked_sub(weight_bytes.saturating_add(model.scratch_bytes));
        let pages = spare.map_or(0, |spare| spare.checked_div(page_bytes).unwrap_or(u64::MAX));
        let tokens = pages.saturating_mul(PAGE_TOKENS as u64).min(model.max_context as u64) as usize;
        let is_useful = tokens >= SMALLEST_DEFAULT_CONTEXT.min(model.max_context);
        Format { quant, weight_bytes, longest_context: if is_useful { tokens } else { 0 } }
    };
    let mut formats: Vec<Format> = model.weight_bytes.iter().map(format).collect();
    formats.dedup_by(|later, earlier| later.weight_bytes >= earlier.weight_bytes);
    formats
}

/// q8 answers almost as the stored weights do and reads half the bytes, so nothing larger is proposed.
fn propose(model: &Inspection, formats: &[Format]) -> Option<Choice> {
    let wanted = WANTED_CONTEXT.min(model.max_context);
    let candidates = &formats[formats.iter().position(|format| format.quant == Quant::Q8).unwrap_or(0)..];
    let format = candidates.iter().find(|format| format.longest_context >= wanted).or(candidates.last())?;
    (format.longest_context > 0).then(|| Choice { quant: format.quant, context: wanted.min(format.longest_context) })
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::*;

    fn inspection(entry: &Entry) -> Inspection {
        block_on(entry.inspect(&EngineOptions { max_sequences: 1, ..EngineOptions::default() })).unwrap()
    }

    #[test]
    fn every_entry_has_a_config_that_accounts_for_its_download() {
        for entry in entries() {
            let ratio = entry.download_bytes as f64 / inspection(entry).weight_bytes[0].1 as f64;
            assert!((0.99..1.01).contains(&ratio), "{}: {ratio}", entry.id);
        }
    }

    #[test]
    fn a_smaller_budget_costs_first_the_format_and_then_the_context() {
        let mut model = inspection(&entries()[0]);
        model.weight_bytes = vec![(Quant::None, 16_000_000), (Quant::Q8, 8_000_000), (Quant::Q4, 4_000_000)];
        (model.scratch_bytes, model.cache_bytes_per_token, model.max_context) = (1_000_000, 1000, 100_000);
        let proposal = |budget| Fit::new(&model, budget).proposal.map(|choice| (choice.quant, choice.context));
        assert_eq!(proposal(None), Some((Quant::Q8, 8192)));
        assert_eq!(proposal(Some(100_000_000)), Some((Quant::Q8, 8192)));
        assert_eq!(proposal(Some(16_000_000)), Some((Quant::Q4, 8192)));
        assert_eq!(proposal(Some(10_000_000)), Some((Quant::Q4, 4480)));
        assert_eq!(proposal(Some(5_400_000)), None);

        // Already quantised.
        model.weight_bytes = vec![(Quant::None, 8_000_000), (Quant::Q8, 8_000_000)];
        let fit = Fit::new(&model, Some(100_000_000));
        assert_eq!(fit.formats, [Format { quant: Quant::None, weight_bytes: 8_000_000, longest_context: 85_984 }]);
        assert_eq!(fit.proposal, Some(Choice { quant: Quant::None, context: 8192 }));
    }
}
