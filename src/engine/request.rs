//! What goes into the engine and what comes out.

use std::sync::Arc;

use super::grammar::Grammar;
use crate::kernels::MAX_TOP_LOGPROBS;
use crate::{Error, Result};

/// What an engine can take.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Token ids are below this.
    pub vocabulary: usize,
    /// The hidden size, which is the width of an embedding.
    pub width: usize,
    /// Whether the layers look the tokens up too, so that embeddings cannot stand in for them.
    pub needs_ids: bool,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// The number of LoRA adapters.
    pub adapters: usize,
    /// How many sequences can run at once. The device may hold fewer than the options asked for.
    #[cfg_attr(not(feature = "server"), allow(dead_code, reason = "only the server reports it"))]
    pub max_sequences: usize,
}

/// Names a submitted request in the engine's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

/// What a request starts from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Token ids.
    Ids(Vec<u32>),
    /// `[positions, hidden size]` values that stand in for rows of the embedding table. A model with per-layer
    /// embeddings refuses them.
    Embeddings(Vec<f32>),
}

impl Prompt {
    fn checked_length(&self, vocabulary: usize, width: usize) -> Result<usize> {
        let problem = match self {
            Self::Ids(ids) => match ids.iter().find(|id| **id as usize >= vocabulary) {
                Some(id) => format!("token id {id} is out of range; the vocabulary has {vocabulary} tokens"),
                None => return Ok(ids.len()),
            },
            Self::Embeddings(values) if !values.len().is_multiple_of(width) => {
                format!("{} values are not a whole number of embeddings of width {width}", values.len())
            }
            Self::Embeddings(values) if !values.iter().all(|value| value.is_finite()) => {
                "an embedding has a value that is not finite".into()
            }
            Self::Embeddings(values) => return Ok(values.len() / width),
        };
        Err(Error::request(problem))
    }
}

/// One sequence to continue or to score.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The start of the sequence.
    pub prompt: Prompt,
    /// The most tokens to generate; the context is a limit too. With 0 there is only prefill.
    pub max_tokens: usize,
    /// Generation ends after any of these tokens.
    pub end_tokens: Vec<u32>,
    /// How each token is chosen.
    pub sampling: Sampling,
    /// Whether to report [`Event::Logits`] for every position of the prompt.
    pub prompt_logits: bool,
    /// Whether each token comes with its [`Logprobs`], and with those of how many of the likeliest tokens, up to 20.
    pub logprobs: Option<usize>,
    /// Whether to report [`Event::PromptLogprobs`] for every token of the prompt but the first.
    pub prompt_logprobs: bool,
    /// Lengths after which a later prompt may differ from this one. A recurrent state cannot be rolled back, so the
    /// engine keeps a snapshot at the last page boundary before each, and at the ends of the prompt and of the reply.
    pub bookmarks: Vec<usize>,
    /// Requests share the prefix cache only if their salts are equal. Default: empty.
    ///
    /// Under one salt, a prompt matches in whole pages of 32 tokens, unless it continues a whole earlier prompt, or a
    /// prompt and its reply. So a client cannot read another's prompt by guessing one token at a time.
    pub cache_salt: String,
    /// Whether the request may read from the prefix cache and leave its tokens there. Default: true.
    pub cache_prompt: bool,
    /// An index into [`EngineOptions::adapters`](super::EngineOptions::adapters).
    pub adapter: Option<usize>,
    /// The first position that `prompt_logits` reports.
    pub(crate) first_logits: usize,
    pub(crate) grammar: Option<Arc<dyn Grammar>>,
}

impl Request {
    /// Greedy generation of up to `max_tokens` tokens, with no end token and no adapter.
    pub fn generate(prompt: Prompt, max_tokens: usize) -> Self {
        Self {
            prompt,
            max_tokens,
            end_tokens: Vec::new(),
            sampling: Sampling::default(),
            prompt_logits: false,
            logprobs: None,
            prompt_logprobs: false,
            bookmarks: Vec::new(),
            cache_salt: String::new(),
            cache_prompt: true,
            adapter: None,
            first_logits: 0,
            grammar: None,
        }
    }

    /// The logits at every position of the prompt, and no generation.
    pub fn logits(prompt: Prompt) -> Self {
        Self { prompt_logits: true, ..Self::generate(prompt, 0) }
    }

    /// The prompt's tokens; none if it has embeddings in their place.
    pub(crate) fn ids(&self) -> &[u32] {
        if let Prompt::Ids(ids) = &self.prompt { ids } else { &[] }
    }

    pub(crate) fn check(&self, Limits { vocabulary, width, needs_ids, context, adapters, .. }: Limits) -> Result<()> {
        self.sampling.check()?;
        if needs_ids && matches!(self.prompt, Prompt::Embeddings(_)) {
            return Err(Error::request("this model has per-layer embeddings, so its prompt must be token ids"));
        }
        let length = self.prompt.checked_length(vocabulary, width)?;
        if length == 0 {
            return Err(Error::request("the prompt is empty"));
        }
        if let Some((id, _)) = self.sampling.logit_bias.iter().find(|(id, _)| *id as usize >= vocabulary) {
            let problem = format!("has the token id {id}; the vocabulary has {vocabulary} tokens");
            return Err(Error::invalid_param("logit_bias", problem));
        }
        if let Some(count) = self.logprobs.filter(|count| *count > MAX_TOP_LOGPROBS) {
            let problem = format!("asks for {count} tokens at each position; the limit is {MAX_TOP_LOGPROBS}");
            return Err(Error::invalid_param("logprobs", problem));
        }
        if self.prompt_logprobs && self.ids().is_empty() {
            return Err(Error::invalid_param("prompt_logprobs", "is set, but embeddings have no log-probabilities"));
        }
        if let Some(index) = self.adapter.filter(|index| *index >= adapters) {
            return Err(Error::invalid_param("adapter", format!("is number {index}; the engine has {adapters}")));
        }
        if length > context || (length == context && self.max_tokens > 0) {
            return Err(Error::context_overflow(length, context));
        }
        Ok(())
    }
}

/// How a token is sampled from the logits. The default is greedy.
///
/// The steps apply in the order of transformers: biases, penalties, temperature, top-k, top-p, min-p.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this; 1 keeps all.
    pub top_p: f32,
    /// Drops tokens whose probability is under this share of the likeliest one's.
    pub min_p: f32,
    /// Divides the positive and multiplies the negative logits of tokens in the prompt or the reply; 1 does nothing.
    pub repetition_penalty: f32,
    /// This is taken off the logit of each token that the reply already has.
    pub presence_penalty: f32,
    /// This is taken off a token's logit once for each time that the reply has it.
    pub frequency_penalty: f32,
    /// Token ids, each with what is added to its logit: from -100 to 100.
    pub logit_bias: Vec<(u32, f32)>,
    /// The same seed samples the same tokens from the same logits, however requests are batched.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
        }
    }
}

impl Sampling {
    /// Refuses a setting that is out of its range.
    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("temperature", self.temperature, 0.0..=100.0),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01..=100.0),
            ("presence_penalty", self.presence_penalty, -100.0..=100.0),
            ("frequency_penalty", self.frequency_penalty, -100.0..=100.0),
        ];
        let biases = self.logit_bias.iter().map(|(_, bias)| ("a value of logit_bias", *bias, -100.0..=100.0));
        match ranges.into_iter().chain(biases).find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => {
                Err(Error::request(format!("{name} is {value}; it must be from {} to {}", range.start(), range.end())))
            }
            None => Ok(()),
        }
    }

    #[cfg(any(feature = "cli", feature = "http", feature = "web"))]
    pub(crate) fn random_seed() -> u64 {
        getrandom::u64().expect("the system has a source of random numbers")
    }

    pub(super) fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// It reached an end token or a stop string.
    Stop,
    /// It reached `max_tokens` or the end of the context.
    Length,
}

/// Natural logarithms of probabilities, from the model's own logits: no setting of [`Sampling`] changes them.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The log-probability of the token at this position.
    pub chosen: f32,
    /// The likeliest tokens with their log-probabilities, the best first.
    pub likeliest: Vec<(u32, f32)>,
}

/// Progress of one request. A request's events come in order; a cancelled request has no more of them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The logits that follow one position of the prompt.
    #[non_exhaustive]
    Logits {
        /// The position in the prompt, counted from 0.
        position: usize,
        /// One logit for each token of the vocabulary.
        logits: Vec<f32>,
    },
    /// How likely one of the prompt's tokens was.
    #[non_exhaustive]
    PromptLogprobs {
        /// The position in the prompt, counted from 0.
        position: usize,
        /// The token's log-probability, with as many of the likeliest tokens as [`Request::logprobs`] says.
        logprobs: Logprobs,
    },
    /// A generated token. An end token is reported too.
    #[non_exhaustive]
    Token {
        /// The token's id.
        id: u32,
        /// The token's log-probabilities, if the request asks for them.
        logprobs: Option<Logprobs>,
    },
    /// The request's last event.
    #[non_exhaustive]
    Finished {
        /// Why the request ended.
        reason: FinishReason,
        /// How many of the prompt's tokens came from the prefix cache.
        cached_tokens: usize,
    },
    /// The last event of a request for which no token could be sampled. Other requests go on.
    #[non_exhaustive]
    Failed {
        /// Why no token could be sampled.
        message: String,
    },
}
