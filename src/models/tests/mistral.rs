//! The forms of Mistral's configs and checkpoints.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::checkpoints::{assert_same_model, load, load_checkpoint, renamed};
use super::configs::{assert_refused, parameters, released};
use crate::Quant;
use crate::config::Config;
use crate::kernels::ring_pages;
use crate::models::declare;
use crate::weights::{EditedFiles, message};

const HEAD: &str = "language_model.lm_head.weight";

#[test]
fn devstral_has_the_size_of_its_language_model() {
    assert_eq!(parameters(&released("devstral-small-2-24b")), 23_572_403_200);
}

#[test]
fn every_export_names_the_same_tensors() {
    let usual = EditedFiles::of_fixture("mistral3");
    let newer = |name: &str| match name.strip_prefix("language_model.") {
        Some(rest) => rest.replace("model.", "model.language_model."),
        None => format!("model.{name}"),
    };
    assert_same_model(&renamed(&usual, newer), &usual);

    let mut flat = renamed(&usual, |name| name.replace("language_model.", ""));
    flat.config = usual.config["text_config"].clone();
    flat.config["architectures"] = json!(["Ministral3ForCausalLM"]);
    assert_same_model(&flat, &usual);
}

#[test]
fn the_tie_may_be_stated_at_either_level_and_a_stored_head_wins() {
    let usual = EditedFiles::of_fixture("mistral3");
    let with_tie = |outer: Value, inner: Value, has_head: bool| {
        let mut files = usual.clone();
        files.config["tie_word_embeddings"] = outer;
        files.config["text_config"]["tie_word_embeddings"] = inner;
        files.tensors.retain(|name, _| has_head || name != HEAD);
        load(&files)
    };
    let tied = with_tie(true.into(), Value::Null, false).unwrap();
    assert!(tied != load(&usual).unwrap());
    for (outer, inner) in [(json!(false), json!(true)), (json!(true), json!(false)), (json!(null), json!(true))] {
        assert!(with_tie(outer.clone(), inner.clone(), false).unwrap() == tied);
        assert!(with_tie(outer, inner, true).unwrap() == load(&usual).unwrap());
    }
    assert!(message(with_tie(false.into(), false.into(), false)).contains("`tie_word_embeddings` is not true"));
}

#[test]
fn only_the_first_mistral_has_a_window_by_default() {
    let ring = |config: Value| {
        let config = Config::parse("config.json", config.to_string()).unwrap();
        declare(&config, None).unwrap().1.state.shortest_ring()
    };
    assert_eq!(ring(json!({"model_type": "mistral"})), Some(ring_pages(4096) as usize * 32));
    assert_eq!(ring(json!({"model_type": "mistral", "sliding_window": null})), None);
    assert_eq!(ring(json!({"model_type": "ministral", "layer_types": vec!["full_attention"; 32]})), None);
    assert_eq!(ring(json!({"architectures": ["Ministral3ForCausalLM"]})), None);
}

#[test]
fn fp8_weights_are_multiplied_by_their_scalar() {
    let module = "language_model.model.layers.0.self_attn.o_proj";
    let mut files = EditedFiles::of_fixture("mistral3");
    files.config["quantization_config"] = Value::from(released("devstral-small-2-24b"))["quantization_config"].take();
    files.tensors.remove(&format!("{module}.weight")).unwrap();
    let (folder, checkpoint) = files.save();
    let (file, codes, scale) = (folder.path().join("model.safetensors"), vec![0x38; 64 * 256], 0.25f32.to_le_bytes());
    let bytes = std::fs::read(&file).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.push((format!("{module}.weight"), TensorView::new(Dtype::F8_E4M3, vec![64, 256], &codes).unwrap()));
    for name in ["weight_scale_inv", "activation_scale"] {
        tensors.push((format!("{module}.{name}"), TensorView::new(Dtype::F32, Vec::new(), &scale).unwrap()));
    }
    std::fs::write(&file, safetensors::serialize(tensors, None).unwrap()).unwrap();

    // Each chunk has the codes of its rows, and then their scales.
    let loaded = &load_checkpoint(&checkpoint, Quant::None).unwrap()[1];
    assert_eq!(*loaded, [&codes[..4 * 256], &scale.repeat(4)].concat().repeat(16));
}

#[test]
fn a_refusal_names_its_key() {
    let rope = |beta: Value| json!({"rope_parameters": {"llama_4_scaling_beta": beta}});
    for (changes, expected) in [
        (json!({"model_type": "mistral4"}), "model_type"),
        (json!({"is_causal": false}), "is_causal"),
        (json!({"sliding_window": 0}), "sliding_window"),
        (rope(json!(-1)), "rope_parameters.llama_4_scaling_beta"),
        (rope(json!(0.1)), "rope_parameters.original_max_position_embeddings"),
    ] {
        assert_refused("mistral3", &changes, &format!("text_config.{expected}"));
    }
}
