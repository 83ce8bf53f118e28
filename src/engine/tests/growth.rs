//! Large batches, and a cache that grows under them and is given back.

use std::time::Duration;

use pollster::block_on;

use super::drafts::replies::{assert_drafts_alike, replies};
use super::drafts::{QWEN3_5, WITH_DRAFTS, model_draft, own_draft, pin};
use super::fixture::*;
use super::quantised::INT8_LIMITS;
use crate::engine::cache::CacheSize;
use crate::kernels::MAX_TOP_LOGPROBS;
use crate::testing::{Random, gpu};
use crate::{Draft, Engine, EngineOptions, Event, Gpu, GpuOptions, Logprobs, Precision, Quant, Request, RequestId};

/// The fixtures' caches are so small that they start at their limit. This has one start as small as it can be.
pub fn start_small(engine: &mut Engine) {
    engine.scheduler.growth.initial = CacheSize { slots: 1, states: 4, table_rows: 1, pages: 1 };
    block_on(engine.release_memory()).unwrap();
    assert_eq!(engine.occupancy().pages, 1);
}

/// Each token of a reply, with the log-probabilities at its position.
fn reply_of(id: RequestId, events: &[(RequestId, Event)]) -> Vec<(u32, Logprobs)> {
    let token = |(owner, event): &(RequestId, Event)| match event {
        Event::Token { id: token, logprobs } if *owner == id => Some((*token, logprobs.clone().unwrap())),
        _ => None,
    };
    events.iter().filter_map(token).collect()
}

/// Measures as [`errors`] does, on the likeliest tokens: the error of their log-probabilities over the logits' spread.
fn error_of(found: &Logprobs, logits: &[f32]) -> f64 {
    let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
    let logits: Vec<f64> = logits.iter().copied().map(f64::from).collect();
    let (middle, total) = (mean(logits.clone()), logits.iter().map(|logit| logit.exp()).sum::<f64>().ln());
    let spread = mean(logits.iter().map(|logit| (logit - middle).powi(2)).collect());
    // The first one's error would also count in all the others, through the softmax's denominator.
    let differences: Vec<f64> = found
        .likeliest
        .iter()
        .map(|(token, logprob)| f64::from(*logprob) - (logits[*token as usize] - total))
        .collect();
    let shift = mean(differences.clone());
    (mean(differences.iter().map(|difference| (difference - shift).powi(2)).collect()) / spread).sqrt()
}

/// Runs 40 sequences, of which the second half arrives while the first decodes, and so makes the cache grow under it.
/// Returns the error at each sampled position against one exact pass over that text alone, the smallest first.
fn errors_in_a_batch(fixture: &Fixture, options: &EngineOptions) -> Vec<f64> {
    const LONGEST: usize = 64;
    let mut engine = fixture.load(&EngineOptions { max_sequences: 40, ..options.clone() });
    start_small(&mut engine);
    let (mut random, mut requests, mut events) = (Random::new(0), Vec::new(), Vec::new());
    for shortest in [1, 30] {
        let before = engine.occupancy();
        for _ in 0..20 {
            let length = random.within(shortest..shortest + 22);
            let mut prompt = random.tokens(length, engine.vocab_size());
            if length > 40 && random.chance(0.5) {
                prompt[..35].copy_from_slice(&fixture.ids[..35]);
            }
            let mut request = Request { logprobs: Some(MAX_TOP_LOGPROBS), ..generate(&prompt, LONGEST - length) };
            request.sampling.temperature = random.pick(&[0.0, 1.0]);
            request.sampling.presence_penalty = random.pick(&[0.0, 0.0, 0.5]);
            requests.push((engine.submit(request).unwrap(), prompt));
        }
        while requests.iter().any(|(id, _)| reply_of(*id, &events).len() < 3) {
            events.extend(block_on(engine.next_events()).unwrap());
        }
        let after = engine.occupancy();
        assert!(after.running == requests.len() && after.pages > before.pages, "{}: {after:?}", fixture.name);
    }

    let mut alone = fixture.load(&EngineOptions { precision: Precision::Exact, ..options.clone() });
    let mut errors = Vec::new();
    for (id, prompt) in requests {
        let reply = reply_of(id, &events);
        let mut text: Vec<u32> = prompt.iter().copied().chain(reply.iter().map(|(token, _)| *token)).collect();
        // Texts of one length need the kernels of one bucket.
        text.resize(LONGEST, 0);
        let expected = logits(&mut alone, &text, usize::MAX);
        errors.extend(
            reply.iter().zip(&expected[prompt.len() - 1..]).map(|((_, found), logits)| error_of(found, logits)),
        );
    }
    errors.sort_by(f64::total_cmp);
    errors
}

#[test]
fn forty_sequences_give_what_they_give_alone_while_the_cache_grows() {
    for fixture in Fixture::one_of_each_family() {
        let errors = errors_in_a_batch(&fixture, &exact());
        assert!(errors.iter().all(|error| *error <= EXACT), "{}: {:?}", fixture.name, &errors[errors.len() - 5..]);
    }
}

#[test]
fn forty_sequences_in_fast_precision_stay_within_its_limits() {
    for fixture in Fixture::one_of_each_family() {
        let errors =
            errors_in_a_batch(&fixture, &EngineOptions { quant: Quant::Q4, precision: Precision::Fast, ..exact() });
        let quantiles = [errors[errors.len() / 2], errors[3 * errors.len() / 4]];
        assert!(quantiles[0] <= INT8_LIMITS[0] && quantiles[1] <= INT8_LIMITS[1], "{}: {quantiles:?}", fixture.name);
    }
}

#[test]
fn drafts_and_split_models_go_on_across_growth_and_release() {
    let mtp = own_draft(&Fixture::named(WITH_DRAFTS[1]));
    for (name, draft, devices) in
        [(WITH_DRAFTS[1], mtp, 2), ("llama", model_draft("zaya-native"), 1), ("zaya-native", Draft::Ngram, 2)]
    {
        let (fixture, gpus) = (Fixture::named(name), vec![gpu().clone(); devices]);
        let options = EngineOptions { draft: Some(draft), ..exact() };
        let mut engine = block_on(Engine::load_split(&gpus, &fixture.checkpoint(), &options, &mut |_| {})).unwrap();
        pin(&mut engine, 3);
        let expected = replies(&mut fixture.load(&exact()), &fixture.ids);
        for _ in 0..2 {
            start_small(&mut engine);
            assert_drafts_alike(&mut engine, &fixture.ids, &expected, name);
        }
    }
}

/// Ten sequences with three draft tokens each are beyond the small buckets. Any fault in the rollback, or in the scores
/// that rejection sampling compares, would cost a draft token.
#[test]
fn a_large_batch_that_drafts_for_itself_is_always_right() {
    for name in ["nemotron-h-switches", "zaya-native"] {
        let fixture = Fixture::named(name);
        let mut engine = fixture.load(&EngineOptions { draft: Some(model_draft(name)), max_sequences: 20, ..exact() });
        pin(&mut engine, 3);
        for start in 0..10 {
            let mut request = generate(&fixture.ids[start..start + 4], 9);
            request.sampling.temperature = (start % 2) as f32;
            engine.submit(request).unwrap();
        }
        remaining_events(&mut engine);
        let occupancy = engine.occupancy();
        assert!(occupancy.accepted == occupancy.drafted && occupancy.drafted >= 50, "{name}: {occupancy:?}");
    }
}

/// Five sequences with five draft tokens each are beyond the small buckets, and their spans count as prefills.
#[test]
fn a_large_batch_rolls_rejected_drafts_back_on_every_stage() {
    let own = [WITH_DRAFTS[1], WITH_DRAFTS[3], QWEN3_5[1]].map(|name| (name, own_draft(&Fixture::named(name))));
    for (name, draft) in own.into_iter().chain([("zaya-native", model_draft("llama"))]) {
        let fixture = Fixture::named(name);
        let options = EngineOptions { draft: Some(draft), max_sequences: 5, ..exact() };
        for gpus in [1, 2].map(|devices| vec![gpu().clone(); devices]) {
            let mut engine = block_on(Engine::load_split(&gpus, &fixture.checkpoint(), &options, &mut |_| {})).unwrap();
            pin(&mut engine, 5);
            let prompts: Vec<&[u32]> = fixture.ids.windows(4).take(5).collect();
            let ids: Vec<_> = prompts.iter().map(|prompt| engine.submit(generate(prompt, 12)).unwrap()).collect();
            let events = remaining_events(&mut engine);
            assert!(engine.occupancy().drafted > engine.occupancy().accepted + 30, "{name}");
            for (id, prompt) in ids.into_iter().zip(prompts) {
                assert_greedy(&mut engine, prompt, &Outcome::of(id, &events).tokens, name);
            }
        }
    }
}

#[test]
fn requests_wait_while_another_has_the_memory_and_an_idle_engine_gives_it_back() {
    let gpu = block_on(Gpu::open(&GpuOptions { memory: Some(100 << 20), ..GpuOptions::default() })).unwrap();
    let fixture = Fixture::named("llama");
    let mut engine = block_on(Engine::load(&gpu, &fixture.checkpoint(), &exact(), &mut |_| {})).unwrap();
    let request = generate(&fixture.ids[..70], 30);
    let expected = complete(&mut engine, request.clone()).tokens;
    start_small(&mut engine);
    let idle_bytes = gpu.allocated_bytes();

    let taken = gpu.buffer("another model", gpu.free_bytes().unwrap() / 16 * 16).unwrap();
    let id = engine.submit(request).unwrap();
    while !engine.scheduler.is_out_of_memory() {
        assert_eq!(block_on(engine.next_events()).unwrap(), []);
    }
    drop(taken);
    engine.cache_clock.retry_pause = Duration::ZERO;
    assert_eq!(Outcome::of(id, &remaining_events(&mut engine)).tokens, expected);

    block_on(engine.next_events()).unwrap();
    assert!(gpu.allocated_bytes() > idle_bytes);
    engine.cache_clock.idle_time = Duration::ZERO;
    for _ in 0..10 {
        block_on(engine.next_events()).unwrap();
    }
    assert_eq!(gpu.allocated_bytes(), idle_bytes);
}
