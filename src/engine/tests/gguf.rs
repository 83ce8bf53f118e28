//! The fixtures as llama.cpp's converter writes them. tests/gguf/make_fixtures.py makes the files.

use std::path::PathBuf;

use pollster::block_on;
use serde_json::json;

use super::fixture::{Fixture, assert_same_logits, exact, load, logits};
use crate::engine::load::ModelSpec;
use crate::testing::entries;
use crate::weights::{GgufWriter, message};
use crate::{Checkpoint, Draft, EngineOptions, Quant, inspect};

fn open(name: &str) -> Checkpoint {
    block_on(Checkpoint::open(format!("tests/gguf/{name}.gguf"))).unwrap()
}

#[test]
fn every_family_matches_its_reference() {
    let is_model =
        |path: &PathBuf| path.extension().is_some_and(|it| it == "gguf") && !path.to_string_lossy().contains("-00002-");
    let files: Vec<PathBuf> = entries("tests/gguf").into_iter().filter(is_model).collect();
    assert_eq!(files.len(), 21);
    for path in files {
        let name = path.file_name().unwrap().to_str().unwrap();
        let fixture = Fixture::named(name.split('.').next().unwrap());
        let mut engine = load(&block_on(Checkpoint::open(&path)).unwrap(), &exact());
        fixture.assert_matches(&logits(&mut engine, &fixture.ids, usize::MAX), name);
    }
}

/// Adapters and MTP heads depend on the tensors themselves, where the logits would not notice an order of rows.
#[test]
fn the_tensors_are_those_of_the_release() {
    for name in ["llama", "deepseek-v3", "glm5-shared-mtp", "nemotron-h-latent-mtp"] {
        let [(converted, found), (release, expected)] =
            [open(name), Fixture::named(name).checkpoint()].map(|checkpoint| {
                let tensors = block_on(crate::models::read_checkpoint(&checkpoint)).unwrap().1.unwrap();
                (checkpoint, tensors)
            });
        assert_eq!(found.tensors().count(), expected.tensors().count(), "{name}");
        for tensor in expected.tensors() {
            let own = found.get(&tensor.name).unwrap_or_else(|| panic!("{name} lacks {}", tensor.name));
            assert_eq!(own.shape, tensor.shape, "{}", tensor.name);
            let values = [(&converted, own), (&release, tensor)].map(|(checkpoint, it)| checkpoint.all_floats(it));
            assert!(values[0].iter().zip(&values[1]).all(|(a, b)| (a - b).abs() < 1e-6), "{}", tensor.name);
        }
    }
    for name in ["glm5-shared-mtp", "nemotron-h-latent-mtp"] {
        let options = EngineOptions { draft: Some(Draft::Mtp), ..exact() };
        block_on(ModelSpec::with_options(&open(name), &options)).unwrap();
    }
}

#[test]
fn an_adapter_does_what_it_does_to_the_release() {
    for name in ["llama", "nemotron-h-dense"] {
        let fixture = Fixture::named(name);
        let adapter = block_on(Checkpoint::open(fixture.folder.join("adapter"))).unwrap();
        let options = EngineOptions { adapters: vec![adapter], ..exact() };
        let [found, expected] = [open(name), fixture.checkpoint()].map(|checkpoint| {
            let request =
                crate::Request { adapter: Some(0), ..crate::Request::logits(crate::Prompt::Ids(fixture.ids.clone())) };
            super::fixture::complete(&mut load(&checkpoint, &options), request).logits
        });
        assert_same_logits(&found, &expected, name);
    }
}

/// The file keeps DeltaNet's value heads in another order than the adapter has.
#[test]
fn an_adapter_and_a_quantised_copy_follow_the_order_of_the_value_heads() {
    let (name, folder) = ("qwen35-dense", tempfile::tempdir().unwrap());
    let fixture = Fixture::named(name);
    let adapter = super::adapters::RandomAdapter::new(&fixture, 0, 1.0);
    block_on(crate::quantize(&open(name), Quant::Q8, folder.path(), u64::MAX, &mut |_| {})).unwrap();
    let run = |checkpoint: Checkpoint, quant| {
        let request =
            crate::Request { adapter: Some(0), ..crate::Request::logits(crate::Prompt::Ids(fixture.ids[..24].into())) };
        let options = EngineOptions { adapters: vec![adapter.files.clone()], quant, ..exact() };
        super::fixture::complete(&mut load(&checkpoint, &options), request).logits
    };
    assert_same_logits(&run(open(name), Quant::None), &run(fixture.checkpoint(), Quant::None), "as stored");
    let copy = block_on(Checkpoint::open(folder.path())).unwrap();
    assert_same_logits(&run(copy, Quant::None), &run(fixture.checkpoint(), Quant::Q8), "q8");
}

#[test]
fn a_file_of_floats_quantises_as_the_release_does() {
    let (fixture, folder) = (Fixture::named("llama"), tempfile::tempdir().unwrap());
    block_on(crate::quantize(&open("llama"), Quant::Q8, folder.path(), u64::MAX, &mut |_| {})).unwrap();
    let found =
        logits(&mut load(&block_on(Checkpoint::open(folder.path())).unwrap(), &exact()), &fixture.ids, usize::MAX);
    let expected = logits(&mut fixture.load(&EngineOptions { quant: Quant::Q8, ..exact() }), &fixture.ids, usize::MAX);
    assert_same_logits(&found, &expected, "q8");
}

#[test]
fn refuses_by_name_what_it_cannot_run() {
    let llama = GgufWriter::llama;
    let blocks = llama().tensor("blk.0.more.weight", &[1, 32], 8, vec![0; 34]);
    for (file, quant, expected) in [
        (llama().with(json!({"general.architecture": "gemma3"})), Quant::None, "is \"gemma3\"; the supported ones are"),
        (llama().with(json!({"llama.expert_count": 8})), Quant::None, "Mixtral"),
        (llama().with(json!({"llama.block_count": 100_000})), Quant::None, "`llama.block_count` gives 100000 layers"),
        (llama().with(json!({"llama.attention.head_count": 0})), Quant::None, "m.gguf: `llama.attention.head_count`"),
        (llama().with(json!({"llama.attention.head_count_kv": [1]})), Quant::None, "is a list"),
        (llama().with(json!({"llama.attention.sliding_window": 4})), Quant::None, "sliding_window` is not supported"),
        (llama().with(json!({"llama.rope.scaling.type": "longrope"})), Quant::None, "is \"longrope\""),
        (
            llama().with(json!({"llama.feed_forward_length": 16})),
            Quant::None,
            "[8, 8], but the metadata of m.gguf implies [16, 8]",
        ),
        (llama().with(json!({"prism.hadamard.version": 1})), Quant::None, "under a Hadamard transform"),
        (blocks.clone(), Quant::None, "`blk.0.more.weight`"),
        (blocks, Quant::Q4, "already quantised to Q8_0"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("m.gguf"), file.bytes()).unwrap();
        let checkpoint = block_on(Checkpoint::open(folder.path())).unwrap();
        let said = message(block_on(inspect(&checkpoint, &EngineOptions { quant, ..EngineOptions::default() })));
        assert!(said.contains(expected), "{said}");
    }
}
