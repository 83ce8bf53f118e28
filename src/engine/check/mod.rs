//! Runs small cases with known results on a GPU, since a driver may compile a kernel wrongly or not run it at all.
//!
//! A [`case`] is one weight format's matmuls, the sampler, or a [`miniature`] of one model family. Before a model
//! loads, [`fallback`] runs those that bear on it. [`check`] runs them all, and gives a [`CheckReport`].

mod case;
mod fallback;
mod miniature;
mod report;
#[cfg(test)]
mod tests;

use case::Case;
pub(super) use fallback::{working_caps, working_caps_for};
use miniature::{Miniature, Storage};
pub use report::{CheckReport, CheckResult};
use web_time::Instant;

use crate::kernels::{CHECKED_FORMATS, copy_bytes_per_second};
use crate::{Gpu, KvFormat, Precision};

/// Runs a small built-in case of every weight format and model family, and of the sampler, and compares the results
/// with known ones. It uses all the features of `gpu`, with no fallback. `progress` gets each result as it comes.
pub async fn check(gpu: &Gpu, progress: &mut dyn FnMut(&CheckResult)) -> CheckReport {
    let start = Instant::now();
    let formats = CHECKED_FORMATS.iter().map(|(_, format, _)| Case::Format(*format));
    // The matmuls of floats are among the formats' cases, so the families take the paths of quantised weights.
    let families = Miniature::all().into_iter().map(|miniature| Case::Family(miniature, Storage::Q8_WEIGHTS));
    // One of these families keeps keys and values, and the other latents.
    let caches = Miniature::all().into_iter().filter(|miniature| ["Llama", "DeepSeek-V3"].contains(&&*miniature.name));
    let caches = caches.map(|miniature| Case::Family(miniature, Storage { kv: KvFormat::Q8, ..Storage::Q8_WEIGHTS }));
    let mut checks = Vec::new();
    let cases: Vec<Case> = formats.chain([Case::Sampling]).chain(families).chain(caches).collect();
    Case::compile_formats(gpu, &cases, gpu.caps(), Precision::Fast).finish().await;
    for case in cases {
        let start = Instant::now();
        let problem = case.run(gpu, gpu.caps(), Precision::Fast).await.err().map(|fault| fault.to_string());
        let seconds = start.elapsed().as_secs_f64();
        progress(checks.push_mut(CheckResult { name: case.to_string(), passed: problem.is_none(), seconds, problem }));
    }
    let passed = checks.iter().all(|check| check.passed);
    let is_worth_timing = passed && !gpu.caps().software;
    CheckReport {
        adapter: gpu.summary().name.clone(),
        passed,
        checks,
        copy_bytes_per_second: if is_worth_timing { copy_bytes_per_second(gpu).await.ok() } else { None },
        multiply_adds_per_second: gpu.rates(),
        device: gpu.summary().clone(),
        version: env!("CARGO_PKG_VERSION"),
        system: format!("{} {}", std::env::consts::OS, std::env::consts::ARCH).trim().to_owned(),
        seconds: start.elapsed().as_secs_f64(),
    }
}
