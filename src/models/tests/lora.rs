//! The forms in which PEFT saves a LoRA adapter give the changes to the weights that it would make.

use pollster::block_on;
use serde_json::{Value, json};

use super::checkpoints::quantised_copy;
use crate::models::{declare, read_checkpoint};
use crate::weights::{BaseModel, EditedFiles, FloatValues, LoraAdapters, message};
use crate::{Checkpoint, Result};

const Q_PROJ: &str = "model.layers.0.self_attn.q_proj";
const RANK: usize = 2;

fn fixture(name: &str) -> Checkpoint {
    block_on(Checkpoint::open(format!("tests/fixtures/{name}"))).unwrap()
}

/// Makes an adapter with a pair on each module, given by its name, rows and columns. A module's values depend only on
/// its name.
fn adapter(modules: &[(&str, usize, usize)], keys: Value) -> EditedFiles {
    let mut files = EditedFiles { config: json!({"peft_type": "LORA", "lora_alpha": 4}), tensors: Default::default() };
    files.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    for &(module, rows, columns) in modules {
        let seed = module.bytes().map(u64::from).sum();
        add_pair(
            &mut files,
            module,
            FloatValues::random(seed, &[RANK, columns]),
            FloatValues::random(seed + 1, &[rows, RANK]),
        );
    }
    files
}

fn add(files: &mut EditedFiles, name: &str, tensor: FloatValues) {
    files.tensors.insert(format!("base_model.model.{name}"), tensor);
}

fn add_pair(files: &mut EditedFiles, module: &str, lora_a: FloatValues, lora_b: FloatValues) {
    add(files, &format!("{module}.lora_A.weight"), lora_a);
    add(files, &format!("{module}.lora_B.weight"), lora_b);
}

fn find(model: &Checkpoint, adapters: &[Checkpoint]) -> Result<(LoraAdapters, crate::weights::Manifest)> {
    let (config, tensors) = block_on(read_checkpoint(model))?;
    let manifest = declare(&config, None)?.1.weights;
    let base = BaseModel { checkpoint: model, config: &config, tensors: tensors.as_ref(), manifest: &manifest };
    Ok((block_on(LoraAdapters::find(adapters, base))?, manifest))
}

/// Returns what the adapter adds to each matrix that it changes.
fn deltas(model: &Checkpoint, adapter: &EditedFiles) -> Result<Vec<Vec<f32>>> {
    let (_folder, files) = adapter.save_as_adapter();
    find(model, &[files]).map(|(adapters, manifest)| adapters.weight_deltas(&manifest))
}

#[test]
fn the_scale_follows_alpha_its_patterns_and_rslora() {
    let model = &fixture("qwen2");
    let first_value = |config: &dyn Fn(&mut Value)| {
        let mut files = adapter(&[(Q_PROJ, 96, 96)], json!({}));
        config(&mut files.config);
        deltas(model, &files).unwrap()[0][0]
    };
    let usual = first_value(&|_| ());
    assert_eq!(first_value(&|config| drop(config.as_object_mut().unwrap().remove("lora_alpha"))), 2.0 * usual);
    for (key, value, times) in [
        ("use_rslora", json!(true), 2f32.sqrt()),
        ("alpha_pattern", json!({"proj": 8, "k_proj": 8}), 1.0),
        ("alpha_pattern", json!({"self_attn.q_proj": 8, "q_proj": 16}), 2.0),
        ("alpha_pattern", json!({r"^model\.layers\.\d+\..*": 16}), 4.0),
        ("init_lora_weights", json!("eva"), 1.0),
        ("fan_in_fan_out", json!(true), 1.0),
        ("a_key_of_a_later_release", json!(7), 1.0),
    ] {
        let found = first_value(&|config| config[key] = value.clone());
        assert!((found / usual - times).abs() < 1e-5, "{key}: {value}");
    }
}

#[test]
fn tensors_of_modules_that_the_config_does_not_target_are_ignored() {
    let model = &fixture("qwen2");
    let modules =
        [(Q_PROJ, 96, 96), ("model.layers.1.self_attn.q_proj", 96, 96), ("model.layers.0.self_attn.o_proj", 96, 96)];
    for (keys, count) in [
        (json!({"target_modules": ["q_proj"]}), 2),
        (json!({"target_modules": ".*q_proj"}), 2),
        (json!({"target_modules": "all-linear", "exclude_modules": ["o_proj"]}), 2),
        (json!({"target_modules": ["q_proj"], "layers_to_transform": 0}), 1),
        (json!({"target_modules": ["q_proj"], "layers_to_transform": [0], "layers_pattern": "layers"}), 1),
        (json!({"target_modules": "^(?!.*vision).*_proj"}), 3),
    ] {
        let expected = deltas(model, &adapter(&modules[..count], json!({}))).unwrap();
        assert!(deltas(model, &adapter(&modules, keys.clone())).unwrap() == expected, "{keys}");
    }
}

#[test]
fn a_saved_copy_of_base_weights_is_accepted_only_if_it_is_unchanged() {
    for (name, width, saved_as, original) in [
        ("qwen2", 96, "lm_head.base_layer.weight", "lm_head.weight"),
        ("qwen2", 96, "model.embed_tokens.weight", "model.embed_tokens.weight"),
        ("qwen2", 96, "model.norm.weight", "model.norm.weight"),
        ("qwen2", 96, "model.layers.0.self_attn.q_proj.base_layer.bias", "model.layers.0.self_attn.q_proj.bias"),
        // This model's head is tied.
        ("llama", 64, "lm_head.base_layer.weight", "model.embed_tokens.weight"),
    ] {
        let (folder, bare) =
            (tempfile::tempdir().unwrap(), adapter(&[("lm_head", 256, width)], json!({"bias": "all"})));
        let mut copy = EditedFiles::of_fixture(name).tensors[original].clone();
        copy.dtype = safetensors::Dtype::F32;
        let (mut unchanged, mut changed) = (bare.clone(), bare.clone());
        add(&mut unchanged, saved_as, copy.clone());
        *copy.values.last_mut().unwrap() += 0.5;
        add(&mut changed, saved_as, copy);
        for model in [&fixture(name), &quantised_copy(&fixture(name), &folder)] {
            assert!(deltas(model, &unchanged).unwrap() == deltas(model, &bare).unwrap(), "{saved_as}");
            assert!(message(deltas(model, &changed)).contains(&format!("replaces `{saved_as}`")), "{saved_as}");
        }
    }
}

#[test]
fn a_pair_on_stacked_experts_equals_a_pair_on_each_expert() {
    const EXPERTS: usize = 12;
    let owner = "model.layers.2.mlp.experts";
    let keys = json!({"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]});
    let (mut stacked, mut apart) = (adapter(&[], keys), adapter(&[], json!({})));
    for (wrapper, modules, rows, columns) in
        [(".base_layer", &["gate_proj", "up_proj"][..], 32, 64), ("", &["down_proj"], 64, 32)]
    {
        let lora_a = FloatValues::random(1, &[EXPERTS * RANK, columns]);
        let lora_b = FloatValues::random(2, &[modules.len() * rows, RANK * EXPERTS]);
        for expert in 0..EXPERTS {
            let values = lora_a.values[expert * RANK * columns..][..RANK * columns].to_vec();
            let own_a = FloatValues { shape: vec![RANK, columns], values, ..lora_a };
            for (module, all_experts) in modules.iter().zip(lora_b.values.chunks(rows * RANK * EXPERTS)) {
                let values = all_experts[expert..].iter().step_by(EXPERTS).copied().collect();
                let own_b = FloatValues { shape: vec![rows, RANK], values, ..lora_b };
                add_pair(&mut apart, &format!("{owner}.{expert}.{module}"), own_a.clone(), own_b);
            }
        }
        add_pair(&mut stacked, &format!("{owner}{wrapper}"), lora_a, lora_b);
    }
    let model = &fixture("deepseek-v3");
    assert!(deltas(model, &stacked).unwrap() == deltas(model, &apart).unwrap());
}

#[test]
fn a_pair_on_k_proj_changes_the_middle_rows_of_a_fused_projection() {
    let shape =
        EditedFiles::of_fixture("sarvam-moe").tensors["model.layers.0.attention.query_key_value.weight"].shape.clone();
    let (rows, columns, key_rows) = (shape[0], shape[1], 32);
    let files = adapter(&[("model.layers.0.self_attn.k_proj", key_rows, columns)], json!({}));
    let delta = deltas(&fixture("sarvam-moe"), &files).unwrap().remove(0);
    let changed: Vec<usize> = (0..rows).filter(|row| delta[row * columns] != 0.0).collect();
    assert_eq!(changed, (rows - 2 * key_rows..rows - key_rows).collect::<Vec<_>>());
}

#[test]
fn what_needs_other_base_weights_or_other_maths_is_refused_by_name() {
    let model = &fixture("qwen2");
    let inits = ["pissa", "pissa_niter_4", "olora", "OLoRA", "corda", "astra", "loftq"];
    for (key, value) in inits.map(|init| ("init_lora_weights", json!(init))).into_iter().chain([
        ("lora_bias", json!(true)),
        ("trainable_token_indices", json!({"embed_tokens": [1]})),
        ("alora_invocation_tokens", json!([1, 2])),
        ("layer_replication", json!([[0, 2], [1, 3]])),
        ("kasa_config", json!({})),
        ("alpha_pattern", json!({ "(".repeat(10_000): 1 })),
        ("alpha_pattern", json!({"(a{1000}){1000}": 1})),
    ]) {
        let said = message(deltas(model, &adapter(&[(Q_PROJ, 96, 96)], json!({ key: value }))));
        assert!(said.contains(&format!("`{key}`")), "{said}");
    }
    for (name, shape, cause) in [
        ("model.embed_tokens.lora_embedding_A", [RANK, 256], "LoRA on an embedding"),
        ("model.embed_tokens.weight", [260, 96], "resized"),
        ("score.weight", [2, 96], "`base_model.model.score.weight`"),
    ] {
        let mut files = adapter(&[(Q_PROJ, 96, 96)], json!({}));
        add(&mut files, name, FloatValues::random(1, &shape));
        assert!(message(deltas(model, &files)).contains(cause), "{name}");
    }
}

#[test]
fn an_adapter_in_the_place_of_a_model_is_never_ignored() {
    let (folder, files) =
        adapter(&[(Q_PROJ, 96, 96)], json!({"base_model_name_or_path": "Qwen/Base"})).save_as_adapter();
    assert!(message(find(&files, &[])).contains("load Qwen/Base with it as an adapter"));
    for (file, cause) in [("config.json", "it is a LoRA adapter"), ("model.safetensors", "adapter beside its weights")]
    {
        std::fs::copy(format!("tests/fixtures/qwen2/{file}"), folder.path().join(file)).unwrap();
        assert!(message(find(&files, &[])).contains(cause), "{file}");
    }
    find(&files, std::slice::from_ref(&files)).unwrap();
}

#[test]
fn the_pairs_of_towers_and_of_unused_projections_are_passed_over() {
    let layer = |rest: &str| format!("model.language_model.layers.{rest}");
    let (query, unused) = (layer("0.self_attn.q_proj"), layer("4.self_attn.k_proj"));
    let tower = "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear";
    let of = |modules: &[(&str, usize, usize)]| deltas(&fixture("gemma4-e"), &adapter(modules, json!({}))).unwrap();
    assert_eq!(of(&[(&query, 128, 64), (&unused, 64, 64), (tower, 8, 8)]), of(&[(&query, 128, 64)]));
}

/// PEFT saves these factors as for any other experts, although the parameter has its input axis first.
#[test]
fn a_pair_on_interleaved_experts_keeps_its_order_of_rows() {
    let mut files = adapter(&[], json!({"target_parameters": ["mlp.experts.gate_up_proj"], "lora_alpha": 1}));
    let (lora_a, lora_b) = (FloatValues::random(1, &[8, 64]), FloatValues::random(2, &[192, 8]));
    add_pair(&mut files, "model.layers.0.mlp.experts", lora_a.clone(), lora_b.clone());
    let product =
        |at: usize| lora_b.values[at / 64 % 192 * 8 + at / (192 * 64)] * lora_a.values[at / (192 * 64) * 64 + at % 64];
    assert_eq!(
        deltas(&fixture("gpt-oss-mxfp4"), &files).unwrap(),
        [(0..8 * 192 * 64).map(product).collect::<Vec<_>>()]
    );
}
