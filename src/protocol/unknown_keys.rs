//! Decides about the keys of a request that nothing has read.

use serde_json::{Value, json};

use super::json::Object;
use crate::printable::printable;
use crate::{Error, Result};

/// These keys cannot change an answer: they label a request, or advise a hosted service on billing, storage and style.
const HARMLESS_KEYS: [&str; 21] = [
    "cache_control",
    "client_metadata",
    "context_management",
    "diagnostics",
    "include_obfuscation",
    "inference_geo",
    "max_tool_calls",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "speed",
    "store",
    "stream_options",
    "usage",
    "user",
    "verbosity",
];

/// Refuses the first key that could change the answer.
pub fn refuse_unknown(keys: &Object) -> Result<()> {
    for (key, value) in keys {
        if !HARMLESS_KEYS.contains(&key.as_str()) && !is_default(key, value) {
            return Err(Error::invalid_param(printable(key), "is not supported"));
        }
    }
    Ok(())
}

/// Whether an unsupported key asks for what happens anyway. Gateways fill in the defaults of the servers that they know.
///
/// False and zero are defaults only of the keys that are named here. For another key they may well ask for a change.
fn is_default(key: &str, value: &Value) -> bool {
    match key {
        _ if value.is_null() => true,
        "best_of" | "length_penalty" | "n" | "num_beams" | "tfs_z" | "top_n" | "typical_p" => {
            value.as_f64() == Some(1.0)
        }
        "dry_multiplier" | "dynatemp_range" | "min_tokens" | "mirostat" | "n_probs" | "priority" | "top_a"
        | "top_logprobs" | "xtc_probability" => value.as_f64() == Some(0.0),
        "add_special_tokens"
        | "separate_reasoning"
        | "skip_special_tokens"
        | "spaces_between_special_tokens"
        | "stream_reasoning" => *value == true,
        "background"
        | "continue_final_message"
        | "early_stopping"
        | "echo"
        | "include_stop_str_in_output"
        | "logprobs"
        | "no_stop_trim"
        | "return_cached_tokens_details"
        | "return_hidden_states"
        | "return_routed_experts"
        | "return_token_ids"
        | "return_tokens_as_token_ids"
        | "use_beam_search" => *value == false,
        "function_call" => *value == "none",
        "modalities" => *value == json!(["text"]),
        "truncation" => *value == "disabled",
        // An empty object turns these on.
        "guided_json" | "web_search_options" => false,
        _ => [json!(""), json!([]), json!({})].contains(value),
    }
}
