//! Drafts that do not suit their target.

use serde_json::{Value, json};

use super::*;
use crate::testing::{changed_config, entries};
use crate::weights::message;
use crate::{Quant, inspect, quantize};

/// A copy of a checkpoint's folder with other keys in its config.
fn changed(folder: &str, changes: &Value) -> (tempfile::TempDir, Checkpoint) {
    let (copy, folder) = (tempfile::tempdir().unwrap(), format!("tests/fixtures/{folder}"));
    for file in entries(&folder).into_iter().filter(|path| path.is_file()) {
        std::fs::write(copy.path().join(file.file_name().unwrap()), std::fs::read(&file).unwrap()).unwrap();
    }
    std::fs::write(copy.path().join("config.json"), changed_config(folder + "/config.json", changes)).unwrap();
    let checkpoint = block_on(Checkpoint::open(copy.path())).unwrap();
    (copy, checkpoint)
}

fn refusal(target: &Checkpoint, draft: Draft) -> String {
    message(block_on(inspect(target, &EngineOptions { draft: Some(draft), ..exact() })))
}

#[test]
fn mtp_needs_a_head() {
    for (name, changes, expected) in [
        ("llama", json!({}), "Llama checkpoints have no MTP head"),
        ("glm5-base", json!({}), "`num_nextn_predict_layers` is 0"),
        ("glm5-base", json!({"num_nextn_predict_layers": 1}), "no whole MTP head: the tensor `model.layers."),
        ("nemotron-h-latent-mtp", json!({"mtp_layers_block_type": ["mamba"]}), "may only have attention and experts"),
    ] {
        let said = refusal(&changed(name, &changes).1, Draft::Mtp);
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn a_draft_checkpoint_has_to_match() {
    let [eagle, dflash] = [WITH_DRAFTS[2], WITH_DRAFTS[3]];
    let block = |key: &str, value: Value| {
        let mut own =
            crate::testing::read_config("tests/fixtures/ricursive-ripple/draft/config.json")["dflash_config"].take();
        own[key] = value;
        json!({"dflash_config": own})
    };
    for (target, changes, expected) in [
        (eagle, json!({"vocab_size": 300}), "`vocab_size` is 300, but the target's is 256"),
        (eagle, json!({"target_hidden_size": 128}), "`target_hidden_size` is 128, but the target's is 64"),
        (eagle, json!({"eagle_aux_hidden_state_layer_ids": [0, 2, 9]}), "has 9, but the target has only 4 layers"),
        (eagle, json!({"eagle_aux_hidden_state_layer_ids": null}), "repeats a layer"),
        (eagle, json!({"draft_vocab_size": 64}), "the tensor `d2t` has the shape [128]"),
        (eagle, json!({"fc_norm": true}), "`fc_norm` is true"),
        (eagle, json!({"intermediate_size": 64}), "has the shape [32, 64]"),
        (dflash, json!({"hidden_size": 128}), "`hidden_size` is 128, but the target's is 64"),
        (dflash, json!({"num_target_layers": 80}), "`num_target_layers` is 80, but the target's is 5"),
        (dflash, json!({"output_multiplier": 2}), "`output_multiplier` is 2"),
        (dflash, block("target_layer_ids", json!([0, 2, 5])), "`dflash_config.target_layer_ids` has 5"),
        (dflash, block("mask_token_id", json!(256)), "`dflash_config.mask_token_id` is 256"),
        (dflash, block("conv_group_size", json!(7)), "does not divide the width"),
    ] {
        let (_folder, draft) = changed(&format!("{target}/draft"), &changes);
        let said = refusal(&Fixture::named(target).checkpoint(), Draft::Checkpoint(draft));
        assert!(said.contains("cannot serve this model") && said.contains(expected), "{said}");
    }
}

#[test]
fn another_model_needs_the_same_tokens() {
    let with_tokens = |changes: Value, tokens: Value| {
        let (folder, checkpoint) = changed("llama", &changes);
        std::fs::write(
            folder.path().join("tokenizer.json"),
            format!("\u{feff}{}", json!({"model": {"vocab": tokens}})),
        )
        .unwrap();
        (folder, checkpoint)
    };
    let (_folder, target) = with_tokens(json!({}), json!({"a": 0, "b": 1}));
    let (_folder, other) = with_tokens(json!({}), json!({"a": 1, "b": 0}));
    assert!(refusal(&target, Draft::Checkpoint(other)).contains("gives other ids"));
    let (_folder, larger) = changed("qwen2", &json!({"vocab_size": 512}));
    assert!(refusal(&target, Draft::Checkpoint(larger)).contains("is 512, but the target's vocabulary has 256"));
    let (_folder, same) = with_tokens(json!({}), json!({"b": 1, "a": 0}));
    block_on(inspect(&target, &EngineOptions { draft: Some(Draft::Checkpoint(same)), ..exact() })).unwrap();
}

#[test]
fn a_quantised_copy_keeps_its_head() {
    for name in &WITH_DRAFTS[..2] {
        let folder = tempfile::tempdir().unwrap();
        block_on(quantize(&Fixture::named(name).checkpoint(), Quant::Q8, folder.path(), 1 << 30, &mut |_| {})).unwrap();
        let copy = block_on(Checkpoint::open(folder.path())).unwrap();
        let parameters = |draft| block_on(inspect(&copy, &EngineOptions { draft, ..exact() })).unwrap().parameters;
        assert!(parameters(Some(Draft::Mtp)) > parameters(None));
    }
}
