//! q8 and q4 against an exact run of the same weights in f32, which leaves only the kernels' own rounding.

use super::fixture::{Fixture, assert_same_logits, errors, exact, logits};
use crate::gpu::Caps;
use crate::testing::paths;
use crate::{EngineOptions, KvFormat, Precision, Quant};

// Limits on the median and the upper quartile of the positions' errors. Rounding can flip a top-k cut at a few
// positions, so fast precision cannot bound the worst one.

/// The reference models, made to round to f16, are off by at most 0.003 and 0.005. The fixtures give up
/// to 0.0011 and 0.0013.
const F16_LIMITS: [f64; 2] = [0.003, 0.005];
/// Sums in f16 round 2.4 times as much, as the kernels' tests derive.
const F16_SUMS_LIMITS: [f64; 2] = [2.4 * F16_LIMITS[0], 2.4 * F16_LIMITS[1]];
/// int8 rounds a block by about 0.6% of its size, some twenty times what f16 does. The fixtures give up to 0.021
/// and 0.025, while a mistake in the weights' decoding gives 0.2 or more.
pub const INT8_LIMITS: [f64; 2] = [0.05, 0.08];

/// How many positions are run, and in steps of how many rows.
const PREFILL: (usize, usize) = (40, 40);
const DECODE: (usize, usize) = (12, 1);

fn check(fixture: &Fixture, quant: Quant, (path, caps): (&str, Caps)) {
    let load = |precision| fixture.load(&EngineOptions { quant, precision, ..exact() });
    let mut dequantised = fixture.load_dequantised(&EngineOptions { quant, ..exact() });
    let expected = logits(&mut dequantised, &fixture.ids[..PREFILL.0], usize::MAX);

    // f16 serves only steps of many rows. A path with neither f16 nor int8 has the same matmuls in both precisions, so
    // it takes the stricter test.
    let (runs, limits) = match caps {
        Caps { packed_dot: true, .. } => (&[PREFILL, DECODE][..], Some(INT8_LIMITS)),
        Caps { cooperative: Some(_), .. } => (&[PREFILL][..], Some(F16_LIMITS)),
        Caps { packed_f16: true, .. } => (&[PREFILL][..], Some(F16_SUMS_LIMITS)),
        _ => (&[PREFILL, DECODE][..], None),
    };
    let precision = if limits.is_some() { Precision::Fast } else { Precision::Exact };
    let mut engine = load(precision);
    engine.runner.model.assume(caps, precision);
    for &(length, chunk) in runs {
        let case = format!("{}, {quant}, {path}, chunks of {chunk}", fixture.name);
        let found = logits(&mut engine, &fixture.ids[..length], chunk);
        let Some(limits) = limits else {
            assert_same_logits(&found, &expected[..length], &case);
            continue;
        };
        let mut errors = errors(&found, &expected[..length]);
        // Coarser rounding can change which keys an indexer selects, which all later positions then show. So, as in
        // `check.py`, only the positions that see every key are scored.
        if limits != F16_LIMITS {
            errors.truncate(fixture.selected_keys().unwrap_or(length));
        }
        errors.sort_by(f64::total_cmp);
        let quantiles = [errors.len().div_ceil(2), (3 * errors.len()).div_ceil(4)].map(|count| errors[count - 1]);
        assert!(quantiles[0] <= limits[0] && quantiles[1] <= limits[1], "{case}: {quantiles:?}");
    }
}

/// Each family meets each path once, in one of the two tests, and its fixtures take turns. Neighbouring families
/// start with different quants, so each path meets both.
fn check_every_other_path(quant: Quant, parity: usize) {
    for (number, family) in Fixture::families().enumerate() {
        let turns = paths().into_iter().zip(family.iter().cycle());
        for (path, fixture) in turns.skip((number + parity) % 2).step_by(2) {
            check(fixture, quant, path);
        }
    }
}

#[test]
fn q8_in_every_family() {
    check_every_other_path(Quant::Q8, 0);
}

#[test]
fn q4_in_every_family() {
    check_every_other_path(Quant::Q4, 1);
}

/// Everything but the cache is exact, so all of the error is the cache's.
#[test]
fn a_kv_cache_in_8_bits_in_every_family() {
    for fixture in Fixture::one_of_each_family() {
        let ids = &fixture.ids[..PREFILL.0];
        let expected = logits(&mut fixture.load(&exact()), ids, usize::MAX);
        let mut engine = fixture.load(&EngineOptions { kv: Some(KvFormat::Q8), ..exact() });
        // A prefill is followed by a step of a small bucket.
        let mut errors = errors(&logits(&mut engine, ids, PREFILL.0 - 8), &expected);
        errors.sort_by(f64::total_cmp);
        let quantiles = [ids.len() / 2, 3 * ids.len() / 4].map(|count| errors[count - 1]);
        assert!(quantiles[0] <= INT8_LIMITS[0] && quantiles[1] <= INT8_LIMITS[1], "{}: {quantiles:?}", fixture.name);
        assert!(quantiles[0] > 1e-4, "{}: nothing was rounded", fixture.name);
    }
}
