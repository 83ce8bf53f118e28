//! How a model is to be loaded and run.

use std::str::FromStr;
use std::time::Duration;

use super::runner::Precompile;
use crate::kernels::{MAX_ROWS, MAX_SPANS};
use crate::layers::Model;
use crate::{Checkpoint, Error, KvFormat, Precision, Quant, Result};

/// The settings of an [`Engine`](super::Engine).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Whether to quantise the weights while loading. Default: keep them as stored.
    pub quant: Quant,
    /// How much the kernels may round. Default: fast.
    pub precision: Precision,
    /// The format of the KV cache. Default: f16 in fast precision, and f32 in exact precision.
    pub kv: Option<KvFormat>,
    /// The longest sequence, reply included. Default: the model's, or what fits.
    pub context: Option<usize>,
    /// How many sequences run at once, up to 256 and to what the device's limits allow; others wait. The cache grows to
    /// a whole context for each if they need it and memory allows. Default: 4.
    pub max_sequences: usize,
    /// The most tokens of prefill in one step. A step never has more than 512, which is the default.
    pub chunk: usize,
    /// The most tokens in the KV cache, over all sequences. It holds one whole context in any case. Default: no limit.
    pub cache_tokens: Option<usize>,
    /// After this long without a request, a cache that has grown returns to its first size, and its cached prefixes are
    /// lost. That takes a call of [`Engine::step`](super::Engine::step). Default: 10 minutes.
    pub cache_idle: Duration,
    /// More memory for snapshots of a recurrent model's state. Without it, they have two places of their own, and the
    /// two of each sequence that is not running. Default: 0.
    pub snapshot_bytes: u64,
    /// Folders of PEFT LoRA adapters. A request chooses one by its index.
    pub adapters: Vec<Checkpoint>,
    /// What proposes tokens for speculative decoding. Default: nothing.
    pub draft: Option<Draft>,
    /// How several devices share the model. Default: by layers.
    pub parallel: Parallelism,
    /// In a model that is split by layers: the first layer of each stage but the first. Default: a stage for each device,
    /// with layers in proportion to their memory, or under tensor parallelism a single stage.
    pub split: Vec<usize>,
    /// Which shaders are compiled while the weights load. Default: on a GPU, all that generating can need.
    pub precompile: Precompile,
}

/// How several devices share a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parallelism {
    /// Pipeline parallelism: each device has some of the layers.
    #[default]
    Layers,
    /// Tensor and expert parallelism: each device has a shard of every layer. With a [split](EngineOptions::split), each
    /// stage gets equally many consecutive devices. [`Engine::step`](super::Engine::step) then waits for the GPUs.
    Tensor,
}

impl FromStr for Parallelism {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "layers" => Ok(Self::Layers),
            "tensor" => Ok(Self::Tensor),
            _ => Err(Error::request("the parallelism must be layers or tensor")),
        }
    }
}

/// A source of draft tokens. Replies follow the same distribution with any of them, and with none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Draft {
    /// The checkpoint's own head for multi-token prediction.
    Mtp,
    /// N-gram look-up: the tokens that followed the last few where they came earlier in the sequence.
    Ngram,
    /// An EAGLE3 or DFlash2 draft, or a smaller model with the same vocabulary.
    Checkpoint(Checkpoint),
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            quant: Quant::None,
            precision: Precision::Fast,
            kv: None,
            context: None,
            max_sequences: 4,
            chunk: MAX_ROWS,
            cache_tokens: None,
            cache_idle: Duration::from_secs(600),
            snapshot_bytes: 0,
            adapters: Vec::new(),
            draft: None,
            parallel: Parallelism::Layers,
            split: Vec::new(),
            precompile: Precompile::Auto,
        }
    }
}

impl EngineOptions {
    pub(super) fn kv_format(&self) -> KvFormat {
        self.kv.unwrap_or(KvFormat::default_for(self.precision))
    }

    pub(super) fn check(&self, model: &Model) -> Result<()> {
        let ranges = [
            ("the context", self.context.unwrap_or(1), model.max_context as usize, " for this model"),
            ("the number of sequences", self.max_sequences, MAX_SPANS, ""),
            ("the cache's number of tokens", self.cache_tokens.unwrap_or(1), u32::MAX as usize, ""),
            ("the chunk", self.chunk.min(MAX_ROWS), MAX_ROWS, ""),
        ];
        for (name, value, most, why) in ranges {
            if !(1..=most).contains(&value) {
                return Err(Error::request(format!("{name} is {value}; it must be from 1 to {most}{why}")));
            }
        }
        Ok(())
    }
}
