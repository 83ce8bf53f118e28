//! The body of a responses request.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ItemStore;
use super::input::{History, InputItem};
use super::tools::{Declared, Tools};
use crate::chat::{Conversation, Message, Role, Settings};
use crate::protocol::Generation;
use crate::protocol::generation::{stop_strings, token_limit};
use crate::protocol::json::{Object, StringOr, from_value, inside, parse, required};
use crate::protocol::output_constraints::{ResponseFormat, tool_choice};
use crate::protocol::reasoning::Reasoning;
use crate::protocol::unknown_keys::refuse_unknown;
use crate::{Error, Result};

#[derive(Debug)]
pub struct ResponsesRequest {
    pub conversation: Conversation,
    pub generation: Generation,
    pub(super) declared_tools: HashMap<String, Declared>,
    pub(super) echoed: EchoedParams,
    pub(super) hides_reasoning: bool,
    /// Whether later requests may refer to the output's items.
    pub(super) stores_items: bool,
}

/// The parameters that a response repeats.
#[derive(Debug, Serialize)]
pub struct EchoedParams {
    instructions: Option<String>,
    max_output_tokens: Option<i64>,
    metadata: Object,
    parallel_tool_calls: bool,
    temperature: f32,
    top_p: f32,
    tool_choice: Value,
    tools: Vec<Object>,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Params {
    instructions: Option<String>,
    input: Option<StringOr<Vec<InputItem>>>,
    tools: Option<Vec<Object>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    max_output_tokens: Option<i64>,
    stop: Option<StringOr<Vec<String>>>,
    text: Option<TextConfig>,
    include: Option<Vec<String>>,
    metadata: Option<Object>,
    store: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct TextConfig {
    format: Option<ResponseFormat>,
    #[serde(flatten)]
    rest: Object,
}

impl ResponsesRequest {
    /// `defaults` are the model's settings, and `store` has the items that the request may refer to.
    pub fn parse(body: &[u8], defaults: &Settings, store: &ItemStore) -> Result<Self> {
        let params: Params = parse(body)?;
        if params.include.iter().flatten().any(|name| name.ends_with("logprobs")) {
            return Err(Error::invalid_param(
                "include",
                "asks for log-probabilities, which only the completions APIs give",
            ));
        }
        let text = params.text.unwrap_or_default();
        refuse_unknown(&text.rest).map_err(inside("text"))?;
        let (mut reasoning, rest) = Reasoning::read(params.rest)?;
        let mut generation = Generation::read(rest, defaults)?;

        let system = params.instructions.iter().map(|text| Message::new(Role::System, text));
        let mut history =
            History { conversation: Conversation::new(system.collect()), tools: Tools::default(), effort: None };
        let tools = params.tools.unwrap_or_default();
        history.tools.add(tools.clone(), None)?;
        history.add_input(required(params.input, "input")?, store)?;
        let mut conversation = history.conversation;
        conversation.tools = history.tools.functions;
        reasoning.effort = history.effort.or(reasoning.effort);
        reasoning.apply_to(&mut conversation);

        let settings = &mut generation.settings;
        let choice = params.tool_choice.unwrap_or_else(|| "auto".into());
        settings.tool_choice = tool_choice(from_value(choice.clone(), "tool_choice")?, &mut conversation.tools)?;
        settings.parallel_calls = params.parallel_tool_calls.unwrap_or(true);
        settings.max_tokens = token_limit(params.max_output_tokens, "max_output_tokens")?;
        settings.stop.extend(stop_strings(params.stop));
        settings.thinking_budget = reasoning.budget;
        if let Some(format) = text.format {
            settings.schema = format.into_schema().map_err(inside("text.format"))?;
        }

        let echoed = EchoedParams {
            instructions: params.instructions,
            max_output_tokens: params.max_output_tokens,
            metadata: params.metadata.unwrap_or_default(),
            parallel_tool_calls: settings.parallel_calls,
            temperature: settings.sampling.temperature,
            top_p: settings.sampling.top_p,
            tool_choice: choice,
            tools,
        };
        Ok(Self {
            conversation,
            generation,
            declared_tools: history.tools.declared,
            echoed,
            hides_reasoning: reasoning.is_hidden,
            stores_items: params.store.unwrap_or(true),
        })
    }
}
