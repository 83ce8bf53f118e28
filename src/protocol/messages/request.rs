//! The body of a request for a message, or for its count of tokens.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::chat::{Conversation, Message, Role, Settings, ToolChoice};
use crate::protocol::Generation;
use crate::protocol::blocks::{append_paragraph, append_reasoning, turn_of};
use crate::protocol::content::{self, Content, OnMedia, Part};
use crate::protocol::generation::{stop_strings, token_limit};
use crate::protocol::json::{Object, StringOr, inside, parse, required};
use crate::protocol::output_constraints::ResponseFormat;
use crate::protocol::reasoning::Reasoning;
use crate::protocol::unknown_keys::refuse_unknown;
use crate::{Error, Result};

/// Claude Code starts its system prompt with a line for Anthropic's billing. The line differs in each session, so it
/// would keep sessions from sharing the prefix cache, and it means nothing to a model.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Debug)]
pub struct MessagesRequest {
    pub conversation: Conversation,
    pub generation: Generation,
    pub(super) hides_reasoning: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Params {
    system: Option<Content>,
    messages: Option<Vec<InputMessage>>,
    max_tokens: Option<i64>,
    stop_sequences: Option<StringOr<Vec<String>>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoiceParam>,
    output_config: Option<OutputConfig>,
    /// This is the earlier name of `output_config.format`.
    output_format: Option<ResponseFormat>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct InputMessage {
    role: Option<Role>,
    content: Option<Content>,
    /// A system message may change the effort from there on.
    output_config: Option<OutputConfig>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<String>,
    format: Option<ResponseFormat>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Tool {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    input_examples: Option<Vec<Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ToolChoiceParam {
    #[serde(rename = "type")]
    kind: Option<ToolChoiceKind>,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ToolChoiceKind {
    Auto,
    None,
    Any,
    Tool,
}

impl MessagesRequest {
    /// Reads a request for a message. `defaults` are the model's settings.
    pub fn parse(body: &[u8], defaults: &Settings) -> Result<Self> {
        let request = Self::parse_for_counting(body, defaults)?;
        required(request.generation.settings.max_tokens, "max_tokens")?;
        Ok(request)
    }

    /// Reads a request for a count of tokens, which needs no `max_tokens`.
    pub fn parse_for_counting(body: &[u8], defaults: &Settings) -> Result<Self> {
        let params: Params = parse(body)?;
        let output = params.output_config.unwrap_or_default();
        refuse_unknown(&output.rest).map_err(inside("output_config"))?;
        let messages = params.messages.filter(|messages| !messages.is_empty());
        let messages = messages.ok_or_else(|| Error::invalid_param("messages", "is missing or empty"))?;

        let (mut reasoning, rest) = Reasoning::read(params.rest)?;
        let latest_effort = messages.iter().rev().find_map(|message| message.output_config.as_ref()?.effort.clone());
        reasoning.effort = reasoning.effort.or(latest_effort).or(output.effort);

        let mut conversation = read_conversation(params.system, messages)?;
        reasoning.apply_to(&mut conversation);
        for (index, tool) in params.tools.into_iter().flatten().enumerate() {
            conversation.tools.push(tool.into_function().map_err(inside(format_args!("tools[{index}]")))?);
        }

        let mut generation = Generation::read(rest, defaults)?;
        let settings = &mut generation.settings;
        settings.max_tokens = token_limit(params.max_tokens, "max_tokens")?;
        settings.stop.extend(stop_strings(params.stop_sequences));
        settings.thinking_budget = reasoning.budget;
        if let Some(format) = output.format.or(params.output_format) {
            settings.schema = format.into_schema().map_err(inside("output_config.format"))?;
        }
        if let Some(choice) = params.tool_choice {
            settings.parallel_calls = choice.disable_parallel_tool_use != Some(true);
            settings.tool_choice = match choice.kind {
                None | Some(ToolChoiceKind::Auto) => ToolChoice::Auto,
                Some(ToolChoiceKind::None) => ToolChoice::None,
                Some(ToolChoiceKind::Any) => ToolChoice::Required,
                Some(ToolChoiceKind::Tool) => ToolChoice::Named(required(choice.name, "tool_choice.name")?),
            };
        }
        Ok(Self { conversation, generation, hides_reasoning: reasoning.is_hidden })
    }
}

fn read_conversation(system: Option<Content>, messages: Vec<InputMessage>) -> Result<Conversation> {
    let mut conversation = Conversation::new(Vec::new());
    let system = content::text(system, "system", OnMedia::Refuse)?;
    let system = match system.strip_prefix(BILLING_LINE) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, after)| after),
        None => &system,
    };
    if !system.is_empty() {
        conversation.messages.push(Message::new(Role::System, system));
    }

    let newest_user = messages.iter().rposition(|message| message.role == Some(Role::User));
    for (index, message) in messages.into_iter().enumerate() {
        add_message(&mut conversation, message, Some(index) == newest_user)
            .map_err(inside(format_args!("messages[{index}]")))?;
    }

    // In this API, a last message of the assistant's is the start of the reply.
    if let Some(last) = conversation.messages.last()
        && last.role == Role::Assistant
        && !last.extra.contains_key("tool_calls")
    {
        if last.content.is_empty() && last.reasoning.is_none() {
            conversation.messages.pop();
        } else {
            conversation.continue_final_message = true;
            conversation.add_generation_prompt = false;
        }
    }
    Ok(conversation)
}

fn add_message(conversation: &mut Conversation, message: InputMessage, is_newest_user: bool) -> Result<()> {
    let role = required(message.role, "role")?;
    let blocks = match message.content {
        Some(StringOr::String(text)) => vec![Part { kind: Some("text".into()), text: Some(text), ..Part::default() }],
        Some(StringOr::Other(blocks)) => blocks,
        None if role == Role::User => return Err(Error::invalid_param("content", "is missing")),
        None => Vec::new(),
    };
    // A tool that reads a PDF puts its pages beside the result.
    let has_result = blocks.iter().any(|block| block.kind.as_deref() == Some("tool_result"));
    let on_media = if is_newest_user && !has_result { OnMedia::Refuse } else { OnMedia::Omit };
    for (index, block) in blocks.into_iter().enumerate() {
        add_block(conversation, role, block, on_media).map_err(inside(format_args!("content[{index}]")))?;
    }
    Ok(())
}

fn add_block(conversation: &mut Conversation, role: Role, block: Part, on_media: OnMedia) -> Result<()> {
    match block.kind.as_deref() {
        Some("thinking") => append_reasoning(conversation, &required(block.thinking, "thinking")?),
        // Only Anthropic's models can read this.
        Some("redacted_thinking") => {}
        Some("tool_use") => {
            let id = required(block.id, "id")?;
            let name = required(block.name, "name")?;
            turn_of(conversation, role).add_call(&id, &name, block.input.unwrap_or_default());
        }
        Some("tool_result") => {
            let id = required(block.tool_use_id, "tool_use_id")?;
            let text = content::nested_text(block.content, "content", OnMedia::Omit)?;
            conversation.messages.push(Message::tool_result(&id, text));
        }
        _ => append_paragraph(&mut turn_of(conversation, role).content, &block.into_text(on_media)?),
    }
    Ok(())
}

impl Tool {
    /// The same tool in OpenAI's shape, which templates expect.
    fn into_function(self) -> Result<Value> {
        if self.kind.is_some_and(|kind| kind != "custom") {
            return Err(Error::invalid_param("type", "names a built-in tool; only the client's own are supported"));
        }
        let mut description = self.description.unwrap_or_default();
        for example in self.input_examples.into_iter().flatten() {
            append_paragraph(&mut description, &format!("Example input: {example}"));
        }
        let mut function = json!({
            "name": required(self.name, "name")?,
            "description": description,
            "parameters": required(self.input_schema, "input_schema")?,
        });
        if self.strict == Some(true) {
            function["strict"] = true.into();
        }
        Ok(json!({"type": "function", "function": function}))
    }
}
