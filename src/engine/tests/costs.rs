//! What a decoded token costs, in things that can be counted.

use pollster::block_on;

use super::fixture::*;
use crate::gpu::CREATED;
use crate::{EngineOptions, Precision};

/// One for the embedding, nine for each layer of attention and MLP, two for the head and two for sampling.
const DISPATCHES: &[(&str, usize)] = &[
    ("llama", 41),
    ("qwen2", 41),
    ("qwen3", 41),
    ("ricursive-plain", 42),
    ("ricursive-ripple", 61),
    ("ricursive-spellings", 50),
    ("sarvam-moe", 42),
    ("sarvam-moe-switches", 35),
];

fn fast() -> EngineOptions {
    EngineOptions { precision: Precision::Fast, ..exact() }
}

#[test]
fn dispatches_for_a_decoded_token() {
    for fixture in Fixture::all() {
        let mut engine = fixture.load(&fast());
        complete(&mut engine, generate(&fixture.ids[..1], 3));
        let listed = DISPATCHES.iter().find(|(name, _)| *name == fixture.name).map(|(_, count)| *count);
        assert_eq!(Some(engine.runner.last_cost.dispatches), listed, "{}", fixture.name);
    }
}

#[test]
fn a_decode_step_creates_no_buffer_bind_group_or_pipeline() {
    for fixture in Fixture::all() {
        let mut engine = fixture.load(&fast());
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
