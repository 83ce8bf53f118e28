//! The body of a completion request.

use serde::Deserialize;

use crate::Result;
use crate::chat::Settings;
use crate::protocol::choices::{self, ChoiceOptions};
use crate::protocol::json::{Object, inside, parse, required};
use crate::protocol::output_constraints::ResponseFormat;
use crate::protocol::raw_prompt::Prompts;
use crate::protocol::{Generation, RawPrompt};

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
        let prompts = required(params.prompt, "prompt")?.into_list();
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
