//! The body of a chat request.

use serde::Deserialize;
use serde_json::Value;

use crate::Result;
use crate::chat::{Conversation, Settings};
use crate::protocol::Generation;
use crate::protocol::choices::{self, ChoiceOptions};
use crate::protocol::conversation::ConversationParams;
use crate::protocol::json::{Object, StringOr, deserialize, inside, parse};
use crate::protocol::output_constraints::{ResponseFormat, ToolChoiceObject, tool_choice};

#[derive(Debug)]
pub struct ChatRequest {
    pub conversation: Conversation,
    pub generation: Generation,
    /// Whether the oldest turns may give way if the conversation does not fit the context.
    pub may_truncate: bool,
    pub(super) options: ChoiceOptions,
    pub(super) hides_reasoning: bool,
}

#[derive(Deserialize)]
struct Params {
    tool_choice: Option<StringOr<ToolChoiceObject>>,
    parallel_tool_calls: Option<bool>,
    response_format: Option<ResponseFormat>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    truncation: Option<Truncation>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Truncation {
    Auto,
    Disabled,
}

impl ChatRequest {
    /// `defaults` are the model's settings.
    pub fn parse(body: &[u8], defaults: &Settings) -> Result<Self> {
        let (mut conversation, reasoning, rest) = parse::<ConversationParams>(body)?.read()?;
        let params: Params = deserialize(Value::Object(rest))?;
        let (mut generation, options) = choices::read(params.rest, defaults)?;

        let settings = &mut generation.settings;
        settings.thinking_budget = reasoning.budget;
        settings.tool_choice = tool_choice(params.tool_choice, &mut conversation.tools)?;
        settings.parallel_calls = params.parallel_tool_calls.unwrap_or(true);
        if let Some(format) = params.response_format {
            settings.schema = format.into_schema().map_err(inside("response_format"))?;
        }
        generation.logprobs = Generation::logprobs_of(params.logprobs, params.top_logprobs)?;
        let may_truncate = params.truncation == Some(Truncation::Auto);
        Ok(Self { conversation, generation, may_truncate, options, hides_reasoning: reasoning.is_hidden })
    }
}
