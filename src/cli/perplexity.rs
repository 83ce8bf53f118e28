//! `warpweft perplexity`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde_json::json;

use super::logits::for_each_position;
use super::progress::token_bar;
use super::{ModelArgs, print, print_json};
use crate::chat::Tokenizer;
use crate::runtime::text_file;
use crate::{EngineOptions, Error, Result};

const DEFAULT_WINDOW: usize = 512;
/// The tokens in a step bound the logits in memory: 78 MB for a vocabulary of 152,000.
const CHUNK: usize = 128;

#[derive(Debug, clap::Args)]
#[command(mut_arg("context", |context| context.help("The tokens in each window [default: 512]")))]
pub struct PerplexityArgs {
    /// The UTF-8 text to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    #[command(flatten)]
    pub(super) model: ModelArgs,
}

pub async fn run(args: &PerplexityArgs, json: bool) -> Result<()> {
    let text = text_file::read(&args.text)?;
    let (checkpoint, _) = args.model.preview().await?;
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
    let options = EngineOptions { context: Some(window), chunk: CHUNK, ..args.model.engine_options().await? };
    let mut engine = args.model.load(&options).await?;

    let tokens = ids.len() / window * (window - 1);
    let bar = token_bar("scoring", tokens);
    let mut nats = 0.0;
    for ids in ids.chunks_exact(window) {
        for_each_position(&mut engine, ids, |position, logits| {
            if let Some(&next) = ids.get(position + 1) {
                nats += negative_log_likelihood(logits, next);
                bar.inc(1);
            }
            Ok(())
        })
        .await?;
    }
    drop(bar);

    let (perplexity, bits_per_weight) = ((nats / tokens as f64).exp(), engine.bits_per_weight());
    if !perplexity.is_finite() {
        return Err(Error::Checkpoint("the model's logits are not finite; its weights may be damaged".into()));
    }
    if json {
        return print_json(&json!({ "perplexity": perplexity, "tokens": tokens, "bits_per_weight": bits_per_weight }));
    }
    print(format_args!("perplexity {perplexity:.4} over {tokens} tokens, at {bits_per_weight:.2} bits a weight\n"))
}

/// Returns −ln softmax(logits)[id]. The engine has checked `id`, as part of the prompt.
fn negative_log_likelihood(logits: &[f32], id: u32) -> f64 {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    sum.ln() - f64::from(logits[id as usize] - largest)
}
