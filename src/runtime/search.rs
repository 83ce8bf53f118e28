//! The hub's search, narrowed to the chat models that can be run. The caller makes the request.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::{CONFIG_FILE, Config};
use crate::models::{is_known_family, is_known_gguf_architecture};
use crate::weights::is_known_method;
use crate::{Error, Result};

/// The hub cannot filter by family, so this many are asked for, and fewer remain.
const CANDIDATES: usize = 100;
const LONGEST_QUERY_CHARS: usize = 200;
const FIELDS: [&str; 7] = ["config", "downloads", "gated", "gguf", "likes", "pipeline_tag", "safetensors"];
/// The hub's names for the tasks of chat models. Those that also take images are run on text.
const CHAT_TASKS: [&str; 3] = ["text-generation", "image-text-to-text", "any-to-any"];

/// A repository whose family and weight format are supported. Opening it may still find a variant that is not.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    pub id: String,
    /// The downloads of the last 30 days.
    pub downloads: u64,
    pub likes: u64,
    pub parameters: Option<u64>,
    /// Whether it needs a token, and its terms accepted.
    pub is_gated: bool,
    pub is_gguf: bool,
}

/// What the hub says about one repository.
#[derive(Deserialize)]
struct Listed {
    id: String,
    downloads: Option<u64>,
    likes: Option<u64>,
    /// This is false, or says how access is granted.
    #[serde(default)]
    gated: Value,
    pipeline_tag: Option<String>,
    /// A few keys of `config.json`.
    config: Option<Map<String, Value>>,
    safetensors: Option<Weights>,
    gguf: Option<Weights>,
}

#[derive(Deserialize)]
struct Weights {
    /// The number of parameters.
    total: Option<u64>,
    architecture: Option<String>,
}

/// Returns the path and the query to get from the hub, to search the repositories' names for `words`.
pub fn request_path(words: &str) -> String {
    let words: String = words.trim().chars().take(LONGEST_QUERY_CHARS).collect();
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("search", &words).append_pair("sort", "downloads").append_pair("limit", &CANDIDATES.to_string());
    format!("/api/models?{}", query.extend_pairs(FIELDS.map(|field| ("expand", field))).finish())
}

/// Reads the hub's answer, and keeps its order.
pub fn read_answer(answer: &[u8]) -> Result<Vec<Found>> {
    let listed: Vec<Value> = serde_json::from_slice(answer)
        .map_err(|_| Error::Hub("the answer to the search is not the hub's list of models".into()))?;
    // The fields come from what people upload, and one odd repository must not spoil the list.
    Ok(listed.into_iter().filter_map(|entry| serde_json::from_value::<Listed>(entry).ok()?.if_supported()).collect())
}

impl Listed {
    fn if_supported(self) -> Option<Found> {
        // The id is opened as it is, so it must not be able to pass for a path or an address.
        let is_name = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        let is_id = self.id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name));
        let chats = self.pipeline_tag.as_deref().is_none_or(|task| CHAT_TASKS.contains(&task));
        // As in loading, GGUF files count only where there are no safetensors.
        let (is_gguf, weights) = (self.safetensors.is_none(), self.safetensors.or(self.gguf)?);
        let is_supported = if is_gguf {
            is_known_gguf_architecture(&weights.architecture?)
        } else {
            let config = self.config?;
            let method = config.get("quantization_config").and_then(|section| section["quant_method"].as_str());
            method.is_none_or(is_known_method) && is_known_family(&Config::of_entries(CONFIG_FILE, config))
        };
        (is_id && chats && is_supported).then_some(Found {
            id: self.id,
            downloads: self.downloads.unwrap_or(0),
            likes: self.likes.unwrap_or(0),
            parameters: weights.total,
            is_gated: !matches!(self.gated, Value::Null | Value::Bool(false)),
            is_gguf,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::weights::seeded;

    #[test]
    fn keeps_only_the_chat_models_that_can_be_run() {
        let qwen = json!({"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"});
        let quantised = |method: &str| json!({"model_type": "llama", "quantization_config": {"quant_method": method}});
        let weights = json!({"parameters": {"BF16": 600}, "total": 600});
        let answer = json!([
            {"id": "a/chat", "downloads": 9, "likes": 2, "gated": "manual", "pipeline_tag": "text-generation", "config": qwen, "safetensors": weights},
            {"id": "a/embedding", "pipeline_tag": "feature-extraction", "config": qwen, "safetensors": weights},
            {"id": "a/pickled", "config": qwen},
            {"id": "a/other-family", "config": {"architectures": ["GPT2LMHeadModel"]}, "safetensors": weights},
            {"id": "a/awq", "gated": false, "config": quantised("awq"), "safetensors": weights},
            {"id": "a/bnb", "config": quantised("bitsandbytes"), "safetensors": weights},
            {"id": "a/odd", "config": 7, "safetensors": weights},
            {"id": "../path", "config": qwen, "safetensors": weights},
            {"id": "a/GGUF", "config": {}, "gguf": {"total": 70, "architecture": "qwen3", "context_length": 4096}},
            {"id": "a/other-GGUF", "gguf": {"total": 70, "architecture": "rwkv7"}},
        ]);
        let found = read_answer(answer.to_string().as_bytes()).unwrap();
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| (&*it.id, it.downloads, it.parameters, it.is_gated, it.is_gguf))),
            [
                ("a/chat", 9, Some(600), true, false),
                ("a/awq", 0, Some(600), false, false),
                ("a/GGUF", 0, Some(70), false, true)
            ]
        );
        assert!(read_answer(b"<html>").is_err());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_words_stay_one_parameter(words in "[a&=#?%+/é][a &=#\n]{0,6}[aé]") {
            let path = request_path(&words);
            prop_assert!(path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#'));
            let pairs: Vec<_> = form_urlencoded::parse(path.split_once('?').unwrap().1.as_bytes()).collect();
            prop_assert_eq!((&*pairs[0].1, pairs.len()), (&*words, 3 + FIELDS.len()));
        }
    }
}
