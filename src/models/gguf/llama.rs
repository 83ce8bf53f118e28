//! Llama, Qwen2 and Qwen3. The converter also stores Mistral's dense models as Llama.

use serde_json::{Value, json};

use super::names::{Names, Table, USUAL_BLOCK, USUAL_ENDS};
use super::{GgufMapping, GgufModel};
use crate::Result;

pub const LLAMA: GgufMapping = GgufMapping { architectures: &["llama"], names: NAMES, translate: translate_llama };
pub const QWEN2: GgufMapping = GgufMapping { architectures: &["qwen2"], names: NAMES, translate };
pub const QWEN3: GgufMapping = GgufMapping { architectures: &["qwen3"], names: NAMES, translate };

const NAMES: Names =
    Names { ends: USUAL_ENDS, layers: "model.layers", within_layers: &[ATTENTION, USUAL_BLOCK], mtp: None };

const ATTENTION: Table = &[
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

fn translate(model: &mut GgufModel) -> Result<Value> {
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
