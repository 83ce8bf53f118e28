//! What the APIs' requests have in common.

use serde_json::{Value, json};

use crate::chat::{Conversation, Fields, ReplyDecoder, Settings, ToolChoice};
use crate::engine::Limits;
use crate::server::{ApiError, Model, Options};
use crate::{Error, Request, Result, Sampling};

/// Keys that do not change an answer, or only advise.
const HARMLESS_KEYS: [&str; 14] = [
    "cache_control",
    "cache_prompt",
    "client_metadata",
    "context_management",
    "inference_geo",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
];

/// Whether an unsupported key has a value that asks for what happens anyway. Gateways fill in such defaults.
fn is_neutral(key: &str, value: &Value) -> bool {
    match key {
        _ if value.is_null() => true,
        "best_of" | "length_penalty" | "typical_p" => value.as_f64() == Some(1.0),
        "add_special_tokens" | "separate_reasoning" | "skip_special_tokens" | "stream_reasoning" => *value == true,
        "modalities" => *value == json!(["text"]),
        "truncation" => *value == "disabled",
        "verbosity" => *value == "medium",
        _ => [json!(false), json!(0), json!(""), json!([]), json!({})].contains(value),
    }
}

/// The replies that a request asks for.
pub struct Order {
    pub replies: Vec<(Request, ReplyDecoder)>,
    pub replies_per_prompt: usize,
    pub prompt_tokens: usize,
    pub is_streamed: bool,
}

pub struct Reader<'a> {
    pub fields: Fields,
    pub settings: Settings,
    pub order: Order,
    pub model: &'a Model,
    pub model_name: String,
    pub limits: Limits,
    adapter: Option<usize>,
    places: usize,
}

impl<'a> Reader<'a> {
    /// Takes the model and the sampling settings.
    pub fn new(mut fields: Fields, options: &'a Options, limits: Limits) -> Result<Self, ApiError> {
        let model = &options.model;
        let (model_name, adapter) = model.choose(fields.take("model")?)?;
        let mut settings = model.settings.clone();
        settings.sampling.seed = Sampling::random_seed();
        fields.read_sampling(&mut settings.sampling)?;
        if fields.take("ignore_eos")? == Some(true) {
            settings.end_tokens.clear();
        }
        let is_streamed = fields.take("stream")?.unwrap_or(false);
        let order = Order { replies: Vec::new(), replies_per_prompt: 1, prompt_tokens: 0, is_streamed };
        Ok(Self { fields, settings, order, model, model_name, limits, adapter, places: options.places })
    }

    pub fn read_stop(&mut self, key: &str) -> Result<()> {
        self.settings.stop = self.fields.strings(key)?;
        Ok(())
    }

    /// For the OpenAI APIs. A named function may stand in an object of its own.
    pub fn read_tool_choice(&mut self) -> Result<()> {
        self.settings.parallel_calls = self.fields.take("parallel_tool_calls")?.unwrap_or(true);
        let choice: Value = self.fields.take("tool_choice")?.unwrap_or("auto".into());
        let name = choice.get("function").unwrap_or(&choice)["name"].as_str().filter(|_| choice["type"] == "function");
        self.settings.tool_choice = match (choice.as_str(), name) {
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required"), _) => ToolChoice::Required,
            (_, Some(name)) => ToolChoice::Named(name.into()),
            _ => return Err(self.fields.refuse("tool_choice", "must be auto, none, required or a function")),
        };
        Ok(())
    }

    /// `format` has the `type`, and the `schema` either itself or under `json_schema`.
    pub fn read_format(&mut self, mut format: Fields) -> Result<()> {
        let kind = if format.entries.is_empty() { "text".into() } else { format.require::<String>("type")? };
        self.settings.schema = match kind.as_str() {
            "text" => None,
            "json_object" => Some(format.take("schema")?.unwrap_or(json!({"type": "object"}))),
            "json_schema" if format.entries.contains_key("schema") => Some(format.require("schema")?),
            "json_schema" => Some(format.object("json_schema")?.require("schema")?),
            _ => return Err(format.refuse("type", "must be text, json_object or json_schema")),
        };
        Ok(())
    }

    /// Refuses what has not been taken and could change the answer, before any time is spent on `prompts` prompts.
    pub fn check_rest(&mut self, prompts: usize) -> Result<()> {
        let matters =
            |(key, value): &(&String, &Value)| !HARMLESS_KEYS.contains(&key.as_str()) && !is_neutral(key, value);
        if let Some((key, _)) = self.fields.entries.iter().find(matters) {
            return Err(self.fields.refuse(key, "is not supported"));
        }
        match prompts.saturating_mul(self.order.replies_per_prompt) {
            replies if (1..=self.places).contains(&replies) => Ok(()),
            replies => Err(Error::request(format!(
                "the request asks for {replies} replies; it must be from 1 to {}, which --max-queue raises",
                self.places
            ))),
        }
    }

    /// Orders the assistant's next turn. This comes last.
    pub fn order_turn(&mut self, conversation: &Conversation, logprobs: Option<usize>) -> Result<()> {
        self.check_rest(1)?;
        let (request, decoder) =
            self.model.chat()?.prepare_within(conversation, &self.settings, self.limits.context)?;
        self.order_replies(Request { logprobs, ..request }, &decoder)
    }

    /// Each reply to one prompt has a seed of its own.
    pub fn order_replies(&mut self, mut request: Request, decoder: &ReplyDecoder) -> Result<()> {
        request.adapter = self.adapter;
        request.check(self.limits)?;
        self.order.prompt_tokens += request.ids().len();
        for _ in 0..self.order.replies_per_prompt {
            self.order.replies.push((request.clone(), decoder.clone()));
            // So large a step that the replies of neighbouring seeds have none in common.
            request.sampling.seed = request.sampling.seed.wrapping_add(1 << 48);
        }
        Ok(())
    }
}
