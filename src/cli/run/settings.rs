//! The options that change how a reply is sampled and where it ends.

use crate::chat::Settings;
use crate::{Result, Sampling};

#[derive(Debug, clap::Args)]
pub struct SettingsArgs {
    /// The most tokens to generate [default: until the model stops or the context is full]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// 0 takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens; 0 for all [default: the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Draw from the likeliest tokens whose probabilities add up to P [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Drop tokens less likely than P times the likeliest [default: the model's]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Discourage tokens that have occurred; 1 for not at all [default: the model's]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Makes sampling repeatable [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Go on past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,
}

impl SettingsArgs {
    /// Returns the checkpoint's `settings` with what the options change, and with a fresh seed unless one is given.
    pub fn apply_to(&self, mut settings: Settings) -> Result<Settings> {
        let sampling = &mut settings.sampling;
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repetition_penalty = self.repetition_penalty.unwrap_or(sampling.repetition_penalty);
        sampling.seed = self.seed.unwrap_or_else(Sampling::random_seed);
        sampling.check()?;

        let has_truncation = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        if has_truncation && self.temperature.is_none() && sampling.temperature == 0.0 {
            log::warn!("this reply is greedy by default, so --top-k, --top-p and --min-p need a --temperature");
        }
        if self.ignore_eos {
            settings.end_tokens.clear();
        }
        settings.stop.extend_from_slice(&self.stop);
        settings.max_tokens = self.max_tokens;
        Ok(settings)
    }
}
