//! Reads each layer's attention: its kind, its heads, its RoPE, and whose keys and values it attends to.

use serde::Deserialize;
use serde_json::json;

use crate::Result;
use crate::config::Config;
use crate::kernels::Heads;
use crate::layers::{AttentionSpec, Values};
use crate::models::common::{DecoderConfig, HeadsConfig, LayerType, RopeConfig, expect_one_per_layer};

const LAYER_CONFIGS: &str = "per_layer_config";
const SHARED_LAYERS: &str = "num_kv_shared_layers";

#[derive(Deserialize)]
struct AttentionConfig {
    /// Without this, every sixth layer is full.
    layer_types: Option<Vec<LayerType>>,
    #[serde(default)]
    attention_bias: bool,
    /// Whether the full layers take their keys for values.
    #[serde(default)]
    attention_k_eq_v: bool,
    /// So many last layers compute no keys and values.
    #[serde(default)]
    num_kv_shared_layers: usize,
}

pub struct AttentionLayers {
    pub specs: Vec<AttentionSpec>,
    /// For each layer without keys and values of its own, this has the layer whose it attends to.
    pub kv_sources: Vec<Option<usize>>,
}

impl AttentionLayers {
    pub fn read(config: &Config, decoder: &DecoderConfig) -> Result<Self> {
        let (keys, layers) = (config.read::<AttentionConfig>()?, decoder.num_hidden_layers.get() as usize);
        let usual_type = |layer| if layer % 6 == 5 { LayerType::FullAttention } else { LayerType::SlidingAttention };
        let mut types = keys.layer_types.clone().unwrap_or_else(|| (0..layers).map(usual_type).collect());
        expect_one_per_layer(config, "layer_types", types.len(), layers)?;
        // transformers makes the last layer a full one, whatever the config says.
        types[layers - 1] = LayerType::FullAttention;

        let mut specs = Vec::new();
        for (kind, layer_config) in types.iter().zip(layer_configs(config, &types, keys.attention_k_eq_v)?) {
            let is_full = *kind == LayerType::FullAttention;
            let window = if is_full { None } else { Some(config.size("sliding_window")?) };
            let heads = Heads { window, ..HeadsConfig::read(&layer_config)? };
            let rope = rope_config(config, is_full)?.whole_head(heads.size)?;
            specs.push(AttentionSpec {
                frequencies: rope.frequencies,
                attention_factor: rope.attention_factor,
                qk_norm_eps: Some(decoder.rms_norm_eps.get()),
                value_norm: true,
                scale: Some(1.0),
                qkv_bias: keys.attention_bias,
                output_bias: keys.attention_bias,
                values: if is_full && keys.attention_k_eq_v { Values::Keys } else { Values::Projected },
                ..AttentionSpec::plain(heads)
            });
        }
        let kv_sources = kv_sources(config, &types, &specs, keys.num_kv_shared_layers)?;
        Ok(Self { specs, kv_sources })
    }
}

/// Returns for each layer a config whose `head_dim` and `num_key_value_heads` are that layer's.
fn layer_configs(config: &Config, types: &[LayerType], k_eq_v: bool) -> Result<Vec<Config>> {
    let Some(overrides) = config.section(LAYER_CONFIGS)? else {
        let mut full = config.with_defaults(json!({"head_dim": 512})).with_alias("head_dim", "global_head_dim");
        if k_eq_v && config.get::<f64>("num_global_key_value_heads")?.is_some() {
            full = full.with_alias("num_key_value_heads", "num_global_key_value_heads");
        }
        let of_kind = |kind: &LayerType| if *kind == LayerType::FullAttention { &full } else { config };
        return Ok(types.iter().map(of_kind).cloned().collect());
    };
    let mut configs = vec![config.clone(); types.len()];
    for (layer, _) in overrides.entries() {
        let Some(index) = layer.parse().ok().filter(|index: &usize| *index < types.len()) else {
            return Err(overrides.refuse(layer, format!("is not the number of one of the {} layers", types.len())));
        };
        let Some(own) = overrides.section(layer)? else { continue };
        if let Some((key, _)) = own.entries().find(|(key, _)| *key != "head_dim" && *key != "num_key_value_heads") {
            return Err(own.refuse(key, "is set for one layer; only `head_dim` and `num_key_value_heads` may be"));
        }
        configs[index] = config.overlaid(&own);
    }
    Ok(configs)
}

fn rope_config(config: &Config, is_full: bool) -> Result<RopeConfig> {
    if config.section("rope_scaling")?.is_some_and(|section| section.entries().next().is_some()) {
        return Err(config.refuse("rope_scaling", "is not read in this family; put it in `rope_parameters`"));
    }
    let kind = if is_full { "full_attention" } else { "sliding_attention" };
    let kinds = config.section("rope_parameters")?.ok_or_else(|| config.refuse("rope_parameters", "is null"))?;
    RopeConfig::from_section(config, Some(kinds.section(kind)?.ok_or_else(|| kinds.refuse(kind, "is missing"))?))
}

/// Each of the last `shared` layers attends to the last layer of its own kind before them.
fn kv_sources(
    config: &Config,
    types: &[LayerType],
    specs: &[AttentionSpec],
    shared: usize,
) -> Result<Vec<Option<usize>>> {
    let owners = &types[..types.len().saturating_sub(shared)];
    let mut sources = vec![None; owners.len()];
    for (layer, kind) in types.iter().enumerate().skip(owners.len()) {
        let Some(source) = owners.iter().rposition(|owner| owner == kind) else {
            let problem = format!("is {shared}, which leaves layer {layer} no earlier layer of its kind to share with");
            return Err(config.refuse(SHARED_LAYERS, problem));
        };
        let [own, theirs] = [layer, source].map(|index| (specs[index].heads.kv, specs[index].heads.size));
        if own != theirs {
            let problem =
                format!("gives layer {layer} other heads than layer {source}, whose keys and values it shares");
            return Err(config.refuse(LAYER_CONFIGS, problem));
        }
        sources.push(Some(source));
    }
    Ok(sources)
}
