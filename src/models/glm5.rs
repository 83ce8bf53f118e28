//! DeepSeek-V3, and GLM-5, which is DeepSeek-V3 with an indexer that limits what each token attends to.

use serde_json::Value;

use super::expert_stack::{Dimensions, ExpertStack, shared_inner};
use super::{MtpParts, expect_flag, expect_one_of};
use crate::Result;
use crate::kernels::{IndexShape, MAX_INDEX_SIZE, MAX_TOP_K};
use crate::layers::{
    Blueprint, LatentAttention, LatentSpec, Layer, Model, Norm, RuleDialect, Sparsity, read_latent_shape,
    read_linear_rule, yarn_rope,
};
use crate::weights::Config;

pub fn deepseek_v3(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    let stack = stack(config, "DeepSeek-V3")?;
    let spec = attention(config, stack.dimensions.epsilon)?;
    declare(config, blueprint, layer_limit, &stack, |_| spec.clone())
}

pub fn glm5(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    let stack = stack(config, "GLM-5")?;
    let (spec, index) = indexed_attention(config)?;
    let shared = shared_layers(config, stack.dimensions.layers)?;
    let sparsity =
        |layer: usize| if shared[layer] { Sparsity::Shared { top_k: index.top_k } } else { Sparsity::Indexed(index) };
    let model = declare(config, blueprint, layer_limit, &stack, |layer| LatentSpec {
        sparsity: sparsity(layer),
        ..spec.clone()
    })?;
    // The config decides which layers have an indexer, not the file.
    blueprint.weights.skip(move |name| {
        layer_of(name)
            .is_some_and(|(layer, rest)| shared.get(layer) == Some(&true) && rest.starts_with("self_attn.indexer."))
    });
    Ok(model)
}

pub fn deepseek_v3_mtp(config: &Config, blueprint: &mut Blueprint) -> Result<MtpParts> {
    let stack = stack(config, "DeepSeek-V3")?;
    mtp(blueprint, &stack, attention(config, stack.dimensions.epsilon)?)
}

pub fn glm5_mtp(config: &Config, blueprint: &mut Blueprint) -> Result<MtpParts> {
    let (spec, index) = indexed_attention(config)?;
    let parts = mtp(blueprint, &stack(config, "GLM-5")?, LatentSpec { sparsity: Sparsity::Indexed(index), ..spec })?;
    Ok(MtpParts { shares_selection: config.or("index_share_for_mtp_iteration", false)?, ..parts })
}

/// The layer after the model's last.
fn mtp(blueprint: &mut Blueprint, stack: &ExpertStack, spec: LatentSpec) -> Result<MtpParts> {
    let Dimensions { layers: index, width, epsilon } = stack.dimensions;
    let module = format!("model.layers.{index}");
    let attention = |blueprint: &mut Blueprint, layer, norm| Ok(latent_attention(blueprint, layer, norm, spec));
    Ok(MtpParts {
        layers: vec![stack.block(blueprint, index, true, attention)?],
        caching_layers: 1,
        final_norm: Norm::declare(blueprint, &format!("{module}.shared_head.norm"), width, epsilon),
        blank_start: true,
        shares_selection: false,
        module,
    })
}

pub fn latent_attention(blueprint: &mut Blueprint, layer: usize, norm: Norm, spec: LatentSpec) -> Box<dyn Layer> {
    Box::new(LatentAttention::declare(blueprint, &format!("model.layers.{layer}.self_attn"), norm, spec))
}

fn declare(
    config: &Config,
    blueprint: &mut Blueprint,
    layer_limit: usize,
    stack: &ExpertStack,
    spec: impl Fn(usize) -> LatentSpec,
) -> Result<Model> {
    // The layers that draft tokens follow the model's own, and have no part in ordinary decoding.
    let layers = stack.dimensions.layers;
    let drafts = layers..layers + usize::from(config.or::<u8>("num_nextn_predict_layers", 0)?);
    blueprint.weights.skip(move |name| layer_of(name).is_some_and(|(layer, _)| drafts.contains(&layer)));
    stack.declare(config, blueprint, layer_limit, |blueprint, layer, norm| {
        Ok(latent_attention(blueprint, layer, norm, spec(layer)))
    })
}

fn stack(config: &Config, family: &'static str) -> Result<ExpertStack> {
    expect_one_of(config, "hidden_act", &["silu"])?;
    expect_one_of(config, "scoring_func", &["sigmoid"])?;
    expect_one_of(config, "topk_method", &["noaux_tc"])?;
    let expert_inner = config.size("moe_intermediate_size")?;
    let shared_experts = config.or_required("n_shared_experts", config.has("n_shared_experts").then_some(0))?;
    Ok(ExpertStack {
        family,
        dimensions: Dimensions::read(config)?,
        embedding: "model.embed_tokens",
        first_expert_layer: config.require("first_k_dense_replace")?,
        expert_period: config.size_or("moe_layer_freq", 1)? as usize,
        expert_phase: 0,
        dense_inner: config.size_or("ffn_hidden_size", config.size("intermediate_size")?)?,
        expert_inner,
        shared_inner: shared_inner(config, ("n_shared_experts", shared_experts), expert_inner)?,
        rule: read_linear_rule(config, &RuleDialect::REQUIRED)?,
        router_bias: Some("e_score_correction_bias"),
    })
}

/// Dense latent attention whose latents' norms have this epsilon.
pub fn attention(config: &Config, epsilon: f32) -> Result<LatentSpec> {
    expect_flag(config, "attention_bias", false)?;
    expect_flag(config, "rope_interleave", true)?;
    let shape = read_latent_shape(config)?;
    Ok(LatentSpec { shape, rope: yarn_rope(config, shape.rotary)?, epsilon, sparsity: Sparsity::Dense })
}

fn indexed_attention(config: &Config) -> Result<(LatentSpec, IndexShape)> {
    // The latents' norms take no notice of the config.
    let spec = attention(config, 1e-6)?;
    if spec.shape.query_rank == 0 {
        return Err(config.refuse("q_lora_rank", "is missing; the indexer reads the queries' latent"));
    }
    let index = IndexShape {
        heads: config.size_within("index_n_heads", config.size("index_n_heads")?, 256)?,
        size: config.multiple_of_4("index_head_dim", config.size("index_head_dim")?, MAX_INDEX_SIZE)?,
        top_k: config.size_within("index_topk", config.size("index_topk")?, MAX_TOP_K)?,
        neighbours_turn: config.or("indexer_rope_interleave", false)?,
    };
    if spec.shape.rotary > index.size {
        return Err(config.refuse("index_head_dim", "must be at least `qk_rope_head_dim`"));
    }
    Ok((spec, index))
}

/// For each layer, whether it takes an earlier layer's choice. Each list rules as far as it goes, and then the period.
fn shared_layers(config: &Config, layers: usize) -> Result<Vec<bool>> {
    let mut lists = Vec::new();
    for key in ["indexer_types", "index_topk_pattern"] {
        let words: Vec<String> = match config.get(key)? {
            Some(Value::String(pattern)) => pattern.chars().map(String::from).collect(),
            _ => config.or(key, Vec::new())?,
        };
        if let Some(word) = words.iter().find(|word| !["full", "F", "shared", "S"].contains(&word.as_str())) {
            return Err(config.refuse(key, format!("has {word:?}; a layer is \"full\" (F) or \"shared\" (S)")));
        }
        lists.push((key, words));
    }
    let period = config.or::<i64>("index_topk_freq", 1)?.max(1) as usize;
    let offset = if period > 1 { config.size_or("index_skip_topk_offset", 2)? as usize } else { 1 };
    let is_shared = |layer: usize| match lists.iter().find_map(|(key, words)| Some((key, words.get(layer)?))) {
        Some((key, word)) if layer == 0 && word.starts_with(['s', 'S']) => {
            Err(config.refuse(key, "makes the first layer shared, but no layer before it has chosen"))
        }
        Some((_, word)) => Ok(word.starts_with(['s', 'S'])),
        None => Ok(layer >= offset && !(layer - offset + 1).is_multiple_of(period)),
    };
    (0..layers).map(is_shared).collect()
}

/// The number of a tensor's layer, and the rest of its name.
fn layer_of(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("model.layers.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}
