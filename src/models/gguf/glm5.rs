//! GLM-5, which adds the indexers to DeepSeek-V3.

use serde_json::{Value, json};

use super::deepseek_v3::{NAMES, translate_with_mscale};
use super::reader::joined;
use super::{GgufMapping, GgufModel};
use crate::Result;

pub const GLM5: GgufMapping = GgufMapping { architectures: &["glm-dsa"], names: NAMES, translate };

/// GLM-5.2 is the first with this context, and the first whose layers share indexers.
const SHARING_CONTEXT: u32 = 1 << 20;

fn translate(model: &mut GgufModel) -> Result<Value> {
    if model.scoring_func()? == Some("softmax") {
        return Err(model.refuse("expert_gating_func", "is softmax; only sigmoid is supported in this family"));
    }
    let layers = 0..model.layers;
    let has_indexer: Vec<bool> = match model.for_each_layer("attention.indexer.types")? {
        Some(types) => layers.clone().map(|layer| types[layer] != 0).collect(),
        // The first files of GLM-5.2 do not say which layers share, and may store an indexer for each.
        None if model.size("context_length")? >= SHARING_CONTEXT => {
            layers.clone().map(|layer| layer < 2 || layer % 4 == 2).collect()
        }
        None => vec![true; model.layers],
    };
    let mlp_type = |layer| if model.tensor(layer, "ffn_gate_inp.weight").is_some() { "sparse" } else { "dense" };
    let keys = json!({
        "index_n_heads": model.size("attention.indexer.head_count")?,
        "index_head_dim": model.size("attention.indexer.key_length")?,
        "index_topk": model.size("attention.indexer.top_k")?,
        "indexer_types": Value::from_iter(has_indexer.iter().map(|&own| if own { "full" } else { "shared" })),
        "mlp_layer_types": Value::from_iter(layers.map(mlp_type)),
        // The file has neither key. These are the values of the releases.
        "indexer_rope_interleave": true,
        "index_share_for_mtp_iteration": has_indexer.contains(&false),
    });
    Ok(joined(translate_with_mscale(model, Some(1.0))?, keys))
}
