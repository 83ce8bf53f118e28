//! A request gets the same alone, beside others, and after others.

use pollster::block_on;

use super::fixture::*;
use crate::kernels::PAGE_TOKENS;
use crate::testing::Random;
use crate::{EngineOptions, Request};

/// Only the last of these has layers that share a KV cache, and per-layer embeddings.
fn fixtures() -> impl Iterator<Item = Fixture> {
    Fixture::one_of_each_family().chain([Fixture::named("gemma4-e")])
}

#[test]
fn three_sequences_together_give_what_each_gives_alone() {
    for fixture in fixtures() {
        let prompts = [&fixture.ids[..70], &fixture.ids[3..8], &fixture.ids[40..73]];
        let mut engine = fixture.load(&exact());
        let ids = prompts.map(|prompt| engine.submit(Request { prompt_logits: true, ..generate(prompt, 4) }).unwrap());
        let events = remaining_events(&mut engine);
        for (id, prompt) in ids.into_iter().zip(prompts) {
            let (together, case) = (Outcome::of(id, &events), format!("{}, {id:?}", fixture.name));
            assert_eq!(together.tokens.len(), 4, "{case}");
            let alone = assert_greedy(&mut fixture.load(&exact()), prompt, &together.tokens, &case);
            assert_same_logits(&together.logits, &alone, &case);
        }
    }
}

#[test]
fn random_mixes_of_sequences_chunks_and_slots() {
    for fixture in fixtures() {
        let mut alone = fixture.load(&exact());
        for (seed, max_sequences) in [(0, 1), (1, 2), (2, 3)] {
            let mut random = Random::new(seed);
            let mut engine = fixture.load(&EngineOptions { max_sequences, ..exact() });
            let (mut requests, mut events) = (Vec::new(), Vec::new());
            for _ in 0..6 {
                let (shared, added) = (random.within(0..40), random.within(1..12));
                let prompt = [&fixture.ids[..shared], &random.tokens(added, engine.vocab_size())].concat();
                let mut request = generate(&prompt, random.within(1..6));
                request.prompt_logits = random.chance(0.5);
                if random.chance(0.5) {
                    request.bookmarks.push(shared);
                }
                requests.push((engine.submit(request.clone()).unwrap(), prompt, request));
                let abandoned = random.chance(0.3).then(|| engine.submit(generate(&fixture.ids[..20], 50)).unwrap());
                for _ in 0..random.within(0..6) {
                    engine.chunk = random.pick(&[1, 3, 7, 13, 33, 512]);
                    events.extend(block_on(engine.next_events()).unwrap());
                }
                if let Some(id) = abandoned {
                    engine.cancel(id);
                }
            }
            events.extend(remaining_events(&mut engine));

            for (id, prompt, request) in requests {
                let (found, case) = (Outcome::of(id, &events), format!("{}, seed {seed}, {id:?}", fixture.name));
                assert_eq!(found.tokens.len(), request.max_tokens, "{case}");
                let expected = assert_greedy(&mut alone, &prompt, &found.tokens, &case);
                assert_same_logits(&found.logits, if request.prompt_logits { &expected } else { &[] }, &case);
            }
        }
    }
}

#[test]
fn a_cached_prefix_is_reported_and_changes_no_answer() {
    const BOOKMARK: usize = 34;
    let mut recurrent_families = Vec::new();
    for fixture in fixtures() {
        let spec = fixture.spec();
        let is_recurrent = spec.builder.state.bytes_per_slot() > 0;
        if is_recurrent {
            recurrent_families.push(spec.model.family);
        }
        let mut engine = fixture.load(&EngineOptions { max_sequences: 1, snapshot_bytes: 1 << 24, ..exact() });
        let start = &fixture.ids[..38];
        let first = complete(&mut engine, Request { bookmarks: vec![BOOKMARK], ..generate(start, 3) });
        assert_eq!(first.cached_tokens, 0, "{}", fixture.name);

        let edited_at = |position: usize| {
            let mut edited = start.to_vec();
            edited[position] ^= 1;
            edited
        };
        // The last token of a reply is sampled but never run.
        let continued = [start, &first.tokens, &fixture.ids[50..54]].concat();
        for (prompt, shared, cached) in [
            (continued, 40, 40),
            (edited_at(BOOKMARK), BOOKMARK, PAGE_TOKENS),
            (edited_at(PAGE_TOKENS), PAGE_TOKENS, PAGE_TOKENS),
            (edited_at(PAGE_TOKENS - 1), PAGE_TOKENS - 1, 0),
        ] {
            let (last, case) = (prompt.len() - 1, format!("{}, {shared} tokens shared", fixture.name));
            let warm =
                complete(&mut engine, Request { prompt_logits: true, first_logits: last, ..generate(&prompt, 5) });
            assert_eq!(warm.cached_tokens, cached, "{case}");
            assert_eq!(warm.tokens.len(), 5, "{case}");
            let cold = assert_greedy(&mut fixture.load(&exact()), &prompt, &warm.tokens, &case);
            assert_same_logits(&warm.logits, &cold[last..], &case);
        }
    }
    assert!(
        ["Nemotron-H", "Qwen3.5-MoE", "ZAYA"].iter().all(|family| recurrent_families.contains(family)),
        "{recurrent_families:?}"
    );
}

#[test]
fn a_preempted_sequence_with_recurrent_state_goes_on_as_if_alone() {
    for fixture in ["nemotron-h-dense", "qwen35-moe"].map(Fixture::named) {
        // The three sequences start in three pages, and would end in six.
        let options = EngineOptions { context: Some(64), cache_tokens: Some(128), max_sequences: 3, ..exact() };
        let mut engine = fixture.load(&options);
        let prompts = [0, 10, 20].map(|start| &fixture.ids[start..start + 24]);
        let ids = prompts.map(|prompt| engine.submit(generate(prompt, 24)).unwrap());
        let events = remaining_events(&mut engine);
        assert!(engine.occupancy().preemptions > 0, "{}", fixture.name);
        let mut alone = fixture.load(&exact());
        for (id, prompt) in ids.into_iter().zip(prompts) {
            let reply = Outcome::of(id, &events).tokens;
            assert_eq!(reply.len(), 24);
            assert_greedy(&mut alone, prompt, &reply, &fixture.name);
        }
    }
}

#[test]
fn the_limits_say_how_many_sequences_really_run() {
    // Two pages are room for two sequences.
    let options = EngineOptions { context: Some(32), cache_tokens: Some(64), max_sequences: 5, ..exact() };
    let mut engine = Fixture::named("llama").load(&options);
    for id in 0..5 {
        engine.submit(generate(&[id], 4)).unwrap();
    }
    engine.step().unwrap();
    assert_eq!([engine.limits.max_sequences, engine.occupancy().running], [2, 2]);
}
