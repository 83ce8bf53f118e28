//! Models whose layers are on several devices. One device stands in for all, so that each kernel is compiled once;
//! the stages share no buffer.

use pollster::block_on;

use super::adapters::RandomAdapter;
use super::drafts::replies::{assert_drafts_alike, replies};
use super::drafts::{WITH_DRAFTS, model_draft, own_draft, pin};
use super::fixture::*;
use crate::testing::gpu;
use crate::weights::message;
use crate::{Draft, Engine, EngineOptions, Prompt, Request, Result};

fn try_split(fixture: &Fixture, devices: usize, options: &EngineOptions) -> Result<Engine> {
    block_on(Engine::load_split(&vec![gpu().clone(); devices], &fixture.checkpoint(), options, &mut |_| {}))
}

fn split(fixture: &Fixture, cuts: &[usize], options: EngineOptions) -> Engine {
    try_split(fixture, cuts.len() + 1, &EngineOptions { split: cuts.to_vec(), ..options }).unwrap()
}

#[test]
fn every_fixture_matches_its_reference_when_cut_before_any_layer() {
    for fixture in Fixture::all() {
        for cut in 1..fixture.spec().model.layers.len() {
            let found = logits(&mut split(&fixture, &[cut], exact()), &fixture.ids[..47], 40);
            fixture.assert_matches(&found, &format!("cut before layer {cut}"));
        }
    }
}

#[test]
fn batches_and_cached_prefixes_pass_through_a_stage_for_each_layer() {
    for fixture in Fixture::one_of_each_family() {
        let cuts: Vec<usize> = (1..fixture.spec().model.layers.len()).collect();
        let (mut whole, mut engine) = (fixture.load(&exact()), split(&fixture, &cuts, exact()));
        let [expected, found] = [&mut whole, &mut engine].map(|engine| replies(engine, &fixture.ids));
        assert!(
            found
                .iter()
                .zip(&expected)
                .all(|(found, expected)| found.0 == expected.0 && (found.1 - expected.1).abs() < 2e-3)
        );
        let again = complete(&mut engine, generate(&[&fixture.ids[..20], &[7]].concat(), 5));
        assert_eq!(again.cached_tokens, 20, "{}", fixture.name);
        assert_greedy(&mut whole, &[&fixture.ids[..20], &[7]].concat(), &again.tokens, &fixture.name);
    }
}

#[test]
fn every_kind_of_draft_leaves_a_split_models_replies_unchanged() {
    let own = WITH_DRAFTS[..3].iter().map(|name| (*name, own_draft(&Fixture::named(name))));
    for (name, draft) in own.chain([("zaya-native", Draft::Ngram), ("nemotron-h-switches", model_draft("llama"))]) {
        let fixture = Fixture::named(name);
        let mut engine = split(&fixture, &[1, 3], EngineOptions { draft: Some(draft), ..exact() });
        pin(&mut engine, 3);
        assert_drafts_alike(&mut engine, &fixture.ids, &replies(&mut fixture.load(&exact()), &fixture.ids), name);
    }
}

#[test]
fn a_draft_reads_the_same_hidden_states_from_earlier_stages() {
    for fixture in WITH_DRAFTS[2..].iter().map(|name| Fixture::named(name)) {
        let folder = fixture.folder.join("draft");
        let prompt = if fixture.name == WITH_DRAFTS[3] {
            super::drafts::reference::expected(&folder, "prompt_ids").unwrap().remove(0)
        } else {
            fixture.ids[..20].to_vec()
        };
        let [whole, cut] = [&[][..], &[1, 3]].map(|cuts| {
            let mut engine = split(&fixture, cuts, EngineOptions { draft: Some(own_draft(&fixture)), ..exact() });
            pin(&mut engine, 3);
            (complete(&mut engine, generate(&prompt, 60)).tokens, engine.occupancy().accepted)
        });
        assert!(whole == cut && cut.1 > 0, "{}: {whole:?} and {cut:?}", fixture.name);
    }
}

#[test]
fn embeddings_and_adapters_reach_the_first_stage() {
    let fixture = Fixture::named("llama");
    let adapter = RandomAdapter::new(&fixture, 0, 1.0);
    let values = crate::testing::Random::new(3).values(20 * 64, 1.0);
    let [whole, cut] = [&[][..], &[2]].map(|cuts| {
        let mut engine = split(&fixture, cuts, EngineOptions { adapters: vec![adapter.files.clone()], ..exact() });
        complete(&mut engine, Request { adapter: Some(0), ..Request::logits(Prompt::Embeddings(values.clone())) })
            .logits
    });
    assert_same_logits(&cut, &whole, "split");
}

#[test]
fn a_split_that_cannot_be_is_refused() {
    for (devices, split, expected) in [
        (0, vec![], "over 0 devices"),
        (5, vec![], "a model of 4 layers cannot be split over 5 devices"),
        (2, vec![4], "1 rising numbers from 1 to 3"),
        (3, vec![2, 2], "the split is [2, 2]"),
        (1, vec![2], "the split is [2]"),
    ] {
        let said = message(try_split(&Fixture::named("llama"), devices, &EngineOptions { split, ..exact() }));
        assert!(said.contains(expected), "{said}");
    }
}
