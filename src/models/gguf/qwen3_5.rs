//! Qwen3.5, dense or with experts.
//!
//! Two of the converter's changes stay, and keys of the config name them. It adds the 1 to the weights of the norms,
//! and it reorders DeltaNet's value heads. That cannot be undone in `ssm_out`, where a K-quant's block spans two heads.

use serde_json::{Value, json};

use super::names::{Names, Table, USUAL_BLOCK, USUAL_ENDS, look_up};
use super::reader::joined;
use super::{GgufMapping, GgufModel};
use crate::Result;
use crate::weights::Tensor;

pub const QWEN3_5: GgufMapping = GgufMapping { architectures: &["qwen35"], names: NAMES, translate: translate_dense };
pub const QWEN3_5_MOE: GgufMapping =
    GgufMapping { architectures: &["qwen35moe"], names: NAMES, translate: translate_moe };

const NAMES: Names = Names {
    ends: USUAL_ENDS,
    layers: "model.layers",
    within_layers: &[OWN, super::llama::ATTENTION, USUAL_BLOCK],
    mtp: Some(mtp_name),
};

const OWN: Table = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

const MTP_HEAD: Table = &[
    ("nextn.eh_proj", "mtp.fc"),
    ("nextn.enorm", "mtp.pre_fc_norm_embedding"),
    ("nextn.hnorm", "mtp.pre_fc_norm_hidden"),
    ("nextn.shared_head_norm", "mtp.norm"),
];

fn mtp_name(name: &str, within_layer: Option<String>) -> Option<String> {
    look_up(MTP_HEAD, name).or_else(|| Some(format!("mtp.layers.0.{}", within_layer?)))
}

fn translate_dense(model: &mut GgufModel) -> Result<Value> {
    Ok(joined(translate(model)?, json!({"intermediate_size": model.size("feed_forward_length")?})))
}

fn translate_moe(model: &mut GgufModel) -> Result<Value> {
    model.rewrite("ffn_gate_inp_shexp.weight", |tensor| {
        Ok(if let [columns] = tensor.shape[..] { tensor.reshaped(vec![1, columns]) } else { tensor })
    })?;
    let keys = json!({
        "num_experts": model.size("expert_count")?,
        "num_experts_per_tok": model.size("expert_used_count")?,
        "moe_intermediate_size": model.first_columns("ffn_down_exps.weight"),
        "shared_expert_intermediate_size": model.first_columns("ffn_down_shexp.weight"),
    });
    Ok(joined(translate(model)?, keys))
}

fn translate(model: &mut GgufModel) -> Result<Value> {
    let (head_dim, kv_heads) = (model.head_dim()?, model.kv_heads()?);
    let rotary_dim = model.or("rope.dimension_count", head_dim)?;
    if rotary_dim > head_dim || !rotary_dim.is_multiple_of(2) {
        return Err(model.refuse("rope.dimension_count", format!("must be even, and at most {head_dim}")));
    }
    let is_linear = |model: &GgufModel, layer| model.tensor(layer, "ssm_out.weight").is_some();
    // On request, the converter fuses attention's projections under the name that DeltaNet's always have.
    let query_rows = 2 * u64::from(model.size("attention.head_count")?) * u64::from(head_dim);
    let kv_rows = u64::from(kv_heads) * u64::from(head_dim);
    for layer in 0..model.layers + model.mtp_layers {
        if !is_linear(model, layer) {
            model.separate_qkv_of(layer, [query_rows, kv_rows, kv_rows])?;
        }
    }
    model.rewrite("ssm_a", Tensor::log_of_negated)?;
    model.restore_conv1d_axes()?;

    let layer_type = |layer| if is_linear(model, layer) { "linear_attention" } else { "full_attention" };
    let value_heads = model.size("ssm.time_step_rank")?;
    Ok(json!({
        "layer_types": Value::from_iter((0..model.layers).map(layer_type)),
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "attention_bias": model.has("attn_output.bias"),
        "rms_norm_eps": model.require::<f64>("attention.layer_norm_rms_epsilon")?,
        "rope_parameters": model.rope()?,
        // The reader of this factor rounds down, so a quotient that falls just short would lose a channel.
        "partial_rotary_factor": ((f64::from(rotary_dim) + 0.5) / f64::from(head_dim)).min(1.0),
        "linear_num_key_heads": model.size("ssm.group_count")?,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": model.size("ssm.state_size")?,
        "linear_value_head_dim": model.size("ssm.inner_size")? / value_heads,
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel")?,
        "linear_value_head_order": "tiled",
        "norm_weights_include_one": true,
        "mtp_num_hidden_layers": model.mtp_layers,
    }))
}
