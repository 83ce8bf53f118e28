//! The forms of gpt-oss's configs and checkpoints.

use pollster::block_on;
use serde_json::json;

use super::checkpoints::{load_checkpoint, quantised_copy};
use super::configs::{assert_refused, builder, config, released};
use crate::models::{declare, read_checkpoint};
use crate::weights::{EditedFiles, Layout};
use crate::{Checkpoint, Quant};

const FIXTURE: &str = "gpt-oss-mxfp4";

fn open(path: &str) -> Checkpoint {
    block_on(Checkpoint::open(path)).unwrap()
}

#[test]
fn the_experts_stay_packed_whatever_the_quant() {
    let config = &released("gpt-oss-20b");
    let manifest = declare(config, None).unwrap().1.weights;
    let [stored, q4] = [Quant::None, Quant::Q4].map(|quant| Layout::new(&manifest, None, config, quant).unwrap());
    assert_eq!(stored.parameters(), 20_914_757_184);
    assert_eq!([stored.bytes(), q4.bytes()].map(|bytes| bytes / 1_000_000_000), [13, 11]);
}

#[test]
fn a_gguf_file_and_a_quantised_copy_keep_the_experts_of_the_release() {
    let (release, folder) = (open(&format!("tests/fixtures/{FIXTURE}")), tempfile::tempdir().unwrap());
    let load = |checkpoint: &Checkpoint, quant| load_checkpoint(checkpoint, quant).unwrap();
    assert!(load(&quantised_copy(&release, &folder), Quant::None) == load(&release, Quant::Q8));
    // Each layer's matrices are the attention's two, the router, and the experts' two.
    let experts = |checkpoint: &Checkpoint| load(checkpoint, Quant::None)[3..5].to_vec();
    assert!(experts(&open(&format!("tests/gguf/{FIXTURE}.gguf"))) == experts(&release));
}

#[test]
fn unquantised_experts_have_their_input_axis_first() {
    let release = open(&format!("tests/fixtures/{FIXTURE}"));
    let (config, tensors) = block_on(read_checkpoint(&release)).unwrap();
    let manifest = declare(&config, None).unwrap().1.weights;
    let layout = Layout::new(&manifest, tensors.as_ref(), &config, Quant::None).unwrap();
    let mut files = EditedFiles::dequantised(&release, &manifest, &layout);
    files.config["quantization_config"].take();
    let stored = files.tensors.get_mut("model.layers.0.mlp.experts.down_proj").unwrap();
    assert_eq!(stored.shape, [8, 96, 64]);
    stored.values = (0..8 * 96 * 64).map(|index| index as f32).collect();

    let (folder, export) = files.save();
    let loaded: Vec<f32> = bytemuck::pod_collect_to_vec(&load_checkpoint(&export, Quant::None).unwrap()[4]);
    let place = |at: usize| (at / (64 * 96) * 96 + at % 96) * 64 + at / 96 % 64;
    assert!(loaded.into_iter().eq((0..8 * 96 * 64).map(|at| place(at) as f32)));
    let copy = load_checkpoint(&quantised_copy(&export, &folder), Quant::None).unwrap();
    assert!(copy == load_checkpoint(&export, Quant::Q8).unwrap());
}

#[test]
fn the_activation_is_ignored_and_the_even_layers_slide_by_default() {
    let changes = json!({"hidden_act": "gelu", "layer_types": null});
    assert_eq!(builder(&config(FIXTURE, &changes)), builder(&config(FIXTURE, &json!({}))));
}

#[test]
fn a_refusal_names_its_key() {
    for (key, value) in [
        ("num_local_experts", json!(5000)),
        ("num_experts_per_tok", json!(9)),
        ("swiglu_limit", json!(0)),
        ("layer_types", json!(["sliding_attention"])),
    ] {
        assert_refused(FIXTURE, &json!({ key: value }), key);
    }
}
