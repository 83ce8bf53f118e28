//! Llama, Qwen2, Qwen3, Qwen3-MoE and Mistral3. The converter stores Mistral's earlier dense models as Llama.

use serde_json::{Value, json};

use super::names::{Names, Table, USUAL_BLOCK, USUAL_ENDS};
use super::reader::joined;
use super::{GgufMapping, GgufModel};
use crate::Result;

pub const LLAMA: GgufMapping = GgufMapping { architectures: &["llama"], names: NAMES, translate: translate_llama };
pub const QWEN2: GgufMapping = GgufMapping { architectures: &["qwen2"], names: NAMES, translate };
pub const QWEN3: GgufMapping = GgufMapping { architectures: &["qwen3"], names: NAMES, translate };
pub const QWEN3_MOE: GgufMapping =
    GgufMapping { architectures: &["qwen3moe"], names: NAMES, translate: translate_qwen3_moe };
pub const MISTRAL3: GgufMapping =
    GgufMapping { architectures: &["mistral3"], names: NAMES, translate: translate_mistral3 };

const NAMES: Names =
    Names { ends: USUAL_ENDS, layers: "model.layers", within_layers: &[ATTENTION, USUAL_BLOCK], mtp: None };

pub const ATTENTION: Table = &[
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
];

fn translate_llama(model: &mut GgufModel) -> Result<Value> {
    if model.optional_size("expert_count")?.is_some() {
        return Err(model.refuse("expert_count", "makes the model a Mixtral, which is not supported"));
    }
    let keys = translate(model)?;
    model.deinterleave_qk(model.kv_heads()?)?;
    Ok(keys)
}

fn translate_qwen3_moe(model: &mut GgufModel) -> Result<Value> {
    let dense_layers: Vec<usize> =
        (0..model.layers).filter(|layer| model.tensor(*layer, "ffn_gate_inp.weight").is_none()).collect();
    let experts = json!({
        "num_experts": model.size("expert_count")?,
        "num_experts_per_tok": model.size("expert_used_count")?,
        "moe_intermediate_size": model.size("expert_feed_forward_length")?,
        "mlp_only_layers": dense_layers,
        // The converter does not write this switch. Every release has it on, and so does llama.cpp.
        "norm_topk_prob": model.or("expert_weights_norm", true)?,
    });
    Ok(joined(translate(model)?, experts))
}

fn translate_mistral3(model: &mut GgufModel) -> Result<Value> {
    let mut keys = joined(translate_llama(model)?, json!({"model_type": "ministral3"}));
    let rope = &mut keys["rope_parameters"];
    // The converter writes `mscale_all_dim` alone, and llama.cpp takes `mscale` to be 1.
    if let Some(mscale_all_dim) = model.get::<f64>("rope.scaling.yarn_log_multiplier")? {
        rope["mscale"] = 1.into();
        rope["mscale_all_dim"] = mscale_all_dim.into();
    }
    if let Some(beta) = model.accept::<f64>("attention.temperature_scale")? {
        rope["llama_4_scaling_beta"] = beta.into();
        rope["original_max_position_embeddings"] = model.size("rope.scaling.original_context_length")?.into();
    }
    Ok(keys)
}

pub fn translate(model: &mut GgufModel) -> Result<Value> {
    let (head_dim, kv_heads) = (model.head_dim()?, model.kv_heads()?);
    if model.or("rope.dimension_count", head_dim)? != head_dim {
        return Err(
            model.refuse("rope.dimension_count", format!("must be {head_dim}: this family rotates whole heads"))
        );
    }
    model.separate_qkv(kv_heads)?;
    Ok(json!({
        "intermediate_size": model.size("feed_forward_length")?,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": model.require::<f64>("attention.layer_norm_rms_epsilon")?,
        "rope_parameters": model.rope()?,
        "attention_bias": model.has("attn_output.bias"),
        "mlp_bias": model.has("ffn_down.bias"),
        "sliding_window": null,
    }))
}
