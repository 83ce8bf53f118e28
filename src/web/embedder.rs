//! An embedding model or a reranker on the tab's GPU. Its requests are the same as the server's.

use js_sys::Function;
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::device::open_gpu;
use super::engine::load_options;
use super::files::Files;
use super::{report_to, to_js};
use crate::embedding::Task;
use crate::engine::PoolingInput;
use crate::protocol::embeddings::EmbeddingsRequest;
use crate::protocol::rerank::RerankRequest;
use crate::{EngineOptions, Gpu, Result};

/// Calls of its methods must not overlap.
#[wasm_bindgen]
pub struct Embedder {
    inner: crate::embedding::Embedder,
    gpu: Gpu,
    name: String,
}

#[wasm_bindgen]
impl Embedder {
    /// `progress` gets the bytes that are on the GPU, and those that will be.
    pub async fn load(files: Files, quant: String, options: JsValue, progress: Function) -> Result<Embedder> {
        let chosen = EngineOptions { quant: quant.parse()?, ..load_options(options.clone())? };
        let (gpu, checkpoint) = (open_gpu(options).await?, files.into_checkpoint());
        let inner = crate::embedding::Embedder::load(&gpu, &checkpoint, &chosen, &mut report_to(&progress)).await?;
        gpu.check()?;
        Ok(Self { inner, gpu, name: checkpoint.name().into() })
    }

    pub fn summary(&self) -> JsValue {
        to_js(json!({
            "task": if self.inner.task() == Task::Rerank { "rerank" } else { "embed" },
            "context": self.inner.context(),
            "dimensions": self.inner.dimensions(),
            "gpuBytes": self.gpu.allocated_bytes(),
        }))
    }

    /// Answers the JSON `body` of a request for embeddings.
    pub async fn embed(&mut self, body: String) -> Result<String> {
        let request = EmbeddingsRequest::parse(body.as_bytes())?;
        let inputs = request.prepare(&self.inner.preprocessor)?;
        let vectors = self.inner.engine.run(&inputs).await?;
        Ok(request.response(&self.name, &vectors, token_count(&inputs)))
    }

    /// Answers the JSON `body` of a request for reranking.
    pub async fn rerank(&mut self, body: String) -> Result<String> {
        let request = RerankRequest::parse(body.as_bytes())?;
        let inputs = request.prepare(&self.inner.preprocessor)?;
        let scores = self.inner.engine.run(&inputs).await?.concat();
        Ok(request.response(&self.name, &scores, token_count(&inputs)))
    }
}

fn token_count(inputs: &[PoolingInput]) -> usize {
    inputs.iter().map(|input| input.ids.len()).sum()
}
