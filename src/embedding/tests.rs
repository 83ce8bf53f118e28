//! Compares with sentence-transformers. `tests/embedding/make_references.py` has made the references.

use std::collections::BTreeMap;

use pollster::block_on;
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::testing::gpu;
use crate::weights::message;
use crate::{Precision, Quant};

#[derive(Deserialize)]
struct Reference {
    query: Option<String>,
    prompt_name: Option<String>,
    texts: Vec<String>,
    results: Vec<Vec<f32>>,
}

impl Reference {
    fn all_in(file: &str) -> BTreeMap<String, Self> {
        serde_json::from_slice(&std::fs::read(format!("tests/embedding/{file}")).unwrap()).unwrap()
    }

    fn run(&self, embedder: &mut Embedder, texts: &[String]) -> Vec<Vec<f32>> {
        let Some(query) = &self.query else {
            let options = EmbedOptions { truncate: true, prompt_name: self.prompt_name.clone(), dimensions: None };
            return block_on(embedder.embed(texts, &options)).unwrap();
        };
        let scores = block_on(embedder.rerank(query, texts, &RerankOptions { truncate: true })).unwrap();
        scores.into_iter().map(|score| vec![score]).collect()
    }

    /// Runs the texts as one batch, and then the first `alone` of them each by itself.
    fn check_exactly(&self, checkpoint: &Checkpoint, alone: usize) {
        let embedder = &mut load(checkpoint, Precision::Exact, Quant::None);
        let batched = self.run(embedder, &self.texts);
        let singly: Vec<_> = self.texts.chunks(1).take(alone).flat_map(|text| self.run(embedder, text)).collect();
        assert_eq!(batched.len(), self.results.len());
        for (index, found) in batched.iter().enumerate().chain(singly.iter().enumerate()) {
            let error = largest_difference(found, &self.results[index]);
            assert!(error <= 1e-4, "{}, text {index}: {error}", checkpoint.name());
        }
    }
}

fn largest_difference(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).fold(0.0, f32::max)
}

fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt()
}

fn fixture(name: &str) -> Checkpoint {
    block_on(Checkpoint::open(format!("tests/embedding/{name}"))).unwrap()
}

fn load(checkpoint: &Checkpoint, precision: Precision, quant: Quant) -> Embedder {
    let options = EngineOptions { precision, quant, ..EngineOptions::default() };
    block_on(Embedder::load(gpu(), checkpoint, &options, &mut |_| {})).unwrap()
}

#[test]
fn fixtures_match_alone_and_batched() {
    for (name, reference) in Reference::all_in("fixtures.json") {
        reference.check_exactly(&fixture(&name), 5);
    }
}

#[cfg(feature = "hub")]
#[test]
fn released_models_match_alone_and_batched() {
    for (id, reference) in Reference::all_in("releases.json") {
        reference.check_exactly(&block_on(Checkpoint::from_hub(&id, crate::HubFiles::All, &mut |_| {})).unwrap(), 2);
    }
}

#[test]
fn fast_precision_and_q8_keep_the_direction() {
    let references = Reference::all_in("fixtures.json");
    for (name, quant) in [("xlm-roberta", Quant::None), ("bert", Quant::Q8), ("qwen3", Quant::Q8)] {
        let reference = &references[name];
        let found = reference.run(&mut load(&fixture(name), Precision::Fast, quant), &reference.texts);
        for (found, expected) in found.iter().zip(&reference.results) {
            let product: f32 = found.iter().zip(expected).map(|(found, expected)| found * expected).sum();
            let cosine = product / length(found) / length(expected);
            assert!(cosine > 0.999, "{name}: {cosine}");
        }
    }
}

#[test]
fn more_texts_than_a_step_holds_keep_their_order_and_can_be_shortened() {
    let embedder = &mut load(&fixture("bert"), Precision::Exact, Quant::None);
    let words = ["warp", "weft loom", ""];
    let whole = block_on(embedder.embed(&words, &EmbedOptions::default())).unwrap();
    let options = EmbedOptions { dimensions: Some(8), ..EmbedOptions::default() };
    let found = block_on(embedder.embed(&words.repeat(250), &options)).unwrap();
    assert_eq!(found.len(), 750);
    for (found, whole) in found.iter().zip(whole.iter().cycle()) {
        let expected: Vec<f32> = whole[..8].iter().map(|value| value / length(&whole[..8])).collect();
        assert!(largest_difference(found, &expected) < 1e-5);
    }
}

#[test]
fn bad_input_is_refused_by_name() {
    let preprocessor = |name| block_on(Preprocessor::load(&fixture(name), &EngineOptions::default())).unwrap();
    let (embedder, reranker, usual) = (preprocessor("bert"), preprocessor("bert-reranker"), EmbedOptions::default());
    assert_eq!(embedder.text(0, &"warp ".repeat(98), &usual).unwrap().ids.len(), 100);
    let with_prompt = EmbedOptions { prompt_name: Some("passage".into()), ..EmbedOptions::default() };
    let too_wide = EmbedOptions { dimensions: Some(41), ..EmbedOptions::default() };
    let rerank = |model: &Preprocessor| model.pairs("warp", &["weft", &"loom ".repeat(61)], &RerankOptions::default());
    for (found, expected) in [
        (
            message(embedder.text(3, &"warp ".repeat(99), &usual)),
            "`input[3]` is too long: it has 101 tokens and the model takes 100",
        ),
        (message(embedder.text(0, "warp", &with_prompt)), "prompts, which are [\"query\"]"),
        (message(embedder.text(0, "warp", &too_wide)), "`dimensions` must be from 1 to 40"),
        (message(embedder.ids(0, vec![16], &usual)), "token id 16 is out of range"),
        (message(reranker.text(0, "warp", &usual)), "is a reranker"),
        (message(rerank(&embedder)), "needs a cross-encoder"),
        (message(rerank(&reranker)), "`documents[1]` is too long: it has 65 tokens with the query"),
    ] {
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn a_model_that_would_embed_differently_is_refused() {
    let modules =
        |classes: &[&str], path: &str| Value::from_iter(classes.iter().map(|it| json!({"type": it, "path": path})));
    let config =
        |changes| crate::testing::changed_config("tests/embedding/bert/config.json", &changes).parse().unwrap();
    for (file, contents, expected) in [
        (
            "modules.json",
            modules(&["Transformer", "Pooling", "Dense"], "1_Pooling"),
            "lists Transformer, Pooling, Dense",
        ),
        ("modules.json", modules(&["Transformer", "Pooling"], ".."), "lacks ../config.json"),
        (
            "1_Pooling/config.json",
            json!({"pooling_mode_cls_token": true, "pooling_mode_max_tokens": true}),
            "several modes",
        ),
        ("config.json", config(json!({"position_embedding_type": "alibi"})), "`position_embedding_type`"),
        (
            "config.json",
            config(json!({"model_type": "mpnet", "architectures": ["MPNetModel"]})),
            "an embedding model may be bert",
        ),
    ] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("1_Pooling")).unwrap();
        for name in ["config.json", "model.safetensors", "modules.json", "1_Pooling/config.json"] {
            std::fs::copy(format!("tests/embedding/bert/{name}"), folder.path().join(name)).unwrap();
        }
        std::fs::write(folder.path().join(file), contents.to_string()).unwrap();
        let found = message(block_on(Task::of(&block_on(Checkpoint::open(folder.path())).unwrap())));
        assert!(found.contains(expected), "{found}");
    }
    assert!(message(block_on(crate::inspect(&fixture("bert"), &EngineOptions::default()))).contains("generates none"));
}
