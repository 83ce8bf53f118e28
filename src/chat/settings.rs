//! How a reply is sampled and where it ends.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::tokenizer::TokenizerConfig;
use super::{Template, Tokenizer};
use crate::config::Config;
use crate::{Checkpoint, Error, Prompt, Request, Result, Sampling};

/// What transformers uses when `do_sample` is on and `top_k` is not written.
const TRANSFORMERS_TOP_K: u32 = 50;

/// The logit bias that keeps a token from being drawn.
const SUPPRESSING_BIAS: f32 = -100.0;

/// The keys of a generation config that change transformers' result and that the sampler has no equivalent for, each
/// with the value that turns it off.
const UNSUPPORTED_KEYS: [(&str, f64); 9] = [
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("guidance_scale", 1.0),
];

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
    /// The reply ends just before any of these strings in its answer. They do not match in the reasoning or inside a
    /// tool call. There may be 64, of 1 to 1024 bytes each.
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
    /// The defaults for chat, from `generation_config.json`, or from `config.json` if there is no such file.
    ///
    /// Sampling takes the checkpoint's values, and is greedy only if it writes `do_sample` as false. If it does not
    /// write `do_sample`, the values that it leaves out are temperature 0.7, top-k 40 and top-p 0.95, since greedy chat
    /// tends to loop. The seed is 0.
    ///
    /// The end tokens are all that any of the checkpoint's files names, and those with which the chat template's format
    /// ends the assistant's turn. Those that are given as text count only if there is a tokenizer.
    pub async fn load(checkpoint: &Checkpoint, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        // A checkpoint whose template is missing or broken still has settings.
        if let Some(tokenizer) = tokenizer
            && let Ok(template) = Template::load(checkpoint).await.and_then(|it| it.paired_with(tokenizer))
        {
            return Self::load_for_template(checkpoint, tokenizer, &template).await;
        }
        Self::read(checkpoint, tokenizer, Purpose::Chat).await
    }

    /// The defaults for continuing a raw prompt. They differ from those of [`Settings::load`] in that the chat template
    /// plays no part and, as in transformers, sampling is greedy unless `do_sample` is written as true.
    pub async fn load_for_continuation(checkpoint: &Checkpoint, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        Self::read(checkpoint, tokenizer, Purpose::Continuation).await
    }

    /// As [`Settings::load`], for a template that has been loaded and paired with `tokenizer`.
    pub(super) async fn load_for_template(
        checkpoint: &Checkpoint,
        tokenizer: &Tokenizer,
        template: &Template,
    ) -> Result<Self> {
        let mut settings = Self::read(checkpoint, Some(tokenizer), Purpose::Chat).await?;
        let mut end_tokens = std::mem::take(&mut settings.end_tokens);
        template.correct_end_tokens(tokenizer, &mut end_tokens);
        settings.add_end_tokens(end_tokens);
        Ok(settings)
    }

    async fn read(checkpoint: &Checkpoint, tokenizer: Option<&Tokenizer>, purpose: Purpose) -> Result<Self> {
        let model = checkpoint.optional_config("config.json").await?;
        let (file_name, generation) = match checkpoint.file("generation_config.json").await? {
            Some(bytes) => ("generation_config.json", Config::parse("generation_config.json", bytes)?),
            None => ("config.json", model.clone()),
        };
        let sampling = read_sampling(&generation, purpose)?;
        sampling.check().map_err(|problem| Error::Checkpoint(format!("{file_name}: {problem}")))?;
        for (key, off) in UNSUPPORTED_KEYS {
            if generation.get::<f64>(key)?.is_some_and(|value| value != off) {
                log::warn!("{file_name}: `{key}` is not supported, so replies are sampled without it");
            }
        }

        let mut settings = Self::new(sampling, Vec::new());
        for config in [&generation, &model].into_iter().chain(&model.section("text_config")?) {
            settings.add_end_tokens(OneOrMany::<u32>::read(config, "eos_token_id")?);
            // A token that the model lacks needs no suppressing, and the engine would refuse a bias for it.
            if let Ok(Some(vocab_size)) = config.get::<u32>("vocab_size") {
                settings.sampling.logit_bias.retain(|(id, _)| *id < vocab_size);
            }
        }
        if let Some(tokenizer) = tokenizer {
            let texts = TokenizerConfig::load(checkpoint).await?.end_tokens()?;
            settings.add_end_tokens(texts.iter().filter_map(|text| tokenizer.id_of(text)));
            settings.stop = OneOrMany::read(&generation, "stop_strings")?;
        }
        Ok(settings)
    }

    fn add_end_tokens(&mut self, ids: impl IntoIterator<Item = u32>) {
        self.end_tokens.extend(ids);
        self.end_tokens.sort_unstable();
        self.end_tokens.dedup();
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

/// What the settings are for, which decides the sampling of a checkpoint that does not write `do_sample`.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Chat,
    Continuation,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one value of the right type, or a list of them")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T: serde::de::DeserializeOwned> OneOrMany<T> {
    fn read(config: &Config, key: &str) -> Result<Vec<T>> {
        Ok(match config.get::<Self>(key)? {
            Some(Self::One(value)) => vec![value],
            Some(Self::Many(values)) => values,
            None => Vec::new(),
        })
    }
}

/// The sampling that a generation config asks for.
fn read_sampling(generation: &Config, purpose: Purpose) -> Result<Sampling> {
    let samples_by_default = purpose == Purpose::Chat;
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
    Ok(Sampling {
        temperature: if samples { generation.or("temperature", defaults.temperature)? } else { 0.0 },
        top_k,
        top_p: generation.or("top_p", defaults.top_p)?,
        min_p: generation.or("min_p", defaults.min_p)?,
        repetition_penalty: generation.or("repetition_penalty", defaults.repetition_penalty)?,
        presence_penalty: generation.or("presence_penalty", defaults.presence_penalty)?,
        frequency_penalty: generation.or("frequency_penalty", defaults.frequency_penalty)?,
        logit_bias: read_suppressed_tokens(generation)?.into_iter().map(|id| (id, SUPPRESSING_BIAS)).collect(),
        ..defaults
    })
}

/// The tokens that may never be drawn: those of `suppress_tokens`, and the words of one token in `bad_words_ids`.
fn read_suppressed_tokens(generation: &Config) -> Result<BTreeSet<u32>> {
    let mut ids = generation.or("suppress_tokens", BTreeSet::new())?;
    let words = generation.or("bad_words_ids", Vec::<Vec<u32>>::new())?;
    if words.iter().any(|word| word.len() > 1) {
        log::warn!("the words of several tokens in the checkpoint's `bad_words_ids` are not suppressed");
    }
    ids.extend(words.iter().filter(|word| word.len() == 1).flatten());
    Ok(ids)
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
    fn raw_continuation_is_greedy_unless_do_sample_is_true() {
        for (json, temperature) in [(r#"{"temperature": 0.6}"#, 0.0), (r#"{"do_sample": true}"#, 1.0)] {
            let (_folder, files) = checkpoint(&[("generation_config.json", json)]);
            assert_eq!(
                block_on(Settings::load_for_continuation(&files, None)).unwrap().sampling.temperature,
                temperature
            );
        }
    }

    #[test]
    fn the_model_config_serves_only_if_there_is_no_generation_config() {
        let files = [("config.json", r#"{"temperature": 0.3, "stop_strings": "x"}"#), ("generation_config.json", "{}")];
        let settings = load(&files[..1]).unwrap();
        assert_eq!((settings.sampling.temperature, settings.stop), (0.3, vec!["x".into()]));
        assert_eq!(load(&files).unwrap().sampling.temperature, 0.7);
    }

    #[test]
    fn suppressed_tokens_become_biases() {
        let json = r#"{"suppress_tokens": [5, 3], "bad_words_ids": [[3], [7], [8, 9]]}"#;
        let biases = load(&[("generation_config.json", json)]).unwrap().sampling.logit_bias;
        assert_eq!(biases, [(3, -100.0), (5, -100.0), (7, -100.0)]);
        let config = r#"{"text_config": {"vocab_size": 6}}"#;
        let within = load(&[("generation_config.json", json), ("config.json", config)]).unwrap().sampling.logit_bias;
        assert_eq!(within, biases[..2]);
    }

    #[test]
    fn the_token_that_ends_the_assistants_turn_is_an_end_token() {
        let end_tokens = |turn: &str| {
            let template = ["{% for m in messages %}", turn, "{% endfor %}"].concat();
            load(&[("chat_template.jinja", &template)]).unwrap().end_tokens
        };
        assert_eq!(end_tokens("<s>{{ m.content }}\n</s>\n"), [257]);
        assert_eq!(end_tokens("<s>{{ m.content }}"), [256]);
        assert!(end_tokens("{{ m.content }} and </s>").is_empty());
    }

    #[test]
    fn a_bad_value_is_named_with_its_file() {
        for (json, key) in [(r#"{"top_p": 2}"#, "top_p"), (r#"{"eos_token_id": "2"}"#, "eos_token_id")] {
            let message = load(&[("generation_config.json", json)]).unwrap_err().to_string();
            assert!(message.starts_with("generation_config.json") && message.contains(key), "{message}");
        }
    }
}
