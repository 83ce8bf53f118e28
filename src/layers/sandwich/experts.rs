//! A mixture of experts beside a block's MLP. Each of the two has a norm before it and one after it.

use crate::Result;
use crate::kernels::{ExpertBranch, MatmulInput, RmsNorm, SublayerOutput, Tensor};
use crate::layers::moe::LinearRouter;
use crate::layers::{Experts, FeedForwardSpec, LinearRouterSpec, ModelBuilder, Norm, Pass, SmallParam, UniformInit};
use crate::weights::VectorId;

/// Describes `post_norms[0](mlp output) + post_norms[1](experts(pre_norm(x)))`. The norms are named by their modules.
pub struct ParallelExpertsSpec {
    pub router: LinearRouterSpec,
    /// The router reads a norm of its own, whose weight is this tensor divided by the root of the hidden size.
    pub router_scale: String,
    pub pre_norm: String,
    pub experts: FeedForwardSpec,
    pub post_norms: [String; 2],
}

impl ParallelExpertsSpec {
    pub(super) fn declare(self, builder: &mut ModelBuilder, width: u32, epsilon: f32) -> ParallelExperts {
        let pre_norm = Norm::declare(builder, &self.pre_norm, width, epsilon);
        let root = (width as f32).sqrt();
        // With random weights, the router's input is then as large as any norm's result.
        let UniformInit { low, high } = UniformInit::NORM_WEIGHT;
        let router_scale = builder.small_param(self.router_scale, &[width], [low * root, high * root]);
        let post_norms =
            self.post_norms.map(|module| SmallParam::Stored(Norm::declare_weight(builder, &module, width)));
        ParallelExperts {
            router: self.router.declare(builder, width),
            router_norm: builder.table([router_scale], move |[scale]| scale.iter().map(|it| it / root).collect()),
            pre_norm,
            experts: self.experts.with_input_norm(pre_norm.weight).declare_experts(builder),
            post_norms: builder.table(post_norms, ExpertBranch::table),
        }
    }
}

pub struct ParallelExperts {
    router: LinearRouter,
    router_norm: VectorId,
    pre_norm: Norm,
    experts: Experts,
    pub post_norms: VectorId,
}

impl ParallelExperts {
    /// Returns the experts' output, for the next residual connection.
    pub fn record(&self, pass: &mut Pass, residual: &Tensor) -> Result<SublayerOutput> {
        let router_norm = RmsNorm { weight: &pass.weights[self.router_norm], epsilon: self.pre_norm.epsilon };
        let (routing, _) = self.router.record(pass, &mut MatmulInput::normed(residual, router_norm), false)?;
        self.experts.record_as_sublayer(pass, routing, &mut self.pre_norm.of(pass.weights, residual), None)
    }
}
