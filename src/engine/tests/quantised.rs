//! q8 and q4 against an exact run of the same weights in f32, which leaves only the kernels' own rounding.

use super::fixture::{Fixture, assert_same_logits, errors, exact, logits};
use crate::testing::paths;
use crate::weights::DEQUANTISING;
use crate::{EngineOptions, Precision, Quant};

// Limits on the median and the upper quartile of the positions' errors. Rounding can flip a top-k cut at a few
// positions, so fast precision cannot bound the worst one.

/// The reference models, made to round to f16, are off by at most 0.003 and 0.005. The dense fixtures give up
/// to 0.0011 and 0.0013.
const F16_LIMITS: [f64; 2] = [0.003, 0.005];
/// int8 rounds a block by about 0.6% of its size, some twenty times what f16 does. The dense fixtures give up to 0.021
/// and 0.025, while a mistake in the weights' decoding gives 0.2 or more.
const INT8_LIMITS: [f64; 2] = [0.05, 0.08];

/// How many positions are run, and in steps of how many rows.
const RUNS: [(usize, usize); 2] = [(40, 40), (12, 1)];

fn check(quant: Quant) {
    for fixture in Fixture::all() {
        let load = |precision| fixture.load(&EngineOptions { quant, precision, ..exact() });
        DEQUANTISING.set(true);
        let mut dequantised = load(Precision::Exact);
        DEQUANTISING.set(false);
        let expected = logits(&mut dequantised, &fixture.ids[..RUNS[0].0], usize::MAX);

        for precision in [Precision::Exact, Precision::Fast] {
            let mut engine = load(precision);
            for ((path, caps), (length, chunk)) in paths().into_iter().flat_map(|path| RUNS.map(|run| (path, run))) {
                let case = format!("{}, {path}, {precision:?}, chunks of {chunk}", fixture.name);
                engine.runner.plans.assume(caps, precision);
                let found = logits(&mut engine, &fixture.ids[..length], chunk);
                if precision == Precision::Exact {
                    assert_same_logits(&found, &expected[..length], &case);
                    continue;
                }
                let mut errors = errors(&found, &expected[..length]);
                errors.sort_by(f64::total_cmp);
                let quantiles = [length.div_ceil(2), (3 * length).div_ceil(4)].map(|count| errors[count - 1]);
                let limits = if caps.packed_dot { INT8_LIMITS } else { F16_LIMITS };
                assert!(quantiles[0] <= limits[0] && quantiles[1] <= limits[1], "{case}: {quantiles:?}");
            }
        }
    }
}

#[test]
fn q8_on_every_path() {
    check(Quant::Q8);
}

#[test]
fn q4_on_every_path() {
    check(Quant::Q4);
}
