//! The body of a completion request.

use serde::Deserialize;

use crate::Result;
use crate::chat::Settings;
use crate::protocol::Generation;
use crate::protocol::choices::{self, ChoiceOptions};
use crate::protocol::json::{Object, inside, parse, required};
use crate::protocol::output_constraints::ResponseFormat;

/// OpenAI's default for this API.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Debug)]
pub struct CompletionRequest {
    pub prompts: Vec<RawPrompt>,
    pub generation: Generation,
    /// Whether each choice starts with its prompt.
    pub echo: bool,
    pub(super) options: ChoiceOptions,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum RawPrompt {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is not a prompt, expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(RawPrompt),
    Several(Vec<RawPrompt>),
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Params {
    prompt: Option<Prompts>,
    echo: Option<bool>,
    logprobs: Option<usize>,
    response_format: Option<ResponseFormat>,
    #[serde(flatten)]
    rest: Object,
}

impl CompletionRequest {
    /// `defaults` are the model's settings.
    pub fn parse(body: &[u8], defaults: &Settings) -> Result<Self> {
        let params: Params = parse(body)?;
        let prompts = match required(params.prompt, "prompt")? {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Several(prompts) => prompts,
        };
        if let Some(format) = params.response_format
            && format.into_schema().map_err(inside("response_format"))?.is_some()
        {
            return Err(crate::Error::invalid_param("response_format", "is supported only in the chat APIs"));
        }
        let (mut generation, options) = choices::read(params.rest, defaults)?;
        generation.settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        generation.logprobs = params.logprobs;
        Ok(Self { prompts, generation, echo: params.echo.unwrap_or(false), options })
    }
}
