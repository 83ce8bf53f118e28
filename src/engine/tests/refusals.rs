//! What the engine refuses, and what it says.

use pollster::block_on;

use super::fixture::*;
use crate::testing::gpu;
use crate::weights::message;
use crate::{
    Alternatives, Engine, EngineOptions, Error, FormatSize, Gpu, GpuOptions, Prompt, Quant, Request, Sampling, inspect,
};

#[test]
fn a_bad_request_is_explained_and_leaves_the_engine_usable() {
    let fixture = Fixture::named("llama");
    let mut engine = fixture.load(&EngineOptions { context: Some(32), ..exact() });
    let embedded = |values| Request::logits(Prompt::Embeddings(values));
    let sampled = |change: fn(&mut Sampling)| {
        let mut request = generate(&[1], 1);
        change(&mut request.sampling);
        request
    };
    for (request, expected) in [
        (generate(&[], 1), "the prompt is empty"),
        (generate(&[1, 256], 1), "token id 256 is out of range"),
        (generate(&[u32::MAX], 1), "is out of range"),
        (generate(&[1; 33], 0), "has 33 tokens and the context holds 32"),
        (generate(&[1; 32], 1), "leaving none for a reply"),
        (embedded(Vec::new()), "the prompt is empty"),
        (embedded(vec![0.0; 65]), "embeddings of width 64"),
        (embedded(vec![f32::NAN; 64]), "not finite"),
        (sampled(|it| it.temperature = -1.0), "temperature is -1"),
        (sampled(|it| it.temperature = f32::NAN), "temperature is NaN"),
        (sampled(|it| it.top_p = 1.5), "top_p is 1.5"),
        (sampled(|it| it.min_p = -0.5), "min_p is -0.5"),
        (sampled(|it| it.repetition_penalty = 0.0), "repetition_penalty is 0"),
        (sampled(|it| it.presence_penalty = 101.0), "presence_penalty is 101"),
        (sampled(|it| it.frequency_penalty = f32::INFINITY), "frequency_penalty is inf"),
    ] {
        let said = message(engine.submit(request));
        assert!(said.contains(expected), "{said}");
        assert!(engine.is_idle());
    }
    fixture.assert_matches(&logits(&mut engine, &fixture.ids[..32], 32), "a prompt that fills the context");
}

#[test]
fn an_option_out_of_range_is_named() {
    let checkpoint = Fixture::named("llama").checkpoint();
    for (options, expected) in [
        (EngineOptions { context: Some(0), ..exact() }, "the context is 0"),
        (EngineOptions { context: Some(4097), ..exact() }, "from 1 to 4096 for this model"),
        (EngineOptions { max_sequences: 0, ..exact() }, "the number of sequences is 0"),
        (EngineOptions { max_sequences: 257, ..exact() }, "the number of sequences is 257"),
        (EngineOptions { chunk: 0, ..exact() }, "the chunk is 0"),
    ] {
        let said = message(block_on(Engine::load(gpu(), &checkpoint, &options, &mut |_| {})));
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn a_model_too_large_says_what_it_needs_and_which_quant_fits() {
    let (checkpoint, options) = (Fixture::named("llama").checkpoint(), exact());
    let inspection = block_on(inspect(&checkpoint, &options)).unwrap();
    let need = |quant| {
        let (_, weights) = inspection.weight_bytes.iter().find(|(listed, _)| *listed == quant).unwrap();
        weights + inspection.scratch_bytes + inspection.cache_bytes_per_token * options.context.unwrap() as u64
    };
    for (budget, fitting) in
        [(need(Quant::Q8), Some(Quant::Q8)), (need(Quant::Q8) - 1, Some(Quant::Q4)), (1 << 20, None)]
    {
        let gpu = block_on(Gpu::open(&GpuOptions { memory: Some(budget), ..GpuOptions::default() })).unwrap();
        let load = |quant| block_on(Engine::load(&gpu, &checkpoint, &EngineOptions { quant, ..exact() }, &mut |_| {}));
        let Err(Error::DoesNotFit(refusal)) = load(Quant::None) else { panic!("{budget} bytes were not refused") };
        let said = refusal.to_string();
        assert_eq!([refusal.needed, refusal.available], [need(Quant::None), budget]);
        assert!(said.contains(&format!("needs {:.1} MB", need(Quant::None).div_ceil(100_000) as f64 / 10.0)), "{said}");
        let Alternatives { format, smallest_format, .. } = refusal.alternatives;
        let size = |quant: Quant| FormatSize { quant: quant.to_string(), needed: need(quant) };
        assert_eq!(format, fitting.map(size));
        assert_eq!(smallest_format, fitting.is_none().then(|| size(Quant::Q4)));
        assert_eq!(gpu.allocated_bytes(), 0, "the refusal came after an allocation");
        assert_eq!(load(fitting.unwrap_or(Quant::Q4)).is_ok(), fitting.is_some(), "{said}");
    }
}
