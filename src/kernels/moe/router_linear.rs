//! The top-k of a router that is one linear layer, with DeepSeek-V3's grouped selection.

use super::{MAX_EXPERTS_PER_TOKEN, Routing, RoutingShape, route};
use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::grid::per_row;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{Recorder, Tensor};

/// How a router turns its logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoringFunc {
    Sigmoid,
    /// The softmax is over all experts, before any is chosen.
    Softmax,
}

/// A router chooses the top-k experts by their biased score, `score + bias`, from the best groups of experts. A group
/// is ranked by the sum of its two highest biased scores or, without a bias, by its highest score.
#[derive(Clone, Copy, Debug)]
pub struct RouterSpec {
    pub scoring_func: ScoringFunc,
    pub experts: u32,
    /// The number of experts that each token goes through.
    pub top_k: u32,
    /// The number of groups, which divides `experts`.
    pub groups: u32,
    /// The number of groups that a token may choose from.
    pub kept_groups: u32,
    /// Whether a token's weights are made to add up to 1, before they are scaled.
    pub renormalise: bool,
    /// The factor by which all weights are multiplied.
    pub scale: f32,
}

/// Chooses each token's experts from the first columns of `logits`. At the end, each weight is multiplied by its
/// expert's entry in `expert_scales`.
pub fn router_linear(
    recorder: &mut Recorder,
    logits: &Tensor,
    bias: Option<&Buffer>,
    expert_scales: Option<&Buffer>,
    router: RouterSpec,
) -> Result<Routing> {
    let config = recorder.config;
    assert!(router.experts.is_multiple_of(router.groups) && router.kept_groups <= router.groups, "{router:?}");
    assert!(
        router.top_k <= MAX_EXPERTS_PER_TOKEN.min(router.experts / router.groups * router.kept_groups),
        "{router:?}"
    );
    logits.assert_shape(Shape::tokens(config.bucket, router.experts).or_wider());
    for vector in bias.into_iter().chain(expert_scales) {
        assert_holds(vector, router.experts, "a router's vector");
    }

    let variant = config
        .reduction("moe/router_linear", router.experts.next_multiple_of(32).min(256))
        .switch("SOFTMAX", router.scoring_func == ScoringFunc::Softmax)
        .switch("BIAS", bias.is_some())
        .switch("EXPERT_SCALES", expert_scales.is_some())
        .switch("RENORMALISE", router.renormalise)
        .float("SCALE", router.scale)
        .int("ROUTER_LOGITS", router.experts)
        .int("EXPERTS_PER_TOKEN", router.top_k)
        .int("GROUPS", router.groups)
        .int("KEPT_GROUPS", router.kept_groups)
        .int("INPUT_STRIDE", logits.stride());
    let dispatch =
        per_row(variant).bind("input", &logits.buffer).bind("bias", bias).bind("expert_scales", expert_scales);
    route(recorder, dispatch, RoutingShape::of_experts(router.experts, router.top_k))
}
