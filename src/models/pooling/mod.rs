//! Embedding models and cross-encoders: an encoder or a plain decoder, and the pooling that the checkpoint describes.

mod pooler;

use super::{bert, declare, read_checkpoint};
use crate::config::Config;
use crate::layers::{Backbone, ModelBuilder, Pooler, PoolingModel};
use crate::weights::{Checkpoint, TensorIndex};
use crate::{Error, Result};

/// The decoders whose layers pass on nothing but the residual stream.
const DECODER_TYPES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

/// A pooling model with all that it was declared from.
pub struct PoolingSpec {
    pub model: PoolingModel,
    pub builder: ModelBuilder,
    pub config: Config,
    /// The headers of the stored tensors. A checkpoint without its weights has none.
    pub tensors: Option<TensorIndex>,
}

/// Whether the checkpoint is meant to embed or to score texts, and not to generate.
pub async fn is_pooling_model(checkpoint: &Checkpoint) -> Result<bool> {
    if let Some(header) = checkpoint.gguf_header().await? {
        return Ok(pooler::of_gguf(&header.metadata)?.is_some());
    }
    Ok(bert::is_encoder(&checkpoint.config().await?) || checkpoint.file(pooler::MODULES_FILE).await?.is_some())
}

pub async fn declare_pooling_model(checkpoint: &Checkpoint) -> Result<PoolingSpec> {
    if !is_pooling_model(checkpoint).await? {
        let name = checkpoint.name();
        return Err(Error::Checkpoint(format!(
            "{name} is not an embedding model: it does not say how to pool its tokens"
        )));
    }
    let (mut config, tensors) = read_checkpoint(checkpoint).await?;
    let pooler = pooler::read(checkpoint, &config).await?;
    let (model, builder) = if bert::is_encoder(&config) {
        let (mut builder, layer_limit) = (ModelBuilder::default(), checkpoint.layer_limit());
        let layer_limit = layer_limit.map_or(usize::MAX, |limit| limit as usize);
        (bert::declare(&config, &mut builder, pooler, layer_limit)?, builder)
    } else {
        // The LM head is not needed, and often not stored. A tied one is neither loaded nor missed.
        config.set("tie_word_embeddings", true.into());
        declare_decoder(&config, pooler, checkpoint.layer_limit())?
    };
    Ok(PoolingSpec { model, builder, config, tensors })
}

fn declare_decoder(config: &Config, pooler: Pooler, layer_limit: Option<u32>) -> Result<(PoolingModel, ModelBuilder)> {
    let model_type: String = config.require("model_type")?;
    if !DECODER_TYPES.contains(&&*model_type) {
        let known = format!("bert, xlm-roberta, roberta, camembert, {}", DECODER_TYPES.join(", "));
        return Err(config.refuse("model_type", format!("is {model_type:?}; an embedding model may be {known}")));
    }
    super::common::expect_flag(config, "use_bidirectional_attention", false)?;
    let (decoder, builder) = declare(config, layer_limit)?;
    if builder.state.shortest_ring().is_some() {
        return Err(config.refuse("sliding_window", "is set, which is not supported in an embedding model"));
    }
    let ends = decoder.embedding_and_head;
    let model = PoolingModel {
        family: decoder.family,
        max_context: decoder.max_context,
        vocab_size: ends.vocab_size,
        hidden_size: ends.hidden_size,
        embedding: ends.embedding,
        layers: decoder.layers,
        backbone: Backbone::Decoder(ends.final_norm().expect("a plain decoder ends in a norm of its own")),
        pooler,
        classifier: None,
    };
    Ok((model, builder))
}
