//! The self-check before a model loads. It gives up the features that give wrong numbers, or refuses the device.

use super::case::Case;
use super::miniature::{Miniature, Storage};
use crate::engine::load::ModelSpec;
use crate::engine::runner::StageConfig;
use crate::gpu::Caps;
use crate::weights::Layout;
use crate::{Error, Gpu, GpuFeature, KvFormat, Precision, Quant, Result};

/// Each feature comes after those that it builds on.
const FEATURES: [(GpuFeature, &str); 4] = [
    (GpuFeature::Subgroups, "subgroups"),
    (GpuFeature::F16, "f16"),
    (GpuFeature::Int8, "int8 dot products"),
    (GpuFeature::Matrices, "cooperative matrices"),
];

/// Returns the device's capabilities, without those with which the kernels of this model fail.
pub async fn working_caps(gpu: &Gpu, spec: &ModelSpec, config: &StageConfig) -> Result<Caps> {
    let mut layouts = vec![spec.layout(config.quant)?];
    if let Some(files) = spec.draft.as_ref().and_then(|draft| draft.files.as_ref()) {
        layouts.push(files.layout(config.quant)?);
    }
    working_caps_for(gpu, spec.model.family, &layouts, config.precision, config.kv_format).await
}

/// Does the same for any model with these weights, whose other kernels are those of `family`.
pub async fn working_caps_for(
    gpu: &Gpu,
    family: &str,
    layouts: &[Layout],
    precision: Precision,
    kv: KvFormat,
) -> Result<Caps> {
    gpu.check()?;
    // Tests load hundreds of models. Those of the self-check ask for it by giving their device a defect.
    #[cfg(test)]
    if gpu.defect().is_none() {
        return Ok(gpu.caps());
    }
    let cases = &cases_for(family, layouts, kv, gpu.caps());
    if first_failure(gpu, cases, gpu.caps(), precision).await?.is_none() {
        return Ok(gpu.caps());
    }
    // Nothing could take the place of the plain kernels.
    if let Some(failure) = first_failure(gpu, cases, gpu.caps().plain(), precision).await? {
        return Err(Error::Device(format!(
            "{} cannot be used, since it failed a self-check of {failure}; update its driver, or choose another GPU",
            gpu.summary().name
        )));
    }
    // The features come back one at a time.
    let mut kept = gpu.caps();
    for (index, (feature, name)) in FEATURES.into_iter().enumerate() {
        let trial = FEATURES[index + 1..].iter().fold(kept, |caps, (later, _)| caps.without(*later));
        if trial != trial.without(feature)
            && let Some(failure) = first_failure(gpu, cases, trial, precision).await?
        {
            log::warn!("not using {name}, which failed a self-check of {failure}");
            kept = kept.without(feature);
        }
    }
    Ok(kept)
}

fn cases_for(family: &str, layouts: &[Layout], kv: KvFormat, caps: Caps) -> Vec<Case> {
    let mut formats = Vec::new();
    for format in layouts.iter().flat_map(Layout::formats) {
        if !formats.contains(format) {
            formats.push(*format);
        }
    }
    // A browser stores no verdicts, and its software adapter would take longer over the others than over the load.
    if cfg!(target_arch = "wasm32") && caps.software {
        return formats.into_iter().map(Case::Format).collect();
    }
    let quant = if formats.iter().any(|format| format.has_integer_codes()) { Quant::Q8 } else { Quant::None };
    let miniature = Miniature::all().into_iter().find(|miniature| miniature.name == family);
    let family = miniature.map(|miniature| Case::Family(miniature, Storage { quant, kv }));
    [Case::Alive, Case::Sampling].into_iter().chain(formats.into_iter().map(Case::Format)).chain(family).collect()
}

/// Runs the cases that the device has not passed before, and describes the first that fails. A lost device and a lack
/// of memory are errors, since no kernel is to blame for them.
async fn first_failure(gpu: &Gpu, cases: &[Case], caps: Caps, precision: Precision) -> Result<Option<String>> {
    let pending: Vec<&Case> = cases.iter().filter(|case| !case.has_passed(gpu, caps, precision)).collect();
    Case::compile_formats(gpu, pending.iter().copied(), caps, precision).finish().await;
    for case in pending {
        match case.run(gpu, caps, precision).await {
            Ok(()) => {}
            Err(Error::Device(fault)) => return gpu.check().map(|()| Some(format!("{case}: {fault}"))),
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}
