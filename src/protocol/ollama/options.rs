//! A request's `options`, which hold its sampling settings.

use serde::Deserialize;
use serde_json::Value;

use crate::Result;
use crate::chat::Settings;
use crate::protocol::Generation;
use crate::protocol::generation::stop_strings;
use crate::protocol::json::{Object, StringOr, deserialize};

/// These keys say how Ollama should load a model, which here is the operator's choice, or they tune a sampler that
/// cannot be turned on. A prompt that is longer than the context is refused, whatever `num_ctx` says.
const ADVISORY_KEYS: [&str; 17] = [
    "embedding_only",
    "f16_kv",
    "logits_all",
    "low_vram",
    "main_gpu",
    "mirostat_eta",
    "mirostat_tau",
    "num_batch",
    "num_ctx",
    "num_gpu",
    "num_keep",
    "num_thread",
    "numa",
    "penalize_newline",
    "use_mlock",
    "use_mmap",
    "vocab_only",
];

#[derive(Deserialize)]
struct Params {
    /// Anything but a positive number sets no limit.
    num_predict: Option<i64>,
    /// The number of tokens that the penalties look back over. Here that is all of them, unless it is 0.
    repeat_last_n: Option<i64>,
    stop: Option<StringOr<Vec<String>>>,
    #[serde(flatten)]
    rest: Object,
}

/// `defaults` are the model's settings.
pub fn read(mut options: Object, defaults: &Settings) -> Result<Generation> {
    // A seed of -1 asks for a random one.
    options.retain(|key, value| !(ADVISORY_KEYS.contains(&key.as_str()) || (key == "seed" && *value == -1)));
    let params: Params = deserialize(Value::Object(options))?;
    let mut generation = Generation::read(params.rest, defaults)?;
    let settings = &mut generation.settings;
    settings.max_tokens = params.num_predict.and_then(|count| usize::try_from(count).ok()).filter(|count| *count > 0);
    settings.stop.extend(stop_strings(params.stop));
    if params.repeat_last_n == Some(0) {
        settings.sampling.repetition_penalty = 1.0;
        settings.sampling.presence_penalty = 0.0;
        settings.sampling.frequency_penalty = 0.0;
    }
    Ok(generation)
}
