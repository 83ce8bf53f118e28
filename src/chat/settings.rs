//! How a reply is sampled and where it ends.

use serde::Deserialize;

use super::Tokenizer;
use super::files::{self, SpecialToken};
use crate::weights::Config;
use crate::{Checkpoint, Error, Prompt, Request, Result, Sampling};

/// What transformers uses when `do_sample` is on and `top_k` is not written.
const TRANSFORMERS_TOP_K: u32 = 50;

/// How a reply is sampled and where it ends.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// How each token is chosen.
    pub sampling: Sampling,
    /// The most tokens to generate; without it, the context is the only limit.
    pub max_tokens: Option<usize>,
    /// The reply ends at any of these tokens.
    pub end_tokens: Vec<u32>,
    /// The reply ends just before any of these strings, in the reasoning too. At most 64, of 1 to 1024 bytes each.
    pub stop: Vec<String>,
    /// A JSON schema for the answer; the reasoning stays free. It needs the `grammar` feature.
    pub schema: Option<serde_json::Value>,
    /// Which of the conversation's tools may or must be called. Forcing a call needs the `grammar` feature.
    pub tool_choice: ToolChoice,
    /// Whether a reply may go on after its first call. Default: yes.
    pub parallel_calls: bool,
    /// The most tokens that the reasoning may use. After that many, the closing tag is forced and the answer follows.
    pub thinking_budget: Option<usize>,
}

/// Whether a reply calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It does not see the tools.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

impl Settings {
    /// The defaults for chat, with every end token that any of the checkpoint's files names.
    ///
    /// Sampling takes the values in `generation_config.json`, and is greedy only if that writes `do_sample` as false.
    /// If it does not write `do_sample`, the values that it leaves out are temperature 0.7, top-k 40 and top-p 0.95,
    /// since greedy chat tends to loop. The seed is 0. End tokens that are given as text count only if there is a
    /// tokenizer.
    pub async fn load(checkpoint: &Checkpoint, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        Self::read(checkpoint, tokenizer, true).await
    }

    /// The defaults for continuing a raw prompt. They differ from those of [`Settings::load`] in that, as in
    /// transformers, sampling is greedy unless `do_sample` is written as true.
    pub async fn load_for_continuation(checkpoint: &Checkpoint, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        Self::read(checkpoint, tokenizer, false).await
    }

    async fn read(checkpoint: &Checkpoint, tokenizer: Option<&Tokenizer>, samples_by_default: bool) -> Result<Self> {
        let generation = files::json(checkpoint, "generation_config.json").await?;
        let model = files::json(checkpoint, "config.json").await?;

        let mut end_tokens = Vec::new();
        for config in [&generation, &model].into_iter().chain(&model.section("text_config")?) {
            end_tokens.extend(config.get::<EndTokens>("eos_token_id")?.into_iter().flat_map(EndTokens::into_ids));
        }
        if let Some(tokenizer) = tokenizer {
            for file in files::special_token_files(checkpoint).await? {
                for key in ["eos_token", "eot_token"] {
                    end_tokens.extend(file.get::<SpecialToken>(key)?.and_then(|end| tokenizer.id_of(&end.into_text())));
                }
            }
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Ok(Self::new(sampling(&generation, samples_by_default)?, end_tokens))
    }

    pub(super) fn new(sampling: Sampling, end_tokens: Vec<u32>) -> Self {
        let tool_choice = ToolChoice::Auto;
        Self {
            sampling,
            max_tokens: None,
            end_tokens,
            stop: Vec::new(),
            schema: None,
            tool_choice,
            parallel_calls: true,
            thinking_budget: None,
        }
    }

    /// The request that continues `prompt` under these settings. Stop strings are a [`super::ReplyDecoder`]'s job,
    /// and schemas and tools that of [`super::Chat::prepare`].
    pub fn request(&self, prompt: Vec<u32>) -> Result<Request> {
        self.sampling.check()?;
        let request = Request::generate(Prompt::Ids(prompt), self.max_tokens.unwrap_or(usize::MAX));
        Ok(Request { end_tokens: self.end_tokens.clone(), sampling: self.sampling.clone(), ..request })
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum EndTokens {
    One(u32),
    Several(Vec<u32>),
}

impl EndTokens {
    fn into_ids(self) -> Vec<u32> {
        match self {
            Self::One(id) => vec![id],
            Self::Several(ids) => ids,
        }
    }
}

/// The sampling that a generation config asks for. `samples_by_default` decides if it does not write `do_sample`.
fn sampling(generation: &Config, samples_by_default: bool) -> Result<Sampling> {
    let do_sample = generation.get::<bool>("do_sample")?;
    let defaults = match do_sample {
        // `save_pretrained` leaves out the values that equal transformers' defaults, so here absence has a meaning.
        Some(true) => Sampling { temperature: 1.0, top_k: TRANSFORMERS_TOP_K, ..Sampling::default() },
        None if samples_by_default => Sampling { temperature: 0.7, top_k: 40, top_p: 0.95, ..Sampling::default() },
        _ => Sampling::default(),
    };
    let top_k = match generation.get::<i64>("top_k")? {
        None if !generation.has("top_k") => defaults.top_k,
        // transformers turns top-k off with null, and vLLM with -1.
        None | Some(-1) => 0,
        Some(_) => generation.require("top_k")?,
    };
    let samples = do_sample.unwrap_or(samples_by_default);
    let sampling = Sampling {
        temperature: if samples { generation.or("temperature", defaults.temperature)? } else { 0.0 },
        top_k,
        top_p: generation.or("top_p", defaults.top_p)?,
        min_p: generation.or("min_p", defaults.min_p)?,
        repetition_penalty: generation.or("repetition_penalty", defaults.repetition_penalty)?,
        ..defaults
    };
    sampling.check().map_err(|problem| Error::Checkpoint(format!("generation_config.json: {problem}")))?;
    Ok(sampling)
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::super::testing::{checkpoint, tokenizer};
    use super::*;

    fn load(files: &[(&str, &str)]) -> Result<Settings> {
        block_on(Settings::load(&checkpoint(files).1, Some(&tokenizer())))
    }

    #[test]
    fn end_tokens_are_the_union_of_every_file() {
        let settings = load(&[
            ("config.json", r#"{"eos_token_id": 1, "text_config": {"eos_token_id": 7}}"#),
            ("generation_config.json", r#"{"eos_token_id": [106, 1]}"#),
            ("tokenizer_config.json", r#"{"eos_token": "</s>"}"#),
            ("special_tokens_map.json", r#"{"eos_token": {"content": "<s>"}}"#),
        ]);
        assert_eq!(settings.unwrap().end_tokens, [1, 7, 106, 256, 257]);
    }

    #[test]
    fn sampling_keys_mean_what_they_do_in_transformers() {
        let read = |json| {
            let sampling = load(&[("generation_config.json", json)]).unwrap().sampling;
            (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty)
        };
        assert_eq!(read(r#"{"temperature": 0.6, "repetition_penalty": 1.1}"#), (0.6, 40, 0.95, 0.0, 1.1));
        assert_eq!(read("{}"), (0.7, 40, 0.95, 0.0, 1.0));
        assert_eq!(read(r#"{"do_sample": false, "temperature": 0.6}"#), (0.0, 0, 1.0, 0.0, 1.0));
        assert_eq!(read(r#"{"do_sample": true}"#), (1.0, 50, 1.0, 0.0, 1.0));
        assert_eq!(read(r#"{"do_sample": true, "top_k": null, "min_p": 0.1}"#), (1.0, 0, 1.0, 0.1, 1.0));
        assert_eq!(read(r#"{"do_sample": true, "top_k": -1, "top_p": 0.9}"#), (1.0, 0, 0.9, 0.0, 1.0));
        assert_eq!(read(r#"{"do_sample": true, "top_k": 20, "temperature": 0.6}"#), (0.6, 20, 1.0, 0.0, 1.0));
    }

    #[test]
    fn a_bad_value_is_named_with_its_file() {
        for (json, key) in [(r#"{"top_p": 2}"#, "top_p"), (r#"{"eos_token_id": "2"}"#, "eos_token_id")] {
            let message = load(&[("generation_config.json", json)]).unwrap_err().to_string();
            assert!(message.starts_with("generation_config.json") && message.contains(key), "{message}");
        }
    }
}
