//! The forms of Qwen3-MoE's configs.

use serde_json::json;

use super::configs::{assert_refused, builder, config, parameters, released};

const FIXTURE: &str = "qwen3-moe";

#[test]
fn the_release_has_the_size_that_transformers_counts() {
    assert_eq!(parameters(&released("qwen3-30b-a3b")), 30_532_122_624);
}

#[test]
fn the_experts_may_be_counted_under_either_key() {
    let respelled = json!({"num_experts": null, "num_local_experts": 8});
    assert_eq!(builder(&config(FIXTURE, &respelled)), builder(&config(FIXTURE, &json!({}))));
    assert_refused(FIXTURE, &json!({"num_local_experts": 4}), "num_experts");
    assert_refused(FIXTURE, &json!({"num_experts_per_tok": 9}), "num_experts_per_tok");
}

#[test]
fn two_keys_choose_the_layers_that_keep_a_dense_mlp() {
    let declared = builder(&config(FIXTURE, &json!({"decoder_sparse_step": 2, "mlp_only_layers": [3]})));
    let has_router = [0, 1, 2, 3].map(|layer| declared.contains(&format!("layers.{layer}.mlp.gate.weight")));
    assert_eq!(has_router, [false, true, false, false]);
    assert_refused(FIXTURE, &json!({"decoder_sparse_step": 0}), "decoder_sparse_step");
}
