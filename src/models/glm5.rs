//! GLM-5 is DeepSeek-V3 with sparse attention (DSA): an indexer picks the top k positions that each token attends to.
//! A "shared" layer has no indexer of its own, and takes the choice of the last layer that has one.

use serde::Deserialize;
use serde_json::json;

use super::common::expect_one_per_layer;
use super::deepseek_v3::{self, DeepseekV3, split_layer};
use super::{Family, MtpParts, gguf};
use crate::Result;
use crate::config::{Config, Size};
use crate::kernels::{IndexerShape, MAX_INDEX_HEAD_SIZE, MAX_INDEX_TOP_K};
use crate::layers::{Model, ModelBuilder, Sparsity};

pub const GLM5: Family = Family {
    model_type: "glm_moe_dsa",
    other_model_types: &[],
    architectures: &["GlmMoeDsaForCausalLM", "GlmMoeDsaModel"],
    with_defaults,
    declare,
    declare_mtp: Some(declare_mtp),
    gguf: Some(&gguf::glm5::GLM5),
};

/// The keys that GLM-5 adds to DeepSeek-V3's.
#[derive(Deserialize)]
struct Glm5Config {
    index_n_heads: Size<256>,
    index_head_dim: Size<MAX_INDEX_HEAD_SIZE, 4>,
    index_topk: Size<MAX_INDEX_TOP_K>,
    #[serde(default)]
    indexer_rope_interleave: bool,
    #[serde(default)]
    index_share_for_mtp_iteration: bool,
    mlp_layer_types: Option<Vec<MlpLayerType>>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MlpLayerType {
    Dense,
    Sparse,
}

fn with_defaults(config: &Config) -> Result<Config> {
    Ok(deepseek_v3::with_defaults(config)?.with_defaults(json!({
        "vocab_size": 154_880,
        "hidden_size": 6144,
        "intermediate_size": 12_288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        // transformers has no such key and always interleaves. To other engines, an absent key means false.
        "indexer_rope_interleave": config.has("transformers_version"),
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
    })))
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let (model, indexer) = read(config, &config.read()?)?;
    let is_shared = shared_layers(config, model.decoder.num_hidden_layers)?;
    let declared = model.declare(builder, layer_limit, |layer| {
        if is_shared[layer] { Sparsity::Shared { top_k: indexer.top_k } } else { Sparsity::Indexed(indexer) }
    })?;
    // The config decides which layers have an indexer, even if the checkpoint stores more.
    builder.weights.skip(move |name| {
        split_layer(name)
            .is_some_and(|(layer, rest)| is_shared.get(layer) == Some(&true) && rest.starts_with("self_attn.indexer."))
    });
    Ok(declared)
}

fn declare_mtp(config: &Config, builder: &mut ModelBuilder) -> Result<MtpParts> {
    let keys: Glm5Config = config.read()?;
    let (model, indexer) = read(config, &keys)?;
    let parts = model.declare_mtp(builder, Sparsity::Indexed(indexer));
    Ok(MtpParts { shares_selection: keys.index_share_for_mtp_iteration, ..parts })
}

fn read(config: &Config, keys: &Glm5Config) -> Result<(DeepseekV3, IndexerShape)> {
    let mut model = DeepseekV3::read(config, "GLM-5")?;
    if let Some(types) = &keys.mlp_layer_types {
        // A config that was cut down to its first layers may keep the whole list.
        let layers = model.decoder.num_hidden_layers;
        expect_one_per_layer(config, "mlp_layer_types", types.len().min(layers), layers)?;
        model.is_moe_layer = types.iter().map(|kind| *kind == MlpLayerType::Sparse).collect();
    }
    let indexer = IndexerShape {
        heads: keys.index_n_heads.get(),
        size: keys.index_head_dim.get(),
        top_k: keys.index_topk.get(),
        interleaved: keys.indexer_rope_interleave,
    };
    if model.attention.shape.q_lora_rank == 0 {
        return Err(config.refuse("q_lora_rank", "is missing; the indexer reads the queries' latent"));
    }
    if model.attention.shape.qk_rope_head_dim > indexer.size {
        return Err(config.refuse("index_head_dim", "must be at least `qk_rope_head_dim`"));
    }
    Ok((model, indexer))
}

/// Says for each layer whether it is shared. `indexer_types` rules as far as it goes, then `index_topk_pattern`, and
/// then `index_topk_freq`.
fn shared_layers(config: &Config, layers: usize) -> Result<Vec<bool>> {
    let mut is_shared = Vec::new();
    for key in ["indexer_types", "index_topk_pattern"] {
        let words: Vec<String> = match config.get::<String>(key) {
            Ok(Some(pattern)) => pattern.chars().take(layers).map(String::from).collect(),
            _ => config.or(key, Vec::new())?,
        };
        for (layer, word) in words.iter().enumerate() {
            let shared = match word.as_str() {
                "full" | "F" => false,
                "shared" | "S" => true,
                _ => return Err(config.refuse(key, format!("has {word:?}; a layer is \"full\" (F) or \"shared\" (S)"))),
            };
            if shared && is_shared.is_empty() {
                return Err(config.refuse(key, "makes the first layer shared, but no layer before it has chosen"));
            }
            if layer == is_shared.len() {
                is_shared.push(shared);
            }
        }
    }
    let period = config.or::<i64>("index_topk_freq", 1)?.max(1) as usize;
    let offset = if period > 1 { config.size_or("index_skip_topk_offset", 2)? as usize } else { 1 };
    for layer in is_shared.len()..layers {
        is_shared.push(layer >= offset && !(layer - offset + 1).is_multiple_of(period));
    }
    is_shared.truncate(layers);
    Ok(is_shared)
}
