//! gpt-oss. The converter takes the interleaved rows of the experts' gate and up projection apart.

use serde_json::{Value, json};

use super::llama::{self, ATTENTION};
use super::names::{Names, Table, USUAL_ENDS};
use super::reader::joined;
use super::{GgufMapping, GgufModel};
use crate::weights::Tensor;
use crate::{Error, Result};

pub const GPT_OSS: GgufMapping = GgufMapping {
    architectures: &["gpt-oss"],
    names: Names { ends: USUAL_ENDS, layers: "model.layers", within_layers: &[ATTENTION, OWN_NAMES], mtp: None },
    translate,
};

/// The joined gate and up projection keep the gate's name.
const OWN_NAMES: Table = &[
    ("attn_norm", "input_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("ffn_gate_inp", "mlp.router"),
    ("ffn_gate_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_gate_exps.bias", "mlp.experts.gate_up_proj_bias"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("ffn_down_exps.bias", "mlp.experts.down_proj_bias"),
];

fn translate(model: &mut GgufModel) -> Result<Value> {
    for layer in 0..model.layers {
        for ending in ["weight", "bias"] {
            let names = ["gate", "up"].map(|part| format!("ffn_{part}_exps.{ending}"));
            let [gate, up] = names.each_ref().map(|name| {
                let missing = || Error::Checkpoint(format!("the GGUF file has no `blk.{layer}.{name}`"));
                model.take(layer, name).ok_or_else(missing)
            });
            model.put(layer, &names[0], Tensor::alternating(gate?, up?)?);
        }
    }
    let own = json!({
        "intermediate_size": model.size("expert_feed_forward_length")?,
        "num_local_experts": model.size("expert_count")?,
        "num_experts_per_tok": model.size("expert_used_count")?,
        "sliding_window": model.accept::<u32>("attention.sliding_window")?.unwrap_or(128),
    });
    let mut keys = joined(llama::translate(model)?, own);
    // The releases do not round the ends of YaRN's ramp, which most files do not record.
    keys["rope_parameters"]["truncate"] = model.or("rope.scaling.yarn_truncate", false)?.into();
    Ok(keys)
}
