//! gpt-oss: attention with sinks, of which every other layer has a sliding window, and experts with biases.

use serde::Deserialize;
use serde_json::{Value, json};

use super::common::{Decoder, HeadsConfig, LayerType, RopeConfig, RouterConfig, windows_by_layer_type};
use super::{Family, gguf};
use crate::Result;
use crate::config::{Config, Positive, Size};
use crate::kernels::{Epilogue, Heads};
use crate::layers::{
    Attention, AttentionSpec, Block, FeedForwardSpec, LinearRouterSpec, Model, ModelBuilder, Moe, MoeLayerSpec,
};
use crate::weights::MatrixSpec;

pub const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    other_model_types: &[],
    architectures: &["GptOssForCausalLM", "GptOssModel"],
    with_defaults,
    declare,
    declare_mtp: None,
    gguf: Some(&gguf::gpt_oss::GPT_OSS),
};

/// The keys besides those of [`Decoder`], [`HeadsConfig`], [`RopeConfig`] and the router.
#[derive(Deserialize)]
struct GptOssConfig {
    /// The width of one expert.
    intermediate_size: Size,
    swiglu_limit: Positive,
    swiglu_alpha: Positive,
    #[serde(default)]
    attention_bias: bool,
    sliding_window: Option<Size>,
    /// Without this, the even layers slide.
    layer_types: Option<Vec<LayerType>>,
}

fn with_defaults(config: &Config) -> Result<Config> {
    let mut config = config.with_aliases(&[&["num_local_experts", "num_experts"]])?;
    // The experts have an activation of their own, whatever this key says.
    config.set("hidden_act", Value::Null);
    let rope = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    Ok(config.with_defaults(json!({
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "attention_bias": true,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
        "rope_theta": 150_000.0,
        "rope_parameters": config.section("rope_scaling")?.is_none().then_some(rope),
    })))
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let keys: GptOssConfig = config.read()?;
    let mut decoder = Decoder::read(config, "gpt-oss")?;
    let heads = HeadsConfig::read(config)?;
    let rope_config = RopeConfig::read(config)?;
    let rope = rope_config.whole_head(heads.size)?;
    decoder.max_context = rope_config.max_context();
    let rule = RouterConfig::softmax(config, ["num_local_experts", "num_experts_per_tok"], true)?;

    let layers = decoder.num_hidden_layers;
    let usual_type = |layer| if layer % 2 == 0 { LayerType::SlidingAttention } else { LayerType::FullAttention };
    let layer_types = keys.layer_types.clone().unwrap_or_else(|| (0..layers).map(usual_type).collect());
    let windows = windows_by_layer_type(config, &layer_types, layers, keys.sliding_window.map(Size::get))?;

    decoder.declare(builder, layer_limit, |builder, index| {
        let name = |module: &str| format!("model.layers.{index}.{module}");
        let input_norm = decoder.norm(builder, &name("input_layernorm"));
        let mlp_norm = decoder.norm(builder, &name("post_attention_layernorm"));
        let attention = AttentionSpec {
            frequencies: rope.frequencies.clone(),
            attention_factor: rope.attention_factor,
            has_sinks: true,
            qkv_bias: keys.attention_bias,
            output_bias: keys.attention_bias,
            ..AttentionSpec::plain(Heads { window: windows[index], ..heads })
        };
        let moe = MoeLayerSpec {
            router: LinearRouterSpec { has_bias: true, ..LinearRouterSpec::plain(name("mlp.router"), rule) },
            routed: experts(builder, &name("mlp.experts"), rule.experts, decoder.hidden_size, &keys),
            shared: None,
            latent: None,
        };
        let attention = Attention::declare(builder, &name("self_attn"), input_norm, attention);
        Ok(Block::new(Box::new(attention), Box::new(Moe::declare(builder, mlp_norm, moe))))
    })
}

/// The rows of the gate and of the up projection already take turns in the checkpoint, as the kernels want them.
fn experts(builder: &ModelBuilder, module: &str, count: u32, hidden_size: u32, keys: &GptOssConfig) -> FeedForwardSpec {
    // transformers keeps unquantised experts with their input axis first, and llama.cpp's converter turns them.
    let is_transposed = builder.weights.gguf_file.is_none();
    let stack = |name: &str, rows, columns| {
        MatrixSpec::stacked_experts(format!("{module}.{name}"), count, rows, columns, false)
            .with_expert_biases(format!("{module}.{name}_bias"))
            .with_transposed_floats(is_transposed)
    };
    let width = keys.intermediate_size.get();
    let [limit, alpha] = [keys.swiglu_limit, keys.swiglu_alpha].map(|value| value.get() as f32);
    FeedForwardSpec {
        up: stack("gate_up_proj", 2 * width, hidden_size),
        activation: Epilogue::ShiftedSwiGlu { limit, alpha },
        down: stack("down_proj", hidden_size, width),
    }
}
