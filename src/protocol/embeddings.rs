//! OpenAI's `/v1/embeddings`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::RawPrompt;
use super::json::{Object, parse, required};
use super::raw_prompt::Prompts;
use super::responder::to_json;
use super::unknown_keys::refuse_unknown;
use crate::embedding::{EmbedOptions, Preprocessor};
use crate::engine::PoolingInput;
use crate::{Error, Result};

/// The most texts in one request. It is OpenAI's limit too.
const MAX_INPUTS: usize = 2048;

#[derive(Debug, Default)]
pub struct EmbeddingsRequest {
    pub inputs: Vec<RawPrompt>,
    pub options: EmbedOptions,
    pub(super) encoding: Encoding,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Encoding {
    #[default]
    Float,
    /// The bytes of little-endian f32 values.
    Base64,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Params {
    #[serde(rename = "model")]
    _model: Option<String>,
    input: Option<Prompts>,
    encoding_format: Option<Encoding>,
    dimensions: Option<usize>,
    prompt_name: Option<String>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Serialize)]
struct Body<'a> {
    object: &'static str,
    data: Vec<Item<'a>>,
    model: &'a str,
    usage: InputUsage,
}

#[derive(Serialize)]
struct Item<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Float(&'a [f32]),
    Base64(String),
}

/// The usage of a request that generates nothing.
#[derive(Serialize)]
pub(super) struct InputUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl InputUsage {
    pub fn new(tokens: usize) -> Self {
        Self { prompt_tokens: tokens, total_tokens: tokens }
    }
}

impl EmbeddingsRequest {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut params: Params = parse(body)?;
        let truncate = take_truncation(&mut params.rest)?;
        refuse_unknown(&params.rest)?;
        let inputs = required(params.input, "input")?.into_list();
        check_count(inputs.len(), "input")?;
        if inputs.contains(&RawPrompt::Ids(Vec::new())) {
            return Err(Error::invalid_param("input", "is or holds an empty list"));
        }
        let Params { dimensions, prompt_name, .. } = params;
        let options = EmbedOptions { truncate, dimensions, prompt_name };
        Ok(Self { inputs, options, encoding: params.encoding_format.unwrap_or_default() })
    }

    pub fn prepare(&self, model: &Preprocessor) -> Result<Vec<PoolingInput>> {
        let prepare = |(index, input): (usize, &RawPrompt)| match input {
            RawPrompt::Text(text) => model.text(index, text, &self.options),
            RawPrompt::Ids(ids) => model.ids(index, ids.clone(), &self.options),
        };
        self.inputs.iter().enumerate().map(prepare).collect()
    }

    /// The JSON of the response. `tokens` is the length of all inputs together.
    pub fn response(&self, model: &str, vectors: &[Vec<f32>], tokens: usize) -> String {
        let data = vectors.iter().enumerate().map(|(index, values)| {
            let embedding = match self.encoding {
                Encoding::Float => Vector::Float(values),
                Encoding::Base64 => {
                    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
                    Vector::Base64(STANDARD.encode(bytes))
                }
            };
            Item { object: "embedding", index, embedding }
        });
        to_json(&Body { object: "list", data: data.collect(), model, usage: InputUsage::new(tokens) })
    }
}

/// Refuses too many texts in the parameter `key`.
pub(super) fn check_count(count: usize, key: &str) -> Result<()> {
    if count > MAX_INPUTS {
        return Err(Error::invalid_param(key, format!("has {count} entries; the limit is {MAX_INPUTS}")));
    }
    Ok(())
}

/// Removes the keys with which Jina's, Cohere's, Voyage's and vLLM's clients ask for long texts to be cut at their end,
/// and says whether one of them does.
pub(super) fn take_truncation(keys: &mut Object) -> Result<bool> {
    let mut truncates = false;
    for key in ["truncate", "truncation"] {
        truncates |= match keys.shift_remove(key).unwrap_or_default() {
            Value::Null => false,
            Value::Bool(is_on) => is_on,
            Value::String(word) if ["auto", "END"].contains(&word.as_str()) => true,
            Value::String(word) if ["disabled", "NONE"].contains(&word.as_str()) => false,
            _ => return Err(Error::invalid_param(key, "must be true or false")),
        };
    }
    match keys.shift_remove("truncate_prompt_tokens").unwrap_or_default() {
        Value::Null => Ok(truncates),
        length if length == -1 => Ok(true),
        _ => Err(Error::invalid_param("truncate_prompt_tokens", "must be -1, which cuts at the model's own limit")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn request(body: Value) -> Result<EmbeddingsRequest> {
        EmbeddingsRequest::parse(body.to_string().as_bytes())
    }

    #[test]
    fn every_shape_of_input_is_a_list() {
        let (text, ids) = (|| RawPrompt::Text("a".into()), || RawPrompt::Ids(vec![1, 2]));
        for (input, expected) in [
            (json!("a"), vec![text()]),
            (json!(["a", "a"]), vec![text(), text()]),
            (json!([1, 2]), vec![ids()]),
            (json!([[1, 2], [1, 2]]), vec![ids(), ids()]),
        ] {
            assert_eq!(request(json!({"model": "m", "input": input, "user": "u"})).unwrap().inputs, expected);
        }
    }

    #[test]
    fn nothing_is_cut_unless_the_request_asks() {
        assert!(!request(json!({"input": "a"})).unwrap().options.truncate);
        for (key, value) in
            [("truncate", json!(true)), ("truncation", json!("auto")), ("truncate_prompt_tokens", json!(-1))]
        {
            assert!(request(json!({"input": "a", key: value})).unwrap().options.truncate);
        }
    }

    #[test]
    fn a_refusal_names_its_parameter() {
        for (key, value) in [
            ("input", json!([])),
            ("input", json!([-1])),
            ("input", json!(vec!["a"; MAX_INPUTS + 1])),
            ("encoding_format", json!("int8")),
            ("truncate", json!("START")),
            ("truncate_prompt_tokens", json!(8)),
            ("late_chunking", json!(true)),
        ] {
            let mut body = json!({"input": "a"});
            body[key] = value;
            assert!(request(body).unwrap_err().to_string().contains(&format!("`{key}`")), "{key}");
        }
    }

    #[test]
    fn base64_holds_little_endian_floats() {
        let response =
            request(json!({"input": "a", "encoding_format": "base64"})).unwrap().response("m", &[vec![1.0, -2.0]], 3);
        let response: Value = response.parse().unwrap();
        assert_eq!(response["data"], json!([{"object": "embedding", "index": 0, "embedding": "AACAPwAAAMA="}]));
        assert_eq!(response["usage"], json!({"prompt_tokens": 3, "total_tokens": 3}));
    }
}
