//! Files that JavaScript reads for Rust, and files that Rust converts for JavaScript.

use std::ops::Range;

use js_sys::{Function, Reflect, Uint8Array};
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::{report_to, to_js};
use crate::weights::{Bytes, Layout, Manifest, Pending, Source};
use crate::{Checkpoint, Error, Quant, Result, models};

#[wasm_bindgen]
extern "C" {
    /// A [`Source`] in JavaScript.
    pub type Files;

    #[wasm_bindgen(method, getter)]
    fn name(this: &Files) -> String;

    /// Names the GGUF file that is the model, or one of its parts.
    #[wasm_bindgen(method, getter)]
    fn gguf(this: &Files) -> Option<String>;

    #[wasm_bindgen(method, catch, js_name = length)]
    async fn file_length(this: &Files, file: &str) -> Result<JsValue, JsValue>;

    #[wasm_bindgen(method, catch, js_name = read)]
    async fn read_range(this: &Files, file: &str, start: f64, end: f64) -> Result<JsValue, JsValue>;

    #[wasm_bindgen(method, js_name = names)]
    fn file_names(this: &Files) -> Vec<String>;
}

impl Files {
    pub fn into_checkpoint(self) -> Checkpoint {
        match self.gguf() {
            Some(file) => Checkpoint::of_gguf(self.name(), self, &file),
            None => Checkpoint::of_source(self.name(), self),
        }
    }
}

impl Source for Files {
    fn length<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        Box::pin(async move { Ok(self.file_length(file).await.map_err(failure)?.as_f64().map(|bytes| bytes as u64)) })
    }

    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Bytes> {
        Box::pin(async move {
            let bytes = self.read_range(file, range.start as f64, range.end as f64).await.map_err(failure)?;
            match bytes.unchecked_into::<Uint8Array>().to_vec() {
                bytes if bytes.len() as u64 == range.end - range.start => Ok(Box::new(bytes) as Bytes),
                _ => Err(Error::Checkpoint(format!("{file} became shorter while it was being read"))),
            }
        })
    }

    fn names(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async { Ok(self.file_names()) })
    }
}

/// Converts what JavaScript threw, so that its `code` is the same when the error returns there.
fn failure(thrown: JsValue) -> Error {
    let text = |key: &str| Reflect::get(&thrown, &key.into()).ok()?.as_string();
    let message = text("message").unwrap_or_else(|| format!("{thrown:?}"));
    match text("code").as_deref() {
        Some("download") => Error::Hub(message),
        Some("request") => Error::request(message),
        _ => Error::Checkpoint(message),
    }
}

/// Reads all that loading the model would, without a GPU. `progress` gets the bytes of the weights that have been read,
/// and those that will be.
#[wasm_bindgen(js_name = readThrough)]
pub async fn read_through(files: Files, progress: Function) -> Result<()> {
    let checkpoint = files.into_checkpoint();
    let (manifest, layout) = lay_out(&checkpoint, Quant::None).await?;
    checkpoint.read_through(&manifest, &layout, &mut report_to(&progress)).await
}

async fn lay_out(checkpoint: &Checkpoint, quant: Quant) -> Result<(Manifest, Layout)> {
    let (config, tensors) = models::read_checkpoint(checkpoint).await?;
    let manifest = models::declare(&config, None)?.1.weights;
    let layout = Layout::new(&manifest, tensors.as_ref(), &config, quant)?;
    Ok((manifest, layout))
}

async fn lay_out_embedder(checkpoint: &Checkpoint) -> Result<(Manifest, Layout)> {
    let spec = models::declare_pooling_model(checkpoint).await?;
    let layout = Layout::new(&spec.builder.weights, spec.tensors.as_ref(), &spec.config, Quant::None)?;
    Ok((spec.builder.weights, layout))
}

/// A checkpoint's files as they would be if it were stored in another format.
#[wasm_bindgen]
pub struct Conversion {
    converted: Checkpoint,
    reading_order: JsValue,
}

#[wasm_bindgen]
impl Conversion {
    /// Reads the config and the tensors' headers, and checks them. An embedder's files stay as they are.
    pub async fn open(files: Files, quant: String, is_embedder: bool) -> Result<Conversion> {
        let original = files.into_checkpoint();
        let (manifest, layout) =
            if is_embedder { lay_out_embedder(&original).await? } else { lay_out(&original, quant.parse()?).await? };
        let spans = layout.reading_order()?.map(|(file, at)| json!({"file": file, "start": at.start, "end": at.end}));
        let reading_order = to_js(spans.collect::<Vec<_>>());
        Ok(Self { converted: original.converted(manifest, layout).await?, reading_order })
    }

    /// Returns the ranges that a whole load reads of the original's weights.
    #[wasm_bindgen(js_name = readingOrder)]
    pub fn reading_order(&self) -> JsValue {
        self.reading_order.clone()
    }

    pub async fn length(&self, file: String) -> Result<Option<f64>> {
        Ok(self.converted.source().length(&file).await?.map(|bytes| bytes as f64))
    }

    pub async fn read(&self, file: String, start: f64, end: f64) -> Result<Uint8Array> {
        Ok(self.converted.source().read(&file, start as u64..end as u64).await?[..].into())
    }
}
