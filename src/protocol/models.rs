//! `/v1/models`. OpenAI's and Anthropic's clients both ask there, so its bodies have the fields of both.

use serde::{Deserialize, Serialize};

use super::json::parse;
use crate::Result;

/// The `model` in the body of any request. It is read first, since the rest of the body has that model's defaults.
pub fn requested_model(body: &[u8]) -> Result<Option<String>> {
    #[derive(Deserialize)]
    #[serde(expecting = "a JSON object")]
    struct Params {
        model: Option<String>,
    }
    Ok(parse::<Params>(body)?.model)
}

#[derive(Serialize)]
pub struct ModelList<'a> {
    object: &'static str,
    data: Vec<ModelInfo<'a>>,
    has_more: bool,
    first_id: Option<&'a str>,
    last_id: Option<&'a str>,
}

#[derive(Serialize)]
pub struct ModelInfo<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// vLLM's name for the context length.
    max_model_len: Option<usize>,
    #[serde(rename = "type")]
    kind: &'static str,
    display_name: &'a str,
    created_at: String,
    lifecycle: &'static str,
    max_input_tokens: Option<usize>,
}

impl<'a> ModelList<'a> {
    pub fn new(data: Vec<ModelInfo<'a>>) -> Self {
        let first_id = data.first().map(|model| model.id);
        let last_id = data.last().map(|model| model.id);
        Self { object: "list", data, has_more: false, first_id, last_id }
    }
}

impl<'a> ModelInfo<'a> {
    /// `context` is `None` unless the model is loaded.
    pub fn new(id: &'a str, created: jiff::Timestamp, context: Option<usize>) -> Self {
        Self {
            id,
            object: "model",
            created: created.as_second(),
            owned_by: "warpweft",
            max_model_len: context,
            kind: "model",
            display_name: id,
            created_at: format!("{created:.0}"),
            lifecycle: "active",
            max_input_tokens: context,
        }
    }
}
