//! SarvamMoE, which llama.cpp counts as Bailing's second mixture of experts.

use serde_json::{Value, json};

use super::names::{Names, Table, USUAL_BLOCK};
use super::reader::joined;
use super::{GgufMapping, GgufModel};
use crate::Result;

pub const SARVAM_MOE: GgufMapping = GgufMapping {
    architectures: &["bailingmoe2"],
    names: Names {
        ends: &[("token_embd", "model.word_embeddings"), ("output_norm", "model.norm"), ("output", "lm_head")],
        layers: "model.layers",
        within_layers: &[OWN_NAMES, USUAL_BLOCK],
        mtp: None,
    },
    translate,
};

/// The converter subtracts the mean from the router's bias, which changes no choice of experts.
const OWN_NAMES: Table = &[
    ("attn_qkv", "attention.query_key_value"),
    ("attn_q_norm", "attention.query_layernorm"),
    ("attn_k_norm", "attention.key_layernorm"),
    ("attn_output", "attention.dense"),
    ("exp_probs_b.bias", "mlp.gate.expert_bias"),
];

fn translate(model: &mut GgufModel) -> Result<Value> {
    // This family reads no MTP head.
    for layer in model.layers..model.layers + model.mtp_layers {
        model.tensors.retain(|name| !name.starts_with(&format!("blk.{layer}.")));
    }
    let (head_dim, shared_width) = (model.head_dim()?, model.first_columns("ffn_down_shexp.weight"));
    let keys = json!({
        "intermediate_size": model.size("feed_forward_length")?,
        "num_key_value_heads": model.kv_heads()?,
        "head_dim": head_dim,
        "rms_norm_eps": model.require::<f64>("attention.layer_norm_rms_epsilon")?,
        "rope_parameters": model.rope()?,
        "rotary_dim": model.or("rope.dimension_count", head_dim)?,
        "use_qk_norm": model.has("attn_q_norm.weight"),
        "use_qkv_bias": model.has("attn_qkv.bias"),
        "first_k_dense_replace": model.or::<u32>("leading_dense_block_count", 0)?,
        "n_routed_experts": model.size("expert_count")?,
        "num_experts_per_tok": model.size("expert_used_count")?,
        "moe_intermediate_size": model.size("expert_feed_forward_length")?,
        "n_shared_experts": u8::from(shared_width.is_some()),
        "moe_shared_expert_intermediate_size": shared_width,
        "score_function": model.scoring_func()?.unwrap_or("sigmoid"),
        "moe_router_enable_expert_bias": model.has("exp_probs_b.bias"),
    });
    Ok(joined(keys, model.router_keys()?))
}
