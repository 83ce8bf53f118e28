//! The list of model families, and how a config finds its own.

use super::gguf::GgufMapping;
use super::{
    MtpParts, deepseek_v3, gemma4, glm5, gpt_oss, llama, mistral, nemotron_h, qwen3_5, qwen3_moe, ricursive, sarvam,
    zaya,
};
use crate::Result;
use crate::config::Config;
use crate::layers::{Model, ModelBuilder};

pub const FAMILIES: &[Family] = &[
    llama::LLAMA,
    llama::QWEN2,
    llama::QWEN3,
    qwen3_moe::QWEN3_MOE,
    mistral::MISTRAL,
    gemma4::GEMMA4,
    gpt_oss::GPT_OSS,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    nemotron_h::NEMOTRON_H,
    nemotron_h::NEMOTRON_H_PUZZLE,
    ricursive::RICURSIVE,
    deepseek_v3::DEEPSEEK_V3,
    glm5::GLM5,
    sarvam::SARVAM_MLA,
    sarvam::SARVAM_MOE,
    zaya::ZAYA,
];

/// One kind of model that config.json can name.
pub struct Family {
    pub model_type: &'static str,
    /// The types of the family's other forms, such as that of a language model that was saved without its towers.
    pub other_model_types: &'static [&'static str],
    /// The class names that `architectures` may hold. The first is the one that releases have. In a family of one form,
    /// the others count only beside its `model_type`.
    pub architectures: &'static [&'static str],
    /// Adds the other spellings of keys, and the defaults of the family's config class in transformers.
    pub with_defaults: fn(&Config) -> Result<Config>,
    /// Declares the model, or only as many of its first layers as the last argument says.
    pub declare: fn(&Config, &mut ModelBuilder, usize) -> Result<Model>,
    /// Declares the multi-token prediction (MTP) head, in a family whose checkpoints may have one.
    pub declare_mtp: Option<DeclareMtp>,
    /// Reads the family's GGUF files, if llama.cpp's converter writes any.
    pub gguf: Option<&'static GgufMapping>,
}

type DeclareMtp = fn(&Config, &mut ModelBuilder) -> Result<MtpParts>;

impl Family {
    /// Finds the family by `model_type` and `architectures`. Either key is enough, but the two must agree.
    pub fn of(config: &Config) -> Result<&'static Self> {
        let architecture = config.or("architectures", Vec::<String>::new())?.into_iter().next();
        let model_type = config.get::<String>("model_type")?;
        let has_type =
            |family: &Self, name: &str| family.model_type == name || family.other_model_types.contains(&name);
        let by_type = FAMILIES.iter().find(|family| model_type.as_deref().is_some_and(|name| has_type(family, name)));
        let unknown = |key: &str, name: &str| {
            let known: Vec<&str> = FAMILIES.iter().flat_map(Self::own_architectures).copied().collect();
            config.refuse(key, format!("is {name:?}; the supported ones are {}", known.join(", ")))
        };
        let Some(architecture) = architecture else {
            let model_type = model_type.ok_or_else(|| config.refuse("architectures", "is missing"))?;
            return by_type.ok_or_else(|| unknown("model_type", &model_type));
        };
        if let Some(family) = by_type.filter(|family| family.architectures.contains(&architecture.as_str())) {
            return Ok(family);
        }
        let family = FAMILIES.iter().find(|family| family.own_architectures().contains(&architecture.as_str()));
        let family = family.ok_or_else(|| unknown("architectures", &architecture))?;
        match model_type {
            Some(other) => {
                Err(config.refuse("model_type", format!("is {other:?}, which is not supported with {architecture}")))
            }
            None => Ok(family),
        }
    }

    /// Returns the class names that are enough to tell the family.
    fn own_architectures(&self) -> &'static [&'static str] {
        if self.other_model_types.is_empty() { &self.architectures[..1] } else { self.architectures }
    }
}
