//! A mixture of experts (MoE) whose router is one linear layer.

use super::tensor_parallel::Summand;
use super::{
    AttentionMode, Experts, FeedForward, FeedForwardSpec, Hidden, Layer, ModelBuilder, Norm, Pass, UniformInit,
};
use crate::Result;
use crate::kernels::{
    self, Epilogue, IntermediateTensor, MatmulInput, RouterSpec, Routing, Scratch, SharedOutput, Tensor,
};
use crate::weights::{MatrixId, MatrixSpec, VectorId};

static ROUTER_LOGITS: Scratch = Scratch::new("router logits");
static LATENT: Scratch = Scratch::new("MoE latent");

/// The settings of a router.
pub struct LinearRouterSpec {
    /// The name of the module with the router's weight.
    pub module: String,
    pub rule: RouterSpec,
    /// Whether that module has a `.bias`, which is a part of the logits.
    pub has_bias: bool,
    /// The name of the tensor that is added to the scores for choosing the experts.
    pub selection_bias: Option<String>,
    /// The name of the tensor with a factor for each expert's weight.
    pub expert_scales: Option<String>,
    /// The name of the module of one row whose sigmoid weighs the shared expert. It joins the router's matrix.
    pub shared_gate: Option<String>,
}

impl LinearRouterSpec {
    /// Returns the settings of a router that has nothing but its weight.
    pub fn plain(module: String, rule: RouterSpec) -> Self {
        Self { module, rule, has_bias: false, selection_bias: None, expert_scales: None, shared_gate: None }
    }

    pub(super) fn declare(self, builder: &mut ModelBuilder, hidden_size: u32) -> LinearRouter {
        let Self { module, rule, has_bias, selection_bias, expert_scales, shared_gate } = self;
        let mut vector = |name: String, random_init: UniformInit| {
            let tensor = builder.weights.tensor(name, &[rule.experts], random_init);
            builder.weights.upload(tensor)
        };
        let selection_bias = selection_bias.map(|name| vector(name, UniformInit::around_zero(0.0)));
        let expert_scales = expert_scales.map(|name| vector(name, UniformInit::NORM_WEIGHT));
        let has_shared_gate = shared_gate.is_some();
        let modules = [(module, rule.experts)].into_iter().chain(shared_gate.map(|gate| (gate, 1)));
        let matrix = MatrixSpec::stacked(modules, hidden_size).with_bias(has_bias).unquantised();
        LinearRouter { matrix: builder.weights.matrix(matrix), rule, selection_bias, expert_scales, has_shared_gate }
    }
}

pub(super) struct LinearRouter {
    matrix: MatrixId,
    rule: RouterSpec,
    selection_bias: Option<VectorId>,
    expert_scales: Option<VectorId>,
    has_shared_gate: bool,
}

impl LinearRouter {
    /// Returns each token's experts, and the logits if they end in that of the shared expert's gate.
    pub fn record(
        &self,
        pass: &mut Pass,
        input: &mut MatmulInput,
        experts_read_input: bool,
    ) -> Result<(Routing, Option<Tensor>)> {
        let (weights, recorder) = (pass.weights, &mut pass.recorder);
        let logits =
            kernels::router_logits(recorder, &weights[self.matrix], input, experts_read_input, &ROUTER_LOGITS)?;
        let [bias, scales] = [self.selection_bias, self.expert_scales].map(|id| id.map(|id| &weights[id]));
        let routing = kernels::router_linear(recorder, &logits, bias, scales, self.rule)?;
        Ok((routing, self.has_shared_gate.then_some(logits)))
    }
}

/// The settings of one MoE layer.
pub struct MoeLayerSpec {
    pub router: LinearRouterSpec,
    pub routed: FeedForwardSpec,
    /// Every token goes through the shared expert.
    pub shared: Option<FeedForwardSpec>,
    /// These project into and out of a narrower space that the routed experts work in.
    pub latent: Option<[MatrixSpec; 2]>,
}

/// `x += Σ weight · expert(norm(x)) + shared(norm(x))`
pub struct Moe {
    norm: Norm,
    router: LinearRouter,
    routed: Experts,
    shared: Option<FeedForward>,
    latent: Option<LatentProjections>,
}

#[derive(Clone, Copy)]
struct LatentProjections {
    down: MatrixId,
    up: MatrixId,
}

impl Moe {
    pub fn declare(builder: &mut ModelBuilder, norm: Norm, spec: MoeLayerSpec) -> Self {
        let MoeLayerSpec { router, routed, shared, latent } = spec;
        assert!(
            router.shared_gate.is_none() || latent.is_none(),
            "beside a latent space the shared expert has no gate"
        );
        let routed = if latent.is_some() { routed } else { routed.with_input_norm(norm.weight) };
        Self {
            norm,
            router: router.declare(builder, norm.width),
            routed: routed.declare_experts(builder),
            shared: shared.map(|shared| shared.with_input_norm(norm.weight).declare(builder)),
            latent: latent.map(|[down, up]| LatentProjections {
                down: builder.weights.matrix(down.with_input_norm(norm.weight)),
                up: builder.weights.matrix(up.adding_bias(builder.rank.is_first())),
            }),
        }
    }

    /// Writes this rank's partial sum to the residual stream: that of its experts, and of its channels of the shared one.
    fn record_partial(&self, pass: &mut Pass, residual: &Tensor) -> Result<()> {
        let input = &mut self.norm.of(pass.weights, residual);
        let (routing, gate) = &mut self.router.record(pass, input, true)?;
        let shared = self.shared.as_ref().filter(|shared| shared.summand != Summand::Duplicate);
        let mut epilogue = self.routed.summand.epilogue(Epilogue::Add);

        let Some(projections) = self.latent else {
            let outputs = self.routed.record(pass, routing, input)?;
            let shared = shared.map(|shared| shared.record_concurrently(pass, input)).transpose()?;
            let shared = shared.as_ref().map(|output| SharedOutput { output, gate: gate.as_ref() });
            return kernels::moe_combine(&mut pass.recorder, routing, &outputs, None, shared, epilogue, residual);
        };
        let latent = &pass.project(&LATENT, projections.down, input, Epilogue::Store)?;
        let outputs = self.routed.record(pass, routing, &mut MatmulInput::plain(latent))?;
        // `input` is made from the residual on demand, so its last reader has to be the first to change the residual.
        if let Some(shared) = shared {
            shared.record_partial(pass, input, epilogue, residual)?;
            epilogue = Epilogue::Add;
        }
        kernels::moe_combine(&mut pass.recorder, routing, &outputs, None, None, Epilogue::Store, latent)?;
        pass.matmul(projections.up, &mut MatmulInput::plain(latent), epilogue, residual)
    }
}

impl Layer for Moe {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, _: AttentionMode) -> Result<()> {
        self.record_partial(pass, &hidden.residual)?;
        self.routed.summand.record_all_reduce(pass, &hidden.residual);
        Ok(())
    }

    /// A MoE layer has no cache.
    fn record_cache_write(&self, _: &mut Pass, _: &mut Hidden) -> Result<()> {
        Ok(())
    }

    fn stage_inputs(&self, _: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        Ok(Vec::new())
    }
}
