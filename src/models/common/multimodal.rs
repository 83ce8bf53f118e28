//! Finds the language model in the checkpoint of a multimodal model. Its vision and audio towers are not loaded.

use super::expect_one_of;
use crate::Result;
use crate::config::{Config, TEXT_SECTION};
use crate::layers::ModelBuilder;

const TIE_KEY: &str = "tie_word_embeddings";

/// Returns the section that describes the language model, whose `model_type` must be one of `model_types`. A config
/// without that section is the language model's own.
pub fn text_config(config: &Config, model_types: &[&str]) -> Result<Config> {
    let Some(mut text) = config.section(TEXT_SECTION)? else { return Ok(config.clone()) };
    expect_one_of(&text, "model_type", model_types)?;
    // Releases state the tie at either level, and some have the other level's default written out beside it.
    if let Some(is_tied) = config.get::<bool>(TIE_KEY)? {
        text.set(TIE_KEY, (is_tied || text.or(TIE_KEY, false)?).into());
    }
    Ok(text)
}

/// Gives the language model's tensors the names that they have in a model of text alone, and passes over those of the
/// modules `towers`, with or without `model.` before them.
pub fn skip_towers(builder: &mut ModelBuilder, towers: &'static [&'static str]) {
    builder.weights.remap_names(without_language_model);
    builder.weights.skip(move |name| {
        name.strip_prefix("model.").unwrap_or(name).split_once('.').is_some_and(|(first, _)| towers.contains(&first))
    });
}

/// `language_model` is a decoder in newer exports, and a decoder with its head in older ones.
fn without_language_model(name: &str) -> Option<String> {
    let rest = name.strip_prefix("model.").unwrap_or(name).strip_prefix("language_model.")?;
    Some(if rest.starts_with("model.") || rest.starts_with("lm_head.") { rest.into() } else { format!("model.{rest}") })
}
