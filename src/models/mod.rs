//! The model families. Each module reads a config and composes layers; `common` has what they share.
//!
//! A checkpoint means here what it means to transformers: each family has the defaults of its config class, and this
//! module applies the rules that `from_pretrained` has for all models.

mod bert;
mod common;
mod deepseek_v3;
mod drafts;
mod gemma4;
mod gguf;
mod glm5;
mod gpt_oss;
mod llama;
mod mistral;
mod nemotron_h;
mod pooling;
mod qwen3_5;
mod qwen3_moe;
mod registry;
mod ricursive;
mod sarvam;
#[cfg(test)]
mod tests;
mod zaya;

use common::expect_flag;
pub use drafts::{Files, declare_draft};
use drafts::{Mtp, MtpParts};
#[cfg(not(target_arch = "wasm32"))]
pub use gguf::name_of_gguf_tensor;
pub use pooling::{PoolingSpec, declare_pooling_model, is_pooling_model};
#[cfg(test)]
pub use registry::FAMILIES;
use registry::Family;

use crate::config::{CONFIG_FILE, Config};
use crate::layers::{Drafter, Model, ModelBuilder, Rank};
use crate::weights::{Checkpoint, Manifest, TensorIndex, resolve_tied_head};
use crate::{Error, RequestError, Result};

/// Reads a checkpoint's config and, if it was opened with its weights, the index of its tensors. The two are made to
/// agree on whether the LM head is tied to the embedding.
pub async fn read_checkpoint(checkpoint: &Checkpoint) -> Result<(Config, Option<TensorIndex>)> {
    if let Some(header) = checkpoint.gguf_header().await? {
        let (config, tensors) = gguf::translate(checkpoint, header).await?;
        checkpoint.keep_translated_config(&config);
        return Ok((config, Some(tensors)));
    }
    let mut config = checkpoint.config().await?;
    let Ok(family) = Family::of(&config) else {
        // This may be a draft that is no model of its own. Declaring anything else will refuse it.
        return Ok((config, checkpoint.tensors().await?));
    };
    let manifest = declare(&config, Some(1))?.1.weights;
    let mut tensors = checkpoint.tensors().await?;
    if let Some(tensors) = &mut tensors {
        resolve_tied_head(checkpoint, &manifest, &mut config, tensors).await?;
        if family.model_type == sarvam::SARVAM_MOE.model_type {
            sarvam::note_separate_qkv(&mut config, tensors);
        }
    }
    Ok((config, tensors))
}

/// Declares the model that `config` describes, or only its first `layer_limit` layers.
pub fn declare(config: &Config, layer_limit: Option<u32>) -> Result<(Model, ModelBuilder)> {
    declare_with(config, layer_limit, ModelBuilder::default())
}

/// Does the same with an empty `builder` that says how to shard the model. What is added to it later is not sharded.
pub fn declare_with(
    config: &Config,
    layer_limit: Option<u32>,
    mut builder: ModelBuilder,
) -> Result<(Model, ModelBuilder)> {
    if bert::is_encoder(config) {
        return Err(
            config.refuse("model_type", "is that of an encoder, which embeds or reranks texts and generates none")
        );
    }
    let family = Family::of(config)?;
    let config = &(family.with_defaults)(config)?;
    // transformers obeys these two keys in every model. Only Gemma 4's releases use the second.
    expect_flag(config, "is_causal", true)?;
    let has_layer_configs = config.section("per_layer_config")?.is_some_and(|it| it.entries().next().is_some());
    if has_layer_configs && family.model_type != gemma4::GEMMA4.model_type {
        return Err(config.refuse("per_layer_config", "gives layers configs of their own, which is not supported"));
    }
    accept_transformers_names(&mut builder.weights);
    if config.file_name() == CONFIG_FILE {
        builder.weights.defaulted_keys = config.defaulted_sizes();
    } else {
        builder.weights.gguf_file = Some(config.file_name().into());
    }
    let model = (family.declare)(config, &mut builder, layer_limit.map_or(usize::MAX, |limit| limit as usize))?;
    Ok((model, ModelBuilder { rank: Rank::default(), ..builder }))
}

/// Whether `config` names a family that generates text. Only its `architectures` and its `model_type` are read.
#[cfg(any(feature = "desktop", feature = "web"))]
pub fn is_known_family(config: &Config) -> bool {
    Family::of(config).is_ok()
}

/// Whether a family that generates text reads the GGUF files with this `general.architecture`.
#[cfg(any(feature = "desktop", feature = "web"))]
pub fn is_known_gguf_architecture(name: &str) -> bool {
    registry::FAMILIES.iter().filter_map(|family| family.gguf).any(|mapping| mapping.architectures.contains(&name))
}

/// Adds a model's own multi-token prediction (MTP) head to its builder.
pub fn declare_mtp(config: &Config, model: &Model, builder: &mut ModelBuilder) -> Result<Box<dyn Drafter>> {
    let headless = |why: &str| Error::Request(RequestError::NoMtpHead { reason: why.into() });
    let family = Family::of(config)?;
    let config = &(family.with_defaults)(config)?;
    let Some(declare) = family.declare_mtp else {
        return Err(headless(&format!("{} checkpoints have no MTP head", model.family)));
    };
    if config.or::<u8>("num_nextn_predict_layers", 0)? == 0 {
        let key = config.path("num_nextn_predict_layers");
        return Err(headless(&format!("this checkpoint has no MTP head: its `{key}` is 0 or absent")));
    }
    let parts = declare(config, builder)?;
    model.embedding_and_head.lend_embedding(builder);
    Ok(Box::new(Mtp::declare(builder, parts)))
}

/// Lets a checkpoint name its tensors in the ways that transformers accepts, and hold those that it passes over.
fn accept_transformers_names(manifest: &mut Manifest) {
    manifest.remap_names(with_one_model_prefix);
    manifest.skip(|name| {
        // Older releases of transformers saved buffers that follow from the config.
        let is_old_buffer = name.contains("rotary_emb.") || name.ends_with(".position_ids");
        // TRL saves a value head beside the model, and Transformer Engine its own state in each module.
        let is_for_training = name.starts_with("v_head.") || name.ends_with("._extra_state");
        is_old_buffer || is_for_training
    });
}

/// A base model such as `LlamaModel` saves its tensors without `model.`, and a wrapped one adds a second `model.`.
fn with_one_model_prefix(name: &str) -> Option<String> {
    const BASE_MODEL_MEMBERS: [&str; 9] = [
        "layers",
        "embed_tokens",
        "embeddings",
        "word_embeddings",
        "norm",
        "norm_f",
        "final_norm",
        "input_hidden_states_scale",
        "input_hidden_states_bias",
    ];
    let (first, rest) = name.split_once('.').unwrap_or((name, ""));
    if BASE_MODEL_MEMBERS.contains(&first) {
        Some(format!("model.{name}"))
    } else if first == "model" && matches!(rest.split('.').next(), Some("model" | "lm_head")) {
        Some(rest.into())
    } else {
        None
    }
}
