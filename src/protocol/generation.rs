//! The parameters that every API takes: sampling, streaming, and the use of the prefix cache.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::json::{Object, StringOr, deserialize};
use super::unknown_keys::refuse_unknown;
use crate::chat::Settings;
use crate::{Error, Request, Result, Sampling};

const MAX_SALT_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 256;

/// How to generate the replies to one request, whichever API it came by.
#[derive(Debug)]
pub struct Generation {
    pub settings: Settings,
    pub is_streamed: bool,
    /// The request's `n`.
    pub replies_per_prompt: usize,
    /// How many of the likeliest tokens to report at each position. `None` reports no log-probabilities.
    pub logprobs: Option<usize>,
    cache_salt: String,
    cache_prompt: bool,
}

#[derive(Deserialize)]
struct Params {
    /// The server has chosen the model by now, and a tab has only one.
    #[serde(rename = "model")]
    _model: Option<String>,
    stream: Option<bool>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// Some clients write this as a float.
    top_k: Option<f64>,
    min_p: Option<f32>,
    #[serde(alias = "repeat_penalty")]
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<i128>,
    ignore_eos: Option<bool>,
    stop_token_ids: Option<Vec<u32>>,
    cache_salt: Option<String>,
    cache_prompt: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

impl Generation {
    /// The seeds of a prompt's replies are this far apart, so that the replies of neighbouring seeds have none in common.
    pub const SEED_STEP: u64 = 1 << 48;

    /// Reads the keys that the request's own API has left, and refuses those that remain. `defaults` are the model's.
    pub(super) fn read(keys: Object, defaults: &Settings) -> Result<Self> {
        let params: Params = deserialize(Value::Object(keys))?;
        refuse_unknown(&params.rest)?;

        let mut settings = defaults.clone();
        settings.sampling = params.sampling(&defaults.sampling)?;
        if params.ignore_eos == Some(true) {
            settings.end_tokens.clear();
        }
        let stop_tokens = params.stop_token_ids.unwrap_or_default();
        if stop_tokens.len() > MAX_STOP_TOKENS {
            return Err(Error::invalid_param("stop_token_ids", format!("has more than {MAX_STOP_TOKENS} entries")));
        }
        settings.end_tokens.extend(stop_tokens);

        let cache_salt = params.cache_salt.unwrap_or_default();
        if cache_salt.len() > MAX_SALT_BYTES {
            return Err(Error::invalid_param("cache_salt", format!("has more than {MAX_SALT_BYTES} bytes")));
        }
        Ok(Self {
            settings,
            is_streamed: params.stream.unwrap_or(false),
            replies_per_prompt: 1,
            logprobs: None,
            cache_salt,
            cache_prompt: params.cache_prompt.unwrap_or(true),
        })
    }

    /// The value for [`Self::logprobs`] in the APIs that have a switch `logprobs` and a count `top_logprobs`.
    pub(super) fn logprobs_of(is_on: Option<bool>, count: Option<usize>) -> Result<Option<usize>> {
        match (is_on, count.unwrap_or(0)) {
            (Some(true), count) => Ok(Some(count)),
            (_, 0) => Ok(None),
            _ => Err(Error::invalid_param("top_logprobs", "needs `logprobs` to be true")),
        }
    }

    /// Gives `request` what the settings do not hold. Requests share the prefix cache only if they have the same
    /// `cache_salt` and the same `tenant`, which is a number for the API key that they came with.
    pub fn apply_to(&self, request: &mut Request, tenant: usize) {
        request.logprobs = self.logprobs;
        // With neither, the salt stays empty, so that a program which serves its engine shares the cache with its API.
        if tenant > 0 || !self.cache_salt.is_empty() {
            request.cache_salt = format!("{tenant}:{}", self.cache_salt);
        }
        request.cache_prompt = self.cache_prompt;
    }
}

impl Params {
    fn sampling(&self, defaults: &Sampling) -> Result<Sampling> {
        let temperature = match (self.do_sample, self.temperature) {
            (Some(false), _) => 0.0,
            (_, Some(temperature)) => temperature,
            (Some(true), None) if defaults.temperature == 0.0 => 1.0,
            (_, None) => defaults.temperature,
        };
        let top_k = match self.top_k {
            None => defaults.top_k,
            // vLLM and SGLang turn top-k off with -1.
            Some(-1.0) => 0,
            Some(count) if count >= 0.0 && count.fract() == 0.0 => count as u32,
            Some(_) => return Err(Error::invalid_param("top_k", "must be a whole number from -1")),
        };
        // The model's own biases are its suppressed tokens, which a request's biases do not bring back.
        let mut logit_bias = self.logit_bias.clone().unwrap_or_default();
        logit_bias.extend(defaults.logit_bias.iter().copied());
        let sampling = Sampling {
            temperature,
            top_k,
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            logit_bias: logit_bias.into_iter().collect(),
            seed: self.seed.map_or_else(Sampling::random_seed, |seed| seed as u64),
        };
        sampling.check()?;
        Ok(sampling)
    }
}

/// The stop strings in a parameter that is a string or a list of them. An empty string stops nothing.
pub fn stop_strings(stop: Option<StringOr<Vec<String>>>) -> Vec<String> {
    let mut strings = match stop {
        None => Vec::new(),
        Some(StringOr::String(string)) => vec![string],
        Some(StringOr::Other(strings)) => strings,
    };
    strings.retain(|string| !string.is_empty());
    strings
}

/// The limit on a reply's length in the parameter `key`. With -1, llama.cpp's clients ask for none.
pub fn token_limit(tokens: Option<i64>, key: &str) -> Result<Option<usize>> {
    match tokens {
        None => Ok(None),
        Some(-1) => Ok(Some(usize::MAX)),
        Some(0..) => Ok(tokens.map(|tokens| usize::try_from(tokens).unwrap_or(usize::MAX))),
        Some(_) => Err(Error::invalid_param(key, "must be -1, 0 or more")),
    }
}
