//! The quantised safetensors releases in `tests/formats`, which `scripts/fixtures/releases.py` makes with their own
//! libraries.

use pollster::block_on;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::fixture::{Fixture, assert_same_logits, exact, logits};
use crate::engine::load::ModelSpec;
use crate::testing::{gpu, read_config};
use crate::weights::{Layout, loaded_bytes, message, write_quantised};
use crate::{Checkpoint, Engine, Quant};

const WEIGHTS: &str = "model.safetensors";

/// Copies a release. `edit` changes its config and the bytes of its weights' file.
fn edited(name: &str, edit: impl FnOnce(&mut Value, &mut Vec<u8>)) -> (TempDir, Checkpoint) {
    let (original, folder) = (Fixture::release(name).folder, tempfile::tempdir().unwrap());
    let (mut config, mut weights) =
        (read_config(original.join("config.json")), std::fs::read(original.join(WEIGHTS)).unwrap());
    edit(&mut config, &mut weights);
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    std::fs::write(folder.path().join(WEIGHTS), weights).unwrap();
    let checkpoint = block_on(Checkpoint::open(folder.path())).unwrap();
    (folder, checkpoint)
}

/// Returns the bytes of a tensor within those of its file.
fn tensor_bytes<'a>(file: &'a mut [u8], name: &str) -> &'a mut [u8] {
    let (header_bytes, header) = safetensors::SafeTensors::read_metadata(file).unwrap();
    let (start, end) = header.info(name).unwrap().data_offsets;
    &mut file[8 + header_bytes..][start..end]
}

fn refusal(checkpoint: &Checkpoint) -> String {
    message(block_on(Engine::load(gpu(), checkpoint, &exact(), &mut |_| {})))
}

fn bytes_on_the_gpu(checkpoint: &Checkpoint, quant: Quant) -> Vec<Vec<u8>> {
    let spec = block_on(ModelSpec::new(checkpoint)).unwrap();
    loaded_bytes(checkpoint, &spec.builder.weights, &spec.layout(quant).unwrap()).unwrap()
}

#[test]
fn logits_are_those_of_the_weights_that_the_library_restores() {
    for fixture in Fixture::releases() {
        fixture.assert_matches(&logits(&mut fixture.load(&exact()), &fixture.ids, 1), "token by token");
    }
}

#[test]
fn activation_order_holds_in_a_long_step() {
    let fixture = Fixture::release("gptq-act-order");
    let found = logits(&mut fixture.load(&exact()), &fixture.ids.repeat(2), usize::MAX);
    assert_same_logits(&found[..fixture.ids.len()], &fixture.logits, "one step");
}

#[test]
fn weights_stay_packed_and_the_config_alone_tells_their_size() {
    for fixture in Fixture::releases() {
        let spec = fixture.spec();
        let bytes = spec.layout(Quant::None).unwrap().bytes() as f64;
        // Rows of 64 weights have a row scale and padding that add much to their size, and vectors become f32.
        let file_bytes = fixture.folder.join(WEIGHTS).metadata().unwrap().len() as f64;
        assert!(bytes < 1.25 * file_bytes, "{}: {bytes} for {file_bytes}", fixture.name);
        let config = block_on(fixture.checkpoint().config()).unwrap();
        let estimate = Layout::new(&spec.builder.weights, None, &config, Quant::None).unwrap().bytes() as f64;
        // An estimate leaves out the widths that GPTQ's `dynamic` gives some modules.
        assert!((estimate / bytes - 1.0).abs() < 0.1, "{}: {estimate} for {bytes}", fixture.name);
    }
}

#[test]
fn a_saved_copy_has_the_same_bytes_as_quantising_at_load() {
    for (fixture, quant) in
        Fixture::releases().flat_map(|it| [(Fixture::release(&it.name), Quant::Q8), (it, Quant::Q4)])
    {
        let (original, spec, folder) = (fixture.checkpoint(), fixture.spec(), tempfile::tempdir().unwrap());
        let (layout, out) = (spec.layout(quant).unwrap(), folder.path().join("out"));
        block_on(write_quantised(
            &original,
            &spec.builder.weights,
            &layout,
            &Default::default(),
            &out,
            u64::MAX,
            &mut |_| (),
        ))
        .unwrap();
        let copy = block_on(Checkpoint::open(out)).unwrap();
        assert!(
            bytes_on_the_gpu(&copy, Quant::None) == bytes_on_the_gpu(&original, quant),
            "{} as {quant}",
            fixture.name
        );
    }
}

#[test]
fn the_second_format_of_gptq_has_zero_points_that_are_one_higher() {
    let fixture = Fixture::release("gptq-act-order");
    let (_folder, checkpoint) = edited(&fixture.name, |config, file| {
        config["quantization_config"]["checkpoint_format"] = "gptq_v2".into();
        let names = safetensors::SafeTensors::read_metadata(file).unwrap().1.offset_keys();
        for name in names.iter().filter(|name| name.ends_with("qzeros")) {
            tensor_bytes(file, name).iter_mut().for_each(|byte| *byte += 0x11);
        }
    });
    assert!(bytes_on_the_gpu(&checkpoint, Quant::None) == bytes_on_the_gpu(&fixture.checkpoint(), Quant::None));
}

#[test]
fn a_variant_that_is_not_supported_is_refused_by_its_key() {
    let weights = "quantization_config.config_groups.group_0.weights";
    for (release, section, key, value) in [
        ("awq", "quantization_config", "quant_method", json!("bitsandbytes")),
        ("awq", "quantization_config", "version", json!("gemv")),
        ("awq", "quantization_config", "backend", json!("llm-awq")),
        ("awq", "quantization_config", "zero_point", json!(false)),
        ("awq", "quantization_config", "bits", json!(8)),
        ("awq", "quantization_config", "group_size", json!(0)),
        ("gptq", "quantization_config", "checkpoint_format", json!("marlin")),
        ("gptq", "quantization_config", "is_marlin_format", json!(true)),
        ("gptq", "quantization_config", "pack_dtype", json!("int16")),
        ("gptq", "quantization_config", "bits", json!(5)),
        ("gptq", "quantization_config", "group_size", json!(24)),
        ("compressed-w4a16", "quantization_config", "format", json!("marlin-24")),
        ("compressed-w4a16", "quantization_config", "transform_config", json!({"config_groups": {}})),
        ("compressed-w4a16", "quantization_config.sparsity_config", "format", json!("sparse-24-bitmask")),
        ("compressed-w4a16", weights, "num_bits", json!(7)),
        ("compressed-w4a16", weights, "type", json!("codebook")),
        ("compressed-w4a16", weights, "strategy", json!("block")),
        ("compressed-mixed", weights, "symmetric", json!(false)),
        ("mlx-mixed", "quantization", "mode", json!("mxfp8")),
        ("mlx-mixed", "quantization", "bits", json!(1)),
    ] {
        let (_folder, checkpoint) =
            edited(release, |config, _| section.split('.').fold(config, |it, key| &mut it[key])[key] = value);
        let refusal = refusal(&checkpoint);
        assert!(refusal.contains(&format!("`{section}.{key}`")), "{refusal}");
    }
}

#[test]
fn a_config_that_misdescribes_the_tensors_is_refused() {
    for (release, key, value, expected) in [
        ("gptq-act-order", "desc_act", json!(false), "g_idx` does not make groups of 32 columns that are in order"),
        ("gptq-act-order", "bits", json!(8), "qweight` has the shape"),
        ("awq", "group_size", json!(64), "scales` has the shape"),
        ("awq", "quant_method", json!("gptq"), "qweight` has the shape"),
        ("compressed-w4a16", "config_groups", json!({}), "which none of the `config_groups` stores"),
    ] {
        let (_folder, checkpoint) = edited(release, |config, _| config["quantization_config"][key] = value);
        let refusal = refusal(&checkpoint);
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn a_damaged_tensor_is_named() {
    let not_a_number: fn(&mut [u8]) = |bytes| bytes[..2].fill(0xff);
    for (release, tensor, damage, expected) in [
        ("awq", "mlp.up_proj.scales", not_a_number, "holds NaN"),
        ("mlx-mixed", "mlp.up_proj.biases", not_a_number, "holds NaN"),
        ("mlx-mixed", "self_attn.o_proj.scales", not_a_number, "holds NaN"),
        ("compressed-mixed", "mlp.gate_proj.weight_global_scale", |bytes| bytes.fill(0), "has a value that would"),
        ("gptq-act-order", "mlp.up_proj.bias", |bytes| bytes[1] = 0x3c, "is not zero"),
        ("gptq-act-order", "mlp.up_proj.g_idx", |bytes| bytes[..4].fill(0x7f), "does not make groups"),
        ("gptq-act-order", "mlp.up_proj.g_idx", |bytes| bytes.rotate_left(4), "differs from that of another module"),
    ] {
        let name = format!("model.layers.0.{tensor}");
        let (_folder, checkpoint) = edited(release, |_, file| damage(tensor_bytes(file, &name)));
        let refusal = refusal(&checkpoint);
        assert!(refusal.contains(&format!("`{name}` {expected}")), "{refusal}");
    }
    // In `fnuz`, the byte of a negative zero is NaN. The file ends with codes, since they have the narrowest type.
    let (_folder, checkpoint) = edited("fp8-fnuz", |_, file| *file.last_mut().unwrap() = 0x80);
    assert!(refusal(&checkpoint).contains("weight` holds NaN"));
}
