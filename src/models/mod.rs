//! The families. Each module reads a config and composes layers.

mod drafts;
mod expert_stack;
mod glm5;
mod llama;
mod nemotron_h;
mod ricursive;
mod sarvam;
#[cfg(test)]
mod tests;
mod zaya;

pub use drafts::{Files, declare_draft};
use drafts::{Mtp, MtpParts};

use crate::layers::{Blueprint, Drafter, Model};
use crate::weights::{Checkpoint, Config, TensorIndex};
use crate::{Error, Result};

/// Declares a model, or only as many of its first layers as the last argument says.
type Declare = fn(&Config, &mut Blueprint, usize) -> Result<Model>;

/// `architectures[0]`, `model_type`, and what builds it.
const REGISTRY: &[(&str, &str, Declare)] = &[
    ("LlamaForCausalLM", "llama", llama::llama),
    ("Qwen2ForCausalLM", "qwen2", llama::qwen2),
    ("Qwen3ForCausalLM", "qwen3", llama::qwen3),
    ("NemotronHForCausalLM", "nemotron_h", nemotron_h::declare),
    ("NemotronHPuzzleForCausalLM", "nemotron_h_puzzle", nemotron_h::declare),
    ("RicursiveForCausalLM", "ricursive", ricursive::declare),
    ("DeepseekV3ForCausalLM", "deepseek_v3", glm5::deepseek_v3),
    ("GlmMoeDsaForCausalLM", "glm_moe_dsa", glm5::glm5),
    ("SarvamMLAForCausalLM", "sarvam_mla", sarvam::mla),
    ("SarvamMoEForCausalLM", "sarvam_moe", sarvam::moe),
    ("ZayaForCausalLM", "zaya", zaya::declare),
];

/// The families whose checkpoints may have a head that drafts tokens, and what declares it.
const MTP_HEADS: &[(&str, DeclareMtp)] =
    &[("DeepSeek-V3", glm5::deepseek_v3_mtp), ("GLM-5", glm5::glm5_mtp), ("Nemotron-H", nemotron_h::mtp)];
type DeclareMtp = fn(&Config, &mut Blueprint) -> Result<MtpParts>;

const MAX_LAYERS: u32 = 1024;

/// Reads a checkpoint's config and, if it was opened with its weights, the index of its tensors.
pub async fn read_checkpoint(checkpoint: &Checkpoint) -> Result<(Config, Option<TensorIndex>)> {
    Ok((checkpoint.config().await?, checkpoint.tensors().await?))
}

pub fn declare(config: &Config, layer_limit: Option<u32>) -> Result<(Model, Blueprint)> {
    let architecture = config.get::<Vec<String>>("architectures")?.and_then(|names| names.into_iter().next());
    let model_type = config.get::<String>("model_type")?;
    let (key, name) = match (&architecture, &model_type) {
        (Some(architecture), _) => ("architectures", architecture),
        (None, Some(model_type)) => ("model_type", model_type),
        (None, None) => return Err(config.refuse("architectures", "is missing")),
    };
    let Some((_, known_type, declare)) = REGISTRY.iter().find(|entry| entry.0 == name || entry.1 == name) else {
        let known: Vec<&str> = REGISTRY.iter().map(|entry| entry.0).collect();
        return Err(config.refuse(key, format!("is {name:?}; the supported ones are {}", known.join(", "))));
    };
    if let Some(other) = model_type.as_ref().filter(|model_type| model_type != known_type) {
        return Err(config.refuse("model_type", format!("is {other:?}, which is not supported with {name}")));
    }
    let mut blueprint = Blueprint::default();
    let model = declare(config, &mut blueprint, layer_limit.map_or(usize::MAX, |limit| limit as usize))?;
    Ok((model, blueprint))
}

/// Adds a model's own head to its blueprint.
pub fn declare_mtp(config: &Config, model: &Model, blueprint: &mut Blueprint) -> Result<Box<dyn Drafter>> {
    let headless = |why: String| Error::request(format!("{why}; try --draft ngram, or a draft checkpoint"));
    let Some((_, declare)) = MTP_HEADS.iter().find(|(family, _)| *family == model.family) else {
        return Err(headless(format!("{} checkpoints have no MTP head", model.family)));
    };
    if config.or::<u8>("num_nextn_predict_layers", 0)? == 0 {
        return Err(headless("this checkpoint has no MTP head: its `num_nextn_predict_layers` is 0 or absent".into()));
    }
    let parts = declare(config, blueprint)?;
    model.ends.lend_embedding(blueprint);
    Ok(Box::new(Mtp::declare(blueprint, parts)))
}

/// `count`, if a model may have so many layers.
fn layer_count(config: &Config, key: &str, count: usize) -> Result<usize> {
    if (1..=MAX_LAYERS as usize).contains(&count) {
        Ok(count)
    } else {
        Err(config.refuse(key, format!("gives {count} layers; a model may have from 1 to {MAX_LAYERS}")))
    }
}

/// Each layer's window, if `layer_types` says which layers have one.
fn listed_windows(config: &Config, layers: usize, window: Option<u32>) -> Result<Option<Vec<Option<u32>>>> {
    let Some(kinds) = config.get::<Vec<String>>("layer_types")? else { return Ok(None) };
    if kinds.len() != layers {
        return Err(config.refuse("layer_types", format!("has {} entries for {layers} layers", kinds.len())));
    }
    let window_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" => Ok(window),
        other => Err(config.refuse("layer_types", format!("has {other:?}, which is not supported"))),
    };
    kinds.iter().map(window_of).collect::<Result<_>>().map(Some)
}

/// Refuses any value of `key` but those listed. An absent key has the first of them.
fn expect_one_of(config: &Config, key: &str, supported: &[&str]) -> Result<()> {
    match config.get::<String>(key)? {
        Some(value) if !supported.contains(&value.as_str()) => {
            Err(config.refuse(key, format!("is {value:?}; only {} is supported", supported.join(" or "))))
        }
        _ => Ok(()),
    }
}

/// Refuses a switch that is set the other way.
fn expect_flag(config: &Config, key: &str, supported: bool) -> Result<()> {
    if config.or(key, supported)? == supported {
        Ok(())
    } else {
        Err(config.refuse(key, format!("is {}, which is not supported", !supported)))
    }
}

/// The config with its RoPE settings on top, in a family that has no scaling. Each of `keys` may be written at the top
/// level or in a section; if in both, with one value.
fn unscaled_rope(config: &Config, keys: &[&str]) -> Result<Config> {
    let mut rope = config.clone();
    for mut section in [config.section("rope_parameters")?, config.section("rope_scaling")?].into_iter().flatten() {
        expect_one_of(&section, section.spelling(&["rope_type", "type"])?, &["default"])?;
        if section.get::<f64>("factor")?.is_some_and(|factor| factor != 1.0) {
            return Err(section.refuse("factor", "must be 1: this family has no RoPE scaling"));
        }
        for key in keys {
            match (rope.get::<f64>(key)?, section.get::<f64>(key)?) {
                (Some(earlier), Some(own)) if earlier != own => {
                    return Err(section.refuse(key, "is given twice, with different values"));
                }
                (Some(earlier), None) if section.has(key) => section.set(key, earlier.into()),
                _ => {}
            }
        }
        rope = rope.overlaid(&section);
    }
    Ok(rope)
}
