//! The fixtures' logits against the reference's.

use safetensors::SafeTensors;

use super::fixture::{Fixture, complete, exact, load, logits};
use crate::weights::MATRIX_BINDING_BYTES;
use crate::{Checkpoint, Prompt, Request};

#[test]
fn whole_in_chunks_and_token_by_token() {
    for fixture in Fixture::all() {
        let mut engine = fixture.load(&exact());
        for chunk in [fixture.ids.len(), 7, 1] {
            // A shorter last chunk would need the variants of one more bucket.
            let ids = &fixture.ids[..fixture.ids.len() / chunk * chunk];
            fixture.assert_matches(&logits(&mut engine, ids, chunk), &format!("chunks of {chunk}"));
        }
    }
}

/// When only a few rows need logits, the last feed-forward network runs on those rows alone.
#[test]
fn for_the_last_few_rows_of_a_long_step() {
    for fixture in Fixture::all() {
        let first_logits = fixture.ids.len() - 7;
        let request = Request { first_logits, ..Request::logits(Prompt::Ids(fixture.ids.clone())) };
        let found = complete(&mut fixture.load(&exact()), request).logits;
        assert_eq!(found.len(), 7);
        fixture.assert_matches_from(first_logits, &found, "the last rows");
    }
}

#[test]
fn with_matrices_split_into_shards() {
    for family in Fixture::families() {
        let fixture = &family[family.len() / 2];
        let mut whole = fixture.load(&exact());
        logits(&mut whole, &fixture.ids[..1], 1);

        // At two bytes a weight, this holds three quarters of the embedding table.
        MATRIX_BINDING_BYTES.set(Some((whole.vocab_size() * whole.hidden_size() * 3 / 2) as u64));
        let mut split = fixture.load(&exact());
        MATRIX_BINDING_BYTES.set(None);

        // A step of many rows, and then a step of one.
        fixture.assert_matches(&logits(&mut split, &fixture.ids, fixture.ids.len() - 1), "in shards");
        let [whole, split] = [whole, split].map(|engine| engine.runner.last_cost.dispatches);
        assert!(split > whole, "{}: nothing was split", fixture.name);
    }
}

#[test]
fn with_nemotron_h_tensors_named_as_in_other_families() {
    let fixture = Fixture::named("nemotron-h-dense");
    let bytes = std::fs::read(fixture.folder.join("model.safetensors")).unwrap();
    let respelled = |name: String| name.replace("backbone.", "model.").replace("embeddings.", "embed_tokens.");
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let tensors: Vec<_> = tensors.into_iter().map(|(name, tensor)| (respelled(name), tensor)).collect();
    assert!(tensors.iter().any(|(name, _)| name == "model.embed_tokens.weight"));

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    std::fs::copy(fixture.folder.join("config.json"), folder.path().join("config.json")).unwrap();
    let mut engine = load(&pollster::block_on(Checkpoint::open(folder.path())).unwrap(), &exact());
    fixture.assert_matches(&logits(&mut engine, &fixture.ids, usize::MAX), "respelled");
}

/// The expected logits are the first six of the last position, from transformers 5.27.
#[test]
fn with_yarn_added_to_the_config_of_llama() {
    let yarn = serde_json::json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048});
    let mut files = crate::weights::EditedFiles::of_fixture("llama");
    files.config["rope_scaling"] = yarn;
    let (_folder, checkpoint) = files.save();
    let found = logits(&mut load(&checkpoint, &exact()), &[5, 17, 99, 3, 200, 41, 7, 8], usize::MAX);
    for (found, expected) in found[7].iter().zip([-2.4634, 6.0527, 5.6406, 2.158, 2.952, 4.779]) {
        assert!((found - expected).abs() < 1e-3, "{found} is not {expected}");
    }
}
