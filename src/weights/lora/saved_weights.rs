//! Checks the copies of base weights that PEFT saves beside an adapter's pairs.
//!
//! PEFT saves the whole LM head and embedding when it targets either, the biases if `bias` is set, and every module in
//! `modules_to_save`. On loading they replace the base model's. A copy that equals the base changes nothing, and is
//! passed over. One that differs is refused.

use std::collections::HashMap;

use super::BaseModel;
use super::adapter::refuse;
use super::config::{LoraConfig, is_tail};
use crate::error::Result;
use crate::weights::container::index::Tensor;
use crate::weights::load::reader::MatrixReader;
use crate::weights::load::stored::{Stored, StoredWeights};
use crate::weights::schemes::float::Float;
use crate::weights::schemes::scheme::FloatTensor;
use crate::weights::{Checkpoint, Layout, Manifest, Quant};

/// One of the base model's tensors, by its indices in the manifest.
#[derive(Clone, Copy)]
enum Original {
    Weight { matrix: usize, module: usize },
    Bias { matrix: usize, module: usize },
    Small(usize),
}

/// `saved` has the tensors that are no part of a pair, each with its name in the trained model.
pub async fn check(
    files: &Checkpoint,
    config: &LoraConfig,
    saved: &[(&str, &Tensor)],
    base: BaseModel<'_>,
) -> Result<()> {
    if saved.is_empty() && config.modules_to_save().is_empty() {
        return Ok(());
    }
    let originals = originals(base.manifest);
    for module in config.modules_to_save() {
        let weight = format!("{module}.weight");
        let is_saved = saved.iter().any(|(name, _)| is_tail(&weight, name));
        if !is_saved && originals.keys().any(|name| is_tail(&weight, name)) {
            let problem = format!("lists {module:?}, but the adapter has no weights for it");
            return Err(config.file.refuse("modules_to_save", problem));
        }
    }

    let layout = Layout::new(base.manifest, base.tensors, base.config, Quant::None)?;
    for (name, tensor) in saved {
        let original = originals.get(&base.manifest.canonical_name(&name.replace(".base_layer.", ".")));
        let (Some(&original), Some(float)) = (original, Float::of(tensor.dtype)) else {
            let problem = "which is neither a lora_A or lora_B weight nor a tensor of the model";
            return Err(refuse(files, format!("has `{}`, {problem}", tensor.name)));
        };
        let shape = original.shape(base.manifest);
        if tensor.shape != shape {
            let problem = format!("has `{}` as {:?}, but the model's is {shape:?}", tensor.name, tensor.shape);
            return Err(refuse(files, format!("{problem}; if the vocabulary was resized, merge it into the model")));
        }
        // A model that was opened without its weights is only being sized.
        let Ok(stored) = layout.stored() else { continue };
        let copy = SavedCopy { files, floats: FloatTensor { tensor: (*tensor).clone(), float } };
        if !copy.equals(original, base, stored).await? {
            let cause = if name.ends_with("bias") { "`bias`" } else { "`modules_to_save` or a saved embedding" };
            let problem = format!("replaces `{name}` with other values ({cause}), which is not supported");
            return Err(refuse(files, format!("{problem}; merge it into the model")));
        }
    }
    Ok(())
}

/// Lists the model's tensors by name. A tied LM head is there under both of its names.
fn originals(manifest: &Manifest) -> HashMap<String, Original> {
    let mut originals = HashMap::new();
    for (matrix, spec) in manifest.matrices.iter().enumerate() {
        for (module, names) in spec.modules.iter().enumerate() {
            originals.insert(names.weight.clone(), Original::Weight { matrix, module });
            if let Some(name) = &names.lora_name {
                originals.insert(format!("{name}.weight"), Original::Weight { matrix, module });
            }
            if let Some(name) = &names.bias {
                originals.insert(name.clone(), Original::Bias { matrix, module });
            }
        }
    }
    for (index, spec) in manifest.tensors.iter().enumerate() {
        originals.insert(spec.name.clone(), Original::Small(index));
    }
    originals
}

impl Original {
    fn shape(self, manifest: &Manifest) -> Vec<u64> {
        match self {
            Self::Weight { matrix, module } => {
                let spec = &manifest.matrices[matrix];
                spec.modules[module].shape(spec.columns.into())
            }
            Self::Bias { matrix, module } => manifest.matrices[matrix].modules[module].row_shape.clone(),
            Self::Small(index) => manifest.tensors[index].shape.clone(),
        }
    }
}

/// An adapter's copy of one of the model's tensors.
struct SavedCopy<'a> {
    files: &'a Checkpoint,
    floats: FloatTensor,
}

impl SavedCopy<'_> {
    async fn equals(&self, original: Original, base: BaseModel<'_>, stored: &Stored) -> Result<bool> {
        let small = match original {
            Original::Weight { matrix, module } => return self.equals_weight(base, stored, matrix, module).await,
            Original::Bias { matrix, module } => stored.matrices[matrix].modules[module].bias.as_ref(),
            Original::Small(index) => Some(&stored.tensors[index]),
        };
        let Some(small) = small else { return Ok(false) };
        Ok(same_values(&self.floats.values(self.files).await?, &small.values(base.checkpoint).await?))
    }

    /// Compares a chunk of rows at a time, since an LM head takes gigabytes.
    async fn equals_weight(&self, base: BaseModel<'_>, stored: &Stored, matrix: usize, module: usize) -> Result<bool> {
        let (spec, weights) = (&base.manifest.matrices[matrix], &stored.matrices[matrix].modules[module].weights);
        let reader = MatrixReader::new(base.checkpoint, stored, matrix, spec, weights.format()).await?;
        let all_rows = spec.modules[module].rows();
        for rows in reader.chunks(0..all_rows) {
            let own = self.files.read_rows(&self.floats.tensor, all_rows, &rows).await?;
            let is_same = match weights {
                StoredWeights::Floats(FloatTensor { tensor, float }) => {
                    let theirs = base.checkpoint.read_rows(tensor, all_rows, &rows).await?;
                    let is_identical = *float == self.floats.float && own[..] == theirs[..];
                    is_identical || same_values(&self.floats.float.widen(&own), &float.widen(&theirs))
                }
                // Quantising is deterministic, so a copy of the original weights gives the stored codes again.
                StoredWeights::Packed(_) => {
                    reader.convert(self.floats.float, own).planes() == reader.module_rows(module, rows).await?.planes()
                }
                StoredWeights::Released(_) => false,
            };
            if !is_same {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The trained model may have been loaded in f16 or bf16, which rounded its copy of the original values.
fn same_values(copy: &[f32], original: &[f32]) -> bool {
    let roundings: [fn(f32) -> f32; 3] =
        [|value| value, |value| half::bf16::from_f32(value).to_f32(), |value| half::f16::from_f32(value).to_f32()];
    roundings.iter().any(|round| copy.iter().zip(original).all(|(copy, original)| *copy == round(*original)))
}
