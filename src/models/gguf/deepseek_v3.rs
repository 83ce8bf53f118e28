//! DeepSeek-V3, which llama.cpp counts as DeepSeek-V2.

use serde_json::{Value, json};

use super::names::{Names, Table, USUAL_BLOCK, USUAL_ENDS};
use super::reader::joined;
use super::{GgufMapping, GgufModel};
use crate::Result;
use crate::weights::Tensor;

pub const DEEPSEEK_V3: GgufMapping = GgufMapping { architectures: &["deepseek2"], names: NAMES, translate };

pub(super) const NAMES: Names =
    Names { ends: USUAL_ENDS, layers: "model.layers", within_layers: &[ATTENTION, MTP_HEAD, USUAL_BLOCK], mtp: None };

const ATTENTION: Table = &[
    ("attn_q", "self_attn.q_proj"),
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("indexer.attn_q_b", "self_attn.indexer.wq_b"),
    ("indexer.attn_k", "self_attn.indexer.wk"),
    ("indexer.k_norm", "self_attn.indexer.k_norm"),
    ("indexer.proj", "self_attn.indexer.weights_proj"),
];

const MTP_HEAD: Table = &[
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.embed_tokens", "embed_tokens"),
    ("nextn.shared_head_norm", "shared_head.norm"),
    ("nextn.shared_head_head", "shared_head.head"),
];

fn translate(model: &mut GgufModel) -> Result<Value> {
    // A config that names no function gives no key. Only DeepSeek-V3's sigmoid comes with a bias.
    let implied =
        if model.has("exp_probs_b.bias") || !model.has("ffn_gate_inp.weight") { "sigmoid" } else { "softmax" };
    if model.scoring_func()?.unwrap_or(implied) != "sigmoid" {
        return Err(model.refuse("expert_gating_func", "is not sigmoid; DeepSeek-V2 is not supported"));
    }
    translate_with_mscale(model, None)
}

/// The converter keeps only one of YaRN's two weights. `mscale` is what the other is taken to be, if not the same.
pub(super) fn translate_with_mscale(model: &mut GgufModel, mscale: Option<f64>) -> Result<Value> {
    for layer in 0..model.layers + model.mtp_layers {
        if model.tensor(layer, "attn_k_b.weight").is_none() || model.tensor(layer, "attn_v_b.weight").is_none() {
            continue;
        }
        let halves = model.take(layer, "attn_k_b.weight").zip(model.take(layer, "attn_v_b.weight"));
        // Older files have the whole matrix, and some have it beside its halves.
        if let Some((keys, values)) = halves.filter(|_| model.tensor(layer, "attn_kv_b.weight").is_none()) {
            model.put(layer, "attn_kv_b.weight", Tensor::of_keys_and_values(keys, values)?);
        }
    }
    let head_size = |part: &str| match model.optional_size(&format!("attention.{part}_length_mla"))? {
        Some(size) => Ok(size),
        None => model.size(&format!("attention.{part}_length")),
    };
    let rope_dim = model.size("rope.dimension_count")?;
    let mut rope = model.rope()?;
    if let Some(multiplier) = model.get::<f64>("rope.scaling.yarn_log_multiplier")? {
        rope =
            joined(rope, json!({"mscale_all_dim": 10.0 * multiplier, "mscale": mscale.unwrap_or(10.0 * multiplier)}));
    }
    let dense_width = model.size("feed_forward_length")?;
    let has_experts = |layer: &usize| model.tensor(*layer, "ffn_gate_inp.weight").is_some();
    let keys = json!({
        "intermediate_size": model.first_columns("ffn_down.weight").unwrap_or(dense_width.into()),
        "rms_norm_eps": model.require::<f64>("attention.layer_norm_rms_epsilon")?,
        "rope_parameters": rope,
        "q_lora_rank": model.optional_size("attention.q_lora_rank")?,
        "kv_lora_rank": model.size("attention.kv_lora_rank")?,
        "qk_nope_head_dim": head_size("key")?.saturating_sub(rope_dim),
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": head_size("value")?,
        "first_k_dense_replace": (0..model.layers).find(has_experts).unwrap_or(model.layers),
        "n_routed_experts": model.optional_size("expert_count")?.unwrap_or(1),
        "num_experts_per_tok": model.optional_size("expert_used_count")?.unwrap_or(1),
        "moe_intermediate_size": model.size("expert_feed_forward_length")?,
        "n_shared_experts": model.or::<u32>("expert_shared_count", 0)?,
        "num_nextn_predict_layers": model.mtp_layers,
    });
    Ok(joined(keys, model.router_keys()?))
}
