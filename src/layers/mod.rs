//! What families share. A layer is made in two moves: `declare` lists its tensors and state in a [`Blueprint`], and
//! `record` writes its dispatches once those exist.

mod attention;
mod blueprint;
mod mlp;
mod model;
mod norm;
mod rope;

pub use attention::{Attention, AttentionSpec, read_heads};
pub use blueprint::{Blueprint, PoolId, State, StateSpec};
pub use mlp::Mlp;
pub use model::{Ends, Layer, Model, Pass};
pub use norm::Norm;
pub use rope::rope_frequencies;
