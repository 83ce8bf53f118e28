//! Embeddings and reranking: texts in, vectors or relevance scores out.
//!
//! An [`Embedder`] runs a BERT or XLM-RoBERTa encoder or cross-encoder, or a decoder such as Qwen3-Embedding. It pools,
//! normalises and limits its input as the checkpoint's sentence-transformers files say.
//!
//! ```no_run
//! use warpweft::embedding::{EmbedOptions, Embedder};
//! use warpweft::{Checkpoint, EngineOptions, Gpu, GpuOptions};
//!
//! # async fn example() -> warpweft::Result<()> {
//! let gpu = Gpu::open(&GpuOptions::default()).await?;
//! let checkpoint = Checkpoint::open("all-MiniLM-L6-v2").await?;
//! let mut embedder = Embedder::load(&gpu, &checkpoint, &EngineOptions::default(), &mut |_| {}).await?;
//! let vectors = embedder.embed(&["A loom weaves cloth.", "Warp and weft."], &EmbedOptions::default()).await?;
//! assert_eq!(vectors[0].len(), embedder.dimensions());
//! # Ok(())
//! # }
//! ```

mod preprocessor;
#[cfg(test)]
mod tests;

pub(crate) use preprocessor::Preprocessor;

use crate::engine::PoolingEngine;
use crate::{Checkpoint, EngineOptions, Gpu, Progress, Result};

/// What a loaded model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// It generates text, in an [`Engine`](crate::Engine).
    Generate,
    /// It makes a vector of each text.
    Embed,
    /// It is a cross-encoder, which scores a query and a document together.
    Rerank,
}

impl Task {
    /// Reads the checkpoint's config, and none of its weights.
    pub async fn of(checkpoint: &Checkpoint) -> Result<Self> {
        if !crate::models::is_pooling_model(checkpoint).await? {
            return Ok(Self::Generate);
        }
        let shape = PoolingEngine::inspect(checkpoint, &EngineOptions::default(), 1).await?;
        Ok(if shape.is_cross_encoder { Self::Rerank } else { Self::Embed })
    }
}

/// How texts are embedded.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// Whether a text that is too long is cut at its end. Default: it is refused.
    pub truncate: bool,
    /// Keeps so many first values of each vector, which suits a Matryoshka model. Default: all.
    pub dimensions: Option<usize>,
    /// Names the model's prompt that goes before each text, such as `query`. Default: the model's default, if it has one.
    pub prompt_name: Option<String>,
}

/// How documents are scored.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RerankOptions {
    /// Whether a pair that is too long is cut, at the end of its longer text first. Default: it is refused.
    pub truncate: bool,
}

/// An embedding model or a cross-encoder on a GPU.
pub struct Embedder {
    pub(crate) preprocessor: Preprocessor,
    pub(crate) engine: PoolingEngine,
}

impl Embedder {
    /// Checks the checkpoint and that it fits, then streams its weights to the GPU. Of the options, `quant`, `precision`,
    /// `kv`, `context` and `precompile` apply.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let mut preprocessor = Preprocessor::load(checkpoint, options).await?;
        let engine = PoolingEngine::load(gpu, checkpoint, options, preprocessor.shape.context, progress).await?;
        preprocessor.shape = engine.shape();
        Ok(Self { preprocessor, engine })
    }

    /// Whether the model embeds or reranks.
    pub fn task(&self) -> Task {
        self.preprocessor.task()
    }

    /// The longest input in tokens, special ones included. A pair of texts shares it.
    pub fn context(&self) -> usize {
        self.engine.shape().context
    }

    /// The length of a whole vector.
    pub fn dimensions(&self) -> usize {
        self.engine.shape().width
    }

    /// Returns a vector for each text. The texts run as one batch.
    pub async fn embed(&mut self, texts: &[impl AsRef<str>], options: &EmbedOptions) -> Result<Vec<Vec<f32>>> {
        let inputs =
            texts.iter().enumerate().map(|(index, text)| self.preprocessor.text(index, text.as_ref(), options));
        self.engine.run(&inputs.collect::<Result<Vec<_>>>()?).await
    }

    /// Returns the relevance of each document to `query`, in the order of the documents. Higher is better. The scores
    /// are from 0 to 1, unless the model's config asks for its logits.
    pub async fn rerank(
        &mut self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &RerankOptions,
    ) -> Result<Vec<f32>> {
        let inputs = self.preprocessor.pairs(query, documents, options)?;
        Ok(self.engine.run(&inputs).await?.concat())
    }
}
