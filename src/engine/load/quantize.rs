//! Saves a quantised copy of a checkpoint.

use std::path::Path;

use super::spec::ModelSpec;
use crate::weights::{self, write_quantised};
use crate::{Calibration, Checkpoint, Progress, Quant, Result, models};

/// Writes a checkpoint to the folder `out` that loads to the same weights as `checkpoint` does with `quant`.
pub async fn quantize(
    checkpoint: &Checkpoint,
    quant: Quant,
    out: &Path,
    shard_bytes: u64,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let spec = whole_model(checkpoint).await?;
    let (manifest, layout) = (&spec.builder.weights, &spec.layout(quant)?);
    write_quantised(checkpoint, manifest, layout, &Calibration::default(), out, shard_bytes, progress).await
}

/// Does what [`quantize`] does for q4, but weighs each column's errors by its measured inputs. The copy has the same
/// size and speed, and is closer to the original.
pub async fn quantize_calibrated(
    checkpoint: &Checkpoint,
    calibration: &Calibration,
    out: &Path,
    shard_bytes: u64,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let spec = whole_model(checkpoint).await?;
    let (manifest, layout) = (&spec.builder.weights, &spec.layout(Quant::Q4)?);
    layout.require_rounding()?;
    calibration.check(manifest)?;
    write_quantised(checkpoint, manifest, layout, calibration, out, shard_bytes, progress).await
}

/// Reads the importance matrix that llama.cpp has made for the model of `checkpoint`, as a GGUF or a `.dat` file.
pub async fn read_imatrix(file: &Path, checkpoint: &Checkpoint) -> Result<Calibration> {
    let spec = ModelSpec::new(checkpoint).await?;
    weights::read_imatrix(file, &spec.builder.weights, |name| models::name_of_gguf_tensor(&spec.config, name)).await
}

/// Declares the model with its MTP head, if the checkpoint has one.
async fn whole_model(checkpoint: &Checkpoint) -> Result<ModelSpec> {
    let mut spec = ModelSpec::new(checkpoint).await?;
    if spec.add_mtp().is_ok() { Ok(spec) } else { ModelSpec::new(checkpoint).await }
}
