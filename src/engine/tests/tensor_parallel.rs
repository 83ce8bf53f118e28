//! Models whose layers are sharded over several ranks. One device stands in for all, so that each kernel is compiled
//! once; the ranks share no buffer.

use pollster::block_on;
use serde_json::json;

use super::adapters::RandomAdapter;
use super::drafts::replies::{assert_drafts_alike, replies};
use super::drafts::{QWEN3_5, WITH_DRAFTS, model_draft, own_draft, pin};
use super::fixture::*;
use super::growth::start_small;
use crate::engine::load::{DeviceMemory, place};
use crate::gpu::Defect;
use crate::testing::{changed_config, gpu, released_configs};
use crate::weights::message;
use crate::{Checkpoint, Draft, Engine, EngineOptions, Gpu, Parallelism, Precision, Prompt, Quant, Request, Result};

const LENGTH: usize = 47;

fn try_sharded(gpus: &[Gpu], checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Engine> {
    let options = EngineOptions { parallel: Parallelism::Tensor, ..options.clone() };
    block_on(Engine::load_split(gpus, checkpoint, &options, &mut |_| {}))
}

fn sharded(checkpoint: &Checkpoint, devices: usize, options: &EngineOptions) -> Engine {
    try_sharded(&vec![gpu().clone(); devices], checkpoint, options).unwrap()
}

/// Compares a chunk of prefill and a small batch with what one device makes of them.
#[track_caller]
fn assert_as_on_one_device(checkpoint: &Checkpoint, devices: usize, options: &EngineOptions, request: &Request) {
    let engines = [load(checkpoint, options), sharded(checkpoint, devices, options)];
    let [expected, found] = engines.map(|mut engine| {
        engine.chunk = 40;
        complete(&mut engine, request.clone()).logits
    });
    assert_same_logits(&found, &expected, &format!("{} over {devices}", checkpoint.name()));
}

fn logits_request(ids: &[u32]) -> Request {
    Request::logits(Prompt::Ids(ids[..LENGTH.min(ids.len())].to_vec()))
}

#[test]
fn every_fixture_matches_its_reference_over_two_ranks() {
    for fixture in Fixture::all() {
        let found = logits(&mut sharded(&fixture.checkpoint(), 2, &exact()), &fixture.ids[..LENGTH], 40);
        fixture.assert_matches(&found, "two ranks");
    }
}

/// These have fewer KV heads or groups than ranks, and some have fewer experts.
#[test]
fn each_kind_of_mixer_matches_its_reference_over_three_and_four_ranks() {
    for name in ["llama", "glm5-base", "nemotron-h-moe", "qwen35-moe", "zaya-legacy"] {
        let fixture = Fixture::named(name);
        for ranks in [4, if name == "glm5-base" { 5 } else { 3 }] {
            let found = logits(&mut sharded(&fixture.checkpoint(), ranks, &exact()), &fixture.ids[..LENGTH], LENGTH);
            fixture.assert_matches(&found, &format!("{ranks} ranks"));
        }
    }
}

#[test]
fn groups_that_four_ranks_share_out_give_what_they_give_together() {
    for (name, changes) in [
        ("nemotron-h-dense", json!({"n_groups": 4, "mamba_num_heads": 8})),
        ("qwen35-dense", json!({"linear_num_key_heads": 4, "linear_num_value_heads": 8, "num_key_value_heads": 4})),
        ("zaya-native", json!({"num_attention_heads": 8, "num_key_value_heads": 4})),
    ] {
        let fixture = Fixture::named(name);
        let config = changed_config(fixture.folder.join("config.json"), &changes);
        let parsed = crate::config::Config::parse("config.json", config.clone()).unwrap();
        let manifest = crate::models::declare(&parsed, None).unwrap().1.weights;
        let checkpoint = Checkpoint::seeded(name, config, &manifest).unwrap();
        assert_as_on_one_device(&checkpoint, 4, &exact(), &logits_request(&fixture.ids[..20]));
    }
}

#[test]
fn quantised_weights_are_those_of_one_device() {
    let options = [Quant::Q4, Quant::Q8].map(|quant| EngineOptions { quant, ..exact() });
    for (name, options) in ["llama", "sarvam-mla"].into_iter().zip(options) {
        let fixture = Fixture::named(name);
        assert_as_on_one_device(&fixture.checkpoint(), 3, &options, &logits_request(&fixture.ids));
    }
    for fixture in Fixture::releases() {
        let found = logits(&mut sharded(&fixture.checkpoint(), 2, &exact()), &fixture.ids, usize::MAX);
        fixture.assert_matches(&found, "two ranks");
    }
}

#[test]
fn fast_precision_stays_within_its_limits() {
    for fixture in ["nemotron-h-moe", "ricursive-ripple", "zaya-native"].map(Fixture::named) {
        let options = EngineOptions { quant: Quant::Q8, precision: Precision::Fast, ..exact() };
        let mut engine = sharded(&fixture.checkpoint(), 2, &options);
        let mut errors = errors(&logits(&mut engine, &fixture.ids[..41], 40), &fixture.logits[..41]);
        errors.sort_by(f64::total_cmp);
        assert!(errors[errors.len() / 2] < 0.15, "{}: {errors:?}", fixture.name);
    }
}

#[test]
fn adapters_are_sharded_with_their_matrices() {
    let in_gguf = block_on(Checkpoint::open("tests/gguf/qwen35-dense.gguf")).unwrap();
    for name in ["qwen35-dense", "sarvam-mla", "nemotron-h-moe", "zaya-legacy"] {
        let fixture = Fixture::named(name);
        let checkpoint = if name == "qwen35-dense" { in_gguf.clone() } else { fixture.checkpoint() };
        let adapter = RandomAdapter::new(&fixture, 0, 1.0);
        let options = EngineOptions { adapters: vec![adapter.files.clone()], ..exact() };
        assert_as_on_one_device(
            &checkpoint,
            2,
            &options,
            &Request { adapter: Some(0), ..logits_request(&fixture.ids[..24]) },
        );
    }
}

#[test]
fn a_prompt_of_embeddings_counts_once() {
    let request = Request::logits(Prompt::Embeddings(crate::testing::Random::new(3).values(20 * 64, 1.0)));
    assert_as_on_one_device(&Fixture::named("llama").checkpoint(), 2, &exact(), &request);
}

#[test]
fn batches_cached_prefixes_and_a_growing_cache_work_with_and_without_a_split_by_layers() {
    for (name, split) in [("nemotron-h-moe", &[][..]), ("gemma4-e", &[2, 5]), ("zaya-native", &[2])] {
        let fixture = Fixture::named(name);
        let options = EngineOptions { split: split.to_vec(), ..exact() };
        let mut engine = sharded(&fixture.checkpoint(), 2 * (split.len() + 1), &options);
        start_small(&mut engine);
        let mut whole = fixture.load(&exact());
        let [expected, found] = [&mut whole, &mut engine].map(|engine| replies(engine, &fixture.ids));
        let is_alike =
            |(found, expected): (&(_, f32), &(_, f32))| found.0 == expected.0 && (found.1 - expected.1).abs() < 2e-3;
        assert!(found.iter().zip(&expected).all(is_alike), "{name}");
        assert!(engine.occupancy().resizes > 1, "{name}");
        let prompt = [&fixture.ids[..20], &[7]].concat();
        let again = complete(&mut engine, generate(&prompt, 5));
        assert_eq!(again.cached_tokens, 20, "{name}");
        assert_greedy(&mut whole, &prompt, &again.tokens, name);
    }
}

/// A long prompt leaves its last MLP to the plan of the LM head, which then has an all-reduce too.
#[test]
fn a_long_prompt_gets_the_same_reply() {
    let fixture = Fixture::named("qwen3");
    let options = EngineOptions { context: Some(320), ..exact() };
    let prompt = crate::testing::Random::new(1).tokens(300, fixture.logits[0].len());
    let reply = complete(&mut sharded(&fixture.checkpoint(), 2, &options), generate(&prompt, 3)).tokens;
    assert_greedy(&mut fixture.load(&options), &prompt, &reply, "two ranks");
}

#[test]
fn every_kind_of_draft_leaves_the_replies_unchanged() {
    let own = [WITH_DRAFTS[0], WITH_DRAFTS[2], QWEN3_5[0]].map(|name| (name, own_draft(&Fixture::named(name))));
    for (name, draft) in
        own.into_iter().chain([("zaya-native", Draft::Ngram), ("nemotron-h-switches", model_draft("llama"))])
    {
        let fixture = Fixture::named(name);
        let split = if name == WITH_DRAFTS[2] { vec![2] } else { Vec::new() };
        let devices = 2 * (split.len() + 1);
        let mut engine =
            sharded(&fixture.checkpoint(), devices, &EngineOptions { draft: Some(draft), split, ..exact() });
        pin(&mut engine, 3);
        assert_drafts_alike(&mut engine, &fixture.ids, &replies(&mut fixture.load(&exact()), &fixture.ids), name);
    }
}

/// This draft guesses right only after its own prompt.
#[test]
fn a_block_draft_makes_the_same_guesses() {
    let fixture = Fixture::named(WITH_DRAFTS[3]);
    let prompt = super::drafts::reference::expected(&fixture.folder.join("draft"), "prompt_ids").unwrap().remove(0);
    let [whole, halves] = [1, 2].map(|ranks| {
        let options = EngineOptions { draft: Some(own_draft(&fixture)), ..exact() };
        let mut engine = sharded(&fixture.checkpoint(), ranks, &options);
        pin(&mut engine, 3);
        (complete(&mut engine, generate(&prompt, 60)).tokens, engine.occupancy().accepted)
    });
    assert!(whole == halves && halves.1 > 0, "{whole:?} and {halves:?}");
}

#[test]
fn a_rank_that_fails_ends_the_request_with_its_cause_and_frees_every_device() {
    let fixture = Fixture::named("llama");
    for failing in 0..4 {
        let gpus: Vec<Gpu> = (0..4).map(|_| gpu().with_caps(gpu().caps())).collect();
        let mut engine =
            try_sharded(&gpus, &fixture.checkpoint(), &EngineOptions { split: vec![2], ..exact() }).unwrap();
        complete(&mut engine, generate(&fixture.ids[..5], 2));
        gpus[failing].set_defect(Some(Defect::IsLost));
        engine.submit(generate(&fixture.ids[5..10], 20)).unwrap();
        let failure = std::iter::repeat_with(|| block_on(engine.next_events())).take(100).find(Result::is_err);
        let said = message(failure.expect("the request fails"));
        let part =
            ["shard 1 of 2 of layers 0 to 1", "shard 2 of 2 of layers 0 to 1", "", "shard 2 of 2 of layers 2 to 3"];
        assert!(said.contains("was lost") && said.contains(part[failing]), "{said}");
        drop(engine);
        assert!(gpus.iter().all(|gpu| gpu.allocated_bytes() == 0));
    }
}

#[test]
fn an_engine_can_be_dropped_with_steps_in_its_pipeline() {
    let fixture = Fixture::named("llama");
    let mut engine = sharded(&fixture.checkpoint(), 4, &EngineOptions { split: vec![2], chunk: 5, ..exact() });
    engine.submit(generate(&fixture.ids[..40], 5)).unwrap();
    engine.step().unwrap();
    assert!(!engine.runner.is_idle());
}

#[test]
fn devices_that_do_not_make_equal_stages_are_refused_with_the_counts_that_would() {
    let options = EngineOptions { split: vec![2], ..exact() };
    for devices in [0, 1, 3] {
        let said = message(try_sharded(&vec![gpu().clone(); devices], &Fixture::named("llama").checkpoint(), &options));
        assert!(said.contains(&format!("needs 2, 4, 6, … of them, not {devices}")), "{said}");
    }
}

#[test]
fn each_of_two_devices_holds_about_half_of_a_released_model() {
    let is_large = |path: &std::path::PathBuf| {
        ["ripple", "30b-a3b", "glm-5.2", "zaya", "e2b"].iter().any(|it| path.to_string_lossy().contains(it))
    };
    for path in released_configs().into_iter().filter(is_large) {
        let checkpoint =
            block_on(Checkpoint::random(&path, Some(8).filter(|_| path.ends_with("glm-5.2.json")))).unwrap();
        let options = EngineOptions { quant: Quant::Q4, parallel: Parallelism::Tensor, ..exact() };
        let [whole, halves] = [1, 2]
            .map(|count| block_on(place(&checkpoint, &options, &vec![DeviceMemory::of_size(1 << 40); count])).unwrap());
        let shares =
            Vec::from_iter(halves.iter().map(|half| half.gpu_weight_bytes as f64 / whole[0].gpu_weight_bytes as f64));
        assert!(shares.iter().all(|share| (0.45..0.56).contains(share)), "{}: {shares:?}", path.display());
    }
}
