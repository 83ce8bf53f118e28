//! Which configs are taken, as what, and which are refused.

use serde_json::{Value, json};

use crate::config::Config;
use crate::models::declare;
use crate::models::registry::FAMILIES;
use crate::testing::{changed_config, entries, read_config, released_configs};
use crate::weights::Layout;
use crate::{Error, Quant};

pub(super) fn config(fixture: &str, changes: &Value) -> Config {
    Config::parse("config.json", changed_config(format!("tests/fixtures/{fixture}/config.json"), changes)).unwrap()
}

pub(super) fn released(name: &str) -> Config {
    Config::parse("config.json", std::fs::read(format!("models/{name}.json")).unwrap()).unwrap()
}

/// Every tensor's name and shape, and the state of a sequence.
pub(super) fn builder(config: &Config) -> String {
    format!("{:?}", declare(config, None).unwrap().1)
}

pub(super) fn parameters(config: &Config) -> u64 {
    Layout::new(&declare(config, None).unwrap().1.weights, None, config, Quant::None).unwrap().parameters()
}

#[track_caller]
pub(super) fn assert_refused(fixture: &str, changes: &Value, expected: &str) {
    match declare(&config(fixture, changes), None).err() {
        Some(Error::Config { key, .. }) => assert_eq!(key, expected, "{changes}"),
        other => panic!("{changes} gave {other:?}"),
    }
}

/// Leaves out each of `keys` in turn.
#[track_caller]
fn assert_required(fixture: &str, keys: &[&str]) {
    for key in keys {
        let mut entries = Value::from(config(fixture, &json!({})));
        entries.as_object_mut().unwrap().remove(*key).unwrap();
        match declare(&Config::parse("config.json", entries.to_string()).unwrap(), None).err() {
            Some(Error::Config { key: named, .. }) => assert_eq!(named, *key, "{fixture}"),
            other => panic!("{fixture} without {key} gave {other:?}"),
        }
    }
}

/// The engine's tests find the families by their fixtures.
#[test]
fn every_architecture_has_a_fixture() {
    let configs: Vec<Value> = entries("tests/fixtures").iter().map(|it| read_config(it.join("config.json"))).collect();
    for family in FAMILIES {
        let architecture = family.architectures[0];
        assert!(configs.iter().any(|config| config["architectures"][0] == architecture), "{architecture}");
    }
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
        ("qwen3", json!({"rope_scaling": {"rope_type": "axial"}}), "rope_scaling.rope_type"),
        ("qwen2", json!({"hidden_size": 2}), "head_dim"),
        ("qwen2", windowed("sliding_window", json!(0)), "sliding_window"),
        ("qwen2", windowed("layer_types", json!(["full_attention"])), "layer_types"),
        ("qwen2", windowed("layer_types", json!(vec!["linear_attention"; 4])), "layer_types"),
    ] {
        assert_refused(fixture, &changes, expected);
    }
}

#[test]
fn a_refusal_of_zaya_names_its_key() {
    let (native, legacy) = ("zaya-native", "zaya-legacy");
    for (fixture, key, value) in [
        (native, "hidden_act", json!("gelu")),
        (legacy, "activation_func", json!("geglu")),
        (legacy, "normalization", json!("BatchNorm")),
        (native, "num_experts_per_tok", json!(2)),
        (legacy, "moe_router_topk", json!(2)),
        (legacy, "swa_layers", json!([0, 0, 16, 0, 0, 0])),
        (legacy, "zaya_layers", json!(["a", "a", 4, 4])),
        (legacy, "zaya_layers", json!([4, "a"])),
        (legacy, "zaya_layers", json!(["a", 4, "a"])),
        (legacy, "zaya_layers", json!([])),
        (native, "tidar", json!({"block_size": 16})),
        (legacy, "tidar", json!(true)),
        (native, "model_type", json!("zaya1_vl")),
        (legacy, "num_hidden_layers", json!(5)),
        (legacy, "ffn_hidden_size", json!(63)),
        (legacy, "partial_rotary_factor", json!(1.5)),
        (legacy, "zaya_mlp_expansion", json!(30)),
        (native, "layer_types", json!(["hybrid"])),
        (native, "layer_types", json!(vec!["full_attention"; 4])),
        (native, "sliding_window", json!(null)),
        (native, "rope_parameters", json!({"hybrid": {}})),
        (native, "num_experts", json!(256)),
        (native, "cca_time0", json!(0)),
        (native, "cca_time1", json!(9)),
    ] {
        assert_refused(fixture, &json!({key: value}), key);
    }
    let yarn = json!({"rope_type": "yarn"});
    for (fixture, changes, expected) in [
        (legacy, json!({"rope_scaling": yarn}), "rope_scaling.rope_type"),
        (legacy, json!({"rope_scaling": {"type": "linear"}}), "rope_scaling.type"),
        (native, json!({"rope_parameters": yarn}), "rope_parameters.rope_type"),
        (
            native,
            json!({"rope_parameters": {"hybrid": yarn, "hybrid_sliding": {}}}),
            "rope_parameters.hybrid.rope_type",
        ),
        (native, json!({"rope_scaling": yarn}), "rope_scaling.rope_type"),
        (native, json!({"architectures": null, "model_type": "zaya1_vl"}), "model_type"),
    ] {
        assert_refused(fixture, &changes, expected);
    }
}

#[test]
fn a_refusal_of_nemotron_h_names_its_key() {
    let (dense, experts, puzzle) = ("nemotron-h-dense", "nemotron-h-moe", "nemotron-h-puzzle");
    for (fixture, key, value) in [
        (dense, "mlp_hidden_act", json!("silu")),
        (dense, "mamba_hidden_act", json!("gelu")),
        (dense, "hybrid_override_pattern", json!("M-X")),
        (dense, "hybrid_override_pattern", json!("")),
        (dense, "hybrid_override_pattern", json!(null)),
        (dense, "layers_block_type", json!(["mamba", "convolution"])),
        (dense, "intermediate_size", json!([32, 32, 32])),
        (dense, "intermediate_size", json!([32, 0])),
        (dense, "n_groups", json!(3)),
        (dense, "mamba_head_dim", json!(30)),
        (dense, "ssm_state_size", json!(512)),
        (dense, "conv_kernel", json!(9)),
        (experts, "n_group", json!(3)),
        (experts, "n_routed_experts", json!(2048)),
        (experts, "num_experts_per_tok", json!(9)),
        (experts, "moe_latent_size", json!(0)),
        ("nemotron-h-switches", "topk_group", json!(5)),
        (puzzle, "block_configs", json!([{}])),
    ] {
        assert_refused(fixture, &json!({key: value}), key);
    }
    assert_refused(dense, &json!({"mamba_n_groups": 4}), "n_groups");
    let blocks = json!({"block_configs": [{}, {"n_routed_experts": 0}, {}, {}, {}, {}, {}]});
    assert_refused(puzzle, &blocks, "block_configs.1.n_routed_experts");
}

#[test]
fn a_refusal_of_latent_attention_names_its_key() {
    let yarn = |key: &str, value: Value| {
        let mut section = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 64});
        section[key] = value;
        json!({"rope_parameters": null, "rope_scaling": section})
    };
    for fixture in ["deepseek-v3", "glm5-base", "sarvam-mla"] {
        for (key, value) in [
            ("attention_bias", json!(true)),
            ("rope_interleave", json!(false)),
            ("num_attention_heads", json!(257)),
            ("q_lora_rank", json!(0)),
            ("q_lora_rank", json!(30)),
            ("kv_lora_rank", json!(516)),
            ("qk_nope_head_dim", json!(30)),
            ("qk_rope_head_dim", json!(6)),
            ("qk_rope_head_dim", json!(132)),
            ("v_head_dim", json!(0)),
        ] {
            assert_refused(fixture, &json!({key: value}), key);
        }
        for (key, value) in [
            ("type", json!("ntk")),
            ("rope_type", json!("axial")),
            ("factor", json!(0)),
            ("original_max_position_embeddings", json!(0)),
            ("beta_fast", json!(-1)),
            ("mscale", json!(-1)),
        ] {
            assert_refused(fixture, &yarn(key, value), &format!("rope_scaling.{key}"));
        }
        assert_refused(
            fixture,
            &json!({"rope_scaling": null, "rope_parameters": {"rope_type": "axial"}}),
            "rope_parameters.rope_type",
        );
    }
}

#[test]
fn a_refusal_of_glm5_or_deepseek_v3_names_its_key() {
    for fixture in ["deepseek-v3", "glm5-base"] {
        for (key, value) in [
            ("hidden_act", json!("gelu")),
            ("scoring_func", json!("softmax")),
            ("topk_method", json!("greedy")),
            ("moe_layer_freq", json!(0)),
            ("n_group", json!(5)),
            ("num_experts_per_tok", json!(7)),
            ("n_shared_experts", json!(u32::MAX)),
        ] {
            assert_refused(fixture, &json!({key: value}), key);
        }
    }
}

#[test]
fn a_refusal_of_an_indexer_names_its_key() {
    for (key, value) in [
        ("q_lora_rank", json!(null)),
        // Narrower than the channels that turn.
        ("index_head_dim", json!(12)),
        ("index_head_dim", json!(30)),
        ("index_head_dim", json!(260)),
        ("index_n_heads", json!(257)),
        ("index_topk", json!(0)),
        ("index_topk", json!(1 << 16)),
        ("indexer_types", json!(["shared", "full", "full"])),
        ("indexer_types", json!(["full", "sparse"])),
        ("index_topk_pattern", json!("SFF")),
        ("index_topk_pattern", json!(["S"])),
        ("index_topk_pattern", json!("FX")),
    ] {
        assert_refused("glm5-base", &json!({key: value}), key);
    }
    assert_refused("glm5-base", &json!({"index_topk_freq": 2, "index_skip_topk_offset": 0}), "index_skip_topk_offset");
}

#[test]
fn a_refusal_of_sarvam_names_its_key() {
    let (mla, moe) = ("sarvam-mla", "sarvam-moe");
    for fixture in [mla, moe] {
        for (key, value) in [
            ("hidden_act", json!("gelu")),
            ("use_bias", json!(true)),
            ("norm_head", json!(true)),
            ("use_rmsnorm", json!(false)),
            ("score_function", json!("tanh")),
        ] {
            assert_refused(fixture, &json!({key: value}), key);
        }
        assert_refused(fixture, &json!({"n_routed_experts": 9}), "n_routed_experts");
    }
    for (key, value) in [("rotary_dim", json!(7)), ("rotary_dim", json!(34)), ("partial_rotary_factor", json!(0))] {
        assert_refused(moe, &json!({key: value}), key);
    }
}

#[test]
fn a_refusal_of_ricursive_names_its_key() {
    let fixture = "ricursive-ripple";
    for (key, value) in [
        ("hidden_act", json!("gelu")),
        ("attention_bias", json!(true)),
        ("ffn_clamp_threshold", json!(0)),
        ("ffn_clamp_threshold", json!(-20)),
        ("ffn_activation_clamp", json!(0)),
        ("ffn_activation_clamp", json!(-20)),
        ("embed_scale", json!(0)),
        ("sliding_window", json!(0)),
        ("sliding_window", json!(null)),
        ("layer_types", json!(["full_attention"])),
        ("layer_types", json!(vec!["linear_attention"; 5])),
    ] {
        assert_refused(fixture, &json!({key: value}), key);
    }
    assert_refused(fixture, &json!({"use_valres": null, "use_value_residuals": true}), "use_value_residuals");
    assert_required(fixture, &["hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"]);
    assert_required(fixture, &["num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"]);
}

#[test]
fn a_family_without_rope_scaling_refuses_any() {
    for fixture in ["zaya-legacy", "ricursive-ripple"] {
        for section in ["rope_scaling", "rope_parameters"] {
            for (key, value) in [("rope_type", json!("yarn")), ("type", json!("linear")), ("factor", json!(2))] {
                assert_refused(fixture, &json!({section: {key: value}}), &format!("{section}.{key}"));
            }
        }
    }
}

#[test]
fn a_bare_infinity_loads() {
    let text = std::fs::read_to_string("tests/fixtures/nemotron-h-dense/config.json").unwrap();
    assert!(serde_json::from_str::<Value>(&text).is_err(), "the fixture has no bare constant");
    let with = |bound| builder(&Config::parse("config.json", text.replace("Infinity", bound)).unwrap());
    for bound in ["Infinity", "-Infinity", "NaN", r#"{"__float__": "Infinity"}"#] {
        assert!(with(bound) == with("1e308"), "{bound}");
    }
}

#[test]
fn other_spellings_give_the_same_model() {
    let (dense, switches, zaya) = ("nemotron-h-dense", "nemotron-h-switches", "zaya-legacy");
    let words = ["mamba", "mlp", "linear_attention", "attention", "mlp"];
    for (fixture, usual, other, value) in [
        (dense, "n_groups", "mamba_n_groups", json!(2)),
        (dense, "n_groups", "mamba_num_groups", json!(2)),
        (dense, "head_dim", "attention_head_dim", json!(64)),
        (dense, "intermediate_size", "intermediate_size", json!([160])),
        (dense, "intermediate_size", "intermediate_size", json!([160, 160])),
        (dense, "hybrid_override_pattern", "layers_block_type", json!(words)),
        (switches, "layers_block_type", "hybrid_override_pattern", json!("M-*EM-")),
        (switches, "ssm_state_size", "mamba_state_dim", json!(32)),
        (switches, "conv_kernel", "mamba_d_conv", json!(3)),
        (switches, "use_conv_bias", "mamba_conv_bias", json!(false)),
        (zaya, "head_dim", "kv_channels", json!(64)),
        (zaya, "num_hidden_layers", "zaya_layers", json!(["a", 4, "a", 4, "a", 4])),
        (zaya, "num_attention_heads", "cca_num_q_heads", json!([2, 0, 2, 0, 2, 0])),
        (zaya, "num_query_groups", "num_query_groups_list", json!([1, 0, 1, 0, 1, 0])),
        (zaya, "ffn_hidden_size", "ffn_hidden_size_list", json!([0, 64, 0, 64, 0, 64])),
        (zaya, "zaya_mlp_expansion", "zaya_mlp_expansion", json!([0, 32, 0, 32, 0, 32])),
        (zaya, "sliding_window", "swa_layers", json!([0, 0, 0, 0, 0, 0])),
    ] {
        let mut respelled = read_config(format!("tests/fixtures/{fixture}/config.json"));
        respelled.as_object_mut().unwrap().remove(usual).unwrap();
        respelled[other] = value;
        let respelled = Config::parse("config.json", respelled.to_string()).unwrap();
        assert!(builder(&respelled) == builder(&config(fixture, &json!({}))), "{fixture}, {other}");
    }
}

#[test]
fn zaya1_8b_has_its_parameters_in_both_layouts() {
    // The fixture has the keys of the legacy release, and these are the values in which the two differ.
    let legacy = json!({
        "ffn_hidden_size": 4096, "head_dim": 128, "hidden_size": 2048, "kv_channels": 128, "num_attention_heads": 8,
        "num_experts": 16, "num_hidden_layers": 80, "num_key_value_heads": 2, "num_query_groups": 2,
        "vocab_size": 262_272, "zaya_mlp_expansion": 256,
    });
    assert_eq!(parameters(&released("zaya1-8b")), 8_840_489_464);
    assert_eq!(parameters(&config("zaya-legacy", &legacy)), 8_840_489_464);
}

#[test]
fn released_nemotrons_have_their_parameters() {
    let bf16_bytes = 2 * parameters(&released("nemotron-3-nano-4b"));
    assert_eq!(bf16_bytes, 7_947_113_664);
    for (name, billions, decimals) in
        [("nemotron-nano-9b-v2", "8.89", 2), ("nemotron-3-nano-30b-a3b", "31.6", 1), ("nemotron-3-super", "120.7", 1)]
    {
        assert_eq!(format!("{:.decimals$}", parameters(&released(name)) as f64 / 1e9), billions, "{name}");
    }
}
