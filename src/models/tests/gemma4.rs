//! The forms of Gemma 4's configs and checkpoints.

use serde_json::{Value, json};

use super::checkpoints::{assert_same_model, load, renamed};
use super::configs::{assert_refused, builder, config, parameters, released};
use crate::weights::{EditedFiles, FloatValues, message};

#[test]
fn the_releases_have_the_sizes_that_their_names_say() {
    for (name, billions) in [("e2b", 4.6), ("e4b", 7.5), ("12b", 11.9), ("26b-a4b", 25.2)] {
        let found = parameters(&released(&format!("gemma-4-{name}"))) as f64 / 1e9;
        assert!((found - billions).abs() < 0.05, "{name}: {found}");
    }
}

#[test]
fn the_language_model_may_be_saved_alone_and_without_its_unused_weights() {
    let usual = EditedFiles::of_fixture("gemma4-e");
    let mut flat = renamed(&usual, |name| name.replace("language_model.", ""));
    flat.config = usual.config["text_config"].clone();
    flat.config["architectures"] = json!(["Gemma4ForCausalLM"]);
    flat.tensors
        .retain(|name, _| !["vision", "audio", "6.self_attn.k_", "4.self_attn.v_"].iter().any(|it| name.contains(it)));
    assert_same_model(&flat, &usual);

    flat.tensors.remove("model.layers.3.self_attn.k_norm.weight").unwrap();
    assert!(message(load(&flat)).contains("layers.3.self_attn.k_norm.weight` is missing"));
}

#[test]
fn only_the_known_towers_are_passed_over() {
    let mut files = EditedFiles::of_fixture("gemma4-unified");
    files.tensors.insert("model.video_tower.proj.weight".into(), FloatValues::random(1, &[4]));
    assert!(message(load(&files)).contains("video_tower.proj.weight` is in the checkpoint but has no place"));
}

#[test]
fn per_layer_config_replaces_the_global_keys() {
    let full = json!({"head_dim": 64, "num_key_value_heads": 1});
    let changes =
        json!({"global_head_dim": 8, "num_global_key_value_heads": 4, "per_layer_config": {"1": full, "03": full}});
    assert_eq!(builder(&config("gemma4-unified", &changes)), builder(&config("gemma4-unified", &json!({}))));
}

#[test]
fn the_global_head_count_needs_keys_as_values_and_the_last_layer_is_always_full() {
    let usual = builder(&config("gemma4-e", &json!({})));
    assert_eq!(builder(&config("gemma4-e", &json!({"num_global_key_value_heads": 1}))), usual);
    let mut types = Value::from(config("gemma4-e", &json!({})))["text_config"]["layer_types"].take();
    types[6] = "sliding_attention".into();
    assert_eq!(builder(&config("gemma4-e", &json!({"layer_types": types}))), usual);
}

#[test]
fn a_refusal_names_its_key() {
    let (small, experts) = ("gemma4-e", "gemma4-moe");
    for (fixture, changes, expected) in [
        (small, json!({"model_type": "gemma3_text"}), "model_type"),
        (small, json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        (small, json!({"hidden_activation": "silu"}), "hidden_activation"),
        (small, json!({"global_head_dim": 1024}), "global_head_dim"),
        (small, json!({"sliding_window": null}), "sliding_window"),
        (small, json!({"layer_types": ["full_attention"]}), "layer_types"),
        (small, json!({"num_kv_shared_layers": 6}), "num_kv_shared_layers"),
        (small, json!({"num_kv_shared_layers": 99}), "num_kv_shared_layers"),
        (small, json!({"hidden_size_per_layer_input": 30}), "hidden_size_per_layer_input"),
        (small, json!({"vocab_size_per_layer_input": 100}), "vocab_size_per_layer_input"),
        (small, json!({"final_logit_softcapping": -1}), "final_logit_softcapping"),
        (small, json!({"rope_parameters": {"rope_theta": 1e4}}), "rope_parameters.sliding_attention"),
        (small, json!({"rope_scaling": {"rope_type": "yarn"}}), "rope_scaling"),
        (small, json!({"per_layer_config": {"7": {}}}), "per_layer_config.7"),
        (small, json!({"per_layer_config": {"1": {"intermediate_size": 8}}}), "per_layer_config.1.intermediate_size"),
        (small, json!({"per_layer_config": {"1": {"head_dim": 6}}}), "per_layer_config.1.head_dim"),
        (small, json!({"per_layer_config": {"6": {"head_dim": 64}}}), "per_layer_config"),
        (small, json!({"enable_moe_block": true}), "num_experts"),
        (experts, json!({"top_k_experts": 9}), "top_k_experts"),
        (experts, json!({"num_global_key_value_heads": 3}), "num_global_key_value_heads"),
    ] {
        assert_refused(fixture, &changes, &format!("text_config.{expected}"));
    }
}
