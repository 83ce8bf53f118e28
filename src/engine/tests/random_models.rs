//! Models of any config, with random weights. Each checkpoint lasts as long as its folder.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::engine::load::{DeviceMemory, ModelSpec, configure_stages, precompiled_variants};
use crate::gpu::{Caps, Variant};
use crate::testing::{changed_config, read_text_config};
use crate::{Checkpoint, EngineOptions, Precompile, Quant};

pub fn random_checkpoint(config: &Path, changes: &Value, layers: Option<u32>) -> (TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.json");
    std::fs::write(&file, changed_config(config, changes)).unwrap();
    (folder, pollster::block_on(Checkpoint::random(&file, layers)).unwrap())
}

/// Each kind of layer at its full width, with few experts and a small vocabulary: the kernels of the whole model, in a
/// fraction of its memory.
pub fn abridged_checkpoint(config: &Path) -> (TempDir, Checkpoint) {
    let whole = read_text_config(config);
    let (mut changes, mut layers) = (json!({"vocab_size": 2048}), 1);
    for (key, most) in [
        ("n_routed_experts", 2),
        ("num_experts", 2),
        ("num_local_experts", 2),
        ("num_experts_per_tok", 2),
        ("top_k_experts", 2),
    ] {
        if let Some(count) = whole[key].as_u64() {
            changes[key] = count.min(most).into();
            // The first layer of a model with experts differs from the rest.
            layers = 2;
        }
    }
    if whole["vocab_size_per_layer_input"].is_number() {
        changes["vocab_size_per_layer_input"] = changes["vocab_size"].clone();
    }
    if whole["first_k_dense_replace"].is_number() {
        changes["first_k_dense_replace"] = 1.into();
    }
    if let Some(types) = whole["layer_types"].as_array() {
        let kinds: BTreeSet<&str> = types.iter().filter_map(Value::as_str).collect();
        layers = layers.max(kinds.len() as u32);
        changes["layer_types"] = kinds.iter().copied().cycle().take(types.len()).collect();
    }
    if let Some(pattern) = whole["hybrid_override_pattern"].as_str() {
        let kinds: BTreeSet<char> = pattern.chars().collect();
        layers = kinds.len() as u32;
        changes["hybrid_override_pattern"] = String::from_iter(kinds).into();
    }
    random_checkpoint(config, &changes, Some(layers))
}

/// Returns the variants that a device with `caps` gets for a model's first layers, in a fixed order. No weight is made.
pub fn variants_of(config: &Path, quant: Quant, caps: Caps) -> Vec<Variant> {
    let layers = read_text_config(config)["num_hidden_layers"].as_u64().map(|layers| layers.min(8) as u32);
    let checkpoint = pollster::block_on(Checkpoint::random(config, layers)).unwrap();
    let options = EngineOptions { quant, precompile: Precompile::All, max_sequences: 16, ..EngineOptions::default() };
    let spec = pollster::block_on(ModelSpec::with_options(&checkpoint, &options)).unwrap();
    let device = DeviceMemory { name: "a GPU".into(), free_bytes: None, host_bytes: 0, caps, physical_gpu: None };
    let stage = configure_stages(std::slice::from_ref(&spec), &[device], &options).unwrap().remove(0);
    let mut variants = Vec::from_iter(precompiled_variants(&spec, &spec.layout(quant).unwrap(), &stage, caps).unwrap());
    variants.sort_by_cached_key(|variant| format!("{variant:?}"));
    variants
}
