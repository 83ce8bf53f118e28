//! What a model takes in each format, and what to propose for a budget.

use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use super::engine::one_at_a_time;
use super::files::Files;
use super::to_js;
use crate::runtime::catalogue::{Fit, Format, entries};
use crate::{Inspection, Result};

/// The suggested models. It reads no files.
#[wasm_bindgen]
pub async fn catalogue(budget: Option<f64>) -> Result<JsValue> {
    let mut models = Vec::new();
    for entry in entries() {
        let inspection = describe(&entry.inspect(&one_at_a_time()).await?, budget);
        models.push(json!({
            "id": entry.id,
            "name": entry.name,
            "about": entry.about,
            "downloadBytes": entry.download_bytes,
            "tried": entry.tried,
            "inspection": inspection,
        }));
    }
    Ok(to_js(models.into()))
}

/// Reads the config and the tensors' headers.
#[wasm_bindgen]
pub async fn inspect(files: Files, budget: Option<f64>) -> Result<JsValue> {
    Ok(to_js(describe(&crate::inspect(&files.into_checkpoint(), &one_at_a_time()).await?, budget)))
}

fn describe(model: &Inspection, budget: Option<f64>) -> Value {
    let Fit { formats, proposal } = Fit::new(model, budget.map(|bytes| bytes as u64));
    let format = |it: &Format| json!({"quant": it.quant.to_string(), "weightBytes": it.weight_bytes, "longestContext": it.longest_context});
    json!({
        "family": model.family,
        "parameters": model.parameters,
        "maxContext": model.max_context,
        "cacheBytesPerToken": model.cache_bytes_per_token,
        "scratchBytes": model.scratch_bytes,
        "formats": formats.iter().map(format).collect::<Value>(),
        "proposal": proposal.map(|it| json!({"quant": it.quant.to_string(), "context": it.context})),
    })
}
