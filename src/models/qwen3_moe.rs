//! Qwen3-MoE: Qwen3's attention, with a mixture of experts in place of most or all of its MLPs.

use serde::Deserialize;
use serde_json::json;

use super::common::{Decoder, HeadsConfig, MlpSpec, MoeSpec, RopeConfig};
use super::{Family, gguf};
use crate::Result;
use crate::config::{Config, Size};
use crate::kernels::Heads;
use crate::layers::{Attention, AttentionSpec, Model, ModelBuilder};

pub const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    other_model_types: &[],
    architectures: &["Qwen3MoeForCausalLM", "Qwen3MoeModel"],
    with_defaults,
    declare,
    declare_mtp: None,
    gguf: Some(&gguf::llama::QWEN3_MOE),
};

/// The keys besides those of [`Decoder`], [`HeadsConfig`], [`RopeConfig`] and [`MoeSpec::softmax`].
#[derive(Deserialize)]
struct Qwen3MoeConfig {
    /// The width of the layers that keep a dense MLP.
    intermediate_size: Size,
    /// The last of every so many layers has experts, unless it is one of `mlp_only_layers`.
    decoder_sparse_step: Size,
    #[serde(default)]
    mlp_only_layers: Vec<usize>,
    #[serde(default)]
    norm_topk_prob: bool,
    #[serde(default)]
    attention_bias: bool,
    /// Unlike in Qwen3, this gives every layer the window.
    #[serde(default)]
    use_sliding_window: bool,
}

fn with_defaults(config: &Config) -> Result<Config> {
    Ok(config.with_aliases(&[&["num_experts", "num_local_experts"]])?.with_defaults(json!({
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    })))
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let keys: Qwen3MoeConfig = config.read()?;
    let mut decoder = Decoder::read(config, "Qwen3-MoE")?;
    let window = if keys.use_sliding_window { config.get::<Size>("sliding_window")?.map(Size::get) } else { None };
    let heads = Heads { window, ..HeadsConfig::read(config)? };
    let rope_config = RopeConfig::read(config)?;
    let rope = rope_config.whole_head(heads.size)?;
    decoder.max_context = rope_config.max_context();
    let moe = MoeSpec::softmax(config, keys.norm_topk_prob, 0)?;
    let dense = MlpSpec::Dense { intermediate_size: keys.intermediate_size.get(), bias: false };
    let attention = AttentionSpec {
        frequencies: rope.frequencies,
        attention_factor: rope.attention_factor,
        qk_norm_eps: Some(decoder.rms_norm_eps),
        qkv_bias: keys.attention_bias,
        output_bias: keys.attention_bias,
        ..AttentionSpec::plain(heads)
    };

    decoder.declare(builder, layer_limit, |builder, index| {
        let is_sparse = (index + 1).is_multiple_of(keys.decoder_sparse_step.get() as usize)
            && !keys.mlp_only_layers.contains(&index);
        let mlp = if is_sparse { MlpSpec::Moe(&moe) } else { dense };
        Ok(decoder.block(builder, index, mlp, |builder, layer, norm| {
            Box::new(Attention::declare(builder, &format!("{layer}.self_attn"), norm, attention.clone()))
        }))
    })
}
