//! Experts for which the budget has no room.

use pollster::block_on;

use super::fixture::*;
use crate::weights::{Partition, message};
use crate::{Engine, Gpu, GpuOptions, Quant, Result, inspect};

/// Returns the bytes that a fixture needs without its experts, and the bytes of the experts.
fn needs(fixture: &Fixture) -> [u64; 2] {
    let (spec, found) = (fixture.spec(), block_on(inspect(&fixture.checkpoint(), &exact())).unwrap());
    let [experts, _] = spec.layout(Quant::None).unwrap().expert_bytes(&spec.builder.weights, &Partition::ALL);
    [found.weight_bytes[0].1 + found.scratch_bytes + 256 * found.cache_bytes_per_token - experts, experts]
}

/// Returns the engine, and the memory that its device has in use.
fn load_within(fixture: &Fixture, budget: u64) -> Result<(Engine, u64)> {
    let gpu = block_on(Gpu::open(&GpuOptions { memory: Some(budget), ..GpuOptions::default() }))?;
    let options = crate::EngineOptions { cache_tokens: Some(256), ..exact() };
    Ok((block_on(Engine::load(&gpu, &fixture.checkpoint(), &options, &mut |_| {}))?, gpu.allocated_bytes()))
}

#[test]
fn with_room_for_a_quarter_of_its_experts_a_fixture_matches_its_reference() {
    let fixture = Fixture::named("nemotron-h-moe");
    let [rest, experts] = needs(&fixture);
    let (_, whole) = load_within(&fixture, rest + experts).unwrap();
    let (mut engine, partial) = load_within(&fixture, rest + experts / 4).unwrap();
    let moved = (whole - partial) as f64 / experts as f64;
    assert!((0.75..0.8).contains(&moved), "{moved} of the experts are in host memory");
    fixture.assert_matches(&logits(&mut engine, &fixture.ids[..41], 40), "partly in host memory");
}

#[test]
fn a_budget_too_small_for_all_else_is_refused_with_the_size_needed() {
    let fixture = Fixture::named("sarvam-moe");
    let [rest, _] = needs(&fixture);
    load_within(&fixture, rest).unwrap();
    let said = message(load_within(&fixture, rest - 1));
    assert!(said.contains(&format!("needs {:.1} MB even with", rest.div_ceil(100_000) as f64 / 10.0)), "{said}");
}

#[test]
fn a_table_of_per_layer_embeddings_may_stay_in_host_memory_too() {
    let fixture = Fixture::named("gemma4-e");
    let [rest, table] = needs(&fixture);
    assert_eq!(table, 256 * 7 * 32 * 2);
    let (_, whole) = load_within(&fixture, rest + table).unwrap();
    let (mut engine, partial) = load_within(&fixture, rest + table - 1).unwrap();
    assert_eq!(whole - partial, table);
    fixture.assert_matches(&logits(&mut engine, &fixture.ids[..1], 1), "with the table in host memory");
}
