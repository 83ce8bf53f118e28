//! The known results against exact precision, and the self-check against devices with defects.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pollster::block_on;

use super::case::Case;
use super::miniature::{Miniature, PARTS, Storage, TOLERANCE};
use crate::gpu::{Caps, Defect, Variant};
use crate::kernels::CHECKED_FORMATS;
use crate::models::FAMILIES;
use crate::testing::{entries, gpu};
use crate::{Checkpoint, Engine, EngineOptions, Gpu, GpuFeature, Precision, Precompile, Quant, Result};

/// The fixtures tie exact precision to transformers.
#[test]
fn the_known_logits_are_those_of_exact_precision() {
    let mut wrong = String::new();
    for miniature in Miniature::all() {
        let mut engine = block_on(miniature.load(gpu(), gpu().caps(), Precision::Exact, Storage::EXACT)).unwrap();
        let found = PARTS.iter().flat_map(|part| block_on(part.run(&mut engine)).unwrap());
        let found: Vec<i32> = found.map(|logit| (1000.0 * logit).round() as i32).collect();
        let is_near = found.iter().zip(&miniature.logits).all(|(found, known)| found.abs_diff(*known) <= 2);
        if found.len() != miniature.logits.len() || !is_near {
            wrong += &format!("\n{:?}: {},", miniature.name, serde_json::json!(found));
        }
    }
    assert!(wrong.is_empty(), "logits.json lacks these lines:{wrong}");
}

/// A GPU rounds otherwise than this device does, and must not be refused for that. The long prompt is tried with
/// the family that chooses among positions, whose errors are the largest.
#[test]
fn int8_leaves_half_of_the_tolerance_unused() {
    let caps = gpu().caps().without(GpuFeature::Matrices);
    let mut errors = Vec::new();
    for miniature in Miniature::all() {
        let parts = if miniature.name == "GLM-5" { PARTS.len() } else { 2 };
        let mut engine = block_on(miniature.load(gpu(), caps, Precision::Fast, Storage::Q8_WEIGHTS)).unwrap();
        let of_part = |part: usize| miniature.error(part, &block_on(PARTS[part].run(&mut engine)).unwrap());
        errors.push((miniature.name.clone(), (0..parts).map(of_part).collect::<Vec<_>>()));
    }
    println!("{errors:.3?}");
    assert!(errors.iter().flat_map(|(_, errors)| errors).all(|error| *error < TOLERANCE / 2.0));
}

#[test]
fn every_family_has_a_miniature_under_its_name() {
    let miniatures = Miniature::all();
    for family in FAMILIES {
        let miniature = miniatures.iter().find(|it| it.config["model_type"] == family.model_type);
        let checkpoint = miniature.expect(family.model_type).checkpoint().unwrap();
        let name = block_on(crate::engine::load::ModelSpec::new(&checkpoint)).unwrap().model.family;
        assert!(miniatures.iter().any(|it| it.name == name), "no miniature is named {name}");
    }
}

/// The command line's tests run the whole check.
#[test]
fn every_format_passes_and_every_decoder_is_reached() {
    let gpu = gpu().with_caps(gpu().caps());
    let run = |(name, format, _): &(&str, _, _)| {
        let outcome = block_on(Case::Format(*format).run(&gpu, gpu.caps().plain(), Precision::Exact));
        outcome.err().map(|fault| format!("{name}: {fault}"))
    };
    assert_eq!(CHECKED_FORMATS.iter().filter_map(run).collect::<Vec<_>>(), [""; 0]);
    let kinds: Vec<String> = gpu.compiled_variants().iter().map(Variant::kind).collect();
    for decoder in entries("shaders/formats") {
        let name = format!("formats_{}", decoder.file_stem().unwrap().display());
        assert!(kinds.iter().any(|kind| kind.split('-').any(|part| part == name)), "{name} is not checked");
    }
}

fn skipping(gpu: &Gpu, is_skipped: impl Fn(&Variant) -> bool + Send + Sync + 'static) {
    gpu.set_defect(Some(Defect::SkipsKernels(Arc::new(is_skipped))));
}

#[test]
fn a_miniature_fails_without_any_one_of_its_kernels() {
    for miniature in
        Miniature::all().into_iter().filter(|it| ["Nemotron-H", "Qwen3.5", "ZAYA"].contains(&it.name.as_str()))
    {
        let gpu = gpu().with_caps(gpu().caps());
        let case = Case::Family(miniature, Storage::Q8_WEIGHTS);
        let run = || block_on(case.run(&gpu, gpu.caps(), Precision::Fast));
        let files = Arc::new(Mutex::new(BTreeSet::new()));
        let seen = files.clone();
        skipping(&gpu, move |variant| {
            seen.lock().unwrap().insert(variant.file);
            false
        });
        run().unwrap();
        let mut files = files.lock().unwrap().clone();
        // This copies what the prefix cache keeps.
        files.remove("util/copy_blocks");
        files.retain(|&file| {
            skipping(&gpu, move |variant| variant.file == file);
            run().is_ok()
        });
        assert!(files.is_empty(), "{case} passes without any one of {files:?}");
    }
}

/// Loads a fixture in q4, and returns the capabilities that it runs with.
fn load(gpu: &Gpu) -> Result<Caps> {
    let checkpoint = block_on(Checkpoint::open("tests/fixtures/llama"))?;
    let options = EngineOptions { quant: Quant::Q4, precompile: Precompile::Nothing, ..EngineOptions::default() };
    Ok(block_on(Engine::load(gpu, &checkpoint, &options, &mut |_| {}))?.runner.model.caps())
}

#[test]
fn a_feature_that_fails_is_given_up_and_a_device_whose_plain_kernels_fail_is_refused() {
    let offered = Caps { packed_dot: true, ..gpu().caps().without(GpuFeature::F16) };
    let gpu = gpu().with_caps(offered);
    skipping(&gpu, |_| false);
    assert_eq!(load(&gpu).unwrap(), offered);
    skipping(&gpu, |variant| variant.kind().contains("int8"));
    assert_eq!(load(&gpu).unwrap(), offered.without(GpuFeature::Int8));

    for (broken, blamed) in
        [("", "a plain matmul"), ("sampling", "sampling"), ("q4", "q4 weights"), ("attention", "Llama")]
    {
        skipping(&gpu, move |variant| variant.kind().contains(broken));
        let refusal = load(&gpu).unwrap_err().to_string();
        assert!(refusal.contains(&format!("cannot be used, since it failed a self-check of {blamed}")), "{refusal}");
    }
}

#[test]
fn a_check_that_has_passed_is_not_run_again() {
    let gpu = gpu().with_caps(gpu().caps().plain());
    let dispatches = Arc::new(AtomicUsize::new(0));
    let count = dispatches.clone();
    skipping(&gpu, move |variant| {
        count.fetch_add(usize::from(variant.file.starts_with("sampling")), Ordering::Relaxed);
        false
    });
    let [first, second] = [(); 2].map(|()| {
        load(&gpu).unwrap();
        dispatches.swap(0, Ordering::Relaxed)
    });
    assert!(first > 0 && second == 0);
}
