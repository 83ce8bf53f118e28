//! Speculative decoding. These tests pin the length of drafts, which would otherwise follow the clock.

mod distribution;
pub mod reference;
mod refusals;
pub mod replies;

use pollster::block_on;

use super::fixture::*;
use crate::engine::batch::ScheduledBatch;
use crate::{Checkpoint, Draft, Engine, EngineOptions, Event, RequestId};

/// The fixtures that come with a draft.
pub const WITH_DRAFTS: [&str; 4] =
    ["glm5-shared-mtp", "nemotron-h-latent-mtp", "sarvam-mla-eagle3", "ricursive-ripple"];

/// These have an MTP head too, beside Gated DeltaNet's state.
pub const QWEN3_5: [&str; 2] = ["qwen35-dense", "qwen35-moe"];

pub fn own_draft(fixture: &Fixture) -> Draft {
    block_on(Checkpoint::open(fixture.folder.join("draft"))).map_or(Draft::Mtp, Draft::Checkpoint)
}

pub fn model_draft(name: &str) -> Draft {
    Draft::Checkpoint(Fixture::named(name).checkpoint())
}

fn load_with(fixture: &Fixture, draft: Draft, length: usize) -> Engine {
    let mut engine = fixture.load(&EngineOptions { draft: Some(draft), max_sequences: 5, ..exact() });
    pin(&mut engine, length);
    engine
}

pub fn pin(engine: &mut Engine, length: usize) {
    engine.scheduler.speculator.as_mut().unwrap().restart(Some(length));
}

/// Runs one step that `tamper` may change first. Under a grammar, a verify step also returns the sampler's recent
/// tokens, which have its draft tokens.
fn step(
    engine: &mut Engine,
    events: &mut Vec<(RequestId, Event)>,
    tamper: impl FnOnce(&Engine, &mut ScheduledBatch),
) -> Vec<u32> {
    let mut batch = engine.scheduler.schedule(engine.chunk).unwrap();
    tamper(engine, &mut batch);
    let Engine { runner, scheduler, .. } = engine;
    runner.submit(batch).unwrap();
    let mut proposed = Vec::new();
    loop {
        block_on(runner.wait()).unwrap();
        let masks = |sequences: &[_], recent: &[u32]| {
            proposed = recent.to_vec();
            scheduler.masks(sequences, recent, events)
        };
        runner.advance(masks).unwrap();
        if let Some(output) = runner.collect().unwrap() {
            scheduler.update_from_output(output, events);
            return proposed;
        }
    }
}
