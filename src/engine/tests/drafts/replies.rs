//! A draft changes no greedy reply.

use super::*;
use crate::{Request, Sampling};

/// Two replies side by side, and then a third request that goes on from the first. They keep to a few tokens, so that
/// any draft is right now and then. Gives each token, with the log-probability of the likeliest.
pub fn replies(engine: &mut Engine, ids: &[u32]) -> Vec<(u32, f32)> {
    let request = |prompt: &[u32], frequency_penalty, max_tokens| {
        let logit_bias = [5, 70, 201].map(|token| (token, 100.0)).into();
        let sampling = Sampling { temperature: 0.0, logit_bias, frequency_penalty, ..Sampling::default() };
        Request { sampling, logprobs: Some(1), ..generate(prompt, max_tokens) }
    };
    let mut run = |requests: Vec<Request>| {
        for request in requests {
            engine.submit(request).unwrap();
        }
        let mut events = remaining_events(engine);
        events.sort_by_key(|(id, _)| *id);
        let token = |(_, event)| match event {
            Event::Token { id, logprobs } => Some((id, logprobs.unwrap().likeliest[0].1)),
            _ => None,
        };
        events.into_iter().filter_map(token).collect::<Vec<_>>()
    };
    let first = run(vec![request(&ids[..20], 0.0, 30), request(&ids[3..28], 0.7, 30)]);
    // Whichever token comes next, look-up finds that 7 followed it before, and is wrong.
    let misleading = [8, 9, 5, 7, 8, 9, 70, 7, 8, 9, 201, 7, 8, 9];
    let longer: Vec<u32> =
        ids[..20].iter().copied().chain(first[..30].iter().map(|(id, _)| *id)).chain(misleading).collect();
    [first, run(vec![request(&longer, 0.0, 10)])].concat()
}

#[track_caller]
fn assert_unchanged(fixture: &Fixture, drafts: impl IntoIterator<Item = Draft>) {
    let expected = replies(&mut fixture.load(&exact()), &fixture.ids);
    assert_eq!(expected.len(), 70);
    for draft in drafts {
        let case = format!("{} with {draft:?}", fixture.name);
        assert_drafts_alike(&mut load_with(fixture, draft, 3), &fixture.ids, &expected, &case);
    }
}

#[track_caller]
pub fn assert_drafts_alike(engine: &mut Engine, ids: &[u32], expected: &[(u32, f32)], case: &str) {
    let (found, occupancy) = (replies(engine, ids), engine.occupancy());
    assert!(found.iter().map(|it| it.0).eq(expected.iter().map(|it| it.0)), "{case}: {found:?}");
    assert!(
        found.iter().zip(expected).all(|(found, expected)| (found.1 - expected.1).abs() < 2e-3),
        "{case}: {found:?}"
    );
    assert!((1..occupancy.drafted).contains(&occupancy.accepted), "{case}: {occupancy:?}");
}

#[test]
fn in_every_family_with_look_up_and_with_another_model() {
    for fixture in Fixture::one_of_each_family() {
        assert_unchanged(&fixture, [Draft::Ngram, model_draft("llama")]);
    }
}

#[test]
fn with_a_familys_own_head() {
    for name in WITH_DRAFTS[..3].iter().chain(&QWEN3_5[1..]) {
        let fixture = Fixture::named(name);
        assert_unchanged(&fixture, [own_draft(&fixture)]);
    }
}

/// Any fault in the draft's own pages, rings or recurrent state would cost a draft token.
#[test]
fn a_model_that_drafts_for_itself_is_always_right() {
    for name in ["nemotron-h-switches", "zaya-native", "ricursive-spellings", QWEN3_5[0]] {
        let fixture = Fixture::named(name);
        let mut engine = load_with(&fixture, model_draft(name), 3);
        engine.chunk = 7;
        for (length, max_tokens) in [(50, 30), (60, 9)] {
            let reply = complete(&mut engine, generate(&fixture.ids[..length], max_tokens)).tokens;
            assert_greedy(&mut engine, &fixture.ids[..length], &reply, name);
        }
        let occupancy = engine.occupancy();
        assert!(occupancy.accepted == occupancy.drafted && occupancy.drafted > 20, "{name}: {occupancy:?}");
    }
}

/// The draft has the model's weights, so it agrees with the model only if its own cache is read as it was written.
#[test]
fn a_draft_model_has_its_cache_in_8_bits_too() {
    let options = crate::EngineOptions { kv: Some(crate::KvFormat::Q8), draft: Some(model_draft("llama")), ..exact() };
    let fixture = Fixture::named("llama");
    let mut engine = fixture.load(&options);
    pin(&mut engine, 3);
    assert_eq!(complete(&mut engine, generate(&fixture.ids[..30], 20)).tokens.len(), 20);
    let occupancy = engine.occupancy();
    assert!(occupancy.accepted == occupancy.drafted && occupancy.drafted > 0, "{occupancy:?}");
}
