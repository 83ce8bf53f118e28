//! Llama, Qwen2 and Qwen3: grouped-query attention with RoPE, then a SwiGLU MLP, each after an RMS norm.

use serde::Deserialize;
use serde_json::json;

use super::common::{Decoder, HeadsConfig, LayerType, MlpSpec, RopeConfig, windows_by_layer_type};
use super::{Family, gguf};
use crate::Result;
use crate::config::{Config, Size};
use crate::kernels::Heads;
use crate::layers::{Attention, AttentionSpec, Model, ModelBuilder};

pub const LLAMA: Family = Family {
    model_type: "llama",
    other_model_types: &[],
    architectures: &["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
    with_defaults: llama_defaults,
    declare: declare_llama,
    declare_mtp: None,
    gguf: Some(&gguf::llama::LLAMA),
};

pub const QWEN2: Family = Family {
    model_type: "qwen2",
    other_model_types: &[],
    architectures: &["Qwen2ForCausalLM", "Qwen2Model"],
    with_defaults: qwen2_defaults,
    declare: declare_qwen2,
    declare_mtp: None,
    gguf: Some(&gguf::llama::QWEN2),
};

pub const QWEN3: Family = Family {
    model_type: "qwen3",
    other_model_types: &[],
    architectures: &["Qwen3ForCausalLM", "Qwen3Model"],
    with_defaults: qwen3_defaults,
    declare: declare_qwen3,
    declare_mtp: None,
    gguf: Some(&gguf::llama::QWEN3),
};

/// The keys besides those of [`Decoder`], [`HeadsConfig`] and [`RopeConfig`].
#[derive(Deserialize)]
struct LlamaConfig {
    intermediate_size: Size,
    /// Qwen2 ignores this key.
    #[serde(default)]
    attention_bias: bool,
    /// Qwen2 and Qwen3 ignore this key.
    #[serde(default)]
    mlp_bias: bool,
}

/// The keys that Qwen reads if `use_sliding_window` is true.
#[derive(Deserialize)]
struct SlidingWindowConfig {
    sliding_window: Option<Size>,
    /// Without `layer_types`, the layers from this one on have the window.
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

/// The three families differ in these points.
struct Variant {
    family: &'static str,
    qkv_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    qk_norm: bool,
    use_sliding_window: bool,
}

fn llama_defaults(config: &Config) -> Result<Config> {
    Ok(config.with_defaults(json!({
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    })))
}

fn qwen2_defaults(config: &Config) -> Result<Config> {
    Ok(llama_defaults(config)?.with_defaults(json!({
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
    })))
}

fn qwen3_defaults(config: &Config) -> Result<Config> {
    Ok(qwen2_defaults(config)?.with_defaults(json!({ "head_dim": 128 })))
}

fn declare_llama(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let keys: LlamaConfig = config.read()?;
    let variant = Variant {
        family: "Llama",
        qkv_bias: keys.attention_bias,
        output_bias: keys.attention_bias,
        mlp_bias: keys.mlp_bias,
        qk_norm: false,
        use_sliding_window: false,
    };
    declare(config, &keys, &variant, builder, layer_limit)
}

fn declare_qwen2(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let variant = Variant {
        family: "Qwen2",
        qkv_bias: true,
        output_bias: false,
        mlp_bias: false,
        qk_norm: false,
        use_sliding_window: config.or("use_sliding_window", false)?,
    };
    declare(config, &config.read()?, &variant, builder, layer_limit)
}

fn declare_qwen3(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let keys: LlamaConfig = config.read()?;
    let variant = Variant {
        family: "Qwen3",
        qkv_bias: keys.attention_bias,
        output_bias: keys.attention_bias,
        mlp_bias: false,
        qk_norm: true,
        use_sliding_window: config.or("use_sliding_window", false)?,
    };
    declare(config, &keys, &variant, builder, layer_limit)
}

fn declare(
    config: &Config,
    keys: &LlamaConfig,
    variant: &Variant,
    builder: &mut ModelBuilder,
    layer_limit: usize,
) -> Result<Model> {
    let mut decoder = Decoder::read(config, variant.family)?;
    let heads = HeadsConfig::read(config)?;
    let rope_config = RopeConfig::read(config)?;
    let rope = rope_config.whole_head(heads.size)?;
    decoder.max_context = rope_config.max_context();
    let layers = decoder.num_hidden_layers;
    let windows = if variant.use_sliding_window { sliding_windows(config, layers)? } else { vec![None; layers] };
    let mlp = MlpSpec::Dense { intermediate_size: keys.intermediate_size.get(), bias: variant.mlp_bias };

    decoder.declare(builder, layer_limit, |builder, index| {
        let spec = AttentionSpec {
            frequencies: rope.frequencies.clone(),
            attention_factor: rope.attention_factor,
            qk_norm_eps: variant.qk_norm.then_some(decoder.rms_norm_eps),
            qkv_bias: variant.qkv_bias,
            output_bias: variant.output_bias,
            ..AttentionSpec::plain(Heads { window: windows[index], ..heads })
        };
        Ok(decoder.block(builder, index, mlp, |builder, layer, norm| {
            Box::new(Attention::declare(builder, &format!("{layer}.self_attn"), norm, spec))
        }))
    })
}

/// Returns each layer's window.
fn sliding_windows(config: &Config, layers: usize) -> Result<Vec<Option<u32>>> {
    let keys: SlidingWindowConfig = config.read()?;
    let window = keys.sliding_window.map(Size::get);
    if let Some(layer_types) = &keys.layer_types {
        return windows_by_layer_type(config, layer_types, layers, window);
    }
    let first_sliding = keys.max_window_layers.unwrap_or(28);
    Ok((0..layers).map(|layer| window.filter(|_| layer >= first_sliding)).collect())
}
