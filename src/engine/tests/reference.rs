//! The fixtures' logits against the reference's.

use pollster::block_on;

use super::fixture::{Fixture, exact, logits};
use crate::Quant;
use crate::engine::survey::Survey;
use crate::gpu::Caps;
use crate::testing::gpu;
use crate::weights::Weights;

#[test]
fn whole_in_chunks_and_token_by_token() {
    for fixture in Fixture::all() {
        let mut engine = fixture.load(&exact());
        for chunk in [fixture.ids.len(), 7, 1] {
            fixture.assert_matches(&logits(&mut engine, &fixture.ids, chunk), &format!("chunks of {chunk}"));
        }
    }
}

/// A fixture's activations are larger than its matrices, so only the weights get the lower limit.
#[test]
fn with_matrices_split_into_shards() {
    for fixture in Fixture::all() {
        let mut engine = fixture.load(&exact());
        logits(&mut engine, &fixture.ids[..1], 1);
        let unsplit_dispatches = engine.runner.last_cost.dispatches;

        let checkpoint = fixture.checkpoint();
        let survey = block_on(Survey::new(&checkpoint)).unwrap();
        let (manifest, layout) = (&survey.blueprint.weights, survey.layout(Quant::None).unwrap());
        // At two bytes a weight, this holds three quarters of the embedding table.
        let binding_bytes = (engine.vocab_size() * engine.hidden_size() * 3 / 2) as u64;
        let narrow = gpu().with_caps(Caps { binding_bytes, ..gpu().caps() });
        let weights = block_on(Weights::load(&narrow, &checkpoint, manifest, &layout, &mut |_| {})).unwrap();
        engine.runner.plans.replace_weights(weights);

        // A step of many rows, and then a step of one.
        fixture.assert_matches(&logits(&mut engine, &fixture.ids, fixture.ids.len() - 1), "in shards");
        assert!(engine.runner.last_cost.dispatches > unsplit_dispatches, "{}: nothing was split", fixture.name);
    }
}
