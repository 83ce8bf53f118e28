//! What a decoded token costs, in things that can be counted.

use std::path::Path;

use pollster::block_on;
use serde_json::json;

use super::devices::{PORTABLE, every_caps};
use super::fixture::*;
use super::random_models::random_checkpoint;
use crate::engine::runner::{ForwardMode, PlanKey};
use crate::gpu::{CREATED, Caps};
use crate::kernels::{Bucket, DynamicDims};
use crate::{Engine, EngineOptions, Precision, Quant};

/// One for the embedding, two for the head and two for sampling. Attention takes 6, an MLP 3, Mamba 5 and DeltaNet 4.
/// Experts take 6, and 2 more each for a shared expert and for a latent space. A ZAYA block takes 11, and the first
/// one 12. A norm takes none of these where a single product with unquantised weights and no bias reads it.
const DISPATCHES: &[(&str, usize)] = &[
    ("deepseek-v3", 44),
    ("gemma4-e", 100),
    ("gemma4-moe", 62),
    ("gemma4-unified", 42),
    ("glm5-base", 65),
    ("glm5-fp8", 62),
    ("glm5-shared-mtp", 71),
    ("glm5-switches", 86),
    ("gpt-oss-mxfp4", 53),
    ("llama", 33),
    ("mistral3", 33),
    ("nemotron-h-dense", 22),
    ("nemotron-h-fp8", 39),
    ("nemotron-h-latent-mtp", 38),
    ("nemotron-h-moe", 46),
    ("nemotron-h-nvfp4", 38),
    ("nemotron-h-puzzle", 51),
    ("nemotron-h-switches", 36),
    ("qwen2", 37),
    ("qwen3", 33),
    ("qwen3-moe", 49),
    ("qwen3-yarn", 33),
    ("qwen35-dense", 28),
    ("qwen35-moe", 52),
    ("ricursive-plain", 42),
    ("ricursive-ripple", 61),
    ("ricursive-spellings", 50),
    ("sarvam-mla", 47),
    ("sarvam-mla-eagle3", 61),
    ("sarvam-mla-switches", 44),
    ("sarvam-moe", 38),
    ("sarvam-moe-switches", 33),
    ("zaya-legacy", 39),
    ("zaya-legacy-switches", 28),
    ("zaya-native", 50),
];

const LONG_PAGES: u32 = 1000;

/// In fast precision. The plans are only recorded, so nothing is compiled.
fn decode_dispatches(engine: &mut Engine, caps: Caps, context_pages: u32) -> usize {
    let dims = DynamicDims { rows: 1, spans: 1, decode_rows: 1, decode_spans: 1, max_pages: context_pages };
    let model = &mut engine.runner.model;
    model.assume(caps, Precision::Fast);
    let keys = [
        PlanKey::Layers(Bucket::of(1), ForwardMode::Base),
        PlanKey::Head(Bucket::of(1), ForwardMode::Base),
        PlanKey::Sample,
    ];
    keys.into_iter().map(|key| model.record(key).unwrap().running(dims).count()).sum()
}

#[test]
fn dispatches_for_a_decoded_token() {
    let count = |fixture: Fixture| (decode_dispatches(&mut fixture.load(&exact()), PORTABLE, LONG_PAGES), fixture.name);
    let found: Vec<(usize, String)> = Fixture::all().map(count).collect();
    assert_eq!(found.iter().map(|(count, name)| (name.as_str(), *count)).collect::<Vec<_>>(), DISPATCHES);
}

#[test]
fn a_block_of_zaya1_8b_decodes_in_at_most_11_dispatches() {
    let [mut shorter, mut longer] = [1, 2].map(|blocks| {
        let config = Path::new("models/zaya1-8b.json");
        let (_folder, checkpoint) = random_checkpoint(config, &json!({"vocab_size": 2048}), Some(blocks));
        load(&checkpoint, &EngineOptions { quant: Quant::Q4, ..exact() })
    });
    for caps in every_caps().into_iter().filter(|caps| !caps.software) {
        let [short, long] = [1, LONG_PAGES]
            .map(|pages| decode_dispatches(&mut longer, caps, pages) - decode_dispatches(&mut shorter, caps, pages));
        assert!((1..=11).contains(&long), "{long} dispatches with {caps:?}");
        assert_eq!(short, long - usize::from(caps.subgroups), "in a short context, with {caps:?}");
    }
}

#[test]
fn a_decode_step_creates_no_buffer_bind_group_or_pipeline() {
    for fixture in Fixture::all() {
        let mut engine = fixture.load(&exact());
        // The first step records the plans, and the later ones run on into a second page.
        engine.submit(generate(&fixture.ids[..1], 40)).unwrap();
        let loaded = CREATED.get();
        block_on(engine.next_events()).unwrap();
        let planned = CREATED.get();
        assert!(planned > loaded, "the counter misses what plans create");
        assert!(remaining_events(&mut engine).len() > 32);
        assert_eq!(CREATED.get(), planned, "{}", fixture.name);
    }
}
