//! Writes, from a GGUF file's metadata, the small files that a checkpoint in the Hugging Face layout has.

use serde_json::{Map, Value, json};

use super::metadata::Metadata;
use super::tokenizer::Vocabulary;
use crate::error::Result;

/// A file names one end token or a few, where a release lists them all. llama.cpp knows the others by these spellings.
const END_TOKENS: [&str; 14] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "</s>",
    "<｜end▁of▁sentence｜>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
];

/// The keys under `general.sampling`, with their names in `generation_config.json`.
const SAMPLING_KEYS: [(&str, &str); 4] =
    [("temp", "temperature"), ("top_p", "top_p"), ("min_p", "min_p"), ("penalty_repeat", "repetition_penalty")];

/// Returns the contents of the file `name`, if the metadata has what it would hold.
pub fn write(metadata: &Metadata, name: &str) -> Result<Option<Vec<u8>>> {
    let text = match name {
        "tokenizer.json" => Vocabulary::read(metadata)?.map(|it| it.tokenizer_json()).transpose()?,
        "tokenizer_config.json" => Vocabulary::read(metadata)?.map(|it| tokenizer_config(&it)).transpose()?,
        "generation_config.json" => Some(generation_config(metadata)?),
        "chat_template.jinja" => metadata.get("tokenizer.chat_template")?,
        "additional_chat_templates/tool_use.jinja" => metadata.get("tokenizer.chat_template.tool_use")?,
        _ => None,
    };
    Ok(text.map(String::into_bytes))
}

/// Names the special tokens that chat templates use.
fn tokenizer_config(vocabulary: &Vocabulary) -> Result<String> {
    let mut config = Map::new();
    for (role, key) in [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
    {
        // Naming a token makes it special, which must not happen to a word that only serves as padding.
        let id = vocabulary.id_of(role)?.filter(|&id| role == "eos" || vocabulary.is_added(id));
        config.extend(id.map(|id| (key.into(), vocabulary.text(id).into())));
    }
    Ok(Value::from(config).to_string())
}

fn generation_config(metadata: &Metadata) -> Result<String> {
    let mut end_tokens: Vec<usize> = Vec::new();
    if let Some(vocabulary) = Vocabulary::read(metadata)? {
        for role in ["eos", "eot", "eom"] {
            end_tokens.extend(vocabulary.id_of(role)?);
        }
        end_tokens.extend(vocabulary.control_tokens().filter(|&id| END_TOKENS.contains(&vocabulary.text(id))));
        // In Harmony, `<|end|>` ends each message of a turn but the last.
        if end_tokens.iter().any(|&id| vocabulary.text(id) == "<|return|>") {
            end_tokens.retain(|&id| vocabulary.text(id) != "<|end|>");
        }
    } else {
        end_tokens.extend(metadata.get::<usize>("tokenizer.ggml.eos_token_id")?);
    }
    end_tokens.sort_unstable();
    end_tokens.dedup();

    let mut config = json!({"eos_token_id": end_tokens});
    for (key, name) in SAMPLING_KEYS {
        if let Some(value) = metadata.get::<f64>(&format!("general.sampling.{key}"))? {
            config[name] = value.into();
        }
    }
    if let Some(top_k) = metadata.get::<i64>("general.sampling.top_k")? {
        config["top_k"] = top_k.into();
    }
    if let Some(ids) = metadata.numbers("tokenizer.ggml.suppress_tokens")? {
        config["suppress_tokens"] = ids.into_iter().map(|id| id as i64).collect();
    }
    Ok(config.to_string())
}
