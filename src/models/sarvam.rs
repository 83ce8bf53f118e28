//! Sarvam's two architectures. Both are the stack of DeepSeek-V3; they differ in their attention, and in what an absent
//! key means.

use super::expert_stack::{Dimensions, ExpertStack, shared_inner};
use super::{expect_flag, expect_one_of, unscaled_rope};
use crate::Result;
use crate::kernels::Scores;
use crate::layers::{
    Attention, AttentionNames, AttentionSpec, Blueprint, Model, RuleDialect, plain_frequencies, positive, read_heads,
    read_linear_rule,
};
use crate::weights::Config;

/// Names and defaults. A key without a default is required.
struct Dialect {
    family: &'static str,
    embedding: &'static str,
    bias_name: &'static str,
    biased: bool,
    scores: Scores,
    scale: f32,
    renormalise: Option<bool>,
    shared_experts: Option<u32>,
    dense_layers: Option<usize>,
    dense_inner: Option<u32>,
    reads_expert_period: bool,
}

const MLA: Dialect = Dialect {
    family: "SarvamMLA",
    embedding: "model.embed_tokens",
    bias_name: "e_score_correction_bias",
    biased: true,
    scores: Scores::Sigmoid,
    scale: 2.5,
    renormalise: Some(true),
    shared_experts: Some(1),
    dense_layers: Some(1),
    dense_inner: Some(16_384),
    reads_expert_period: true,
};

const MOE: Dialect = Dialect {
    family: "SarvamMoE",
    embedding: "model.word_embeddings",
    bias_name: "expert_bias",
    biased: false,
    scores: Scores::Softmax,
    scale: 1.0,
    renormalise: None,
    shared_experts: None,
    dense_layers: None,
    dense_inner: None,
    reads_expert_period: false,
};

/// DeepSeek-V3's dense latent attention.
pub fn mla(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    let stack = stack(config, &MLA)?;
    let spec = super::glm5::attention(config, stack.dimensions.epsilon)?;
    stack.declare(config, blueprint, layer_limit, |blueprint, index, norm| {
        Ok(super::glm5::latent_attention(blueprint, index, norm, spec.clone()))
    })
}

/// Grouped-query attention from one fused projection.
pub fn moe(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    const NAMES: AttentionNames = AttentionNames {
        fused: Some("query_key_value"),
        head_norms: ["query_layernorm", "key_layernorm"],
        output: "dense",
    };
    let stack = stack(config, &MOE)?;
    let query_heads = config.size("num_attention_heads")?;
    let heads = read_heads(
        config,
        ("num_attention_heads", query_heads),
        ("num_key_value_heads", config.size("num_key_value_heads")?),
        ("head_dim", config.size_or("head_dim", stack.dimensions.width / query_heads)?),
    )?;
    let spec = AttentionSpec {
        names: NAMES,
        frequencies: frequencies(config, heads.size)?,
        head_norms: config.or("use_qk_norm", false)?.then_some(stack.dimensions.epsilon),
        input_bias: config.require(config.spelling(&["use_qkv_bias", "attention_bias"])?)?,
        ..AttentionSpec::plain(heads)
    };
    stack.declare(config, blueprint, layer_limit, |blueprint, index, norm| {
        Ok(Box::new(Attention::declare(blueprint, &format!("model.layers.{index}.attention"), norm, spec.clone())))
    })
}

/// RoPE may turn only the first channels of a head.
fn frequencies(config: &Config, head_size: u32) -> Result<Vec<f64>> {
    let rope = unscaled_rope(config, &["rope_theta", "partial_rotary_factor"])?;
    let (key, channels) = match config.get::<u32>("rotary_dim")? {
        Some(channels) => ("rotary_dim", channels),
        None => ("partial_rotary_factor", (f64::from(head_size) * rope.or("partial_rotary_factor", 1.0)?) as u32),
    };
    if !(2..=head_size).contains(&channels) || !channels.is_multiple_of(2) {
        return Err(rope.refuse(key, format!("turns {channels} channels; that must be even, from 2 to {head_size}")));
    }
    let theta = if rope.get::<f64>("rope_theta")?.is_some() { positive(&rope, "rope_theta")? } else { 10_000.0 };
    Ok(plain_frequencies(theta, channels))
}

fn stack(config: &Config, dialect: &Dialect) -> Result<ExpertStack> {
    expect_one_of(config, "hidden_act", &["silu"])?;
    expect_flag(config, "use_bias", false)?;
    expect_flag(config, "norm_head", false)?;
    expect_flag(config, "use_rmsnorm", true)?;
    expect_one_of(config, "score_function", &["sigmoid", "softmax"])?;
    let rule = RuleDialect {
        scores: match config.get::<String>("score_function")?.as_deref() {
            Some("sigmoid") => Scores::Sigmoid,
            Some(_) => Scores::Softmax,
            None => dialect.scores,
        },
        experts_keys: &["num_experts", "n_routed_experts"],
        renormalise: dialect.renormalise,
        scale: Some(dialect.scale),
        ..RuleDialect::REQUIRED
    };
    let first_expert_layer = config.or_required("first_k_dense_replace", dialect.dense_layers)?;
    let expert_period = if dialect.reads_expert_period { config.size_or("moe_layer_freq", 1)? as usize } else { 1 };
    let expert_inner = config.size("moe_intermediate_size")?;
    let shared_key = config.spelling(&["num_shared_experts", "n_shared_experts"])?;
    let shared_experts = (shared_key, config.or_required(shared_key, dialect.shared_experts)?);
    Ok(ExpertStack {
        family: dialect.family,
        dimensions: Dimensions::read(config)?,
        embedding: dialect.embedding,
        first_expert_layer,
        expert_period,
        expert_phase: first_expert_layer % expert_period,
        dense_inner: config.size_or_required("intermediate_size", dialect.dense_inner)?,
        expert_inner,
        shared_inner: shared_inner(
            config,
            shared_experts,
            config.or("moe_shared_expert_intermediate_size", expert_inner)?,
        )?,
        rule: read_linear_rule(config, &rule)?,
        router_bias: config.or("moe_router_enable_expert_bias", dialect.biased)?.then_some(dialect.bias_name),
    })
}
