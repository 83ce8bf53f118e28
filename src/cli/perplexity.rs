//! `warpweft perplexity`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde_json::json;

use super::logits::PromptLogits;
use super::progress::token_bar;
use super::source::open_or_fetch;
use super::{ModelArgs, job, print, print_json};
use crate::chat::Tokenizer;
use crate::runtime::text_file;
use crate::{Engine, EngineOptions, Error, HubFiles, Inspection, Result};

const DEFAULT_WINDOW: usize = 512;
/// The tokens in a step bound the logits in memory: 78 MB for a vocabulary of 152,000.
const CHUNK: usize = 128;
const REFERENCE_FLAG: &str = "--reference";

#[derive(Debug, clap::Args)]
#[command(mut_arg("context", |context| context.help("The tokens in each window [default: 512]")))]
pub struct PerplexityArgs {
    /// The UTF-8 text to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Also give the KL divergence from this copy of the model, which is loaded beside it, as stored
    #[arg(long, value_name = "MODEL")]
    reference: Option<String>,
    #[command(flatten)]
    pub(super) model: ModelArgs,
}

pub async fn run(args: &PerplexityArgs, json: bool) -> Result<()> {
    let text = text_file::read(&args.text)?;
    let (checkpoint, model) = args.model.preview().await?;
    let ids = Tokenizer::load(&checkpoint).await?.encode(&text)?;
    let window = args.model.context.map_or(DEFAULT_WINDOW, NonZeroUsize::get);
    if window < 2 {
        return Err(Error::request("--context must be at least 2, since a window's first token is not scored"));
    }
    if ids.len() < window {
        return Err(Error::request(format!(
            "{} has {} tokens, fewer than one window of {window}; give more text or a smaller --context",
            args.text.display(),
            ids.len()
        )));
    }
    if let Some(reference) = &args.reference {
        check_reference(reference, &model, &text, &ids).await?;
    }

    let options = EngineOptions { context: Some(window), chunk: CHUNK, ..args.model.engine_options().await? };
    let gpus = args.model.gpus().await?;
    let mut engine = job::load(&gpus, &args.model.checkpoint(HubFiles::All).await?, &options).await?;
    let mut reference = None;
    if let Some(name) = &args.reference {
        let checkpoint = open_or_fetch(REFERENCE_FLAG, name, HubFiles::All, crate::Quant::None).await?;
        let EngineOptions { precision, context, max_sequences, chunk, adapters, split, precompile, .. } = options;
        let as_stored = EngineOptions::default();
        let options =
            EngineOptions { precision, context, max_sequences, chunk, adapters, split, precompile, ..as_stored };
        // The usual advice, to choose another `--quant`, does not apply to the reference.
        let loaded = job::load(&gpus, &checkpoint, &options).await.map_err(|cause| {
            Error::Checkpoint(format!("the reference {} cannot be loaded beside the model: {cause}", checkpoint.name()))
        });
        reference = Some(loaded?);
    }
    let totals = score(&mut engine, reference.as_mut(), &ids, window).await?;
    totals.report(engine.bits_per_weight(), reference.is_some(), json)
}

/// Refuses, before any weights are fetched, a reference whose logits do not stand for the model's tokens.
async fn check_reference(name: &str, model: &Inspection, text: &str, ids: &[u32]) -> Result<()> {
    if job::is_split_over_ranks() {
        return Err(Error::request(format!("an MPI job holds one model, so it takes no {REFERENCE_FLAG}")));
    }
    let checkpoint = open_or_fetch(REFERENCE_FLAG, name, HubFiles::Text, crate::Quant::None).await?;
    let refuse = |problem: String| {
        Err(Error::request(format!("{} is not a copy of the same model: {problem}", checkpoint.name())))
    };
    let vocab_size = crate::inspect(&checkpoint, &EngineOptions::default()).await?.vocab_size;
    if vocab_size != model.vocab_size {
        return refuse(format!("its vocabulary has {vocab_size} tokens, not {}", model.vocab_size));
    }
    match Tokenizer::load_if_present(&checkpoint).await? {
        Some(tokenizer) if tokenizer.encode(text)? != ids => refuse("its tokenizer gives the text other ids".into()),
        _ => Ok(()),
    }
}

/// Runs each whole window of `ids` through the model, and through the reference in step with it.
async fn score(engine: &mut Engine, mut reference: Option<&mut Engine>, ids: &[u32], window: usize) -> Result<Totals> {
    let bar = token_bar("scoring", ids.len() / window * (window - 1));
    let mut totals = Totals::default();
    for ids in ids.chunks_exact(window) {
        let mut positions = PromptLogits::start(engine, ids)?;
        let mut reference_positions = reference.as_deref_mut().map(|it| PromptLogits::start(it, ids)).transpose()?;
        let mut next_ids = ids[1..].iter();
        loop {
            let reference_logits = match &mut reference_positions {
                Some(positions) => positions.next().await?,
                None => None,
            };
            let Some(logits) = positions.next().await? else { break };
            if let Some(&next) = next_ids.next() {
                totals.add(&logits, reference_logits.as_deref(), next as usize);
                bar.inc(1);
            }
        }
    }
    Ok(totals)
}

/// Sums over the positions that have been scored.
#[derive(Default)]
struct Totals {
    tokens: usize,
    /// This is the negative log-likelihood of the text.
    nats: f64,
    reference_nats: f64,
    /// This is KL(reference ‖ model), in nats.
    divergence: f64,
    same_top_tokens: usize,
}

impl Totals {
    /// Scores one position, at which the token `next` follows. The engine has checked it, as part of the prompt.
    fn add(&mut self, logits: &[f32], reference: Option<&[f32]>, next: usize) {
        let model = Softmax::of(logits);
        self.tokens += 1;
        self.nats -= model.log_probability(next);
        let Some(reference) = reference.map(Softmax::of) else { return };
        self.reference_nats -= reference.log_probability(next);
        self.same_top_tokens += usize::from(model.top_token == reference.top_token);
        for id in 0..logits.len() {
            let expected = reference.log_probability(id);
            self.divergence += expected.exp() * (expected - model.log_probability(id));
        }
    }

    fn report(&self, bits_per_weight: f64, has_reference: bool, json: bool) -> Result<()> {
        let tokens = self.tokens;
        let mean = |total: f64| total / tokens as f64;
        let (perplexity, reference_perplexity) = (mean(self.nats).exp(), mean(self.reference_nats).exp());
        for (whose, perplexity) in [("model", perplexity), ("reference", reference_perplexity)] {
            if !perplexity.is_finite() {
                return Err(Error::Checkpoint(format!(
                    "the {whose}'s logits are not finite; its weights may be damaged"
                )));
            }
        }
        let (divergence, agreement) = (mean(self.divergence), mean(self.same_top_tokens as f64));
        if json {
            let mut report = json!({ "perplexity": perplexity, "tokens": tokens, "bits_per_weight": bits_per_weight });
            if has_reference {
                report["reference_perplexity"] = reference_perplexity.into();
                report["kl_divergence"] = divergence.into();
                report["top_token_agreement"] = agreement.into();
            }
            return print_json(&report);
        }
        print(format_args!(
            "perplexity {perplexity:.4} over {tokens} tokens, at {bits_per_weight:.2} bits a weight\n"
        ))?;
        if has_reference {
            print(format_args!(
                "reference: perplexity {reference_perplexity:.4}, KL divergence {divergence:.4} nats a token, same top \
                 token {:.1}%\n",
                100.0 * agreement
            ))?;
        }
        Ok(())
    }
}

/// The distribution that one position's logits stand for.
struct Softmax<'a> {
    logits: &'a [f32],
    top_token: usize,
    log_sum_exp: f64,
}

impl<'a> Softmax<'a> {
    fn of(logits: &'a [f32]) -> Self {
        let top_token = (0..logits.len()).fold(0, |top, id| if logits[id] > logits[top] { id } else { top });
        let largest = logits[top_token];
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        Self { logits, top_token, log_sum_exp: f64::from(largest) + sum.ln() }
    }

    fn log_probability(&self, id: usize) -> f64 {
        f64::from(self.logits[id]) - self.log_sum_exp
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_divergence_is_weighed_by_the_reference() {
        let logits = |probabilities: [f32; 3], shift: f32| probabilities.map(|it| it.ln() + shift);
        let mut totals = Totals::default();
        totals.add(&logits([0.1, 0.7, 0.2], 100.0), Some(&logits([0.5, 0.25, 0.25], -3.0)), 2);
        totals.add(&logits([0.1, 0.7, 0.2], 0.0), Some(&logits([0.1, 0.7, 0.2], 9.0)), 1);
        let expected = 0.5 * 5f64.ln() + 0.25 * (0.25f64 / 0.7).ln() + 0.25 * 1.25f64.ln();
        assert!((totals.divergence - expected).abs() < 1e-5, "{}", totals.divergence);
        assert!((totals.nats + (0.2f64 * 0.7).ln()).abs() < 1e-5);
        assert!((totals.reference_nats + (0.25f64 * 0.7).ln()).abs() < 1e-5);
        assert_eq!((totals.tokens, totals.same_top_tokens), (2, 1));
    }
}
