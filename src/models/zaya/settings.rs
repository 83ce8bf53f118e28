//! ZAYA's config, in transformers' native layout and in the legacy layout of the first releases.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::Result;
use crate::config::{Config, Epsilon, Size};
use crate::kernels::{
    CcaShape, Heads, MAX_CONV_KERNEL, MAX_EXPERTS_PER_TOKEN, MAX_MLP_ROUTER_CLASSES, MAX_MLP_ROUTER_WIDTH,
    MlpRouterSpec, NormKind,
};
use crate::models::common::{HeadsConfig, MAX_LAYERS, RopeConfig, expect_one_of, expect_one_per_layer, layer_count};

/// The model that either layout describes.
pub struct Settings {
    pub legacy: bool,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub moe_intermediate_size: u32,
    pub max_position_embeddings: u32,
    pub tie_word_embeddings: bool,
    pub lm_head_bias: bool,
    pub attention_bias: bool,
    pub blocks: Vec<BlockSettings>,
    pub router: MlpRouterSpec,
    pub norm: NormKind,
    /// Whether the keys' temperature is stored as its logarithm.
    pub log_temperature: bool,
    /// Whether the residual connections have scales and biases.
    pub scale_residual_merge: bool,
}

#[derive(Clone)]
pub struct BlockSettings {
    pub attention: CcaShape,
    /// RoPE's frequencies, in radians a position.
    pub frequencies: Vec<f64>,
}

/// The keys of both layouts, under their native names, besides those of [`HeadsConfig`] and [`RopeConfig`].
#[derive(Deserialize)]
struct ZayaConfig {
    vocab_size: Size,
    hidden_size: Size,
    max_position_embeddings: Size,
    rms_norm_eps: Epsilon,
    tie_word_embeddings: Option<bool>,
    #[serde(default)]
    lm_head_bias: bool,
    #[serde(default)]
    attention_bias: bool,
    cca_time0: Size<MAX_CONV_KERNEL>,
    cca_time1: Size<MAX_CONV_KERNEL>,
    /// The router has one more class, for tokens that skip the experts.
    num_experts: Size<{ MAX_MLP_ROUTER_CLASSES - 1 }>,
    num_experts_per_tok: Size<MAX_EXPERTS_PER_TOKEN>,
    router_hidden_size: Size<MAX_MLP_ROUTER_WIDTH, 4>,
}

#[derive(Deserialize)]
struct NativeConfig {
    num_hidden_layers: Size<MAX_LAYERS>,
    moe_intermediate_size: Size,
    layer_types: Option<Vec<LayerType>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    Hybrid,
    HybridSliding,
}

#[derive(Deserialize)]
struct LegacyConfig {
    /// This width counts both the gate and what it gates.
    ffn_hidden_size: Size<{ 1 << 24 }, 2>,
    normalization: Option<Normalization>,
    /// With mixture of depths (MOD), a token can skip the experts.
    zaya_use_mod: bool,
    /// With exponential depth averaging (EDA), each router reads the state of the one before it.
    zaya_use_eda: bool,
    #[serde(default)]
    clamp_temp: bool,
    scale_residual_merge: bool,
}

#[derive(PartialEq, Deserialize)]
enum Normalization {
    #[serde(rename = "RMSNorm")]
    RmsNorm,
    LayerNorm,
}

pub fn with_defaults(config: &Config) -> Result<Config> {
    let defaults = json!({
        "vocab_size": 262_272,
        "hidden_size": 2048,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "cca_time0": 2,
        "cca_time1": 2,
        "num_experts": 16,
        "num_experts_per_tok": 1,
        "router_hidden_size": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
    });
    if is_native(config) {
        let native_defaults = json!({ "num_hidden_layers": 40, "moe_intermediate_size": 2048 });
        return Ok(config.with_defaults(defaults).with_defaults(native_defaults));
    }
    Ok(with_native_names(config)?.with_defaults(defaults).with_defaults(json!({
        "num_hidden_layers": 80,
        "ffn_hidden_size": 4096,
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.5,
        "zaya_use_mod": true,
        "zaya_use_eda": true,
        "scale_residual_merge": true,
    })))
}

fn is_native(config: &Config) -> bool {
    let has_any = |keys: &[&str]| keys.iter().any(|key| config.has(key));
    !has_any(&["ffn_hidden_size", "activation_func", "zaya_layers"])
        && has_any(&["layer_types", "moe_intermediate_size"])
}

/// Makes a legacy config answer to the native keys. Of each key's legacy spellings, the first that has a value wins.
fn with_native_names(config: &Config) -> Result<Config> {
    const SPELLINGS: [(&str, &[&str]); 7] = [
        ("num_attention_heads", &["cca_num_q_heads", "num_attention_heads"]),
        ("num_key_value_heads", &["num_query_groups_list", "num_query_groups"]),
        ("head_dim", &["head_dim", "kv_channels"]),
        ("ffn_hidden_size", &["ffn_hidden_size_list", "ffn_hidden_size"]),
        ("num_experts_per_tok", &["moe_router_topk"]),
        ("router_hidden_size", &["zaya_mlp_expansion"]),
        ("rms_norm_eps", &["norm_epsilon"]),
    ];
    let mut config = config.clone();
    // These may be lists with an entry for each layer, which is 0 where the layer is of the other kind.
    for key in ["cca_num_q_heads", "num_query_groups_list", "ffn_hidden_size_list", "zaya_mlp_expansion"] {
        if let Some(list) = config.size_list(key)? {
            config.set(key, list.into_iter().find(|number| *number > 0).into());
        }
    }
    for (native, legacy) in SPELLINGS {
        let has_value = |key: &&str| config.get::<Value>(key).is_ok_and(|value| value.is_some());
        let written = legacy.iter().copied().find(has_value).unwrap_or(legacy[legacy.len() - 1]);
        config = config.with_alias(native, written);
    }
    Ok(config)
}

impl Settings {
    /// Reads a config that has been through [`with_defaults`].
    pub fn read(config: &Config) -> Result<Self> {
        if config.get::<Value>("tidar")?.is_some_and(|value| value != false) {
            return Err(config.refuse("tidar", "asks for diffusion heads, which are not supported"));
        }
        let keys: ZayaConfig = config.read()?;
        let heads = HeadsConfig::read(config)?;
        if !(heads.kv * heads.size).is_multiple_of(8) {
            return Err(config.refuse("head_dim", "must make the values' width a multiple of 8"));
        }
        let attention = CcaShape::new(heads, [keys.cca_time0.get(), keys.cca_time1.get()]);
        if is_native(config) { Self::native(config, &keys, attention) } else { Self::legacy(config, &keys, attention) }
    }

    fn native(config: &Config, keys: &ZayaConfig, attention: CcaShape) -> Result<Self> {
        expect_one_of(config, "hidden_act", &["silu", "swish", "swiglu"])?;
        let native: NativeConfig = config.read()?;
        let layers = native.num_hidden_layers.get() as usize;
        let layer_types = native.layer_types.unwrap_or_else(|| vec![LayerType::Hybrid; layers]);
        expect_one_per_layer(config, "layer_types", layer_types.len(), layers)?;
        let ropes = config.section("rope_parameters")?;
        for section in [&ropes, &config.section("rope_scaling")?].into_iter().flatten() {
            expect_one_of(section, "rope_type", &["default"])?;
            expect_one_of(section, "type", &["default"])?;
        }
        let block = |layer_type: LayerType| {
            let (name, window, theta) = match layer_type {
                LayerType::Hybrid => ("hybrid", None, 5e6),
                LayerType::HybridSliding => ("hybrid_sliding", Some(config.size("sliding_window")?), 1e4),
            };
            let section = match &ropes {
                Some(ropes) => ropes.section(name)?,
                None => None,
            };
            if ropes.is_some() && section.is_none() {
                return Err(config.refuse("rope_parameters", format!("has no entry for {name:?}")));
            }
            // The top level of a native config has no say in RoPE.
            let partial_rotary_factor = if section.is_some() { 1.0 } else { 0.5 };
            let defaults = json!({ "rope_theta": theta, "partial_rotary_factor": partial_rotary_factor });
            let rope = RopeConfig::from_section(&config.blank().with_defaults(defaults), section)?.unscaled()?;
            Ok(BlockSettings {
                attention: CcaShape { heads: Heads { window, ..attention.heads }, ..attention },
                frequencies: rope.partial_head(attention.heads.size)?.frequencies,
            })
        };
        let blocks = layer_types.into_iter().map(block).collect::<Result<_>>()?;
        Ok(Self::new(keys, native.moe_intermediate_size.get(), blocks, router(config, keys, true, true)?))
    }

    fn legacy(config: &Config, keys: &ZayaConfig, attention: CcaShape) -> Result<Self> {
        expect_one_of(config, "activation_func", &["swiglu", "silu"])?;
        if config.size_list("swa_layers")?.is_some_and(|windows| windows.iter().any(|window| *window > 0)) {
            return Err(config.refuse("swa_layers", "asks for sliding windows, which only the native layout can have"));
        }
        let legacy: LegacyConfig = config.read()?;
        let frequencies = RopeConfig::read(config)?.unscaled()?.partial_head(attention.heads.size)?.frequencies;
        let blocks = vec![BlockSettings { attention, frequencies }; legacy_block_count(config)?];
        let router = router(config, keys, legacy.zaya_use_mod, legacy.zaya_use_eda)?;
        let native = Self::new(keys, legacy.ffn_hidden_size.get() / 2, blocks, router);
        Ok(Self {
            legacy: true,
            norm: NormKind { is_layer_norm: legacy.normalization == Some(Normalization::LayerNorm), ..native.norm },
            log_temperature: legacy.clamp_temp,
            scale_residual_merge: legacy.scale_residual_merge,
            ..native
        })
    }

    /// Makes the settings with the switches that the native layout always has.
    fn new(keys: &ZayaConfig, moe_intermediate_size: u32, blocks: Vec<BlockSettings>, router: MlpRouterSpec) -> Self {
        Self {
            legacy: false,
            vocab_size: keys.vocab_size.get(),
            hidden_size: keys.hidden_size.get(),
            moe_intermediate_size,
            max_position_embeddings: keys.max_position_embeddings.get(),
            tie_word_embeddings: keys.tie_word_embeddings.unwrap_or(true),
            lm_head_bias: keys.lm_head_bias,
            attention_bias: keys.attention_bias,
            blocks,
            router,
            norm: NormKind { is_layer_norm: false, epsilon: keys.rms_norm_eps.get() },
            log_temperature: false,
            scale_residual_merge: true,
        }
    }
}

/// The legacy layout counts the attention and the experts of a block as two layers.
fn legacy_block_count(config: &Config) -> Result<usize> {
    let (key, layers) = match config.get::<Vec<Value>>("zaya_layers")? {
        Some(kinds) if kinds.chunks(2).all(|pair| matches!(pair, [first, Value::Number(_)] if first == "a")) => {
            ("zaya_layers", kinds.len())
        }
        Some(_) => return Err(config.refuse("zaya_layers", "must alternate \"a\" and a number of experts")),
        None => ("num_hidden_layers", config.size("num_hidden_layers")? as usize),
    };
    if !layer_count(config, key, layers)?.is_multiple_of(2) {
        return Err(config.refuse(key, "must be even, as attention and experts each count as a layer"));
    }
    Ok(layers / 2)
}

fn router(config: &Config, keys: &ZayaConfig, use_mod: bool, use_eda: bool) -> Result<MlpRouterSpec> {
    let (experts, top_k) = (keys.num_experts.get(), keys.num_experts_per_tok.get());
    if top_k > experts {
        return Err(config.refuse("num_experts_per_tok", format!("is {top_k}; it must be at most {experts}")));
    }
    if use_mod && top_k > 1 {
        return Err(config.refuse("num_experts_per_tok", "must be 1 in a model whose tokens can skip the experts"));
    }
    Ok(MlpRouterSpec {
        experts,
        logits: experts + u32::from(use_mod),
        top_k,
        width: keys.router_hidden_size.get(),
        epsilon: keys.rms_norm_eps.get(),
        adds_previous_state: use_eda,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_legacy_layout_reads_rope_parameters() {
        let frequencies = |keys: Value| {
            let config = Config::parse("config.json", keys.to_string()).unwrap();
            Settings::read(&with_defaults(&config).unwrap()).unwrap().blocks.remove(0).frequencies
        };
        let in_section = frequencies(json!({"rope_parameters": {"rope_theta": 500}}));
        assert_eq!(in_section, frequencies(json!({"rope_theta": 500})));
        assert_ne!(in_section, frequencies(json!({})));
    }
}
