//! A model on the tab's GPU.

use js_sys::Function;
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::files::Files;
use super::{fields, to_js};
use crate::{EngineOptions, Event, Gpu, GpuOptions, Precision, Progress, Prompt, Request, Result};

pub fn one_at_a_time() -> EngineOptions {
    EngineOptions { max_sequences: 1, ..EngineOptions::default() }
}

/// Its calls must not overlap.
#[wasm_bindgen]
pub struct Engine {
    pub(super) inner: crate::Engine,
    gpu: Gpu,
}

#[wasm_bindgen]
impl Engine {
    /// Loads the weights as they are stored. `progress` gets the bytes that are on the GPU, and those that will be.
    pub async fn load(files: Files, options: JsValue, progress: Function) -> Result<Engine> {
        let mut options = fields(&options)?;
        let precision = match options.take::<String>("precision")?.as_deref() {
            None | Some("fast") => Precision::Fast,
            Some("exact") => Precision::Exact,
            Some(_) => return Err(options.refuse("precision", "must be fast or exact")),
        };
        let engine_options = EngineOptions { precision, context: options.take("context")?, ..one_at_a_time() };
        let (portable, memory) = (options.take("portable")?.unwrap_or(false), options.take("gpuMemory")?);
        let gpu = Gpu::open(&GpuOptions { portable, memory, ..GpuOptions::default() }).await?;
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
            "device": {"software": device.software, "features": device.features},
        }))
    }

    /// `[ids.length, vocabSize]`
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
