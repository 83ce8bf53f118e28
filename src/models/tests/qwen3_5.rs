//! The configs and the layouts of Qwen3.5.

use serde_json::{Value, json};

use super::checkpoints::{assert_same_model, load, renamed};
use crate::config::Config;
use crate::models::{declare, declare_mtp};
use crate::testing::{changed_config, read_config};
use crate::weights::{EditedFiles, FloatValues, Layout, message};
use crate::{Error, Quant};

const DENSE: &str = "qwen35-dense";
const MOE: &str = "qwen35-moe";

fn parsed(config: &Value) -> Config {
    Config::parse("config.json", config.to_string()).unwrap()
}

fn with_text_key(fixture: &str, key: &str, value: Value) -> Config {
    let file = format!("tests/fixtures/{fixture}/config.json");
    Config::parse("config.json", changed_config(file, &json!({ key: value }))).unwrap()
}

#[test]
fn a_refusal_names_its_key() {
    for (fixture, key, value) in [
        (DENSE, "attn_output_gate", json!(false)),
        (DENSE, "mtp_use_dedicated_embeddings", json!(true)),
        (DENSE, "output_gate_type", json!("sigmoid")),
        (DENSE, "hidden_act", json!("gelu")),
        (DENSE, "model_type", json!("qwen3_5_moe_text")),
        (DENSE, "layer_types", json!(["full_attention"])),
        (DENSE, "layer_types", json!(vec!["sliding_attention"; 4])),
        (DENSE, "full_attention_interval", json!(0)),
        (DENSE, "linear_num_key_heads", json!(3)),
        (DENSE, "linear_num_value_heads", json!(0)),
        (DENSE, "linear_key_head_dim", json!(30)),
        (DENSE, "linear_value_head_dim", json!(512)),
        (DENSE, "linear_conv_kernel_dim", json!(9)),
        (DENSE, "intermediate_size", json!(null)),
        (MOE, "num_experts_per_tok", json!(9)),
        (MOE, "shared_expert_intermediate_size", json!(0)),
    ] {
        match declare(&with_text_key(fixture, key, value), None).err() {
            Some(Error::Config { key: named, .. }) => assert_eq!(named, format!("text_config.{key}")),
            other => panic!("{key} gave {other:?}"),
        }
    }
}

#[test]
fn the_mtp_head_has_one_layer() {
    for (layers, expected) in [(0, "is 0 or absent"), (2, "must be at most 1")] {
        let config = with_text_key(DENSE, "mtp_num_hidden_layers", layers.into());
        let (model, mut builder) = declare(&config, None).unwrap();
        let said = message(declare_mtp(&config, &model, &mut builder));
        assert!(said.contains("text_config.mtp_num_hidden_layers") && said.contains(expected), "{said}");
    }
}

#[test]
fn a_flat_config_with_either_prefix_is_the_same_model() {
    for (fixture, class) in [(DENSE, "Qwen3_5ForCausalLM"), (MOE, "Qwen3_5MoeForCausalLM")] {
        let nested = EditedFiles::of_fixture(fixture);
        let mut flat = EditedFiles { config: nested.config["text_config"].clone(), ..nested.clone() };
        flat.config["architectures"] = json!([class]);
        flat.tensors.retain(|name, _| !name.starts_with("model.visual.") && !name.starts_with("mtp."));
        assert_same_model(&flat, &nested);
        assert_same_model(&renamed(&flat, |name| name.replace("language_model.", "")), &nested);
    }
}

#[test]
fn the_interval_stands_in_for_the_list_of_layers() {
    let declared = |config: &Value| format!("{:?}", declare(&parsed(config), None).unwrap().1);
    let mut config = read_config(format!("tests/fixtures/{DENSE}/config.json"));
    for (interval, layer_types) in [
        (json!(null), config["text_config"]["layer_types"].clone()),
        (json!(3), json!(["linear_attention", "linear_attention", "full_attention", "linear_attention"])),
    ] {
        config["text_config"]["layer_types"] = layer_types;
        let listed = declared(&config);
        config["text_config"]["layer_types"] = Value::Null;
        config["text_config"]["full_attention_interval"] = interval;
        assert_eq!(declared(&config), listed);
    }
}

#[test]
fn only_the_tower_and_the_mtp_head_are_passed_over() {
    for name in ["model.audio_tower.proj.weight", "model.language_model.layers.0.linear_attn.conv1d.bias"] {
        let mut files = EditedFiles::of_fixture(DENSE);
        files.tensors.insert(name.into(), FloatValues::random(1, &[256]));
        assert!(message(load(&files)).contains("is in the checkpoint but has no place"), "{name}");
    }
}

/// mlx-lm adds the 1 to the norms' weights, turns the convolutions and renames the tensors.
#[test]
fn a_conversion_by_mlx_is_the_same_model() {
    let usual = EditedFiles::of_fixture(DENSE);
    let mut files = renamed(&usual, |name| {
        let name = name.replace("model.language_model.", "language_model.model.");
        name.replace("lm_head", "language_model.lm_head").replace("model.visual.", "vision_tower.")
    });
    files.config["quantization"] = json!({"bits": 4, "group_size": 64});
    for (name, tensor) in &mut files.tensors {
        if name.ends_with("conv1d.weight") {
            tensor.shape.swap(1, 2);
        } else if name.ends_with("norm.weight") && !name.contains("linear_attn") {
            tensor.dtype = safetensors::Dtype::F32;
            tensor.values.iter_mut().for_each(|weight| *weight += 1.0);
        }
    }
    assert_same_model(&files, &usual);
}

/// The counts are those of transformers' text models. A sequence's matrices S take 48 MiB in the 9B model.
#[test]
fn the_releases_have_their_parameters_and_their_state() {
    for (name, parameters, state_mib) in [
        ("qwen3.5-9b", 8_953_803_264, 48),
        ("qwen3.5-27b", 26_895_998_464, 144),
        ("qwen3.5-35b-a3b", 34_660_610_688, 60),
    ] {
        let config = parsed(&read_config(format!("models/{name}.json")));
        let builder = declare(&config, None).unwrap().1;
        assert_eq!(
            Layout::new(&builder.weights, None, &config, Quant::None).unwrap().parameters(),
            parameters,
            "{name}"
        );
        let with_convolution = builder.state.bytes_per_slot() >> 20;
        assert!((state_mib..=state_mib + state_mib / 20).contains(&with_convolution), "{name}: {with_convolution}");
    }
}
