//! Gemma 4: sandwich norms, GeGLU, and sliding layers beside full ones that have wider heads. E2B and E4B add per-layer
//! embeddings and share their last layers' keys and values, and 26B-A4B has experts beside each MLP.

mod attention;

use attention::AttentionLayers;
use serde::Deserialize;
use serde_json::json;

use super::common::{Decoder, DecoderConfig, RouterConfig, expect_one_of, skip_towers, text_config};
use super::{Family, gguf};
use crate::Result;
use crate::config::{Config, Positive, Size};
use crate::kernels::{Epilogue, RouterSpec};
use crate::layers::{
    EmbeddingAndHead, EmbeddingAndHeadSpec, FeedForwardSpec, LinearRouterSpec, Model, ModelBuilder,
    ParallelExpertsSpec, PerLayerEmbedding, PerLayerEmbeddingSpec, PerLayerInputSpec, PerLayerShape, SandwichBlockSpec,
    SandwichStack,
};

pub const GEMMA4: Family = Family {
    model_type: "gemma4",
    other_model_types: &["gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    architectures: &[
        "Gemma4ForConditionalGeneration",
        "Gemma4ForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
    ],
    with_defaults,
    declare,
    declare_mtp: None,
    gguf: Some(&gguf::gemma4::GEMMA4),
};

const TOWERS: &[&str] = &["vision_tower", "audio_tower", "vision_embedder", "embed_vision", "embed_audio"];
/// With this limit, the per-layer inputs of all layers are not wider than a tensor may be.
const MAX_PER_LAYER_WIDTH: u32 = 4096;

/// The keys besides those of [`DecoderConfig`], of attention, of the experts and of the per-layer embeddings.
#[derive(Deserialize)]
struct Gemma4Config {
    intermediate_size: Size,
    /// Whether the layers without keys and values of their own have an MLP of twice the width.
    #[serde(default)]
    use_double_wide_mlp: bool,
    #[serde(default)]
    enable_moe_block: bool,
    final_logit_softcapping: Option<Positive>,
}

fn with_defaults(config: &Config) -> Result<Config> {
    let text = text_config(config, &["gemma4_text", "gemma4_unified_text"])?.with_defaults(json!({
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }));
    let mut names = config.or("architectures", Vec::<String>::new())?;
    names.extend(config.get::<String>("model_type")?);
    Ok(text.with_defaults(if names.iter().any(|name| name.to_lowercase().contains("unified")) {
        json!({"max_position_embeddings": 262_144, "sliding_window": 1024})
    } else {
        json!({
            "max_position_embeddings": 131_072,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262_144,
        })
    }))
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    skip_towers(builder, TOWERS);
    expect_one_of(config, "hidden_activation", &["gelu_pytorch_tanh", "gelu_new"])?;
    // Text is causal if only the tokens of an image see each other.
    expect_one_of(config, "use_bidirectional_attention", &["vision"])?;
    let (decoder, keys): (DecoderConfig, Gemma4Config) = (config.read()?, config.read()?);
    let (hidden_size, epsilon) = (decoder.hidden_size.get(), decoder.rms_norm_eps.get());
    let AttentionLayers { specs, kv_sources } = AttentionLayers::read(config, &decoder)?;
    skip_unused_kv(builder, &kv_sources);
    let experts = if keys.enable_moe_block {
        let rule = RouterConfig::softmax(config, ["num_experts", "top_k_experts"], true)?;
        Some((rule, config.size(config.spelling(&["moe_intermediate_size", "expert_intermediate_size"])?)?))
    } else {
        None
    };
    let per_layer = per_layer_embedding(config, &decoder)?;
    let per_layer_shape = per_layer.as_ref().map(|spec| spec.shape);
    let per_layer = per_layer.map(|spec| PerLayerEmbedding::declare(builder, hidden_size, spec));

    let embedding_scale = (hidden_size as f32).sqrt();
    let mut stack = SandwichStack::new(hidden_size, epsilon, embedding_scale).with_kv_sources(kv_sources.clone());
    for (index, attention) in specs.into_iter().enumerate().take(layer_limit) {
        let layer = format!("model.layers.{index}");
        let name = |module: &str| format!("{layer}.{module}");
        let is_double = keys.use_double_wide_mlp && kv_sources[index].is_some();
        let mlp = geglu(&name("mlp"), hidden_size, keys.intermediate_size.get() * if is_double { 2 } else { 1 });
        let block = SandwichBlockSpec {
            experts: experts.map(|(rule, width)| parallel_experts(&layer, rule, hidden_size, width)),
            per_layer_input: per_layer_shape.map(|shape| PerLayerInputSpec {
                shape,
                gate: name("per_layer_input_gate"),
                projection: name("per_layer_projection"),
                post_norm: name("post_per_layer_input_norm"),
            }),
            residual_scale: Some(name("layer_scalar")),
            ..SandwichBlockSpec::plain(&layer, attention, mlp)
        };
        stack.push(builder, block);
        Decoder::check_size(builder)?;
    }
    let (layers, head_input) = stack.finish(builder, "model.norm");

    let ends = EmbeddingAndHeadSpec {
        embedding: "model.embed_tokens",
        vocab_size: decoder.vocab_size.get(),
        input: head_input,
        tied: decoder.tie_word_embeddings,
        bias: false,
    };
    let mut embedding_and_head = EmbeddingAndHead::declare(builder, hidden_size, ends);
    embedding_and_head.per_layer = per_layer;
    embedding_and_head.logit_cap = keys.final_logit_softcapping.map(|cap| cap.get() as f32);
    Ok(Model { family: "Gemma 4", max_context: decoder.max_position_embeddings.get(), embedding_and_head, layers })
}

fn geglu(module: &str, hidden_size: u32, width: u32) -> FeedForwardSpec {
    FeedForwardSpec { activation: Epilogue::GeGlu, ..FeedForwardSpec::gated(module, hidden_size, width) }
}

fn parallel_experts(layer: &str, rule: RouterSpec, hidden_size: u32, width: u32) -> ParallelExpertsSpec {
    let name = |module: &str| format!("{layer}.{module}");
    let expert = |index| geglu(&format!("{layer}.experts.{index}"), hidden_size, width);
    ParallelExpertsSpec {
        router: LinearRouterSpec {
            expert_scales: Some(name("router.per_expert_scale")),
            ..LinearRouterSpec::plain(name("router.proj"), rule)
        },
        router_scale: name("router.scale"),
        pre_norm: name("pre_feedforward_layernorm_2"),
        experts: FeedForwardSpec::experts(rule.experts, expert),
        post_norms: ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"].map(name),
    }
}

fn per_layer_embedding(config: &Config, decoder: &DecoderConfig) -> Result<Option<PerLayerEmbeddingSpec>> {
    const WIDTH_KEY: &str = "hidden_size_per_layer_input";
    const ROWS_KEY: &str = "vocab_size_per_layer_input";
    if config.or(WIDTH_KEY, 0.0)? == 0.0 {
        return Ok(None);
    }
    let width = config.require::<Size<MAX_PER_LAYER_WIDTH, 4>>(WIDTH_KEY)?.get();
    let (table_rows, vocab_size) = (config.size(ROWS_KEY)?, decoder.vocab_size.get());
    if table_rows < vocab_size {
        return Err(config.refuse(ROWS_KEY, format!("is {table_rows}, but the vocabulary has {vocab_size} tokens")));
    }
    Ok(Some(PerLayerEmbeddingSpec {
        shape: PerLayerShape { layers: decoder.num_hidden_layers.get(), width },
        table: "model.embed_tokens_per_layer",
        table_rows,
        projection: "model.per_layer_model_projection",
        norm: "model.per_layer_projection_norm",
        epsilon: decoder.rms_norm_eps.get(),
    }))
}

/// Releases store weights for keys and values also in the layers that compute none.
fn skip_unused_kv(builder: &mut ModelBuilder, kv_sources: &[Option<usize>]) {
    let borrowers = kv_sources.iter().position(Option::is_some).unwrap_or(kv_sources.len())..kv_sources.len();
    builder.weights.skip(move |name| {
        let Some((layer, rest)) = name.strip_prefix("model.layers.").and_then(|it| it.split_once(".self_attn.")) else {
            return false;
        };
        layer.parse().is_ok_and(|layer: usize| borrowers.contains(&layer))
            && ["k_proj.", "v_proj.", "k_norm."].iter().any(|module| rest.starts_with(module))
    });
}
