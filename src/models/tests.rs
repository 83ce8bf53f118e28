//! Which configs are taken and which are refused.

use serde_json::{Value, json};

use super::declare;
use crate::Error;
use crate::testing::{changed_config, released_configs};
use crate::weights::Config;

fn config(fixture: &str, changes: &Value) -> Config {
    Config::parse("config.json", changed_config(format!("tests/fixtures/{fixture}/config.json"), changes)).unwrap()
}

#[test]
fn every_released_config_is_taken_whole_or_cut_short() {
    for path in released_configs() {
        let config = Config::parse("config.json", std::fs::read(&path).unwrap()).unwrap();
        let layers = |limit| declare(&config, limit).unwrap().0.layers.len();
        assert!(layers(None) > 2, "{path:?}");
        assert_eq!(layers(Some(2)), 2, "{path:?}");
    }
}

#[test]
fn either_of_its_names_finds_a_family() {
    for changes in [json!({"architectures": null}), json!({"architectures": []}), json!({"model_type": null})] {
        assert_eq!(declare(&config("qwen3", &changes), None).unwrap().0.family, "Qwen3", "{changes}");
    }
}

#[test]
fn a_refusal_names_its_key() {
    let windowed = |key: &str, value: Value| json!({"use_sliding_window": true, key: value});
    for (fixture, changes, expected) in [
        ("llama", json!({"architectures": ["GPT2LMHeadModel"]}), "architectures"),
        ("llama", json!({"architectures": null, "model_type": null}), "architectures"),
        ("llama", json!({"architectures": null, "model_type": "gpt2"}), "model_type"),
        ("llama", json!({"model_type": "qwen2"}), "model_type"),
        ("llama", json!({"hidden_act": "gelu"}), "hidden_act"),
        ("llama", json!({"hidden_size": null}), "hidden_size"),
        ("llama", json!({"hidden_size": "64"}), "hidden_size"),
        ("llama", json!({"intermediate_size": 0}), "intermediate_size"),
        ("llama", json!({"vocab_size": -1}), "vocab_size"),
        ("llama", json!({"num_hidden_layers": 1_000_000}), "num_hidden_layers"),
        ("llama", json!({"num_attention_heads": 2048}), "num_attention_heads"),
        ("llama", json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        ("llama", json!({"head_dim": 30}), "head_dim"),
        ("llama", json!({"head_dim": 1024}), "head_dim"),
        ("llama", json!({"rms_norm_eps": -1.0}), "rms_norm_eps"),
        ("llama", json!({"attention_bias": "yes"}), "attention_bias"),
        ("llama", json!({"max_position_embeddings": 0}), "max_position_embeddings"),
        ("qwen3", json!({"rope_scaling": {"rope_type": "longrope"}}), "rope_scaling.rope_type"),
        ("qwen2", json!({"hidden_size": 2}), "head_dim"),
        ("qwen2", windowed("sliding_window", json!(0)), "sliding_window"),
        ("qwen2", windowed("layer_types", json!(["full_attention"])), "layer_types"),
        ("qwen2", windowed("layer_types", json!(vec!["linear_attention"; 4])), "layer_types"),
    ] {
        match declare(&config(fixture, &changes), None).err() {
            Some(Error::Config { key, .. }) => assert_eq!(key, expected, "{changes}"),
            other => panic!("{changes} gave {other:?}"),
        }
    }
}
