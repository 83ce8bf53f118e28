//! Translates a GGUF model into the config and the tensors of its family's releases.
//!
//! llama.cpp's converter renames tensors and rewrites some, differently for each family, and each family's file here
//! undoes that. The converter also writes keys for parts that a model does not have, so where the tensors can tell
//! what a layer is, they decide.

pub mod deepseek_v3;
pub mod gemma4;
pub mod glm5;
pub mod gpt_oss;
pub mod llama;
mod names;
pub mod nemotron_h;
pub mod qwen3_5;
mod reader;
pub mod sarvam;

use names::Names;
use reader::GgufModel;
use serde_json::Value;

use super::registry::FAMILIES;
use crate::Result;
use crate::config::Config;
use crate::weights::{GgufHeader, TensorIndex};

const ARCHITECTURE: &str = "general.architecture";
/// A file with this key has rotated weights, which look like any others but need their inputs rotated too.
const HADAMARD: &str = "prism.hadamard.version";

/// How one family is stored in GGUF files.
pub struct GgufMapping {
    /// The values that `general.architecture` may have.
    pub(super) architectures: &'static [&'static str],
    names: Names,
    /// Returns the family's own keys of the config, and undoes what the converter did to the tensors' values.
    translate: fn(&mut GgufModel) -> Result<Value>,
}

/// Returns the config and the tensors that the model would have in the Hugging Face layout.
pub async fn translate(checkpoint: &crate::Checkpoint, header: &GgufHeader) -> Result<(Config, TensorIndex)> {
    let architecture: String = header.metadata.require(ARCHITECTURE)?;
    let mut mappings = FAMILIES.iter().filter_map(|family| Some((family, family.gguf?)));
    let mut all_known: Vec<&str> = mappings.clone().flat_map(|(_, mapping)| mapping.architectures).copied().collect();
    all_known.sort_unstable();
    all_known.dedup();
    let Some((family, mapping)) = mappings.find(|(_, it)| it.architectures.contains(&architecture.as_str())) else {
        let problem = format!("is {architecture:?}; the supported ones are {}", all_known.join(", "));
        return Err(header.metadata.refuse(ARCHITECTURE, problem));
    };

    if header.metadata.has(HADAMARD) {
        return Err(header
            .metadata
            .refuse(HADAMARD, "marks weights under a Hadamard transform, which is not supported"));
    }

    let mut model = GgufModel::new(checkpoint, header, architecture).await?;
    let mut config = header.metadata.blank();
    config.set("architectures", [family.architectures[0]].into());
    config.set("model_type", family.model_type.into());
    for keys in [model.decoder_keys()?, (mapping.translate)(&mut model)?] {
        let Value::Object(keys) = keys else { unreachable!("a config is a JSON object") };
        keys.into_iter().for_each(|(key, value)| config.set(&key, value));
    }
    model.refuse_unaccepted()?;
    Ok((config, mapping.names.apply(&model.tensors, model.layers)?))
}

/// Returns the name that the model of `config` has for the tensor that llama.cpp calls `name`. In the name of a stack
/// of experts, `*` stands for the expert's number.
#[cfg(not(target_arch = "wasm32"))]
pub fn name_of_gguf_tensor(config: &Config, name: &str) -> Option<String> {
    super::registry::Family::of(config).ok()?.gguf?.names.translate(name, usize::MAX)
}
