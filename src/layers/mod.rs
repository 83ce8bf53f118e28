//! What families share. A layer is made in two moves: `declare` lists its tensors and state in a [`Blueprint`], and
//! `record` writes its dispatches once those exist.

mod attention;
mod block;
mod blueprint;
mod cca;
mod draft;
mod experts;
mod latent_attention;
mod mamba;
mod mlp;
mod mlp_router;
mod model;
mod norm;
mod sandwich;
mod state;

pub use attention::{Attention, AttentionNames, AttentionSpec, GroupedAttention};
pub use block::Block;
pub use blueprint::{Blueprint, Small};
pub use cca::{Cca, CcaNames, CcaSpec};
pub use draft::{Drafter, Gait, Pairing, Target, draft_stream, features, hand_on, handed_on, tapped};
pub use experts::{Experts, ExpertsSpec};
pub use latent_attention::{LatentAttention, LatentSpec, Sparsity};
pub use mamba::{Mamba, MambaSpec};
pub use mlp::{FeedForward, FeedForwardSpec, Mlp};
pub use mlp_router::{MlpRouter, MlpRouterNames};
pub use model::{Ends, EndsSpec, HeadInput, Layer, Model, Pass, Stretch};
pub use norm::Norm;
pub use sandwich::{Intake, Sandwich};
pub use state::{Capacity, FixedId, PoolId, State, StateSpec};
