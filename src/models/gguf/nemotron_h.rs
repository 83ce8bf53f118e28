//! Nemotron-H, with or without experts. Puzzle models are stored in the same way, with keys that differ by layer.

use serde_json::{Value, json};

use super::names::{Names, Table, look_up};
use super::reader::joined;
use super::{GgufMapping, GgufModel};
use crate::Result;
use crate::weights::Tensor;

pub const NEMOTRON_H: GgufMapping = GgufMapping {
    architectures: &["nemotron_h", "nemotron_h_moe"],
    names: Names {
        ends: &[("token_embd", "backbone.embeddings"), ("output_norm", "backbone.norm_f"), ("output", "lm_head")],
        layers: "backbone.layers",
        within_layers: &[MIXERS],
        mtp: Some(mtp_name),
    },
    translate,
};

const MIXERS: Table = &[
    ("attn_norm", "norm"),
    ("ssm_in", "mixer.in_proj"),
    ("ssm_conv1d", "mixer.conv1d"),
    ("ssm_dt.bias", "mixer.dt_bias"),
    ("ssm_a", "mixer.A_log"),
    ("ssm_d", "mixer.D"),
    ("ssm_norm", "mixer.norm"),
    ("ssm_out", "mixer.out_proj"),
    ("attn_q", "mixer.q_proj"),
    ("attn_k", "mixer.k_proj"),
    ("attn_v", "mixer.v_proj"),
    ("attn_output", "mixer.o_proj"),
    ("ffn_up", "mixer.up_proj"),
    ("ffn_down", "mixer.down_proj"),
    ("ffn_gate_inp", "mixer.gate"),
    ("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
    ("ffn_up_exps", "mixer.experts.*.up_proj"),
    ("ffn_down_exps", "mixer.experts.*.down_proj"),
    ("ffn_up_shexp", "mixer.shared_experts.up_proj"),
    ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
    ("ffn_latent_down", "mixer.fc1_latent_proj"),
    ("ffn_latent_up", "mixer.fc2_latent_proj"),
];

const MTP_HEAD: Table = &[
    ("nextn.eh_proj", "mtp.layers.0.eh_proj"),
    ("nextn.enorm", "mtp.layers.0.enorm"),
    ("nextn.hnorm", "mtp.layers.0.hnorm"),
    ("post_attention_norm", "mtp.layers.1.norm"),
    ("nextn.shared_head_norm", "mtp.layers.1.final_layernorm"),
];

/// The converter folds the head's two layers, attention and experts, into one.
fn mtp_name(name: &str, within_layer: Option<String>) -> Option<String> {
    let layer = if name.starts_with("attn_") { 0 } else { 1 };
    look_up(MTP_HEAD, name).or_else(|| Some(format!("mtp.layers.{layer}.{}", within_layer?)))
}

fn translate(model: &mut GgufModel) -> Result<Value> {
    let kv_heads = model.for_each_layer("attention.head_count_kv")?.into_iter().flatten().max();
    let kv_heads = kv_heads.filter(|&heads| heads > 0).unwrap_or(model.size("attention.head_count")?);
    model.separate_qkv(kv_heads)?;
    model.deinterleave_qk(kv_heads)?;
    model.rewrite("ssm_a", |tensor| flat(tensor).log_of_negated())?;
    model.rewrite("ssm_d", |tensor| Ok(flat(tensor)))?;
    model.rewrite("ssm_norm.weight", |tensor| Ok(flat(tensor)))?;
    model.restore_conv1d_axes()?;

    let experts_used = model.for_each_layer("expert_used_count")?.unwrap_or_default();
    let blocks = |layers: std::ops::Range<usize>| {
        Value::from_iter(layers.map(|layer| expert_keys(model, layer, experts_used.get(layer).copied())))
    };
    let mlp_widths: Vec<u64> = (0..model.layers).filter_map(|layer| model.columns(layer, "ffn_down.weight")).collect();
    let mamba_heads = model.size("ssm.time_step_rank")?;
    let epsilon = match model.get::<f64>("attention.layer_norm_rms_epsilon")? {
        Some(epsilon) => epsilon,
        None => model.require("attention.layer_norm_epsilon")?,
    };
    let mut keys = json!({
        "hybrid_override_pattern": String::from_iter((0..model.layers).map(|layer| mixer(model, layer))),
        "layer_norm_epsilon": epsilon,
        "num_key_value_heads": kv_heads,
        "head_dim": model.head_dim()?,
        "intermediate_size": mlp_widths,
        "mlp_bias": model.has("ffn_down.bias") || model.has("ffn_latent_up.bias"),
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": model.size("ssm.inner_size")? / mamba_heads,
        "ssm_state_size": model.size("ssm.state_size")?,
        "n_groups": model.size("ssm.group_count")?,
        "conv_kernel": model.size("ssm.conv_kernel")?,
        "use_bias": model.has("ssm_in.bias"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "block_configs": blocks(0..model.layers),
        "num_nextn_predict_layers": model.mtp_layers,
        // Each layer of experts has its own values for these.
        "n_routed_experts": null,
        "num_experts_per_tok": null,
        "moe_intermediate_size": null,
        "n_shared_experts": null,
    });
    if model.mtp_layers > 0 {
        keys["mtp_block_configs"] = json!([{}, blocks(model.layers..model.layers + 1)[0]]);
    }
    Ok(joined(keys, model.router_keys()?))
}

/// Returns a layer's letter in `hybrid_override_pattern`.
fn mixer(model: &GgufModel, layer: usize) -> char {
    let kinds = [("attn_output.weight", '*'), ("ffn_gate_inp.weight", 'E'), ("ffn_down.weight", '-')];
    kinds.into_iter().find(|(name, _)| model.tensor(layer, name).is_some()).map_or('M', |(_, letter)| letter)
}

/// Returns a layer's entry in `block_configs`.
fn expert_keys(model: &GgufModel, layer: usize, experts_used: Option<u32>) -> Value {
    let Some(router) = model.tensor(layer, "ffn_gate_inp.weight") else { return json!({}) };
    let shared_width = model.columns(layer, "ffn_down_shexp.weight");
    json!({
        "n_routed_experts": router.shape.first(),
        "num_experts_per_tok": experts_used,
        "moe_intermediate_size": model.columns(layer, "ffn_down_exps.weight"),
        "moe_latent_size": model.columns(layer, "ffn_latent_up.weight"),
        "n_shared_experts": u8::from(shared_width.is_some()),
        "moe_shared_expert_intermediate_size": shared_width,
    })
}

/// llama.cpp gives some vectors a second axis, along which they are broadcast or grouped.
fn flat(tensor: Tensor) -> Tensor {
    let length = tensor.shape.iter().product();
    tensor.reshaped(vec![length])
}
