//! Mixture of experts (MoE): routing, dispatch and combine.

pub(super) mod routing;
