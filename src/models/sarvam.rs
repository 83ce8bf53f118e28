//! Sarvam's two architectures. SarvamMLA is DeepSeek-V3 with more switches. SarvamMoE has the same experts behind
//! grouped-query attention.
//!
//! transformers runs them with the classes of DeepSeek-V3 and GLM-4-MoE, and writes those names when it saves one.

use serde::Deserialize;
use serde_json::json;

use super::common::{Decoder, HeadsConfig, MlpSpec, MoeSpec, RopeConfig, RouterConfig, expect_flag};
use super::deepseek_v3::{self, DeepseekV3};
use super::{Family, gguf};
use crate::Result;
use crate::config::{Config, Size};
use crate::kernels::ScoringFunc;
use crate::layers::{Attention, AttentionNames, AttentionSpec, Model, ModelBuilder, Sparsity};
use crate::weights::TensorIndex;

pub const SARVAM_MLA: Family = Family {
    model_type: "sarvam_mla",
    other_model_types: &[],
    architectures: &["SarvamMLAForCausalLM", "DeepseekV3ForCausalLM"],
    with_defaults: mla_defaults,
    declare: declare_mla,
    declare_mtp: None,
    gguf: None,
};

pub const SARVAM_MOE: Family = Family {
    model_type: "sarvam_moe",
    other_model_types: &[],
    architectures: &["SarvamMoEForCausalLM", "Glm4MoeForCausalLM"],
    with_defaults: moe_defaults,
    declare: declare_moe,
    declare_mtp: None,
    gguf: Some(&gguf::sarvam::SARVAM_MOE),
};

/// The keys of both architectures, besides those of [`Decoder`], [`RouterConfig`] and the attention.
#[derive(Deserialize)]
struct SarvamConfig {
    intermediate_size: Size,
    moe_intermediate_size: Size,
    moe_shared_expert_intermediate_size: Option<u32>,
    #[serde(default)]
    n_shared_experts: u32,
    first_k_dense_replace: usize,
    #[serde(default)]
    score_function: ScoreFunction,
    moe_router_enable_expert_bias: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ScoreFunction {
    #[default]
    Sigmoid,
    Softmax,
}

/// The keys of SarvamMoE's attention, besides those of [`HeadsConfig`] and [`RopeConfig`].
#[derive(Deserialize)]
struct SarvamAttentionConfig {
    #[serde(default)]
    use_qk_norm: bool,
    #[serde(default)]
    use_qkv_bias: bool,
    /// This key wins over `partial_rotary_factor`.
    rotary_dim: Option<u32>,
    /// No release has this key. [`note_separate_qkv`] adds it.
    #[serde(default)]
    has_separate_qkv: bool,
}

/// transformers splits SarvamMoE's `query_key_value` when it loads, and can save it split. This tells the config so.
pub fn note_separate_qkv(config: &mut Config, tensors: &TensorIndex) {
    if tensors.tensors().any(|tensor| tensor.name.contains(".q_proj.")) {
        config.set("has_separate_qkv", true.into());
    }
}

fn mla_defaults(config: &Config) -> Result<Config> {
    Ok(deepseek_v3::with_defaults(config)?.with_defaults(json!({
        "vocab_size": 262_144,
        "hidden_size": 4096,
        "intermediate_size": 16_384,
        "num_hidden_layers": 32,
        "num_attention_heads": 64,
        "q_lora_rank": null,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "n_group": 1,
        "topk_group": 1,
    })))
}

fn moe_defaults(config: &Config) -> Result<Config> {
    let config = config.with_aliases(&[
        &["n_routed_experts", "num_local_experts", "num_experts"],
        &["n_shared_experts", "num_shared_experts"],
        &["use_qkv_bias", "attention_bias"],
    ])?;
    Ok(config.with_defaults(json!({
        "vocab_size": 262_144,
        "hidden_size": 4096,
        "intermediate_size": 8192,
        "moe_intermediate_size": 1024,
        "num_hidden_layers": 19,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "use_qk_norm": true,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "norm_topk_prob": true,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 131_072,
        "rope_theta": 8e6,
        "rms_norm_eps": 1e-6,
    })))
}

fn declare_mla(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let keys: SarvamConfig = config.read()?;
    let mut decoder = Decoder::read(config, "SarvamMLA")?;
    let latent_norm_eps = decoder.rms_norm_eps;
    // Unlike DeepSeek-V3, this model counts the period from the first layer with experts.
    let (first, period) = (keys.first_k_dense_replace, config.size_or("moe_layer_freq", 1)? as usize);
    let is_moe = |layer: usize| layer >= first && (layer - first).is_multiple_of(period);
    let model = DeepseekV3 {
        attention: deepseek_v3::read_attention(config, &mut decoder, latent_norm_eps)?,
        intermediate_size: keys.intermediate_size.get(),
        moe: read_moe(config, &keys, "e_score_correction_bias")?,
        is_moe_layer: (0..decoder.num_hidden_layers).map(is_moe).collect(),
        num_nextn_predict_layers: 0,
        decoder,
    };
    model.declare(builder, layer_limit, |_| Sparsity::Dense)
}

fn declare_moe(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let keys: SarvamConfig = config.read()?;
    let mut decoder = Decoder { embedding: "model.word_embeddings", ..Decoder::read(config, "SarvamMoE")? };
    let attention = read_grouped_attention(config, &mut decoder)?;
    let moe = read_moe(config, &keys, "expert_bias")?;
    let dense = MlpSpec::Dense { intermediate_size: keys.intermediate_size.get(), bias: false };
    builder.weights.remap_names(released_moe_name);
    decoder.declare(builder, layer_limit, |builder, index| {
        let mlp = if index >= keys.first_k_dense_replace { MlpSpec::Moe(&moe) } else { dense };
        Ok(decoder.block(builder, index, mlp, |builder, layer, norm| {
            Box::new(Attention::declare(builder, &format!("{layer}.attention"), norm, attention.clone()))
        }))
    })
}

/// Turns the names that transformers gives to SarvamMoE's modules, and so to its LoRA adapters, into the release's.
fn released_moe_name(name: &str) -> Option<String> {
    let released = |component| match component {
        "embed_tokens" => "word_embeddings",
        "self_attn" => "attention",
        "o_proj" => "dense",
        "q_norm" => "query_layernorm",
        "k_norm" => "key_layernorm",
        "e_score_correction_bias" => "expert_bias",
        other => other,
    };
    Some(name.split('.').map(released).collect::<Vec<_>>().join("."))
}

/// Reads SarvamMoE's attention, and gives `decoder` the context length that its RoPE allows.
fn read_grouped_attention(config: &Config, decoder: &mut Decoder) -> Result<AttentionSpec> {
    let keys: SarvamAttentionConfig = config.read()?;
    let heads = HeadsConfig::read(config)?;
    let rope_config = RopeConfig::read(config)?;
    decoder.max_context = rope_config.max_context();
    let rope = match keys.rotary_dim {
        Some(channels) if (2..=heads.size).contains(&channels) && channels.is_multiple_of(2) => {
            rope_config.rotating(channels)?
        }
        Some(_) => return Err(config.refuse("rotary_dim", format!("must be even, from 2 to {}", heads.size))),
        None => rope_config.partial_head(heads.size)?,
    };
    if rope.frequencies.is_empty() {
        return Err(config.refuse("partial_rotary_factor", "must rotate at least 2 channels"));
    }
    Ok(AttentionSpec {
        names: AttentionNames {
            fused: if keys.has_separate_qkv { None } else { Some("query_key_value") },
            qk_norms: ["query_layernorm", "key_layernorm"],
            output: "dense",
            ..AttentionNames::USUAL
        },
        frequencies: rope.frequencies,
        attention_factor: rope.attention_factor,
        qk_norm_eps: keys.use_qk_norm.then_some(decoder.rms_norm_eps),
        qkv_bias: keys.use_qkv_bias,
        ..AttentionSpec::plain(heads)
    })
}

fn read_moe(config: &Config, keys: &SarvamConfig, bias_name: &'static str) -> Result<MoeSpec> {
    // Sarvam's code descends from Bailing's, and has these switches that no Sarvam model uses.
    expect_flag(config, "use_bias", false)?;
    expect_flag(config, "norm_head", false)?;
    expect_flag(config, "use_rmsnorm", true)?;
    let scores = match keys.score_function {
        ScoreFunction::Sigmoid => ScoringFunc::Sigmoid,
        ScoreFunction::Softmax => ScoringFunc::Softmax,
    };
    let moe_intermediate_size = keys.moe_intermediate_size.get();
    let shared_size = keys.moe_shared_expert_intermediate_size.unwrap_or(moe_intermediate_size);
    Ok(MoeSpec {
        router: RouterConfig::read(config, scores)?,
        router_bias: keys.moe_router_enable_expert_bias.unwrap_or(true).then_some(bias_name),
        moe_intermediate_size,
        shared_intermediate_size: MoeSpec::shared_width(config, keys.n_shared_experts, shared_size)?,
        has_shared_gate: false,
    })
}
