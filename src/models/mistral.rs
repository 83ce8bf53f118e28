//! Mistral: Llama with a sliding window. Ministral 3 and Devstral 2 have none, but scale their queries by position.
//! Mistral3 is either of them with a vision tower.

use serde::Deserialize;
use serde_json::json;

use super::common::{
    Decoder, HeadsConfig, LayerType, MlpSpec, RopeConfig, skip_towers, text_config, windows_by_layer_type,
};
use super::{Family, gguf};
use crate::Result;
use crate::config::{Config, Size, TEXT_SECTION};
use crate::kernels::Heads;
use crate::layers::{Attention, AttentionSpec, Model, ModelBuilder};

const TEXT_MODEL_TYPES: &[&str] = &["mistral", "ministral", "ministral3"];

pub const MISTRAL: Family = Family {
    model_type: "mistral3",
    other_model_types: TEXT_MODEL_TYPES,
    architectures: &[
        "Mistral3ForConditionalGeneration",
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "Ministral3ForCausalLM",
    ],
    with_defaults,
    declare,
    declare_mtp: None,
    gguf: Some(&gguf::llama::MISTRAL3),
};

/// The keys besides those of [`Decoder`], [`HeadsConfig`] and [`RopeConfig`].
#[derive(Deserialize)]
struct MistralConfig {
    intermediate_size: Size,
    sliding_window: Option<Size>,
    /// Without this, every layer has the window.
    layer_types: Option<Vec<LayerType>>,
}

fn is_ministral3(config: &Config) -> Result<bool> {
    Ok(match config.get::<String>("model_type")? {
        Some(model_type) => model_type == "ministral3",
        None => config.or("architectures", Vec::<String>::new())?.iter().any(|class| class.starts_with("Ministral3")),
    })
}

fn with_defaults(config: &Config) -> Result<Config> {
    let text = text_config(config, TEXT_MODEL_TYPES)?.with_defaults(json!({
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "tie_word_embeddings": config.has(TEXT_SECTION),
    }));
    if !is_ministral3(&text)? {
        return Ok(text);
    }
    let rope = json!({
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    });
    Ok(text.with_defaults(json!({
        "vocab_size": 131_072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": null,
        "rope_parameters": text.section("rope_scaling")?.is_none().then_some(rope),
    })))
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    skip_towers(builder, &["vision_tower", "multi_modal_projector"]);
    let keys: MistralConfig = config.read()?;
    let mut decoder = Decoder::read(config, "Mistral")?;
    let heads = HeadsConfig::read(config)?;
    let rope_config = RopeConfig::read(config)?;
    let rope = rope_config.whole_head(heads.size)?;
    let temperature = if is_ministral3(config)? { rope_config.temperature()? } else { None };
    decoder.max_context = rope_config.max_context();
    let (layers, window) = (decoder.num_hidden_layers, keys.sliding_window.map(Size::get));
    let windows = match &keys.layer_types {
        Some(layer_types) => windows_by_layer_type(config, layer_types, layers, window)?,
        None => vec![window; layers],
    };
    let mlp = MlpSpec::Dense { intermediate_size: keys.intermediate_size.get(), bias: false };

    decoder.declare(builder, layer_limit, |builder, index| {
        // A window that covers the context hides nothing, and a paged cache is the better one without it.
        let window = windows[index].filter(|window| *window < decoder.max_context);
        let spec = AttentionSpec {
            frequencies: rope.frequencies.clone(),
            attention_factor: rope.attention_factor,
            temperature,
            ..AttentionSpec::plain(Heads { window, ..heads })
        };
        Ok(decoder.block(builder, index, mlp, |builder, layer, norm| {
            Box::new(Attention::declare(builder, &format!("{layer}.self_attn"), norm, spec))
        }))
    })
}
