//! ZAYA's config, in the native and in the legacy spelling.

use serde_json::Value;

use crate::Result;
use crate::kernels::{
    ConvolvedHeads, Heads, MAX_CHOSEN, MAX_MLP_ROUTER_CLASSES, MAX_MLP_ROUTER_WIDTH, MAX_TAPS, MlpRule, NormKind,
};
use crate::layers::{Norm, plain_frequencies, positive, read_heads};
use crate::models::{expect_one_of, layer_count};
use crate::weights::Config;

pub struct Settings {
    pub legacy: bool,
    pub width: u32,
    /// Of an expert.
    pub inner: u32,
    pub blocks: Vec<BlockSettings>,
    pub router: MlpRule,
    pub norm: NormKind,
    pub attention_bias: bool,
    pub log_temperature: bool,
    pub scaled_merge: bool,
}

#[derive(Clone)]
pub struct BlockSettings {
    pub attention: ConvolvedHeads,
    pub frequencies: Vec<f64>,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Self> {
        if config.get::<Value>("tidar")?.is_some_and(|value| value != false) {
            return Err(config.refuse("tidar", "asks for diffusion heads, which are not supported"));
        }
        let has_any = |keys: &[&str]| keys.iter().any(|key| config.has(key));
        let is_native = !has_any(&["ffn_hidden_size", "activation_func", "zaya_layers"])
            && has_any(&["layer_types", "moe_intermediate_size"]);
        if is_native { native(config) } else { legacy(&with_plain_numbers(config)?) }
    }
}

fn native(config: &Config) -> Result<Settings> {
    expect_one_of(config, "hidden_act", &["silu", "swiglu"])?;
    let count = layer_count(config, "num_hidden_layers", config.size_or("num_hidden_layers", 40)? as usize)?;
    let kinds = config.or("layer_types", vec!["hybrid".to_owned(); count])?;
    if kinds.len() != count {
        return Err(config.refuse("layer_types", format!("has {} entries for {count} layers", kinds.len())));
    }
    let attention = attention(config, ["num_attention_heads", "num_key_value_heads", "head_dim"])?;
    let ropes = config.section("rope_parameters")?;
    ropes.iter().try_for_each(expect_plain_rope)?;
    let block = |kind: &String| {
        let (window, default_theta) = match kind.as_str() {
            "hybrid" => (None, 5e6),
            "hybrid_sliding" => (Some(config.size("sliding_window")?), 1e4),
            _ => return Err(config.refuse("layer_types", format!("has {kind:?}, which is not supported"))),
        };
        let frequencies = match ropes.as_ref().map(|ropes| ropes.section(kind)).transpose()?.flatten() {
            Some(rope) => frequencies(&rope, attention.heads.size, default_theta, 1.0)?,
            None if ropes.is_some() => {
                return Err(config.refuse("rope_parameters", format!("has no entry for {kind:?}")));
            }
            None => plain_frequencies(default_theta, attention.heads.size / 2),
        };
        Ok(BlockSettings {
            attention: ConvolvedHeads { heads: Heads { window, ..attention.heads }, ..attention },
            frequencies,
        })
    };
    let epsilon = Norm::read_epsilon(config, "rms_norm_eps", 1e-5)?;
    Ok(Settings {
        legacy: false,
        width: config.size("hidden_size")?,
        inner: config.size_or("moe_intermediate_size", 2048)?,
        blocks: kinds.iter().map(block).collect::<Result<_>>()?,
        router: router(config, ["num_experts_per_tok", "router_hidden_size"], true, true, epsilon)?,
        norm: NormKind { centred: false, epsilon },
        attention_bias: config.or("attention_bias", false)?,
        log_temperature: false,
        scaled_merge: true,
    })
}

fn legacy(config: &Config) -> Result<Settings> {
    expect_one_of(config, "activation_func", &["swiglu", "silu"])?;
    expect_one_of(config, "normalization", &["RMSNorm", "LayerNorm"])?;
    if config.size_list("swa_layers")?.is_some_and(|windows| windows.iter().any(|window| *window > 0)) {
        return Err(config.refuse("swa_layers", "asks for sliding windows, which only the native layout can have"));
    }
    for key in ["rope_scaling", "rope_parameters"] {
        config.section(key)?.iter().try_for_each(expect_plain_rope)?;
    }
    let first_of = |keys: [&'static str; 2]| {
        if config.get::<Value>(keys[0]).is_ok_and(|it| it.is_some()) { keys[0] } else { keys[1] }
    };
    let head_keys = [
        ["cca_num_q_heads", "num_attention_heads"],
        ["num_query_groups_list", "num_query_groups"],
        ["head_dim", "kv_channels"],
    ];
    let attention = attention(config, head_keys.map(first_of))?;
    let block = BlockSettings { attention, frequencies: frequencies(config, attention.heads.size, 1e6, 0.5)? };
    let inner_key = first_of(["ffn_hidden_size_list", "ffn_hidden_size"]);
    let both_halves = config.size_or(inner_key, 4096)?;
    if !both_halves.is_multiple_of(2) {
        return Err(config.refuse(inner_key, "must be even, as it counts the gate and what it gates"));
    }
    let epsilon = Norm::read_epsilon(config, "norm_epsilon", 1e-5)?;
    let (skips, remembers) = (config.or("zaya_use_mod", true)?, config.or("zaya_use_eda", true)?);
    Ok(Settings {
        legacy: true,
        width: config.size("hidden_size")?,
        inner: both_halves / 2,
        blocks: vec![block; legacy_blocks(config)?],
        router: router(config, ["moe_router_topk", "zaya_mlp_expansion"], skips, remembers, epsilon)?,
        norm: NormKind { centred: config.get::<String>("normalization")?.as_deref() == Some("LayerNorm"), epsilon },
        attention_bias: config.or("attention_bias", false)?,
        log_temperature: config.or("clamp_temp", false)?,
        scaled_merge: config.or("scale_residual_merge", true)?,
    })
}

/// Some legacy keys may be lists with an entry for each layer, which is 0 where the layer is of the other kind.
fn with_plain_numbers(config: &Config) -> Result<Config> {
    let mut plain = config.clone();
    for key in ["cca_num_q_heads", "num_query_groups_list", "ffn_hidden_size_list", "zaya_mlp_expansion"] {
        let number = config.size_list(key)?.and_then(|list| list.into_iter().find(|number| *number > 0));
        plain.set(key, number.into());
    }
    Ok(plain)
}

fn legacy_blocks(config: &Config) -> Result<usize> {
    let (key, layers) = match config.get::<Vec<Value>>("zaya_layers")? {
        Some(kinds) if kinds.chunks(2).all(|pair| matches!(pair, [first, Value::Number(_)] if first == "a")) => {
            ("zaya_layers", kinds.len())
        }
        Some(_) => return Err(config.refuse("zaya_layers", "must alternate \"a\" and a number of experts")),
        None => ("num_hidden_layers", config.size_or("num_hidden_layers", 80)? as usize),
    };
    if !layer_count(config, key, layers)?.is_multiple_of(2) {
        return Err(config.refuse(key, "must be even, as attention and experts each count as a layer"));
    }
    Ok(layers / 2)
}

fn attention(config: &Config, [query, kv, size]: [&str; 3]) -> Result<ConvolvedHeads> {
    let read = |key, default| config.size_or(key, default).map(|value| (key, value));
    let heads = read_heads(config, read(query, 8)?, read(kv, 2)?, read(size, 128)?)?;
    if !(heads.kv * heads.size).is_multiple_of(8) {
        return Err(config.refuse(size, "must make the values' width a multiple of 8"));
    }
    let taps = [config.size_within("cca_time0", 2, MAX_TAPS)?, config.size_within("cca_time1", 2, MAX_TAPS)?];
    Ok(ConvolvedHeads { heads, taps })
}

fn frequencies(rope: &Config, head_size: u32, default_theta: f64, default_share: f64) -> Result<Vec<f64>> {
    expect_plain_rope(rope)?;
    let theta = if rope.get::<Value>("rope_theta")?.is_some() { positive(rope, "rope_theta")? } else { default_theta };
    let share = rope.or("partial_rotary_factor", default_share)?;
    let channels = (f64::from(head_size) * share) as u32;
    if !(0.0..=1.0).contains(&share) || !channels.is_multiple_of(2) {
        return Err(rope.refuse("partial_rotary_factor", "must be from 0 to 1, and turn an even number of channels"));
    }
    Ok(plain_frequencies(theta, channels))
}

fn expect_plain_rope(rope: &Config) -> Result<()> {
    ["rope_type", "type"].into_iter().try_for_each(|key| expect_one_of(rope, key, &["default"]))
}

fn router(
    config: &Config,
    [chosen_key, width_key]: [&str; 2],
    skips: bool,
    remembers: bool,
    epsilon: f32,
) -> Result<MlpRule> {
    let experts = config.size_within("num_experts", 16, MAX_MLP_ROUTER_CLASSES - 1)?;
    let chosen = config.size_within(chosen_key, 1, experts.min(MAX_CHOSEN))?;
    if skips && chosen > 1 {
        return Err(config.refuse(chosen_key, "must be 1 in a model whose tokens can skip the experts"));
    }
    let width = config.multiple_of_4(width_key, 256, MAX_MLP_ROUTER_WIDTH)?;
    Ok(MlpRule { experts, classes: experts + u32::from(skips), chosen, width, epsilon, remembers })
}
