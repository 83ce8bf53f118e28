//! Mixture of experts (MoE): routing, dispatch and combine.

pub(super) mod experts;
pub(super) mod routers;
pub(super) mod top_k_ids;
