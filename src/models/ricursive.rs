//! Ricursive: gated attention and a clamped MLP, each between two RMS norms. Values are made from a blend of the
//! layer's input and the token's embedding. Sliding layers have RoPE; full ones have no positions.

use serde::Deserialize;
use serde_json::json;

use super::Family;
use super::common::{
    DecoderConfig, HeadsConfig, LayerType, RopeConfig, expect_flag, expect_one_of, windows_by_layer_type,
};
use crate::Result;
use crate::config::{Config, Positive, Size};
use crate::kernels::{Epilogue, Heads};
use crate::layers::{
    AttentionSpec, EmbeddingAndHead, EmbeddingAndHeadSpec, FeedForwardSpec, Model, ModelBuilder, OutputGate,
    SandwichBlockSpec, SandwichStack, Values,
};

pub const RICURSIVE: Family = Family {
    model_type: "ricursive",
    other_model_types: &[],
    architectures: &["RicursiveForCausalLM"],
    with_defaults,
    declare,
    declare_mtp: None,
    gguf: None,
};

/// The keys besides those of [`DecoderConfig`], [`HeadsConfig`] and [`RopeConfig`].
#[derive(Deserialize)]
struct RicursiveConfig {
    intermediate_size: Size,
    embed_scale: Option<Positive>,
    ffn_activation_clamp: Option<Positive>,
    use_gated_attention: Option<bool>,
    /// Whether the values are made from a blend of the layer's input and the embedding.
    use_valres: Option<bool>,
    #[serde(default)]
    use_value_residuals: bool,
    sliding_window: Option<Size>,
    /// Without this, every fifth layer is full and the others slide.
    layer_types: Option<Vec<LayerType>>,
}

fn with_defaults(config: &Config) -> Result<Config> {
    let config = config.with_defaults(json!({ "sliding_window": 1024, "rms_norm_eps": 1e-6 }));
    if config.has("ffn_activation_clamp") {
        Ok(config)
    } else {
        Ok(config.with_alias("ffn_activation_clamp", "ffn_clamp_threshold"))
    }
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    expect_one_of(config, "hidden_act", &["silu"])?;
    let decoder: DecoderConfig = config.read()?;
    let keys: RicursiveConfig = config.read()?;
    let (hidden_size, intermediate_size) = (decoder.hidden_size.get(), keys.intermediate_size.get());
    let embedding_scale = keys.embed_scale.map_or(1.0, Positive::get) as f32;
    let activation = match keys.ffn_activation_clamp {
        Some(limit) => Epilogue::ClampedSwiGlu(limit.get() as f32),
        None => Epilogue::SwiGlu,
    };
    let specs = attention_specs(config, &decoder, &keys)?;

    let mut stack = SandwichStack::new(hidden_size, decoder.rms_norm_eps.get(), embedding_scale);
    for (index, attention) in specs.into_iter().enumerate().take(layer_limit) {
        let layer = format!("model.layers.{index}");
        let mlp = FeedForwardSpec::gated(&format!("{layer}.mlp"), hidden_size, intermediate_size);
        let block = SandwichBlockSpec {
            value_blend_logit: Some(format!("{layer}.self_attn.value_res_lambda")),
            ..SandwichBlockSpec::plain(&layer, attention, FeedForwardSpec { activation, ..mlp })
        };
        stack.push(builder, block);
    }
    let (layers, head_input) = stack.finish(builder, "model.norm");

    let embedding_and_head = EmbeddingAndHeadSpec {
        embedding: "model.embed_tokens",
        vocab_size: decoder.vocab_size.get(),
        input: head_input,
        tied: decoder.tie_word_embeddings,
        bias: false,
    };
    let max_context = decoder.max_position_embeddings.get();
    Ok(Model {
        family: "Ricursive",
        max_context,
        embedding_and_head: EmbeddingAndHead::declare(builder, hidden_size, embedding_and_head),
        layers,
    })
}

/// Reads the attention of each layer.
fn attention_specs(config: &Config, decoder: &DecoderConfig, keys: &RicursiveConfig) -> Result<Vec<AttentionSpec>> {
    expect_flag(config, "attention_bias", false)?;
    // These two keys have no default in this family.
    config.size("num_key_value_heads")?;
    config.size("head_dim")?;
    let heads = HeadsConfig::read(config)?;
    let frequencies = RopeConfig::read(config)?.unscaled()?.partial_head(heads.size)?.frequencies;
    if frequencies.len() as u32 != heads.size / 2 {
        return Err(config.refuse("partial_rotary_factor", "must be 1 in this family"));
    }
    if keys.use_valres.is_none() && keys.use_value_residuals {
        return Err(config.refuse("use_value_residuals", "is true without `use_valres`, which is ambiguous"));
    }

    let layers = decoder.num_hidden_layers.get() as usize;
    let usual_type = |layer| if layer % 5 == 4 { LayerType::FullAttention } else { LayerType::SlidingAttention };
    let layer_types = keys.layer_types.clone().unwrap_or_else(|| (0..layers).map(usual_type).collect());
    if keys.sliding_window.is_none() && layer_types.contains(&LayerType::SlidingAttention) {
        return Err(config.refuse("sliding_window", "is null, but some layers slide"));
    }
    let windows = windows_by_layer_type(config, &layer_types, layers, keys.sliding_window.map(Size::get))?;
    let spec = |window: Option<u32>| AttentionSpec {
        frequencies: if window.is_some() { frequencies.clone() } else { Vec::new() },
        qk_norm_eps: Some(decoder.rms_norm_eps.get()),
        gate: keys.use_gated_attention.unwrap_or(true).then_some(OutputGate::OwnProjection),
        values: if keys.use_valres.unwrap_or(false) { Values::OfOwnInput } else { Values::Projected },
        ..AttentionSpec::plain(Heads { window, ..heads })
    };
    Ok(windows.into_iter().map(spec).collect())
}
