//! Decides, as transformers does, what `tie_word_embeddings` means for the tensors that a checkpoint really has.
//!
//! If only one of the embedding and the LM head is stored, it serves as both. If both are stored and differ, as after
//! a LoRA on the head was merged, the model is not tied.

use crate::config::{Config, TEXT_SECTION};
use crate::error::Result;
use crate::weights::container::index::{Tensor, TensorIndex};
use crate::weights::schemes::float::Float;
use crate::weights::{Checkpoint, Manifest};

const HEAD: &str = "lm_head";
const TIE_KEY: &str = "tie_word_embeddings";
const CHUNK_BYTES: u64 = 1 << 20;

/// Changes `config` or `index` so that they agree on the tie. `manifest` must have been declared from `config`.
pub async fn resolve_tied_head(
    checkpoint: &Checkpoint,
    manifest: &Manifest,
    config: &mut Config,
    index: &mut TensorIndex,
) -> Result<()> {
    let mut modules = manifest.matrices.iter().map(|spec| &spec.modules[0]);
    let tied = modules.find(|module| module.lora_name.as_deref() == Some(HEAD) && module.name != HEAD);
    let Some(embedding_name) = tied.map(|module| &module.name) else { return Ok(()) };

    let (head, embedding) = (weight_tensors(manifest, index, HEAD), weight_tensors(manifest, index, embedding_name));
    if head.is_empty() {
        return Ok(());
    }
    if embedding.is_empty() {
        for (suffix, tensor) in head {
            index.rename(&tensor.name, format!("{embedding_name}.{suffix}"));
        }
        return Ok(());
    }
    let is_tied = match (&head[..], &embedding[..], checkpoint.head_equals_embedding.get()) {
        (_, _, Some(&known)) => known,
        ([(_, head)], [(_, embedding)], None) => same_floats(checkpoint, head, embedding).await?,
        // Quantised matrices have several tensors. Loading both is right whether or not they are equal.
        _ => false,
    };
    checkpoint.head_equals_embedding.get_or_init(|| is_tied);
    if !is_tied {
        config.set(TIE_KEY, false.into());
        if let Some(mut text) = config.section(TEXT_SECTION)? {
            text.set(TIE_KEY, false.into());
            config.set(TEXT_SECTION, text.into());
        }
    }
    Ok(())
}

/// Lists the tensors of `module` but its bias, each with the part of its name that follows the module's.
fn weight_tensors(manifest: &Manifest, index: &TensorIndex, module: &str) -> Vec<(String, Tensor)> {
    let of_module = |tensor: &Tensor| {
        let name = manifest.canonical_name(&tensor.name);
        let suffix = name.strip_prefix(module)?.strip_prefix('.').filter(|suffix| *suffix != "bias")?;
        Some((suffix.to_owned(), tensor.clone()))
    };
    index.tensors().filter_map(of_module).collect()
}

async fn same_floats(checkpoint: &Checkpoint, head: &Tensor, embedding: &Tensor) -> Result<bool> {
    if head.dtype != embedding.dtype || head.shape != embedding.shape || Float::of(head.dtype).is_none() {
        return Ok(false);
    }
    let length = head.byte_count();
    let mut starts: Vec<u64> = (0..length).step_by(CHUNK_BYTES as usize).collect();
    // A browser would have to download both matrices just to size the model, so it compares their first, middle and
    // last rows. Added tokens are among the last.
    if cfg!(target_arch = "wasm32") && starts.len() > 3 {
        starts = vec![0, length / 2, length - CHUNK_BYTES];
    }
    for start in starts {
        let range = start..length.min(start + CHUNK_BYTES);
        if checkpoint.read(head, range.clone()).await?[..] != checkpoint.read(embedding, range).await?[..] {
            return Ok(false);
        }
    }
    Ok(true)
}
