//! Compiling while the weights load, and falling back from kernels that do not compile.

use pollster::block_on;

use super::fixture::*;
use crate::engine::runner::{ForwardMode, PlanKey};
use crate::gpu::Caps;
use crate::kernels::Bucket;
use crate::testing::gpu;
use crate::{Engine, EngineOptions, Gpu, Precision, Precompile, Quant};

fn load_on(gpu: &Gpu, fixture: &Fixture, options: &EngineOptions) -> crate::Result<Engine> {
    block_on(Engine::load(gpu, &fixture.checkpoint(), options, &mut |_| {}))
}

fn layer_buckets(engine: &Engine) -> Vec<u32> {
    let capacity = |key| if let PlanKey::Layers(bucket, _) = key { Some(bucket.capacity()) } else { None };
    let mut capacities: Vec<u32> = engine.runner.model.compiled_keys().filter_map(capacity).collect();
    capacities.sort_unstable();
    capacities.dedup();
    capacities
}

#[test]
fn after_compiling_all_no_request_compiles_anything() {
    // This handle has pipelines of its own, to which no other test adds.
    let (gpu, fixture) = (gpu().with_caps(gpu().caps()), Fixture::named("llama"));
    let options = EngineOptions { precompile: Precompile::All, max_sequences: 2, chunk: 20, ..exact() };
    let mut engine = load_on(&gpu, &fixture, &options).unwrap();
    assert_eq!(layer_buckets(&engine), [1, 2, 4, 8, 16, 32]);
    // The warm-up leaves nothing behind.
    assert!(engine.is_idle() && engine.occupancy().pages_in_use == 0);
    assert_eq!(complete(&mut engine, generate(&[0; 40], 1)).cached_tokens, 0);

    let compiled = gpu.compiled_variants().len();
    for length in [1, 2, 3, 7, 13, 20, 45] {
        engine.submit(generate(&fixture.ids[..length], 3)).unwrap();
        engine.submit(generate(&fixture.ids[1..=length], 5)).unwrap();
        remaining_events(&mut engine);
    }
    assert_eq!(gpu.compiled_variants().len(), compiled);
    fixture.assert_matches(&logits(&mut engine, &fixture.ids, 1), "after the warm-up");
}

#[test]
fn one_prompt_gets_the_plans_of_its_chunks_and_of_decoding() {
    let fixture = Fixture::named("llama");
    let options = EngineOptions { precompile: Precompile::OnePrompt(35), max_sequences: 1, chunk: 32, ..exact() };
    let mut engine = fixture.load(&options);
    assert_eq!(layer_buckets(&engine), [1, 4, 32]);
    let plans = engine.runner.model.compiled_count();
    complete(&mut engine, generate(&fixture.ids[..35], 3));
    assert_eq!(engine.runner.model.compiled_count(), plans);
}

#[test]
fn the_variants_that_compile_during_the_upload_are_those_that_the_plans_use() {
    for fixture in Fixture::one_of_each_family() {
        let options = EngineOptions { quant: Quant::Q4, precision: Precision::Fast, ..exact() };
        let model = &mut fixture.load(&options).runner.model;
        let (spec, caps) = (fixture.spec(), gpu().caps());
        let config = crate::engine::runner::StageConfig { precompile: Precompile::All, ..model.config().clone() };
        let layout = spec.layout(options.quant).unwrap();
        let foreseen = crate::engine::load::precompiled_variants(&spec, &layout, &config, caps).unwrap();
        for bucket in [1, 16, 100].map(Bucket::of) {
            for variant in model.record(PlanKey::Layers(bucket, ForwardMode::Base)).unwrap().variants() {
                assert!(foreseen.contains(variant), "{}: {variant:?}", fixture.name);
            }
        }
    }
}

#[test]
fn a_rejected_kernel_costs_only_the_feature_that_it_needs() {
    let fixture = Fixture::named("llama");
    let caps = Caps { subgroups: true, packed_dot: true, ..gpu().caps().plain() };
    let key = PlanKey::Layers(Bucket::of(1), ForwardMode::Base);
    let options = EngineOptions { quant: Quant::Q8, precision: Precision::Fast, ..exact() };
    let rejecting = |part: &str| {
        let gpu = gpu().with_caps(caps);
        let model = &mut load_on(&gpu, &fixture, &options).unwrap().runner.model;
        model.record(key).unwrap().variants().filter(|it| it.kind().contains(part)).for_each(|it| gpu.reject(it));
        load_on(&gpu, &fixture, &EngineOptions { precompile: Precompile::OnePrompt(1), ..options.clone() })
    };
    let mut engine = rejecting("int8").unwrap();
    assert_eq!(engine.runner.model.caps(), Caps { packed_dot: false, ..caps });
    assert_eq!(complete(&mut engine, generate(&fixture.ids[..1], 3)).tokens.len(), 3);

    let error = rejecting("embedding").err().unwrap().to_string();
    assert!(error.contains("the util/embedding kernel does not compile"), "{error}");
}
