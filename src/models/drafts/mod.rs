//! The drafts. A checkpoint's own head is declared by its family; any other is recognised by its config.

mod dflash;
mod eagle3;
mod mtp;
mod smaller_model;

pub(super) use mtp::{Mtp, MtpParts};

use crate::Result;
use crate::config::{Config, Size};
use crate::layers::{Drafter, Model, ModelBuilder};
use crate::weights::{Checkpoint, TensorIndex};

/// A checkpoint with its config and, if it has weights, their index.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub checkpoint: &'a Checkpoint,
    pub config: &'a Config,
    pub tensors: Option<&'a TensorIndex>,
}

/// Declares the draft in `files` for a model. A draft that keeps its KV cache in the target's pages adds that cache to
/// `shared`, which is the target's builder.
pub async fn declare_draft(
    files: Files<'_>,
    (target, target_checkpoint): (&Model, &Checkpoint),
    shared: &mut ModelBuilder,
) -> Result<(Box<dyn Drafter>, ModelBuilder)> {
    let architecture = files.config.or("architectures", Vec::<String>::new())?.into_iter().next().unwrap_or_default();
    let mut own = ModelBuilder { state: shared.state.clone(), ..ModelBuilder::default() };
    own.weights.remap_names(|name| name.strip_prefix("model.").map(String::from));
    let drafter: Box<dyn Drafter> = match architecture.as_str() {
        "LlamaForCausalLMEagle3" | "Eagle3LlamaForCausalLM" => {
            Box::new(eagle3::declare(files, &mut own, target).await?)
        }
        "DFlash2DraftModel" => Box::new(dflash::declare(files.config, &mut own, target)?),
        _ => return smaller_model::declare(files, target, target_checkpoint).await,
    };
    target.embedding_and_head.lend_embedding(shared);
    shared.state = std::mem::take(&mut own.state);
    Ok((drafter, own))
}

/// Refuses a `size`, read from `key`, that is given and differs from the target's.
fn expect_size(config: &Config, key: &str, size: Option<Size>, target: u32) -> Result<()> {
    match size.map(Size::get) {
        Some(size) if size != target => Err(config.refuse(key, format!("is {size}, but the target's is {target}"))),
        _ => Ok(()),
    }
}

/// Refuses an option of other drafts, unless it is absent or has the value at which it does nothing.
fn expect_neutral(config: &Config, key: &str, neutral: f64) -> Result<()> {
    match config.get::<f64>(key)? {
        Some(value) if value != neutral => Err(config.refuse(key, format!("is {value}, which is not supported"))),
        _ => Ok(()),
    }
}

/// What a config's list of target layers refers to.
#[derive(Clone, Copy)]
enum LayerSide {
    Input,
    Output,
}

/// Checks the layers that `key` lists, and returns the layers whose inputs are those aux hidden states.
fn aux_layers(config: &Config, key: &str, listed: &[u32], side: LayerSide, target: &Model) -> Result<Vec<usize>> {
    let layers = target.layers.len();
    if listed.is_empty() || listed.len() > layers + 1 {
        return Err(config.refuse(key, format!("has {} entries, and the target has {layers} layers", listed.len())));
    }
    let mut aux_layers = Vec::new();
    for &layer in listed {
        let input_of = match side {
            LayerSide::Input => layer as usize,
            LayerSide::Output => (layer as usize).saturating_add(1),
        };
        if input_of > layers {
            return Err(config.refuse(key, format!("has {layer}, but the target has only {layers} layers")));
        }
        aux_layers.push(input_of);
    }
    Ok(aux_layers)
}
