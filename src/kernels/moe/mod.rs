//! Mixture of experts (MoE): the routers, MoE dispatch and the combine. It all runs on the GPU, and the host never
//! learns which experts a token chose. The experts themselves are a grouped matmul.

mod combine;
mod dispatch;
mod router_linear;
mod router_mlp;

pub(super) use combine::bind_expert_outputs;
pub use combine::{SharedOutput, moe_combine};
#[cfg(test)]
pub(super) use dispatch::moe_align;
pub use dispatch::{MAX_EXPERTS, MAX_EXPERTS_PER_TOKEN, Routing};
pub(super) use dispatch::{RoutingKind, RoutingShape, route};
pub use router_linear::{RouterSpec, ScoringFunc, router_linear};
pub use router_mlp::{
    MAX_MLP_ROUTER_CLASSES, MAX_MLP_ROUTER_WIDTH, MlpRouterBuffers, MlpRouterSpec, MlpRouterWeights, router_mlp,
};
