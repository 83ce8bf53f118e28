//! The forms in which transformers saves a model load to the weights that it would give.

use pollster::block_on;
use safetensors::Dtype;
use serde_json::json;

use crate::models::{declare, read_checkpoint};
use crate::weights::{EditedFiles, FloatValues, Layout, loaded_bytes, message, write_quantised};
use crate::{Checkpoint, Quant, Result};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

pub(super) fn load_checkpoint(checkpoint: &Checkpoint, quant: Quant) -> Result<Vec<Vec<u8>>> {
    let (config, tensors) = block_on(read_checkpoint(checkpoint))?;
    let manifest = declare(&config, None)?.1.weights;
    loaded_bytes(checkpoint, &manifest, &Layout::new(&manifest, tensors.as_ref(), &config, quant)?)
}

pub(super) fn load(files: &EditedFiles) -> Result<Vec<Vec<u8>>> {
    load_checkpoint(&files.save().1, Quant::None)
}

/// Checks that both load to the same weights, and that the q8 copy of `edited` does too.
#[track_caller]
pub(super) fn assert_same_model(edited: &EditedFiles, expected: &EditedFiles) {
    assert!(load(edited).unwrap() == load(expected).unwrap());
    let (folder, checkpoint) = edited.save();
    let copy = load_checkpoint(&quantised_copy(&checkpoint, &folder), Quant::None).unwrap();
    assert!(copy == load_checkpoint(&expected.save().1, Quant::Q8).unwrap());
}

/// Writes `checkpoint` in q8, within `folder`.
pub(super) fn quantised_copy(checkpoint: &Checkpoint, folder: &tempfile::TempDir) -> Checkpoint {
    let (config, tensors) = block_on(read_checkpoint(checkpoint)).unwrap();
    let manifest = declare(&config, None).unwrap().1.weights;
    let layout = Layout::new(&manifest, tensors.as_ref(), &config, Quant::Q8).unwrap();
    let out = folder.path().join("q8");
    block_on(write_quantised(checkpoint, &manifest, &layout, &Default::default(), &out, u64::MAX, &mut |_| ()))
        .unwrap();
    block_on(Checkpoint::open(out)).unwrap()
}

pub(super) fn renamed(files: &EditedFiles, rename: impl Fn(&str) -> String) -> EditedFiles {
    let tensors = files.tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
    EditedFiles { config: files.config.clone(), tensors }
}

#[test]
fn a_tie_may_be_stored_under_either_name_or_both() {
    let tied = EditedFiles::of_fixture("llama");
    assert_same_model(&renamed(&tied, |name| name.replace(EMBEDDING, HEAD)), &tied);
    let mut both = tied.clone();
    both.tensors.insert(HEAD.into(), tied.tensors[EMBEDDING].clone());
    assert_same_model(&both, &tied);
}

#[test]
fn a_stored_head_that_differs_in_one_value_unties_the_model() {
    let mut files = EditedFiles::of_fixture("llama");
    let mut head = files.tensors[EMBEDDING].clone();
    *head.values.last_mut().unwrap() = 3.0;
    files.tensors.insert(HEAD.into(), head);
    let mut untied = files.clone();
    untied.config["tie_word_embeddings"] = false.into();
    assert_same_model(&files, &untied);

    untied.tensors.remove(HEAD);
    assert!(message(load(&untied)).contains("`tie_word_embeddings` is not true"));
}

#[test]
fn the_model_prefix_may_be_absent_or_doubled() {
    let mut files = EditedFiles::of_fixture("llama");
    assert_same_model(&renamed(&files, |name| format!("model.{name}")), &files);
    files.config["architectures"] = json!(["LlamaModel"]);
    assert_same_model(&renamed(&files, |name| name.replace("model.", "")), &files);
}

#[test]
fn nemotron_h_may_name_its_embedding_in_the_singular() {
    let files = EditedFiles::of_fixture("nemotron-h-dense");
    assert!(
        load(&renamed(&files, |name| name.replace(".embeddings.", ".embedding."))).unwrap() == load(&files).unwrap()
    );
}

#[test]
fn old_buffers_and_training_state_are_passed_over_but_other_tensors_are_not() {
    let usual = EditedFiles::of_fixture("llama");
    let mut files = usual.clone();
    for name in ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.cos_cached", "v_head.summary.weight"]
    {
        files.tensors.insert(name.into(), FloatValues::random(1, &[4]));
    }
    assert!(load(&files).unwrap() == load(&usual).unwrap());
    files.tensors.insert("model.layers.0.mlp.up_proj.bias".into(), FloatValues::random(1, &[96]));
    assert!(message(load(&files)).contains("up_proj.bias` is in the checkpoint but has no place"));
}

#[test]
fn f64_weights_load_as_f32() {
    let with_dtype = |dtype| {
        let mut files = EditedFiles::of_fixture("llama");
        files.tensors.values_mut().for_each(|tensor| tensor.dtype = dtype);
        files
    };
    assert_same_model(&with_dtype(Dtype::F64), &with_dtype(Dtype::F32));
}

#[test]
fn the_experts_of_a_layer_may_be_stacked_in_one_tensor() {
    let usual = EditedFiles::of_fixture("deepseek-v3");
    let mut files = usual.clone();
    for (stacked, modules) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
        let mut parts = Vec::new();
        for expert in 0..12 {
            let name = |module| format!("model.layers.2.mlp.experts.{expert}.{module}.weight");
            parts.extend(modules.iter().map(|module| files.tensors.remove(&name(module)).unwrap()));
        }
        let shape = vec![12, modules.len() * parts[0].shape[0], parts[0].shape[1]];
        let values = parts.iter().flat_map(|part| part.values.clone()).collect();
        let tensor = FloatValues { dtype: parts[0].dtype, shape, values };
        files.tensors.insert(format!("model.layers.2.mlp.experts.{stacked}"), tensor);
    }
    assert_same_model(&files, &usual);
}

#[test]
fn a_quantised_copy_does_not_keep_the_name_of_the_original_weights() {
    let usual = EditedFiles::of_fixture("llama");
    let (folder, _) = usual.save();
    std::fs::rename(folder.path().join("model.safetensors"), folder.path().join("tuned.safetensors")).unwrap();
    let mut config = usual.config.clone();
    config["transformers_weights"] = "tuned.safetensors".into();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let checkpoint = block_on(Checkpoint::open(folder.path())).unwrap();
    let copy = quantised_copy(&checkpoint, &folder);
    assert!(load_checkpoint(&copy, Quant::None).unwrap() == load_checkpoint(&checkpoint, Quant::Q8).unwrap());
}

#[test]
fn an_absent_key_has_its_default_and_is_named_if_the_tensors_disagree() {
    let usual = EditedFiles::of_fixture("deepseek-v3");
    let without = |keys: &[&str]| {
        let mut files = usual.clone();
        for key in keys {
            files.config.as_object_mut().unwrap().remove(*key).unwrap();
        }
        load(&files)
    };
    let defaulted = without(&["norm_topk_prob", "routed_scaling_factor", "rms_norm_eps", "n_shared_experts"]);
    assert!(defaulted.unwrap() == load(&usual).unwrap());
    for key in ["hidden_size", "kv_lora_rank", "num_hidden_layers", "first_k_dense_replace", "q_lora_rank"] {
        assert!(message(without(&[key])).contains(&format!("leaves `{key}` to transformers' defaults")), "{key}");
    }
}

#[test]
fn sarvam_may_carry_the_class_names_that_transformers_saves() {
    for (fixture, class) in [("sarvam-mla", "DeepseekV3ForCausalLM"), ("sarvam-moe", "Glm4MoeForCausalLM")] {
        let usual = EditedFiles::of_fixture(fixture);
        let mut files = usual.clone();
        files.config["architectures"] = json!([class]);
        assert!(load(&files).unwrap() == load(&usual).unwrap(), "{fixture}");
    }
}

#[test]
fn sarvam_moe_may_store_its_queries_keys_and_values_apart() {
    let usual = EditedFiles::of_fixture("sarvam-moe");
    let size = |key: &str| usual.config[key].as_u64().unwrap() as usize;
    let mut files = renamed(&usual, |name| name.replace(".attention.", ".self_attn.").replace(".dense.", ".o_proj."));
    for layer in 0..size("num_hidden_layers") {
        let name = |module: &str| format!("model.layers.{layer}.self_attn.{module}.weight");
        let mut fused = files.tensors.remove(&name("query_key_value")).unwrap();
        for (module, heads) in
            [("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads"), ("v_proj", "num_key_value_heads")]
        {
            let shape = vec![size(heads) * size("head_dim"), size("hidden_size")];
            let values = fused.values.drain(..shape[0] * shape[1]).collect();
            files.tensors.insert(name(module), FloatValues { dtype: fused.dtype, shape, values });
        }
    }
    assert!(load(&files).unwrap() == load(&usual).unwrap());
}

#[test]
fn a_config_that_transformers_would_run_otherwise_is_refused() {
    for (key, value) in [("is_causal", json!(false)), ("per_layer_config", json!({"0": {"intermediate_size": 8}}))] {
        let mut files = EditedFiles::of_fixture("llama");
        files.config[key] = value;
        assert!(message(load(&files)).contains(key));
    }
}

#[test]
fn a_small_config_cannot_declare_millions_of_tensors() {
    let text = r#"{"model_type": "deepseek_v3", "num_hidden_layers": 1024, "n_routed_experts": 1024}"#;
    let config = crate::config::Config::parse("config.json", text).unwrap();
    assert!(message(declare(&config, None)).contains("which is the limit"));
}

#[test]
fn modelopt_is_recognised_without_a_quant_method() {
    let fixture = "tests/fixtures/nemotron-h-fp8";
    let usual = load_checkpoint(&block_on(Checkpoint::open(fixture)).unwrap(), Quant::None).unwrap();
    for (section, has_description) in [
        (json!({"quant_algo": "FP8"}), false),
        (json!({"producer": {"name": "modelopt"}}), false),
        (json!({"ignore": ["lm_head"]}), true),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for file in crate::testing::entries(fixture) {
            std::fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        if !has_description {
            std::fs::remove_file(folder.path().join("hf_quant_config.json")).unwrap();
        }
        let checkpoint = block_on(Checkpoint::open(folder.path())).unwrap();
        let mut config = serde_json::Value::from(block_on(checkpoint.config()).unwrap());
        config["quantization_config"] = section;
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert!(load_checkpoint(&checkpoint, Quant::None).unwrap() == usual);
    }
}
