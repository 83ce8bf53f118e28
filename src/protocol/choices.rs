//! What chat completions and plain completions share: some parameters, and the envelope around their choices.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::generation::{stop_strings, token_limit};
use super::json::{Object, StringOr, deserialize, inside};
use super::responder::{Ending, new_id, to_json, unix_seconds};
use super::unknown_keys::refuse_unknown;
use super::{Generation, SseEvent, Usage};
use crate::Result;
use crate::chat::{Reply, Settings};

#[derive(Deserialize)]
struct Params {
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    n: Option<usize>,
    stop: Option<StringOr<Vec<String>>>,
    stream_options: Option<StreamOptions>,
    return_token_ids: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

/// What a response is to show besides the text.
#[derive(Clone, Copy, Debug)]
pub struct ChoiceOptions {
    pub is_streamed: bool,
    /// Whether a stream ends with a chunk that has the usage and no choices.
    include_usage: bool,
    /// Whether every chunk has the usage so far.
    continuous_usage: bool,
    pub return_token_ids: bool,
}

/// Reads the keys that the request's own API has left, and refuses those that remain.
pub fn read(keys: Object, defaults: &Settings) -> Result<(Generation, ChoiceOptions)> {
    let params: Params = deserialize(Value::Object(keys))?;
    let stream_options = params.stream_options.unwrap_or_default();
    refuse_unknown(&stream_options.rest).map_err(inside("stream_options"))?;

    let mut generation = Generation::read(params.rest, defaults)?;
    generation.replies_per_prompt = params.n.unwrap_or(1);
    generation.settings.stop.extend(stop_strings(params.stop));
    generation.settings.max_tokens = token_limit(params.max_completion_tokens, "max_completion_tokens")?
        .or(token_limit(params.max_tokens, "max_tokens")?);
    let options = ChoiceOptions {
        is_streamed: generation.is_streamed,
        include_usage: stream_options.include_usage.unwrap_or(false),
        continuous_usage: stream_options.continuous_usage_stats.unwrap_or(false),
        return_token_ids: params.return_token_ids.unwrap_or(false),
    };
    Ok((generation, options))
}

/// The fields that a response and all of its chunks have in common.
pub struct Envelope {
    id: String,
    created: i64,
    model: String,
    pub options: ChoiceOptions,
}

#[derive(Serialize)]
struct Body<'a, C> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: &'a [Choice<'a, C>],
    usage: Option<UsageBody>,
}

/// One reply, or one step of it. `content` has the fields of the API.
#[derive(Serialize)]
pub struct Choice<'a, C> {
    index: usize,
    #[serde(flatten)]
    content: C,
    finish_reason: Option<Ending>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
struct UsageBody {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens_details: Option<PromptTokensDetails>,
}

#[derive(Serialize)]
struct PromptTokensDetails {
    cached_tokens: usize,
}

impl Envelope {
    pub fn new(id_prefix: &str, model: String, options: ChoiceOptions) -> Self {
        Self { id: new_id(id_prefix), created: unix_seconds(), model, options }
    }

    /// `ids` are the tokens that `content` adds, and `ended` is the reply once it is done.
    pub fn choice<'a, C>(&self, index: usize, content: C, ids: &'a [u32], ended: Option<&Reply>) -> Choice<'a, C> {
        let token_ids = self.options.return_token_ids.then_some(ids);
        Choice { index, content, finish_reason: ended.map(Ending::of), token_ids }
    }

    pub fn whole<C: Serialize>(&self, object: &'static str, choices: &[Choice<C>], usage: Usage) -> String {
        to_json(&self.body(object, choices, Some(usage)))
    }

    pub fn chunk<C: Serialize>(&self, object: &'static str, choice: Choice<C>, usage: Usage) -> SseEvent {
        SseEvent::unnamed(&self.body(object, &[choice], self.options.continuous_usage.then_some(usage)))
    }

    pub fn end(&self, object: &'static str, usage: Usage) -> Vec<SseEvent> {
        let mut events = Vec::new();
        if self.options.include_usage {
            events.push(SseEvent::unnamed(&self.body::<()>(object, &[], Some(usage))));
        }
        events.push(done());
        events
    }

    #[cfg(feature = "http")]
    pub fn fail(error: &super::ApiError) -> Vec<SseEvent> {
        vec![SseEvent::unnamed(&error.openai()), done()]
    }

    fn body<'a, C>(&'a self, object: &'static str, choices: &'a [Choice<C>], usage: Option<Usage>) -> Body<'a, C> {
        let usage = usage.map(|usage| UsageBody {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.generated_tokens,
            total_tokens: usage.prompt_tokens + usage.generated_tokens,
            prompt_tokens_details: usage.cached_tokens.map(|cached_tokens| PromptTokensDetails { cached_tokens }),
        });
        Body { id: &self.id, object, created: self.created, model: &self.model, choices, usage }
    }
}

/// The data of a stream's last event, which is not JSON.
pub const DONE: &str = "[DONE]";

fn done() -> SseEvent {
    SseEvent { name: None, data: DONE.into() }
}

/// Gives the bytes that a token adds to a text. They may be part of a character.
pub type TokenBytes = Box<dyn Fn(u32) -> Vec<u8> + Send>;

/// How log-probabilities show the token `id`. Part of a character is spelled out, so that no two tokens look alike.
pub fn token_text(id: u32, bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok("") => format!("token_id:{id}"),
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}
