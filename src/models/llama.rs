//! Llama, Qwen2 and Qwen3: attention with RoPE, then a gated MLP, each after an RMS norm.

use super::{expect_one_of, layer_count, listed_windows};
use crate::Result;
use crate::kernels::Heads;
use crate::layers::{
    Attention, AttentionSpec, Block, Blueprint, Ends, EndsSpec, FeedForwardSpec, HeadInput, Layer, Mlp, Model, Norm,
    read_heads, rope_frequencies,
};
use crate::weights::Config;

/// Where the three differ.
struct Dialect {
    family: &'static str,
    default_head_size: Option<u32>,
    default_context: u32,
    input_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    head_norms: bool,
    windows: bool,
}

pub fn llama(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    let attention_bias = config.or("attention_bias", false)?;
    let dialect = Dialect {
        family: "Llama",
        default_head_size: None,
        default_context: 2048,
        input_bias: attention_bias,
        output_bias: attention_bias,
        mlp_bias: config.or("mlp_bias", false)?,
        head_norms: false,
        windows: false,
    };
    declare(config, blueprint, layer_limit, &dialect)
}

pub fn qwen2(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    declare(config, blueprint, layer_limit, &qwen2_dialect(config)?)
}

pub fn qwen3(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    let attention_bias = config.or("attention_bias", false)?;
    let dialect = Dialect {
        family: "Qwen3",
        default_head_size: Some(128),
        input_bias: attention_bias,
        output_bias: attention_bias,
        head_norms: true,
        ..qwen2_dialect(config)?
    };
    declare(config, blueprint, layer_limit, &dialect)
}

fn qwen2_dialect(config: &Config) -> Result<Dialect> {
    Ok(Dialect {
        family: "Qwen2",
        default_head_size: None,
        default_context: 32_768,
        input_bias: true,
        output_bias: false,
        mlp_bias: false,
        head_norms: false,
        windows: config.or("use_sliding_window", false)?,
    })
}

fn declare(config: &Config, blueprint: &mut Blueprint, layer_limit: usize, dialect: &Dialect) -> Result<Model> {
    expect_one_of(config, "hidden_act", &["silu", "swish"])?;
    let width = config.size("hidden_size")?;
    let inner = config.size("intermediate_size")?;
    let epsilon = Norm::read_epsilon(config, "rms_norm_eps", 1e-6)?;
    let heads = heads(config, dialect.default_head_size)?;
    let frequencies = rope_frequencies(config, heads.size)?;
    let count = layer_count(config, "num_hidden_layers", config.size("num_hidden_layers")? as usize)?;
    let windows = if dialect.windows { windows(config, count)? } else { vec![None; count] };

    let mut layers: Vec<Box<dyn Layer>> = Vec::new();
    for (index, window) in windows.into_iter().enumerate().take(layer_limit) {
        blueprint.enter_layer(index);
        let name = |module| format!("model.layers.{index}.{module}");
        let [first_norm, second_norm] = ["input_layernorm", "post_attention_layernorm"]
            .map(|module| Norm::declare(blueprint, &name(module), width, epsilon));
        let spec = AttentionSpec {
            frequencies: frequencies.clone(),
            head_norms: dialect.head_norms.then_some(epsilon),
            input_bias: dialect.input_bias,
            output_bias: dialect.output_bias,
            ..AttentionSpec::plain(Heads { window, ..heads })
        };
        layers.push(Box::new(Block {
            attention: Box::new(Attention::declare(blueprint, &name("self_attn"), first_norm, spec)),
            feed_forward: Box::new(Mlp::declare(
                blueprint,
                second_norm,
                FeedForwardSpec::gated(&name("mlp"), width, inner).with_bias(dialect.mlp_bias),
            )),
        }));
    }
    // Older checkpoints store the frequencies, which follow from the config.
    blueprint.weights.skip(|name| name.ends_with("rotary_emb.inv_freq"));

    let ends = EndsSpec {
        embedding: "model.embed_tokens",
        vocabulary: config.size("vocab_size")?,
        input: HeadInput::Stream(Norm::declare(blueprint, "model.norm", width, epsilon)),
        tied: config.or("tie_word_embeddings", false)?,
        bias: false,
    };
    let max_context = config.size_or("max_position_embeddings", dialect.default_context)?;
    Ok(Model { family: dialect.family, max_context, ends: Ends::declare(blueprint, width, ends), layers })
}

/// Without a size of their own or a default one, the heads share the width.
pub fn heads(config: &Config, default_size: Option<u32>) -> Result<Heads> {
    let query = config.size("num_attention_heads")?;
    read_heads(
        config,
        ("num_attention_heads", query),
        ("num_key_value_heads", config.size_or("num_key_value_heads", query)?),
        ("head_dim", config.size_or("head_dim", default_size.unwrap_or(config.size("hidden_size")? / query))?),
    )
}

/// Each layer's window: by `layer_types`, or else for all layers from `max_window_layers` on.
fn windows(config: &Config, layers: usize) -> Result<Vec<Option<u32>>> {
    let unset = config.has("sliding_window") && config.get::<f64>("sliding_window")?.is_none();
    let window = if unset { None } else { Some(config.size_or("sliding_window", 4096)?) };
    if let Some(windows) = listed_windows(config, layers, window)? {
        return Ok(windows);
    }
    let first = config.or("max_window_layers", 28)?;
    Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect())
}
