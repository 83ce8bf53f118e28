//! Calibration, from a prompt to a saved checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use pollster::block_on;
use safetensors::SafeTensors;

use super::fixture::Fixture;
use crate::testing::gpu;
use crate::weights::message;
use crate::{Calibration, Quant, calibrate, quantize, quantize_calibrated};

/// Between them these have experts of both layouts, latent attention, Mamba-2, gates and values with their own input.
const FIXTURES: [&str; 4] = ["deepseek-v3", "nemotron-h-moe", "ricursive-ripple", "zaya-native"];

fn calibrated(fixture: &Fixture) -> Calibration {
    let (prompts, mut tokens) = ([fixture.ids[..40].to_vec()], 0);
    let calibration = block_on(calibrate(gpu(), &fixture.checkpoint(), &prompts, &mut |_| (), &mut || tokens += 1));
    assert_eq!(tokens, 40);
    calibration.unwrap()
}

/// Returns the codes of each module.
fn codes(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let file = std::fs::read(folder.join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    tensors.iter().filter_map(|(name, it)| Some((name.strip_suffix(".codes")?.into(), it.data().into()))).collect()
}

#[test]
fn calibration_reaches_every_matrix_that_a_matmul_reads() {
    for fixture in FIXTURES.map(Fixture::named) {
        let (checkpoint, folder) = (fixture.checkpoint(), tempfile::tempdir().unwrap());
        let [plain, weighed] = ["plain", "weighed"].map(|name| folder.path().join(name));
        block_on(quantize(&checkpoint, Quant::Q4, &plain, u64::MAX, &mut |_| ())).unwrap();
        block_on(quantize_calibrated(&checkpoint, &calibrated(&fixture), &weighed, u64::MAX, &mut |_| ())).unwrap();

        let (plain, weighed) = (codes(&plain), codes(&weighed));
        assert!(plain.keys().eq(weighed.keys()));
        let unchanged = |name: &&String| plain[*name] == weighed[*name];
        let (experts, dense): (Vec<_>, Vec<_>) = plain.keys().partition(|name| name.contains(".experts."));
        let is_unread = |name: &str| ["embed", "kv_b_proj"].iter().any(|part| name.contains(part));
        let missed: Vec<_> = dense.into_iter().filter(unchanged).filter(|name| !is_unread(name)).collect();
        assert!(missed.is_empty(), "{}: {missed:?}", fixture.name);
        // A short prompt does not meet every expert.
        assert!(2 * experts.iter().copied().filter(unchanged).count() <= experts.len(), "{}", fixture.name);
    }
}

#[test]
fn a_calibration_serves_only_its_own_model() {
    let (calibration, folder) = (calibrated(&Fixture::named(FIXTURES[0])), tempfile::tempdir().unwrap());
    let other = Fixture::named("llama").checkpoint();
    let outcome = block_on(quantize_calibrated(&other, &calibration, folder.path(), u64::MAX, &mut |_| ()));
    assert!(message(outcome).contains("of another model"));
}
