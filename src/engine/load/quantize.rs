//! Saves a quantised copy of a checkpoint.

use std::path::Path;

use super::spec::ModelSpec;
use crate::weights::write_quantised;
use crate::{Checkpoint, Progress, Quant, Result};

/// Writes a checkpoint to the folder `out` that loads to the same weights as `checkpoint` does with `quant`.
pub async fn quantize(
    checkpoint: &Checkpoint,
    quant: Quant,
    out: &Path,
    shard_bytes: u64,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let mut spec = ModelSpec::new(checkpoint).await?;
    // The copy keeps the checkpoint's MTP head, if it has one.
    if spec.add_mtp().is_err() {
        spec = ModelSpec::new(checkpoint).await?;
    }
    let layout = spec.layout(quant)?;
    write_quantised(checkpoint, &spec.builder.weights, &layout, out, shard_bytes, progress).await
}
