//! The bodies of `/api/chat` and `/api/generate`.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{KeepAlive, messages, options};
use crate::chat::{Conversation, Message, Role, Settings};
use crate::protocol::Generation;
use crate::protocol::content::ONLY_TEXT;
use crate::protocol::conversation::ConversationParams;
use crate::protocol::json::{Object, deserialize, from_value, inside, parse};
use crate::protocol::reasoning::Reasoning;
use crate::protocol::unknown_keys::refuse_unknown;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Chat,
    Generate,
}

/// What has to be known of any request before its model is loaded.
#[derive(Debug)]
pub struct Preamble {
    pub model: Option<String>,
    pub keep_alive: Option<KeepAlive>,
    /// Whether there is neither a message nor a prompt. Chat and generate then only load the model, or unload it.
    pub is_empty: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct PreambleParams {
    #[serde(alias = "name")]
    model: Option<String>,
    #[serde(default)]
    keep_alive: Value,
    messages: Option<Vec<IgnoredAny>>,
    prompt: Option<String>,
}

impl Preamble {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let PreambleParams { model, keep_alive, messages, prompt } = parse(body)?;
        let is_empty = messages.unwrap_or_default().is_empty() && prompt.unwrap_or_default().is_empty();
        Ok(Self { model, keep_alive: KeepAlive::read(&keep_alive)?, is_empty })
    }
}

#[derive(Debug)]
pub struct OllamaRequest {
    pub route: Route,
    pub prompt: OllamaPrompt,
    pub generation: Generation,
    /// Whether the oldest turns may give way if the conversation does not fit the context.
    pub may_truncate: bool,
    pub(super) hides_reasoning: bool,
}

#[derive(Debug)]
pub enum OllamaPrompt {
    /// `earlier` are the tokens that go before the conversation: the `context` of an earlier response.
    Conversation {
        conversation: Conversation,
        earlier: Vec<u32>,
    },
    Raw(String),
}

/// The keys that both routes have.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Params {
    stream: Option<bool>,
    #[serde(default)]
    format: Value,
    options: Option<Object>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    truncate: Option<bool>,
    shift: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Deserialize)]
struct GenerateParams {
    prompt: Option<String>,
    system: Option<String>,
    context: Option<Vec<u32>>,
    raw: Option<bool>,
    images: Option<Vec<IgnoredAny>>,
    #[serde(flatten)]
    rest: Object,
}

impl OllamaRequest {
    /// `defaults` are the model's settings. If it has no chat template, every prompt is raw.
    pub fn parse(body: &[u8], route: Route, defaults: &Settings, has_template: bool) -> Result<Self> {
        let params: Params = parse(body)?;
        let (prompt, reasoning, mut rest) = match route {
            Route::Chat => read_chat(params.rest)?,
            Route::Generate => read_generate(params.rest, has_template)?,
        };
        let mut options = params.options.unwrap_or_default();
        options.extend(["cache_salt", "cache_prompt"].into_iter().filter_map(|key| rest.shift_remove_entry(key)));
        rest.retain(|key, _| !["model", "keep_alive"].contains(&key.as_str()));
        refuse_unknown(&rest)?;
        if params.shift == Some(true) {
            return Err(Error::invalid_param("shift", "must be false; a reply ends where the context does"));
        }

        let mut generation = options::read(options, defaults).map_err(inside("options"))?;
        generation.is_streamed = params.stream.unwrap_or(true);
        generation.logprobs = Generation::logprobs_of(params.logprobs, params.top_logprobs)?;
        generation.settings.thinking_budget = reasoning.budget;
        generation.settings.schema = schema_of(params.format)?;
        if generation.settings.schema.is_some() && matches!(prompt, OllamaPrompt::Raw(_)) {
            return Err(Error::invalid_param("format", "needs the chat template, which a raw prompt does not use"));
        }
        let may_truncate = params.truncate == Some(true);
        Ok(Self { route, prompt, generation, may_truncate, hides_reasoning: reasoning.is_hidden })
    }
}

/// Returns the prompt, what the request says about reasoning, and the keys that are still to be read.
fn read_chat(mut keys: Object) -> Result<(OllamaPrompt, Reasoning, Object)> {
    if let Some(given) = keys.shift_remove("messages") {
        let mut list: Vec<Object> = from_value(given, "messages")?;
        messages::rewrite(&mut list);
        keys.entry("continue_final_message").or_insert(messages::ends_with_prefill(&list).into());
        keys.insert("messages".into(), list.into());
    }
    let (conversation, reasoning, rest) = deserialize::<ConversationParams>(Value::Object(keys))?.read()?;
    Ok((OllamaPrompt::Conversation { conversation, earlier: Vec::new() }, reasoning, rest))
}

fn read_generate(keys: Object, has_template: bool) -> Result<(OllamaPrompt, Reasoning, Object)> {
    let params: GenerateParams = deserialize(Value::Object(keys))?;
    if params.images.is_some_and(|images| !images.is_empty()) {
        return Err(Error::invalid_param("images", format!("is not empty; {ONLY_TEXT}")));
    }
    let (reasoning, rest) = Reasoning::read(params.rest)?;
    let (text, earlier) = (params.prompt.unwrap_or_default(), params.context.unwrap_or_default());
    let system = params.system.filter(|system| !system.is_empty());
    if params.raw == Some(true) || !has_template {
        if system.is_some() || !earlier.is_empty() {
            let key = if system.is_some() { "system" } else { "context" };
            return Err(Error::invalid_param(key, "needs the chat template, which a raw prompt does not use"));
        }
        return Ok((OllamaPrompt::Raw(text), reasoning, rest));
    }
    let system = system.map(|system| Message::new(Role::System, system));
    let mut conversation = Conversation::new(system.into_iter().chain([Message::new(Role::User, text)]).collect());
    reasoning.apply_to(&mut conversation);
    Ok((OllamaPrompt::Conversation { conversation, earlier }, reasoning, rest))
}

fn schema_of(format: Value) -> Result<Option<Value>> {
    match format {
        Value::Object(_) => Ok(Some(format)),
        _ if format == "json" => Ok(Some(json!({"type": "object"}))),
        _ if format.is_null() || format == "" => Ok(None),
        _ => Err(Error::invalid_param("format", "must be \"json\" or a JSON schema")),
    }
}
