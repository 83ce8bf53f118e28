//! Nemotron-H: each layer is one norm and one mixer, which is Mamba-2, attention without positions, an MLP or experts.
//! Puzzle models change the config from layer to layer.

use serde_json::Value;

use super::{MtpParts, expect_one_of, layer_count};
use crate::Result;
use crate::kernels::{Heads, MAX_STATE_SIZE, MAX_TAPS, MambaShape};
use crate::layers::{
    Attention, AttentionSpec, Blueprint, Ends, EndsSpec, Experts, ExpertsSpec, FeedForwardSpec, HeadInput, Layer,
    Mamba, MambaSpec, Mlp, Model, Norm, RuleDialect, read_heads, read_linear_rule,
};
use crate::weights::{Config, MatrixSpec};

/// No config can ask for more, so a window of this size hides nothing.
const LONGEST_CONTEXT: u32 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

pub fn declare(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    expect_one_of(config, "mlp_hidden_act", &["relu2"])?;
    expect_one_of(config, "mamba_hidden_act", &["silu"])?;
    let (width, epsilon) = width_and_epsilon(config)?;
    let (_, kinds) = kinds(config, "", None)?;
    let own_configs = layer_configs(config, "block_configs", kinds.len())?;
    let mut mlp_widths = mlp_widths(config, kinds.iter().filter(|kind| **kind == Kind::Mlp).count())?.into_iter();

    let mut layers: Vec<Box<dyn Layer>> = Vec::new();
    for (index, (kind, own)) in kinds.into_iter().zip(&own_configs).enumerate().take(layer_limit) {
        blueprint.enter_layer(index);
        let norm = Norm::declare(blueprint, &format!("backbone.layers.{index}.norm"), width, epsilon);
        let mixer = &format!("backbone.layers.{index}.mixer");
        layers.push(match kind {
            Kind::Mamba => Box::new(Mamba::declare(blueprint, mixer, norm, &mamba(config)?)),
            Kind::Attention => Box::new(Attention::declare(blueprint, mixer, norm, attention(own, width)?)),
            Kind::Experts => Box::new(Experts::declare(blueprint, norm, experts(own, mixer, width)?)),
            Kind::Mlp => {
                let spec = FeedForwardSpec::squared(mixer, width, mlp_widths.next().unwrap_or_default());
                Box::new(Mlp::declare(blueprint, norm, spec.with_bias(config.or("mlp_bias", false)?)))
            }
        });
    }
    // The head that drafts tokens has no part in ordinary decoding.
    blueprint.weights.skip(|name| name.starts_with("mtp."));
    blueprint.weights.respell(|name| {
        let rest = name.strip_prefix("model.").or(name.strip_prefix("backbone."))?;
        Some(format!("backbone.{}", rest.replace("embed_tokens.", "embeddings."))).filter(|usual| usual != name)
    });

    let ends = EndsSpec {
        embedding: "backbone.embeddings",
        vocabulary: config.size_or("vocab_size", 131_072)?,
        input: HeadInput::Stream(Norm::declare(blueprint, "backbone.norm_f", width, epsilon)),
        tied: config.or("tie_word_embeddings", false)?,
        bias: false,
    };
    let max_context = config.size_or("max_position_embeddings", 4096)?;
    Ok(Model { family: "Nemotron-H", max_context, ends: Ends::declare(blueprint, width, ends), layers })
}

pub fn mtp(config: &Config, blueprint: &mut Blueprint) -> Result<MtpParts> {
    config.size_within("num_nextn_predict_layers", 1, 1)?;
    let (width, epsilon) = width_and_epsilon(config)?;
    let (key, kinds) = kinds(config, "mtp_", Some("*E"))?;
    let mut layers: Vec<Box<dyn Layer>> = Vec::new();
    for (index, (kind, own)) in kinds.iter().zip(layer_configs(config, "mtp_block_configs", kinds.len())?).enumerate() {
        let norm = Norm::declare(blueprint, &format!("mtp.layers.{index}.norm"), width, epsilon);
        let mixer = &format!("mtp.layers.{index}.mixer");
        layers.push(match kind {
            Kind::Attention => Box::new(Attention::declare(blueprint, mixer, norm, attention(&own, width)?)),
            Kind::Experts => Box::new(Experts::declare(blueprint, norm, experts(&own, mixer, width)?)),
            _ => return Err(config.refuse(&key, "may only have attention and experts")),
        });
    }
    Ok(MtpParts {
        module: "mtp.layers.0".into(),
        caching_layers: kinds.iter().rposition(|kind| *kind == Kind::Attention).map_or(0, |last| last + 1),
        final_norm: Norm::declare(
            blueprint,
            &format!("mtp.layers.{}.final_layernorm", kinds.len() - 1),
            width,
            epsilon,
        ),
        layers,
        blank_start: false,
        shares_selection: false,
    })
}

fn width_and_epsilon(config: &Config) -> Result<(u32, f32)> {
    Ok((config.size_or("hidden_size", 4096)?, Norm::read_epsilon(config, "layer_norm_epsilon", 1e-5)?))
}

/// From a list or else from a pattern, whose keys start with `prefix`. Also gives the key that it read.
fn kinds(config: &Config, prefix: &str, default_pattern: Option<&str>) -> Result<(String, Vec<Kind>)> {
    let list_key = format!("{prefix}layers_block_type");
    let (key, words): (_, Vec<String>) = match config.get(&list_key)? {
        Some(words) => (list_key, words),
        None => {
            let key = format!("{prefix}hybrid_override_pattern");
            let pattern: String = config.or_required(&key, default_pattern.map(String::from))?;
            (key, pattern.chars().map(String::from).collect())
        }
    };
    layer_count(config, &key, words.len())?;
    let kind = |word: &String| match word.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Kind::Mamba),
        "*" | "attention" | "full_attention" => Ok(Kind::Attention),
        "-" | "mlp" => Ok(Kind::Mlp),
        "E" | "moe" => Ok(Kind::Experts),
        _ => Err(config.refuse(&key, format!("has {word:?}, which is no kind of layer"))),
    };
    let kinds = words.iter().map(kind).collect::<Result<_>>()?;
    Ok((key, kinds))
}

/// The config as each layer sees it.
fn layer_configs(config: &Config, key: &str, layers: usize) -> Result<Vec<Config>> {
    let blocks = config.sections(key)?.unwrap_or_default();
    if blocks.is_empty() {
        return Ok(vec![config.clone(); layers]);
    }
    if blocks.len() != layers {
        return Err(config.refuse(key, format!("has {} entries for {layers} layers", blocks.len())));
    }
    let mut common = config.clone();
    common.set(key, Value::Null);
    Ok(blocks.iter().map(|block| common.overlaid(block)).collect())
}

/// One for each MLP layer.
fn mlp_widths(config: &Config, count: usize) -> Result<Vec<u32>> {
    const KEY: &str = "intermediate_size";
    match config.size_list(KEY)? {
        _ if count == 0 => Ok(Vec::new()),
        None => Ok(vec![21_504; count]),
        Some(widths) if widths.contains(&0) => Err(config.refuse(KEY, "must not be 0")),
        Some(widths) if widths.len() == 1 => Ok(vec![widths[0]; count]),
        Some(widths) if widths.len() == count => Ok(widths),
        Some(widths) => Err(config.refuse(KEY, format!("has {} entries for {count} MLP layers", widths.len()))),
    }
}

fn mamba(config: &Config) -> Result<MambaSpec> {
    let heads = config.size_within("mamba_num_heads", 128, 4096)?;
    let groups_key = config.spelling(&["n_groups", "mamba_n_groups", "mamba_num_groups"])?;
    let groups = config.size_or(groups_key, 8)?;
    if !heads.is_multiple_of(groups) {
        return Err(config.refuse(groups_key, format!("is {groups}, which does not divide the {heads} Mamba heads")));
    }
    let shape = MambaShape {
        heads,
        head_size: config.multiple_of_4("mamba_head_dim", 64, 512)?,
        state_size: config.multiple_of_4(
            config.spelling(&["ssm_state_size", "mamba_state_dim"])?,
            128,
            MAX_STATE_SIZE,
        )?,
        groups,
        taps: config.size_within(config.spelling(&["conv_kernel", "mamba_d_conv"])?, 4, MAX_TAPS)?,
    };
    Ok(MambaSpec {
        shape,
        projection_bias: config.or("use_bias", false)?,
        convolution_bias: config.or(config.spelling(&["use_conv_bias", "mamba_conv_bias"])?, true)?,
    })
}

fn attention(config: &Config, width: u32) -> Result<AttentionSpec> {
    let query = config.size_or("num_attention_heads", 32)?;
    // For these two keys, null and absent mean different things.
    let default_kv = if config.has("num_key_value_heads") { query } else { 8 };
    let size_key = config.spelling(&["head_dim", "attention_head_dim"])?;
    let default_size = if config.has("head_dim") { width / query } else { 128 };
    let heads = read_heads(
        config,
        ("num_attention_heads", query),
        ("num_key_value_heads", config.size_or("num_key_value_heads", default_kv)?),
        (size_key, config.size_or(size_key, default_size)?),
    )?;
    // The window counts the keys before the query's own.
    let window = config
        .get::<u32>("sliding_window")?
        .filter(|window| (1..LONGEST_CONTEXT).contains(window))
        .map(|window| window + 1);
    Ok(AttentionSpec::plain(Heads { window, ..heads }))
}

fn experts(config: &Config, mixer: &str, width: u32) -> Result<ExpertsSpec> {
    let dialect = RuleDialect {
        experts: Some(8),
        chosen: Some(2),
        renormalise: Some(true),
        scale: Some(1.0),
        ..RuleDialect::REQUIRED
    };
    let rule = read_linear_rule(config, &dialect)?;
    let inner = config.size_or("moe_intermediate_size", 7688)?;
    let latent = config.get::<Value>("moe_latent_size")?.map(|_| config.size("moe_latent_size")).transpose()?;
    let bias = config.or("mlp_bias", false)?;
    let projections = |latent| {
        [("fc1", latent, width), ("fc2", width, latent)].map(|(name, rows, columns)| {
            MatrixSpec::single(format!("{mixer}.{name}_latent_proj"), rows, columns).with_bias(bias)
        })
    };
    let shared_count = config.or::<u8>("n_shared_experts", u8::from(!config.has("n_shared_experts")))?;
    let shared_inner = u32::from(shared_count) * config.size_or("moe_shared_expert_intermediate_size", 7688)?;
    let expert = |index| FeedForwardSpec::squared(&format!("{mixer}.experts.{index}"), latent.unwrap_or(width), inner);
    Ok(ExpertsSpec {
        router: format!("{mixer}.gate"),
        router_bias: Some(format!("{mixer}.gate.e_score_correction_bias")),
        rule,
        routed: FeedForwardSpec::experts(rule.experts, expert),
        shared: (shared_inner > 0)
            .then(|| FeedForwardSpec::squared(&format!("{mixer}.shared_experts"), width, shared_inner)),
        latent: latent.map(projections),
    })
}
