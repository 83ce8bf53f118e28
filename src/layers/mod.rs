//! The layers that model families share.
//!
//! A layer is made in two steps. `declare` lists its weights and its state in a [`ModelBuilder`], before anything is
//! loaded. `record` appends its dispatches to a [`Pass`], once for each plan.

mod attention;
mod block;
mod builder;
mod cca;
mod delta_net;
mod draft;
mod encoder;
mod experts;
mod layer;
mod mamba;
mod mla;
mod mlp;
mod mlp_router;
mod model;
mod moe;
mod norm;
mod pass;
mod per_layer_embedding;
mod pooling_model;
mod sandwich;
mod scaled_residual;
mod shared_tensors;
mod state;
mod tensor_parallel;
#[cfg(test)]
mod tests;

pub use attention::{Attention, AttentionNames, AttentionSpec, GroupedAttention, OutputGate, Values};
pub use block::Block;
pub use builder::{ModelBuilder, SmallParam, UniformInit};
pub use cca::{Cca, CcaNames, CcaSpec};
pub use delta_net::DeltaNet;
pub use draft::{
    DRAFT_INPUT, DRAFT_LOGITS, DraftMethod, Drafter, EmbeddingConcat, Target, load_hidden_state, save_hidden_state,
};
pub use encoder::{EncoderEmbeddings, EncoderLayer, LayerNorm};
pub use experts::Experts;
pub use layer::{AttentionMode, Hidden, Layer};
pub use mamba::{Mamba, MambaSpec};
pub use mla::{Mla, MlaSpec, Sparsity};
pub use mlp::{FeedForward, FeedForwardSpec, Mlp};
pub use mlp_router::{MlpRouter, MlpRouterNames};
pub use model::{EmbeddingAndHead, EmbeddingAndHeadSpec, HeadInput, LayerRange, Model};
pub use moe::{LinearRouterSpec, Moe, MoeLayerSpec};
pub use norm::Norm;
pub use pass::{Pass, SUBLAYER_OUTPUT};
pub use per_layer_embedding::{PerLayerEmbedding, PerLayerEmbeddingSpec, PerLayerInputSpec, PerLayerShape};
pub use pooling_model::{Backbone, Classifier, Pooler, PoolingModel};
pub use sandwich::{ParallelExpertsSpec, SandwichBlockSpec, SandwichStack};
pub use scaled_residual::{ScaledResidual, ScaledResidualNames};
pub use shared_tensors::{AuxHiddenStates, DraftResidual, NormedHidden};
pub use state::{Capacity, PoolId, Recurrence, RecurrentStateId, State, StateSpec};
pub use tensor_parallel::Rank;
