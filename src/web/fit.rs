//! What a model takes in each format, and what to propose for a budget.

use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use super::engine::engine_options;
use super::files::Files;
use super::to_js;
use crate::runtime::catalogue::entries;
use crate::runtime::fit::{Fit, Format};
use crate::{Inspection, Result};

/// Lists the suggested models, and reads no files.
#[wasm_bindgen]
pub async fn catalogue(budget: Option<f64>, max_sequences: Option<usize>) -> Result<JsValue> {
    let mut models = Vec::new();
    for entry in entries() {
        let inspection = describe(&entry.inspect(&engine_options(max_sequences)).await?, budget);
        models.push(json!({
            "id": entry.id,
            "name": entry.name,
            "about": entry.about,
            "downloadBytes": entry.download_bytes - entry.unused_bytes,
            "tried": entry.tried,
            "inspection": inspection,
        }));
    }
    Ok(to_js(models))
}

/// Says how a model fits `budget`, from its config and its tensors' headers.
#[wasm_bindgen]
pub async fn inspect(files: Files, budget: Option<f64>, max_sequences: Option<usize>) -> Result<JsValue> {
    Ok(to_js(describe(&crate::inspect(&files.into_checkpoint(), &engine_options(max_sequences)).await?, budget)))
}

/// Returns the `Inspection` of `types.d.ts`. Byte counts cross as doubles, so that no size is too large to convert.
fn describe(model: &Inspection, budget: Option<f64>) -> Value {
    let Fit { formats, proposal } = Fit::new(model, budget.map(|bytes| bytes as u64));
    let context = proposal.map_or(model.max_context, |choice| choice.context);
    let describe_format = |Format { memory, longest_context }: &Format| {
        json!({
            "quant": memory.quant.to_string(),
            "weightBytes": memory.weight_bytes as f64,
            "scratchBytes": memory.scratch_bytes(context) as f64,
            "longestContext": longest_context,
        })
    };
    json!({
        "family": model.family,
        "parameters": model.parameters as f64,
        "maxContext": model.max_context,
        "cacheBytesPerToken": model.cache_bytes_per_token as f64,
        "scratchBytes": model.scratch_bytes as f64,
        "formats": formats.iter().map(describe_format).collect::<Value>(),
        "proposal": proposal.map(|choice| json!({"quant": choice.quant.to_string(), "context": choice.context})),
    })
}
