//! Gemma 4, in all its forms. The file has the full layers' settings under the usual keys, and the sliding layers' under
//! keys that end in `_swa`.

use serde_json::{Map, Value, json};

use super::llama::ATTENTION;
use super::names::{Names, Table};
use super::reader::joined;
use super::{GgufMapping, GgufModel};
use crate::{Error, Result};

pub const GEMMA4: GgufMapping = GgufMapping {
    architectures: &["gemma4"],
    names: Names { ends: ENDS, layers: "model.layers", within_layers: &[ATTENTION, BLOCK], mtp: None },
    translate,
};

const ENDS: Table = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
];

const BLOCK: Table = &[
    ("attn_norm", "input_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_exps", "experts.*.gate_proj"),
    ("ffn_up_exps", "experts.*.up_proj"),
    ("ffn_gate_up_exps", "experts.*.gate_proj|up_proj"),
    ("ffn_down_exps", "experts.*.down_proj"),
];

/// The converter stops a pair of channels from rotating by dividing its frequency by 1e30.
const STOPPING_DIVISOR: f32 = 1e20;

fn translate(model: &mut GgufModel) -> Result<Value> {
    let widths = each_layer(model, "feed_forward_length")?;
    let table_rows = model.tensors.get("per_layer_token_embd.weight").and_then(|table| table.shape.first().copied());
    let keys = json!({
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[model.layers - 1] != widths[0],
        "rms_norm_eps": model.require::<f64>("attention.layer_norm_rms_epsilon")?,
        "final_logit_softcapping": model.get::<f64>("final_logit_softcapping")?.filter(|cap| *cap != 0.0),
        "hidden_size_per_layer_input": model.or::<u32>("embedding_length_per_layer_input", 0)?,
        "vocab_size_per_layer_input": table_rows,
        "enable_moe_block": model.has("ffn_gate_inp.weight"),
        "num_experts": model.optional_size("expert_count")?,
        "top_k_experts": model.optional_size("expert_used_count")?,
        "moe_intermediate_size": model.optional_size("expert_feed_forward_length")?,
    });
    Ok(joined(keys, attention_keys(model)?))
}

fn each_layer(model: &GgufModel, key: &str) -> Result<Vec<u32>> {
    model.for_each_layer(key)?.ok_or_else(|| model.refuse(key, "is missing"))
}

fn attention_keys(model: &mut GgufModel) -> Result<Value> {
    let slides = each_layer(model, "attention.sliding_window_pattern")?;
    let kv_heads = each_layer(model, "attention.head_count_kv")?;
    let mut head_dims = [0; 2];
    for (head_dim, ending) in head_dims.iter_mut().zip(["", "_swa"]) {
        *head_dim = model.size(&format!("attention.key_length{ending}"))?;
        let rotary_key = format!("rope.dimension_count{ending}");
        if model.or(&rotary_key, *head_dim)? != *head_dim {
            return Err(model.refuse(&rotary_key, format!("must be {head_dim}: this family pairs whole heads")));
        }
    }
    let (mut layer_types, mut layer_configs) = (Vec::new(), Map::new());
    for (layer, (slides, kv_heads)) in slides.iter().zip(kv_heads).enumerate().take(model.layers) {
        let kind = usize::from(*slides != 0);
        layer_types.push(["full_attention", "sliding_attention"][kind]);
        layer_configs.insert(layer.to_string(), json!({"head_dim": head_dims[kind], "num_key_value_heads": kv_heads}));
    }
    let first_full = slides.iter().position(|slides| *slides == 0);
    Ok(json!({
        "layer_types": layer_types,
        "per_layer_config": layer_configs,
        "sliding_window": model.accept::<u32>("attention.sliding_window")?,
        "attention_k_eq_v": first_full.is_some_and(|layer| model.tensor(layer, "attn_v.weight").is_none()),
        "attention_bias": model.has("attn_output.bias"),
        "num_kv_shared_layers": model.or::<u32>("attention.shared_kv_layers", 0)?,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": model.or("rope.freq_base_swa", 1e4)?},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": model.or("rope.freq_base", 1e6)?,
                "partial_rotary_factor": rotating_share(model, head_dims[0] as usize / 2)?,
            },
        },
    }))
}

/// Returns the share of a full layer's `pairs` of channels that rotate.
fn rotating_share(model: &GgufModel, pairs: usize) -> Result<f64> {
    if model.or("rope.scaling.factor", 1.0)? > 1.0 {
        return Err(model.refuse("rope.scaling.factor", "is not supported in this family"));
    }
    let Some(divisors) = &model.rope_divisors else { return Ok(1.0) };
    let rotating = divisors.iter().take_while(|divisor| **divisor == 1.0).count();
    if divisors.len() != pairs || !divisors[rotating..].iter().all(|divisor| *divisor >= STOPPING_DIVISOR) {
        let problem = format!("must have {pairs} divisors, of which the first are 1 and the others stop their pairs");
        return Err(Error::Checkpoint(format!("the tensor `rope_freqs.weight` {problem}")));
    }
    // Half a pair more keeps the count from being rounded down when it is worked out again.
    Ok(((rotating as f64 + 0.5) / pairs as f64).min(1.0))
}
