//! Nemotron-H: each layer is one RMS norm and one mixer, which is Mamba-2, attention without positions, a ReLU² MLP or
//! a mixture of experts. Puzzle models override keys of the config for each layer, in `block_configs`.

use serde::Deserialize;
use serde_json::json;

use super::common::{Decoder, HeadsConfig, RouterConfig, SILU, expect_one_of, expect_one_per_layer, layer_count};
use super::{Family, MtpParts, gguf};
use crate::Result;
use crate::config::{Config, Epsilon, LARGEST_SIZE, Size};
use crate::kernels::{Heads, MAX_CONV_KERNEL, MAX_STATE_SIZE, MambaShape, ScoringFunc};
use crate::layers::{
    Attention, AttentionSpec, Block, FeedForwardSpec, LinearRouterSpec, Mamba, MambaSpec, Mlp, Model, ModelBuilder,
    Moe, MoeLayerSpec,
};
use crate::weights::MatrixSpec;

pub const NEMOTRON_H: Family = Family {
    model_type: "nemotron_h",
    other_model_types: &[],
    architectures: &["NemotronHForCausalLM", "NemotronHModel"],
    with_defaults,
    declare,
    declare_mtp: Some(declare_mtp),
    gguf: Some(&gguf::nemotron_h::NEMOTRON_H),
};

pub const NEMOTRON_H_PUZZLE: Family =
    Family { model_type: "nemotron_h_puzzle", architectures: &["NemotronHPuzzleForCausalLM"], ..NEMOTRON_H };

/// The keys of the model as a whole. The pattern of layers and `intermediate_size` have readers of their own below.
#[derive(Deserialize)]
struct NemotronHConfig {
    vocab_size: Size,
    hidden_size: Size,
    layer_norm_epsilon: Epsilon,
    max_position_embeddings: Size,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct MambaConfig {
    mamba_num_heads: Size<4096>,
    mamba_head_dim: Size<512, 4>,
    ssm_state_size: Size<MAX_STATE_SIZE, 4>,
    n_groups: Size,
    conv_kernel: Size<MAX_CONV_KERNEL>,
    #[serde(default)]
    use_bias: bool,
    use_conv_bias: bool,
}

/// The keys of a layer of experts, besides those of [`RouterConfig`].
#[derive(Deserialize)]
struct MoeConfig {
    moe_intermediate_size: Size,
    /// The routed experts work in a space of this width, if it is given.
    moe_latent_size: Option<Size>,
    #[serde(default)]
    n_shared_experts: u8,
    moe_shared_expert_intermediate_size: Option<Size>,
    #[serde(default)]
    mlp_bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mixer {
    Mamba,
    Attention,
    Mlp,
    Moe,
}

fn with_defaults(config: &Config) -> Result<Config> {
    let config = config.with_aliases(&[
        &["layers_block_type", "layer_types"],
        &["n_groups", "mamba_n_groups", "mamba_num_groups"],
        &["ssm_state_size", "mamba_state_dim"],
        &["conv_kernel", "mamba_d_conv"],
        &["use_conv_bias", "mamba_conv_bias"],
    ])?;
    Ok(config.with_defaults(json!({
        "vocab_size": 131_072,
        "hidden_size": 4096,
        "intermediate_size": 21_504,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": true,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_shared_experts": 1,
        "moe_intermediate_size": 7688,
        "norm_topk_prob": true,
        "routed_scaling_factor": 1.0,
        "mtp_hybrid_override_pattern": "*E",
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
    })))
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    expect_one_of(config, "mlp_hidden_act", &["relu2"])?;
    expect_one_of(config, "mamba_hidden_act", SILU)?;
    let (_, mixers) = read_mixers(config, "")?;
    let decoder = read_decoder(config, mixers.len())?;
    let layer_configs = layer_configs(config, "block_configs", mixers.len())?;
    let mlp_count = mixers.iter().filter(|mixer| **mixer == Mixer::Mlp).count();
    let mut mlp_widths = mlp_widths(config, mlp_count)?.into_iter();

    // The MTP head has no part in ordinary decoding.
    builder.weights.skip(|name| name.starts_with("mtp."));
    builder.weights.remap_names(released_name);
    decoder.declare(builder, layer_limit, |builder, index| {
        let norm = decoder.norm(builder, &format!("backbone.layers.{index}.norm"));
        let (module, own_config) = (&format!("backbone.layers.{index}.mixer"), &layer_configs[index]);
        Ok(match mixers[index] {
            Mixer::Mamba => Block::single(Mamba::declare(builder, module, norm, &read_mamba(config)?)),
            Mixer::Attention => Block::single(Attention::declare(builder, module, norm, read_attention(own_config)?)),
            Mixer::Moe => Block::single(Moe::declare(builder, norm, read_moe(own_config, module, &decoder)?)),
            Mixer::Mlp => {
                let spec = FeedForwardSpec::squared(module, decoder.hidden_size, mlp_widths.next().unwrap_or_default());
                Block::single(Mlp::declare(builder, norm, spec.with_bias(config.or("mlp_bias", false)?)))
            }
        })
    })
}

fn declare_mtp(config: &Config, builder: &mut ModelBuilder) -> Result<MtpParts> {
    if config.size("num_nextn_predict_layers")? > 1 {
        return Err(config.refuse("num_nextn_predict_layers", "must be at most 1"));
    }
    let (key, mixers) = read_mixers(config, "mtp_")?;
    let decoder = read_decoder(config, mixers.len())?;
    let mut layers = Vec::new();
    for (index, own_config) in layer_configs(config, "mtp_block_configs", mixers.len())?.iter().enumerate() {
        let norm = decoder.norm(builder, &format!("mtp.layers.{index}.norm"));
        let module = &format!("mtp.layers.{index}.mixer");
        layers.push(match mixers[index] {
            Mixer::Attention => Block::single(Attention::declare(builder, module, norm, read_attention(own_config)?)),
            Mixer::Moe => Block::single(Moe::declare(builder, norm, read_moe(own_config, module, &decoder)?)),
            Mixer::Mamba | Mixer::Mlp => return Err(config.refuse(&key, "may only have attention and experts")),
        });
        Decoder::check_size(builder)?;
    }
    Ok(MtpParts {
        input_modules: MtpParts::usual_input_modules("mtp.layers.0"),
        caching_layers: mixers.iter().rposition(|mixer| *mixer == Mixer::Attention).map_or(0, |last| last + 1),
        final_norm: decoder.norm(builder, &format!("mtp.layers.{}.final_layernorm", mixers.len() - 1)),
        layers,
        zero_at_start: false,
        shares_selection: false,
    })
}

/// Turns the names that transformers and other engines give to tensors into those of NVIDIA's releases.
fn released_name(name: &str) -> Option<String> {
    let rest = name.strip_prefix("model.").or(name.strip_prefix("backbone."))?;
    Some(match rest.split_once('.') {
        Some(("embed_tokens" | "embedding", tensor)) => format!("backbone.embeddings.{tensor}"),
        _ => format!("backbone.{rest}"),
    })
}

fn read_decoder(config: &Config, num_hidden_layers: usize) -> Result<Decoder> {
    let keys: NemotronHConfig = config.read()?;
    Ok(Decoder {
        family: "Nemotron-H",
        embedding: "backbone.embeddings",
        final_norm: "backbone.norm_f",
        vocab_size: keys.vocab_size.get(),
        hidden_size: keys.hidden_size.get(),
        num_hidden_layers,
        rms_norm_eps: keys.layer_norm_epsilon.get(),
        max_context: keys.max_position_embeddings.get(),
        tie_word_embeddings: keys.tie_word_embeddings,
    })
}

/// Reads each layer's mixer from a list or else from a pattern, whose keys start with `prefix`. It also returns the key
/// that it read.
fn read_mixers(config: &Config, prefix: &str) -> Result<(String, Vec<Mixer>)> {
    let mut key = format!("{prefix}layers_block_type");
    let words: Vec<String> = if let Some(words) = config.get(&key)? {
        words
    } else {
        key = format!("{prefix}hybrid_override_pattern");
        let pattern: String = config.require(&key)?;
        layer_count(config, &key, pattern.chars().count())?;
        pattern.chars().map(String::from).collect()
    };
    layer_count(config, &key, words.len())?;
    let mixer = |word: &String| match word.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Mixer::Mamba),
        "*" | "attention" | "full_attention" => Ok(Mixer::Attention),
        "-" | "mlp" => Ok(Mixer::Mlp),
        "E" | "moe" => Ok(Mixer::Moe),
        _ => Err(config.refuse(&key, format!("has {word:?}, which is no kind of layer"))),
    };
    let mixers = words.iter().map(mixer).collect::<Result<_>>()?;
    Ok((key, mixers))
}

/// Returns the config as each layer sees it, with that layer's entry of the list `key` laid over it.
fn layer_configs(config: &Config, key: &str, layers: usize) -> Result<Vec<Config>> {
    let blocks = config.sections(key)?.unwrap_or_default();
    if blocks.is_empty() {
        return Ok(vec![config.clone(); layers]);
    }
    expect_one_per_layer(config, key, blocks.len(), layers)?;
    Ok(blocks.iter().map(|block| config.overlaid(block)).collect())
}

/// Returns the width of each of the `count` MLP layers. The key holds one width for all of them, or a list.
fn mlp_widths(config: &Config, count: usize) -> Result<Vec<u32>> {
    const KEY: &str = "intermediate_size";
    match config.size_list(KEY)? {
        _ if count == 0 => Ok(Vec::new()),
        None => Err(config.refuse(KEY, "is missing")),
        Some(widths) if widths.contains(&0) => Err(config.refuse(KEY, "must not be 0")),
        Some(widths) if widths.len() == 1 => Ok(vec![widths[0]; count]),
        Some(widths) if widths.len() == count => Ok(widths),
        Some(widths) => Err(config.refuse(KEY, format!("has {} entries for {count} MLP layers", widths.len()))),
    }
}

fn read_mamba(config: &Config) -> Result<MambaSpec> {
    let keys: MambaConfig = config.read()?;
    let (heads, groups) = (keys.mamba_num_heads.get(), keys.n_groups.get());
    if !heads.is_multiple_of(groups) {
        return Err(config.refuse("n_groups", format!("is {groups}, which does not divide the {heads} Mamba heads")));
    }
    let shape = MambaShape {
        heads,
        head_size: keys.mamba_head_dim.get(),
        state_size: keys.ssm_state_size.get(),
        groups,
        conv_kernel: keys.conv_kernel.get(),
    };
    Ok(MambaSpec { shape, projection_bias: keys.use_bias, convolution_bias: keys.use_conv_bias })
}

fn read_attention(config: &Config) -> Result<AttentionSpec> {
    let heads = HeadsConfig::read(&config.with_aliases(&[&["head_dim", "attention_head_dim"]])?)?;
    // This window counts the keys before the query's own. One as long as the longest context hides nothing.
    let window = config.get::<u32>("sliding_window")?.filter(|window| (1..LARGEST_SIZE).contains(window));
    Ok(AttentionSpec::plain(Heads { window: window.map(|window| window + 1), ..heads }))
}

fn read_moe(config: &Config, module: &str, decoder: &Decoder) -> Result<MoeLayerSpec> {
    let config = &config.with_aliases(&[&["n_routed_experts", "num_local_experts"]])?;
    let keys: MoeConfig = config.read()?;
    let router = RouterConfig::read(config, ScoringFunc::Sigmoid)?;
    let (hidden_size, latent_size) = (decoder.hidden_size, keys.moe_latent_size.map(Size::get));
    let expert = |index| {
        let name = format!("{module}.experts.{index}");
        FeedForwardSpec::squared(&name, latent_size.unwrap_or(hidden_size), keys.moe_intermediate_size.get())
    };
    let latent_projection = |name: &str, rows, columns| {
        MatrixSpec::single(format!("{module}.{name}_latent_proj"), rows, columns).with_bias(keys.mlp_bias)
    };
    let shared_size =
        u32::from(keys.n_shared_experts) * keys.moe_shared_expert_intermediate_size.map_or(7688, Size::get);
    Ok(MoeLayerSpec {
        router: LinearRouterSpec {
            selection_bias: Some(format!("{module}.gate.e_score_correction_bias")),
            ..LinearRouterSpec::plain(format!("{module}.gate"), router)
        },
        routed: FeedForwardSpec::experts(router.experts, expert),
        shared: (shared_size > 0)
            .then(|| FeedForwardSpec::squared(&format!("{module}.shared_experts"), hidden_size, shared_size)),
        latent: latent_size
            .map(|size| [latent_projection("fc1", size, hidden_size), latent_projection("fc2", hidden_size, size)]),
    })
}
