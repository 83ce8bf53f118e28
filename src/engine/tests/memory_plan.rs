//! The memory plan against what an engine really allocates, and the limits that it checks before loading.

use std::path::Path;

use pollster::block_on;
use serde_json::json;

use super::adapters::RandomAdapter;
use super::devices::PORTABLE;
use super::drafts::replies::replies;
use super::drafts::{WITH_DRAFTS, model_draft, own_draft, pin};
use super::fixture::*;
use crate::engine::load::{DeviceMemory, MemoryPlan, ModelSpec, configure_stages};
use crate::engine::runner::StageConfig;
use crate::testing::{changed_config, released_configs};
use crate::{Checkpoint, Draft, Engine, EngineOptions, Error, Gpu, GpuOptions, Precision, Quant, Result, inspect};

/// Loads a fixture on a device of its own, records all its plans, and compares the device's count with the plan's.
#[track_caller]
fn assert_planned(gpu: &Gpu, fixture: &Fixture, options: &EngineOptions) {
    let checkpoint = fixture.checkpoint();
    let plan = block_on(MemoryPlan::for_model(&checkpoint, options, gpu.caps())).unwrap();
    let mut engine = block_on(Engine::load(gpu, &checkpoint, options, &mut |_| {})).unwrap();
    engine.scheduler.growth.initial = engine.scheduler.growth.limit;
    block_on(engine.release_memory()).unwrap();
    for key in engine.runner.model.all_keys(!options.adapters.is_empty()) {
        engine.runner.model.record(key).unwrap();
    }
    let allocated = gpu.allocated_bytes();
    let planned = plan.total_bytes(engine.context()) - plan.reserve_bytes;
    // The constant parts of the layers' small tables are all that the plan leaves to its reserve.
    assert!((planned..planned + planned / 200).contains(&allocated), "{}: {allocated}, not {planned}", fixture.name);
    let inspected = block_on(inspect(&checkpoint, options)).unwrap();
    assert_eq!(inspected.scratch_bytes, plan.scratch_bytes(engine.context()), "{}", fixture.name);
}

#[test]
fn the_plan_is_what_the_device_allocates() {
    let gpu = block_on(Gpu::open(&GpuOptions::default())).unwrap();
    // The cache holds one context, which is what the plan's total counts.
    let options = EngineOptions { cache_tokens: Some(256), ..exact() };
    for fixture in Fixture::one_of_each_family() {
        assert_planned(&gpu, &fixture, &options);
        assert_planned(
            &gpu,
            &fixture,
            &EngineOptions { quant: Quant::Q4, precision: Precision::Fast, ..options.clone() },
        );
    }
    for fixture in WITH_DRAFTS.map(Fixture::named) {
        assert_planned(&gpu, &fixture, &EngineOptions { draft: Some(own_draft(&fixture)), ..options.clone() });
    }
    let fixture = Fixture::named("llama");
    assert_planned(&gpu, &fixture, &EngineOptions { draft: Some(model_draft("zaya-native")), ..options.clone() });
    let adapter = RandomAdapter::new(&fixture, 0, 1.0);
    assert_planned(&gpu, &fixture, &EngineOptions { adapters: vec![adapter.files.clone()], ..options });
}

#[test]
fn steps_run_no_plan_that_was_not_counted() {
    let fixture = Fixture::named("llama");
    for draft in [Draft::Ngram, model_draft("llama")] {
        let mut engine = fixture.load(&EngineOptions { draft: Some(draft), max_sequences: 5, ..exact() });
        pin(&mut engine, 3);
        replies(&mut engine, &fixture.ids);
        let counted = engine.runner.model.all_keys(false);
        for key in engine.runner.model.compiled_keys() {
            assert!(counted.contains(&key), "{key:?}");
        }
    }
}

/// Places a config, without any weights, on a device with WebGPU's default limits.
fn place_on_portable(config: String, options: &EngineOptions) -> Result<StageConfig> {
    let spec = block_on(ModelSpec::with_options(&Checkpoint::of_shape("a config", config.leak()), options))?;
    let device =
        DeviceMemory { name: "a GPU".into(), free_bytes: None, host_bytes: 0, caps: PORTABLE, physical_gpu: None };
    Ok(configure_stages(&[spec], &[device], options)?.remove(0))
}

fn changed_fixture(name: &str, changes: &serde_json::Value) -> String {
    changed_config(Path::new("tests/fixtures").join(name).join("config.json"), changes)
}

#[test]
fn the_binding_limit_lowers_the_number_of_sequences() {
    let options = EngineOptions { max_sequences: 256, ..exact() };
    let huge_vocabulary = changed_fixture("llama", &json!({"vocab_size": 262_272}));
    assert_eq!(place_on_portable(huge_vocabulary, &options).unwrap().cache.sequences, 16);

    // A ring of 131,072 positions takes a quarter of a binding.
    let changes = json!({
        "use_sliding_window": true, "sliding_window": 131_000, "max_window_layers": 0, "max_position_embeddings": 131_072,
    });
    let options = EngineOptions { context: Some(131_072), ..options };
    let spec = Fixture::named("qwen2").spec();
    let values = spec.builder.state.bytes_per_token(crate::KvFormat::F32) / (2 * spec.model.layers.len() as u64);
    let found = place_on_portable(changed_fixture("qwen2", &changes), &options).unwrap().cache.sequences;
    assert_eq!(found as u64, PORTABLE.binding_bytes / (131_072 * values));
}

#[test]
fn what_cannot_be_bound_is_refused_before_loading() {
    let wide_mlp = changed_fixture("llama", &json!({"intermediate_size": 1 << 17}));
    let refusal = place_on_portable(wide_mlp, &exact()).unwrap_err();
    assert!(refusal.to_string().contains("this device binds at most"), "{refusal}");

    let long_context = changed_fixture("llama", &json!({"max_position_embeddings": 1 << 20}));
    let refusal = place_on_portable(long_context, &EngineOptions { context: Some(1 << 20), ..exact() });
    let Err(Error::DoesNotFit(refusal)) = refusal else { panic!("{refusal:?}") };
    // A layer's keys take 256 bytes for each token.
    assert_eq!(refusal.alternatives.context, Some(PORTABLE.binding_bytes as usize / 256));
}

#[test]
fn the_longest_context_is_the_last_that_fits() {
    let inspection = block_on(inspect(&Fixture::named("zaya-native").checkpoint(), &EngineOptions::default())).unwrap();
    for plan in &inspection.plans {
        assert_eq!(plan.scratch_bytes(inspection.max_context), inspection.scratch_bytes, "{}", plan.quant);
        let budget = plan.total_bytes(1024);
        assert_eq!([budget, budget - 1].map(|budget| plan.longest_context(budget)), [1024, 992]);
        assert!(plan.fits(plan.total_bytes(256)) && !plan.fits(plan.total_bytes(256) - 1));
    }
}

#[test]
fn an_unasked_cache_takes_a_quarter_of_unified_memory() {
    let checkpoint = block_on(Checkpoint::random("models/qwen3-0.6b.json", None)).unwrap();
    let cache_bytes = |unified_memory| {
        let caps = crate::gpu::Caps { unified_memory, binding_bytes: 1 << 31, ..PORTABLE };
        let plan = block_on(MemoryPlan::for_model(&checkpoint, &EngineOptions::default(), caps)).unwrap();
        plan.default_context(10 << 30) as u64 * plan.cache_bytes_per_token()
    };
    assert!(cache_bytes(false) > 4 << 30);
    assert!(((2 << 30)..(10 << 30) / 4).contains(&cache_bytes(true)));
}

#[test]
#[cfg(feature = "server")]
fn a_servers_batch_follows_the_memory() {
    let options = EngineOptions { quant: Quant::Q4, max_sequences: 256, ..EngineOptions::default() };
    let caps = crate::gpu::Caps { binding_bytes: 1 << 31, ..PORTABLE };
    for (name, on_a_small_gpu) in [("llama-3.1-8b", 16..=128), ("nemotron-3-nano-4b", 4..=16)] {
        let checkpoint = block_on(Checkpoint::random(format!("models/{name}.json"), None)).unwrap();
        let plan = block_on(MemoryPlan::for_model(&checkpoint, &options, caps)).unwrap();
        let [small, large] = [8 << 30, 135 << 30].map(|budget| plan.affordable_sequences(budget));
        assert!(on_a_small_gpu.contains(&small) && large == 256, "{name}: {small} and {large}");
    }
}

#[test]
fn every_released_model_is_within_the_default_limits_of_webgpu() {
    let options = EngineOptions { quant: Quant::Q4, context: Some(4096), ..EngineOptions::default() };
    for file in released_configs() {
        let placed = place_on_portable(std::fs::read_to_string(&file).unwrap(), &options);
        assert_eq!(placed.unwrap_or_else(|error| panic!("{file:?}: {error}")).cache.context, 4096);
    }
}
