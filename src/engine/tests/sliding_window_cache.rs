//! Sliding layers keep their cache in rings. The model here has two such layers and no other, so a position's logits
//! follow from the last few tokens, and a run over those alone, which wraps nothing, is the reference.

use serde_json::json;

use super::fixture::*;
use super::random_models::random_checkpoint;
use crate::kernels::{MAX_ROWS, PAGE_TOKENS, ring_pages};
use crate::testing::Random;
use crate::{Engine, EngineOptions, Prompt, Request};

const WINDOW: usize = 34;
/// How many earlier tokens a position's logits depend on.
const REACH: usize = 2 * (WINDOW - 1);
/// How many positions are compared at each place.
const SAMPLE: usize = 24;
const RING: usize = ring_pages(WINDOW as u32) as usize * PAGE_TOKENS;

fn load_windowed() -> Engine {
    let changes = json!({
        "use_sliding_window": true, "sliding_window": WINDOW, "max_window_layers": 0, "max_position_embeddings": 4096,
    });
    let config = Fixture::named("qwen2").folder.join("config.json");
    let (_folder, checkpoint) = random_checkpoint(&config, &changes, Some(2));
    load(&checkpoint, &EngineOptions { context: Some(4096), max_sequences: 2, ..exact() })
}

fn text(seed: u64, length: usize) -> Vec<u32> {
    Random::new(seed).tokens(length, 200)
}

/// `found` are the logits of the last positions of `ids`.
#[track_caller]
fn assert_as_unwrapped(reference: &mut Engine, ids: &[u32], found: &[Vec<f32>], case: &str) {
    let expected = logits(reference, &ids[ids.len() - found.len() - REACH..], usize::MAX);
    assert_same_logits(found, &expected[REACH..], case);
}

#[test]
fn two_sequences_go_round_their_rings_several_times() {
    let (mut engine, mut reference) = (load_windowed(), load_windowed());
    let texts = [text(1, 3 * RING + SAMPLE), text(2, RING + SAMPLE)];
    for chunk in [MAX_ROWS, 77] {
        engine.chunk = chunk;
        let requests = texts.clone().map(|ids| engine.submit(Request::logits(Prompt::Ids(ids))).unwrap());
        let events = remaining_events(&mut engine);
        for (id, ids) in requests.into_iter().zip(&texts) {
            let found = Outcome::of(id, &events).logits;
            // Just after each wrap, and after the start of each of the longest steps.
            let starts = (RING..ids.len()).step_by(RING).chain((MAX_ROWS..ids.len()).step_by(MAX_ROWS));
            for start in starts {
                let case = format!("from {start}, in chunks of {chunk}");
                assert_as_unwrapped(&mut reference, &ids[..start + SAMPLE], &found[start..][..SAMPLE], &case);
            }
        }
    }
}

#[test]
fn a_prefix_is_reused_only_while_the_ring_holds_its_window() {
    let (mut engine, mut reference) = (load_windowed(), load_windowed());
    engine.chunk = MAX_ROWS;
    let furthest = 2 * RING;
    let whole = text(1, furthest);
    // Runs the first `kept` tokens of `whole` with a new end, and says how many were not read again.
    let mut branch = |engine: &mut Engine, kept: usize, ending: usize| {
        let ids: Vec<u32> =
            whole[..kept].iter().copied().chain(text(2, ending).iter().map(|id| 200 + id % 50)).collect();
        let request = Request { first_logits: kept, ..Request::logits(Prompt::Ids(ids.clone())) };
        let found = complete(engine, request);
        assert_eq!(found.logits.len(), ending);
        assert_as_unwrapped(&mut reference, &ids, &found.logits, &format!("after {kept} tokens"));
        found.cached_tokens
    };
    complete(&mut engine, generate(&whole, 1));
    let oldest = furthest - MAX_ROWS;
    assert_eq!(branch(&mut engine, oldest, 1), oldest);
    // The slot now ends just after `oldest`, but what its longer sequence overwrote is still lost.
    assert_eq!(branch(&mut engine, oldest - 1, SAMPLE), 0);

    // Rings that have not wrapped have lost nothing.
    let mut engine = load_windowed();
    complete(&mut engine, generate(&whole[..RING], 1));
    let kept = REACH.next_multiple_of(PAGE_TOKENS);
    assert_eq!(branch(&mut engine, kept, SAMPLE), kept);
}
