//! What a caller can ask of the engine besides logits.

use pollster::block_on;
use safetensors::SafeTensors;

use super::fixture::*;
use crate::testing::entries;
use crate::{Engine, EngineOptions, Event, FinishReason, Prompt, Request, Sampling};

/// Returns rows of the embedding table. A head that drafts tokens may have a copy of it, under a longer name.
fn embeddings(fixture: &Fixture, engine: &Engine, ids: &[u32]) -> Vec<f32> {
    let files = entries(&fixture.folder).into_iter().filter(|file| file.extension() == Some("safetensors".as_ref()));
    let files: Vec<Vec<u8>> = files.map(|file| std::fs::read(file).unwrap()).collect();
    let tensors = files.iter().flat_map(|bytes| SafeTensors::deserialize(bytes).unwrap().tensors());
    let is_table = |name: &str| name.ends_with("embed_tokens.weight") || name.ends_with("embeddings.weight");
    let (_, table) = tensors.filter(|(name, _)| is_table(name)).min_by_key(|(name, _)| name.len()).unwrap();
    let table = floats(&table);
    let width = engine.hidden_size();
    ids.iter().flat_map(|id| &table[*id as usize * width..][..width]).copied().collect()
}

#[test]
fn embeddings_give_what_their_ids_give() {
    for fixture in Fixture::all() {
        let mut engine = fixture.load(&EngineOptions { chunk: 20, ..exact() });
        let ids = &fixture.ids[..40];
        let prompts = [Prompt::Ids(ids.to_vec()), Prompt::Embeddings(embeddings(&fixture, &engine, ids))];
        let requests = prompts.map(|prompt| Request { prompt_logits: true, ..Request::generate(prompt, 3) });
        if fixture.spec().model.embedding_and_head.per_layer.is_some() {
            let [_, embedded] = requests;
            assert!(crate::weights::message(engine.submit(embedded)).contains("must be token ids"));
            continue;
        }
        let requests = requests.map(|request| engine.submit(request).unwrap());
        let events = remaining_events(&mut engine);
        let [from_ids, from_embeddings] = requests.map(|id| Outcome::of(id, &events));
        assert_same_logits(&from_embeddings.logits, &from_ids.logits, &fixture.name);
        assert_eq!(from_embeddings.tokens, from_ids.tokens, "{}", fixture.name);
    }
}

#[test]
fn step_returns_before_the_results_and_polling_it_gets_them_all() {
    let fixture = Fixture::named("llama");
    let mut engine = fixture.load(&exact());
    assert_eq!(engine.step().unwrap(), []);
    let id = engine.submit(generate(&fixture.ids[..20], 6)).unwrap();
    assert_eq!(engine.step().unwrap(), []);
    let mut events = Vec::new();
    while !engine.is_idle() {
        events.extend(engine.step().unwrap());
        std::thread::yield_now();
    }
    let reply = Outcome::of(id, &events).tokens;
    assert_eq!(reply.len(), 6);
    assert_greedy(&mut engine, &fixture.ids[..20], &reply, "polled");
}

#[test]
fn a_reply_ends_at_an_end_token_at_its_limit_or_with_the_context() {
    let fixture = Fixture::named("llama");
    let mut engine = fixture.load(&EngineOptions { context: Some(32), ..exact() });
    let prompt = &fixture.ids[..24];
    let whole = complete(&mut engine, generate(prompt, usize::MAX));
    assert_eq!((whole.tokens.len(), whole.reason), (8, FinishReason::Length));
    let short = complete(&mut engine, generate(prompt, 3));
    assert_eq!((&short.tokens[..], short.reason), (&whole.tokens[..3], FinishReason::Length));

    let end = whole.tokens[4];
    let stopped = complete(&mut engine, Request { end_tokens: vec![end], ..generate(prompt, 8) });
    let expected = whole.tokens.split_inclusive(|token| *token == end).next().unwrap();
    assert_eq!((&stopped.tokens[..], stopped.reason), (expected, FinishReason::Stop));
}

#[test]
fn a_cancelled_request_has_no_more_events() {
    let fixture = Fixture::named("llama");
    let mut engine = fixture.load(&exact());
    let [cancelled, kept] = [20, 21].map(|length| engine.submit(generate(&fixture.ids[..length], 6)).unwrap());
    let mut events = block_on(engine.next_events()).unwrap();
    engine.cancel(cancelled);
    let later = remaining_events(&mut engine);
    assert!(later.iter().all(|(id, _)| *id == kept));
    events.extend(later);
    assert_greedy(&mut engine, &fixture.ids[..21], &Outcome::of(kept, &events).tokens, "beside a cancelled request");
}

#[test]
fn a_seed_gives_the_same_penalised_reply_in_any_batch() {
    let fixture = Fixture::named("llama");
    let mut engine = fixture.load(&exact());
    let request = |seed| {
        let sampling = Sampling { temperature: 2.0, top_p: 0.9, presence_penalty: 100.0, seed, ..Sampling::default() };
        Request { sampling, ..generate(&fixture.ids[..20], 16) }
    };
    let alone = complete(&mut engine, request(5)).tokens;
    assert!((1..alone.len()).all(|index| !alone[..index].contains(&alone[index])), "{alone:?} repeats a token");
    let ids = [5 + (1 << 32), 5].map(|seed| engine.submit(request(seed)).unwrap());
    let events = remaining_events(&mut engine);
    assert_ne!(Outcome::of(ids[0], &events).tokens, alone);
    assert_eq!(Outcome::of(ids[1], &events).tokens, alone);
}

#[test]
fn log_probabilities_follow_from_the_logits() {
    let fixture = Fixture::named("llama");
    let mut engine = fixture.load(&EngineOptions { chunk: 7, ..exact() });
    let mut ids = fixture.ids[..20].to_vec();
    let sampling = Sampling { temperature: 3.0, presence_penalty: 1.0, ..Sampling::default() };
    engine.submit(Request { prompt_logprobs: true, logprobs: Some(2), sampling, ..generate(&ids, 5) }).unwrap();
    let mut found = Vec::new();
    for (_, event) in remaining_events(&mut engine) {
        match event {
            Event::PromptLogprobs { logprobs, .. } => found.push(logprobs),
            Event::Token { id, logprobs: Some(logprobs) } => {
                ids.push(id);
                found.push(logprobs);
            }
            _ => {}
        }
    }
    assert_eq!(found.len(), 24);
    for ((found, logits), id) in found.iter().zip(logits(&mut engine, &ids, 25)).zip(&ids[1..]) {
        let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let mut best: Vec<u32> = (0..logits.len() as u32).collect();
        best.sort_by(|one, other| logits[*other as usize].total_cmp(&logits[*one as usize]));
        assert_eq!(found.likeliest.iter().map(|(id, _)| *id).collect::<Vec<_>>(), best[..2]);
        for (id, logprob) in found.likeliest.iter().chain([&(*id, found.chosen)]) {
            assert!((logits[*id as usize] - total - logprob).abs() < 1e-3, "{found:?}");
        }
    }
}
