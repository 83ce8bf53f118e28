//! Tells checkpoints apart without reading them whole.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use crate::error::Result;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::{Tensor, TensorIndex};
use crate::weights::lora::{CONFIG_FILE, WEIGHTS_FILE};

const SAMPLED_TENSORS: usize = 2048;
const SAMPLED_BYTES: u64 = 32 << 20;

/// Hashes the configs of a model and its adapters, their tensors' names and shapes, and a sample of their values.
/// Fingerprints can be compared only within one build.
pub async fn fingerprint(model: &Checkpoint, adapters: &[Checkpoint]) -> Result<u64> {
    let hasher = &mut DefaultHasher::new();
    if let Some(header) = model.gguf_header().await? {
        header.metadata.bytes().hash(hasher);
    } else {
        let mut config = Value::from(model.config().await?);
        config.sort_all_objects();
        (config.to_string(), model.layer_limit()).hash(hasher);
    }
    hash_tensors(model, model.tensors().await?, hasher).await?;
    for adapter in adapters {
        adapter.file(CONFIG_FILE).await?.hash(hasher);
        hash_tensors(adapter, adapter.tensors_in(WEIGHTS_FILE).await?, hasher).await?;
    }
    Ok(hasher.finish())
}

async fn hash_tensors(checkpoint: &Checkpoint, index: Option<TensorIndex>, hasher: &mut DefaultHasher) -> Result<()> {
    let mut tensors: Vec<&Tensor> = index.iter().flat_map(TensorIndex::tensors).collect();
    tensors.sort_by_key(|tensor| &tensor.name);
    tensors.iter().for_each(|tensor| (&tensor.name, &tensor.shape, tensor.dtype.to_string()).hash(hasher));
    let sampled = tensors.iter().step_by(tensors.len().div_ceil(SAMPLED_TENSORS).max(1));
    let each = SAMPLED_BYTES / sampled.len().max(1) as u64;
    for tensor in sampled {
        checkpoint.read(tensor, 0..tensor.byte_count().min(each)).await?[..].hash(hasher);
    }
    Ok(())
}
