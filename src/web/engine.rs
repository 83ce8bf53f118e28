//! A model on the tab's GPU.

use std::collections::BTreeMap;

use js_sys::Function;
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::completion::Completion;
use super::device::open_gpu;
use super::files::Files;
use super::{from_js, report_to, to_js};
use crate::{EngineOptions, Error, Event, Gpu, Precision, Precompile, Prompt, Request, Result};

/// Returns the default options, with the `maxSequences` of `loadModel` if it was given.
pub fn engine_options(max_sequences: Option<usize>) -> EngineOptions {
    let defaults = EngineOptions::default();
    EngineOptions { max_sequences: max_sequences.unwrap_or(defaults.max_sequences), ..defaults }
}

/// An engine with its device. Calls of its methods must not overlap.
#[wasm_bindgen]
pub struct Engine {
    inner: crate::Engine,
    gpu: Gpu,
    /// The completions that are under way, by the numbers of their calls.
    completions: BTreeMap<u32, Completion>,
}

/// The options of `loadModel` that concern the engine.
#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct LoadOptions {
    precision: Option<String>,
    kv: Option<String>,
    context: Option<usize>,
    chunk: Option<usize>,
    max_sequences: Option<usize>,
    precompile: Option<bool>,
}

pub fn load_options(all_options: JsValue) -> Result<EngineOptions> {
    let options: LoadOptions = from_js(all_options)?;
    let precision = options.precision.as_deref().map_or(Ok(Precision::Fast), str::parse)?;
    let kv = options.kv.as_deref().map(str::parse).transpose()?;
    let precompile = match options.precompile {
        None => Precompile::Auto,
        Some(true) => Precompile::All,
        Some(false) => Precompile::Nothing,
    };
    let defaults = engine_options(options.max_sequences);
    let chunk = options.chunk.unwrap_or(defaults.chunk);
    Ok(EngineOptions { precision, kv, context: options.context, chunk, precompile, ..defaults })
}

#[wasm_bindgen]
impl Engine {
    /// Loads the weights as they are stored. `progress` gets the bytes that are on the GPU, and those that will be.
    pub async fn load(files: Files, all_options: JsValue, progress: Function) -> Result<Engine> {
        let chosen = load_options(all_options.clone())?;
        let gpu = open_gpu(all_options).await?;
        let inner = crate::Engine::load(&gpu, &files.into_checkpoint(), &chosen, &mut report_to(&progress)).await?;
        gpu.check()?;
        Ok(Self { inner, gpu, completions: BTreeMap::new() })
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

    /// Adds `completion` to the batch, and returns its first `Step` of `bindings.d.ts`.
    pub fn start(&mut self, call: u32, mut completion: Completion) -> Result<JsValue> {
        let step = completion.start(&mut self.inner).inspect_err(|_| completion.cancel(&mut self.inner))?;
        self.completions.insert(call, completion);
        Ok(to_js(step))
    }

    pub fn cancel(&mut self, call: u32) {
        if let Some(completion) = self.completions.remove(&call) {
            completion.cancel(&mut self.inner);
        }
    }

    /// Waits for one step of the batch. `listener` then gets the number of each call that has news, with its `Step` or
    /// else with its error.
    pub async fn step(&mut self, listener: Function) -> Result<()> {
        let events = self.inner.next_events().await?;
        if events.is_empty() && self.inner.is_idle() {
            return Err(Error::Device("the engine stopped before the replies were done".into()));
        }
        let engine = &mut self.inner;
        self.completions.retain(|&call, completion| {
            let outcome = completion.advance(engine, &events).inspect_err(|_| completion.cancel(engine));
            let goes_on = outcome.as_ref().is_ok_and(|step| !step.is_last);
            _ = match outcome {
                Ok(step) if step.bodies.is_empty() && goes_on => return true,
                Ok(step) => listener.call2(&JsValue::NULL, &call.into(), &to_js(step)),
                Err(error) => listener.call3(&JsValue::NULL, &call.into(), &JsValue::UNDEFINED, &error.into()),
            };
            goes_on
        });
        Ok(())
    }

    /// Returns the logits of every position, as `[ids.length, vocabSize]`. No completion may be under way.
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
