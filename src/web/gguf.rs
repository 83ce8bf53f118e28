//! Picks a GGUF model from the files of a folder or a repository.

use js_sys::Reflect;
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::to_js;
use crate::runtime::gguf_choice::propose_file;
use crate::weights::GgufFile;
use crate::{Error, ModelChoice};

/// The `GgufQuery` of `bindings.d.ts`.
#[derive(serde::Deserialize)]
struct Query {
    /// The name of the folder or the repository.
    place: String,
    files: Vec<(String, f64)>,
    tag: Option<String>,
    budget: Option<f64>,
}

/// Returns the first file of the one model that the query can mean, or nothing if there are no GGUF files. If it can
/// mean several, the error has them as `choices`.
#[wasm_bindgen(js_name = chooseGguf)]
pub fn choose_gguf(query: JsValue) -> Result<Option<String>, JsValue> {
    let Query { place, files, tag, budget } = serde_wasm_bindgen::from_value(query)
        .map_err(|cause| Error::request(format!("the list of files is not understood: {cause}")))?;
    let models = GgufFile::among(files.iter().map(|(file, bytes)| (file.as_str(), *bytes as u64)));
    GgufFile::choose(models, tag.as_deref(), &place, |model| format!("{place}:{}", model.tag)).map_err(|error| {
        let Error::SeveralModels(several) = &error else { return JsValue::from(error) };
        let proposed = propose_file(&several.choices, budget.map(|bytes| bytes as u64));
        let describe = |choice: &ModelChoice| {
            json!({
                "name": choice.name,
                "bytes": choice.bytes as f64,
                "isSupported": choice.is_supported,
                "isProposed": proposed == Some(choice),
            })
        };
        let choices = to_js(several.choices.iter().map(describe).collect::<Vec<_>>());
        let thrown = JsValue::from(error);
        Reflect::set(&thrown, &"choices".into(), &choices).unwrap_throw();
        thrown
    })
}
