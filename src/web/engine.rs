//! A model on the tab's GPU.

use js_sys::Function;
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::device::open_gpu;
use super::files::Files;
use super::{from_js, to_js};
use crate::{EngineOptions, Event, Gpu, Precision, Precompile, Progress, Prompt, Request, Result};

/// Returns the options for a tab, which runs one request at a time.
pub fn one_at_a_time() -> EngineOptions {
    EngineOptions { max_sequences: 1, ..EngineOptions::default() }
}

/// An engine with its device. Calls of its methods must not overlap.
#[wasm_bindgen]
pub struct Engine {
    pub(super) inner: crate::Engine,
    gpu: Gpu,
}

/// The options of `loadModel` that concern the engine.
#[derive(serde::Deserialize)]
struct LoadOptions {
    precision: Option<String>,
    kv: Option<String>,
    context: Option<usize>,
    chunk: Option<usize>,
    precompile: Option<bool>,
}

#[wasm_bindgen]
impl Engine {
    /// Loads the weights as they are stored. `progress` gets the bytes that are on the GPU, and those that will be.
    pub async fn load(files: Files, all_options: JsValue, progress: Function) -> Result<Engine> {
        let options: LoadOptions = from_js(all_options.clone())?;
        let precision = options.precision.as_deref().map_or(Ok(Precision::Fast), str::parse)?;
        let kv = options.kv.as_deref().map(str::parse).transpose()?;
        let precompile = match options.precompile {
            None => Precompile::Auto,
            Some(true) => Precompile::All,
            Some(false) => Precompile::Nothing,
        };
        let defaults = one_at_a_time();
        let chunk = options.chunk.unwrap_or(defaults.chunk);
        let engine_options = EngineOptions { precision, kv, context: options.context, chunk, precompile, ..defaults };
        let gpu = open_gpu(all_options).await?;
        let mut report = |Progress { done, total, .. }: Progress| {
            _ = progress.call2(&JsValue::NULL, &(done as f64).into(), &(total as f64).into());
        };
        let inner = crate::Engine::load(&gpu, &files.into_checkpoint(), &engine_options, &mut report).await?;
        gpu.check()?;
        Ok(Self { inner, gpu })
    }

    pub fn summary(&self) -> JsValue {
        let device = self.gpu.summary();
        to_js(json!({
            "context": self.inner.context(),
            "vocabSize": self.inner.vocab_size(),
            "gpuBytes": self.gpu.allocated_bytes(),
            "device": {"software": device.software, "features": self.inner.features(), "rates": self.gpu.rates()},
        }))
    }

    /// Returns the logits of every position, as `[ids.length, vocabSize]`.
    pub async fn logits(&mut self, ids: Vec<u32>) -> Result<Vec<f32>> {
        self.inner.submit(Request::logits(Prompt::Ids(ids)))?;
        let mut rows = Vec::new();
        while !self.inner.is_idle() {
            for (_, event) in self.inner.next_events().await? {
                if let Event::Logits { logits, .. } = event {
                    rows.extend(logits);
                }
            }
        }
        Ok(rows)
    }
}
