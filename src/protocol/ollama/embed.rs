//! `/api/embed`, and the older `/api/embeddings`, which takes one text.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::response::nanoseconds;
use crate::Result;
use crate::embedding::EmbedOptions;
use crate::protocol::RawPrompt;
use crate::protocol::embeddings::{EmbeddingsRequest, check_count, take_truncation};
use crate::protocol::json::{Object, StringOr, from_value, parse};
use crate::protocol::responder::to_json;
use crate::protocol::unknown_keys::refuse_unknown;

#[derive(Debug)]
pub struct EmbedRequest {
    /// Without inputs, the request only loads the model.
    pub embeddings: EmbeddingsRequest,
    is_older_form: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Params {
    dimensions: Option<usize>,
    prompt_name: Option<String>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Body<'a> {
    Several {
        model: &'a str,
        embeddings: &'a [Vec<f32>],
        total_duration: u64,
        load_duration: u64,
        prompt_eval_count: usize,
    },
    One {
        embedding: &'a [f32],
    },
}

impl EmbedRequest {
    pub fn parse(body: &[u8], is_older_form: bool) -> Result<Self> {
        let Params { dimensions, prompt_name, mut rest } = parse(body)?;
        let key = if is_older_form { "prompt" } else { "input" };
        let input: Option<StringOr<Vec<String>>> = from_value(rest.shift_remove(key).unwrap_or_default(), key)?;
        let texts = match input {
            Some(StringOr::Other(texts)) => texts,
            Some(StringOr::String(text)) if !text.is_empty() => vec![text],
            _ => Vec::new(),
        };
        check_count(texts.len(), key)?;
        let truncate = take_truncation(&mut rest)?;
        // The options are about loading and sampling, and so cannot change a vector.
        rest.retain(|key, _| !["model", "keep_alive", "options"].contains(&key.as_str()));
        refuse_unknown(&rest)?;
        let inputs = texts.into_iter().map(RawPrompt::Text).collect();
        // Ollama takes 0 for the whole vector.
        let dimensions = dimensions.filter(|count| *count > 0);
        Ok(Self {
            embeddings: EmbeddingsRequest {
                inputs,
                options: EmbedOptions { truncate, dimensions, prompt_name },
                ..Default::default()
            },
            is_older_form,
        })
    }

    /// The JSON of the response. `load_time` is the part of `total_time` that the request has waited for its model.
    pub fn response(
        &self,
        model: &str,
        vectors: &[Vec<f32>],
        tokens: usize,
        [load_time, total_time]: [Duration; 2],
    ) -> String {
        to_json(&if self.is_older_form {
            Body::One { embedding: vectors.first().map_or(&[], Vec::as_slice) }
        } else {
            let (total_duration, load_duration) = (nanoseconds(total_time), nanoseconds(load_time));
            Body::Several { model, embeddings: vectors, total_duration, load_duration, prompt_eval_count: tokens }
        })
    }
}
