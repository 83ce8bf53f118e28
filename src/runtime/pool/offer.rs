//! A model that clients may ask for, and all that is known of it without loading it.

use jiff::Timestamp;

use super::Overrides;
use crate::embedding::{Preprocessor, Task};
use crate::{Checkpoint, EngineOptions, Result};

pub struct Offer {
    pub name: String,
    /// Other names that a request may give, such as the catalogue's short one. They are not listed.
    pub aliases: Vec<String>,
    /// The names of its LoRA adapters, in the engine's order.
    pub adapters: Vec<String>,
    pub checkpoint: Checkpoint,
    pub overrides: Overrides,
    pub description: Description,
    pub modified: Timestamp,
    /// Whether it stays loaded whatever a request says, because it could not be loaded again.
    pub is_pinned: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Description {
    pub task: Task,
    pub family: &'static str,
    pub parameters: u64,
    pub layers: usize,
    /// The width of the residual stream, or of an embedding.
    pub width: usize,
    /// The longest input that the model allows, in tokens.
    pub max_context: usize,
    /// The size of the weights in the format in which they are loaded.
    pub weight_bytes: u64,
}

impl Description {
    /// Refuses a model that could not be loaded with these options on any device. It reads no weights.
    pub async fn of(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        let task = Task::of(checkpoint).await?;
        if task != Task::Generate {
            let shape = Preprocessor::inspect(checkpoint, options).await?;
            let crate::engine::PoolingShape { family, parameters, layers, width, weight_bytes, .. } = shape;
            return Ok(Self { task, family, parameters, layers, width, max_context: shape.context, weight_bytes });
        }
        let model = crate::inspect(checkpoint, options).await?;
        let crate::Inspection { family, parameters, layers, hidden_size: width, max_context, .. } = model;
        let in_format = model.weight_bytes.iter().find(|(quant, _)| *quant == options.quant);
        let weight_bytes = in_format.map_or(0, |(_, bytes)| *bytes);
        Ok(Self { task, family, parameters, layers, width, max_context, weight_bytes })
    }
}

impl Offer {
    /// Offers a model under one name, with the checkpoint's own defaults.
    pub fn new(name: String, checkpoint: Checkpoint, description: Description) -> Self {
        Self {
            name,
            aliases: Vec::new(),
            adapters: Vec::new(),
            checkpoint,
            overrides: Overrides::default(),
            description,
            modified: Timestamp::now(),
            is_pinned: false,
        }
    }

    /// The model's own name, and then those of its LoRA adapters.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.adapters).map(String::as_str)
    }
}
