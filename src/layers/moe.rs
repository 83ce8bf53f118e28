//! A mixture of experts (MoE) whose router is one linear layer.

use super::{AttentionMode, FeedForward, FeedForwardSpec, Hidden, Layer, ModelBuilder, Norm, Pass, UniformInit};
use crate::Result;
use crate::kernels::{self, Epilogue, IntermediateTensor, MatmulInput, RouterSpec, Scratch};
use crate::weights::{MatrixId, MatrixSpec, VectorId};

static ROUTER_LOGITS: Scratch = Scratch::new("router logits");
static LATENT: Scratch = Scratch::new("MoE latent");

/// The settings of one MoE layer.
pub struct MoeLayerSpec {
    /// The name of the module with the router's weight.
    pub router: String,
    /// The name of the tensor that is added to the scores for choosing the experts.
    pub router_bias: Option<String>,
    pub router_spec: RouterSpec,
    pub routed: FeedForwardSpec,
    /// Every token goes through the shared expert.
    pub shared: Option<FeedForwardSpec>,
    /// These project into and out of a narrower space that the routed experts work in.
    pub latent: Option<[MatrixSpec; 2]>,
}

/// `x += Σ weight · expert(norm(x)) + shared(norm(x))`
pub struct Moe {
    norm: Norm,
    router: MatrixId,
    router_bias: Option<VectorId>,
    router_spec: RouterSpec,
    routed: FeedForward,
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
        let MoeLayerSpec { router, router_bias, router_spec, routed, shared, latent } = spec;
        let routed = if latent.is_some() { routed } else { routed.with_input_norm(norm.weight) };
        let router_bias =
            router_bias.map(|name| builder.weights.tensor(name, &[router_spec.experts], UniformInit::around_zero(0.0)));
        Self {
            norm,
            router: builder.weights.matrix(MatrixSpec::single(router, router_spec.experts, norm.width).unquantised()),
            router_bias: router_bias.map(|bias| builder.weights.upload(bias)),
            router_spec,
            routed: routed.declare(builder),
            shared: shared.map(|shared| shared.with_input_norm(norm.weight).declare(builder)),
            latent: latent.map(|[down, up]| LatentProjections {
                down: builder.weights.matrix(down.with_input_norm(norm.weight)),
                up: builder.weights.matrix(up),
            }),
        }
    }
}

impl Layer for Moe {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, _: AttentionMode) -> Result<()> {
        let residual = &hidden.residual;
        let input = &mut self.norm.of(pass.weights, residual);
        let logits = pass.recorder.tensor(&ROUTER_LOGITS, self.router_spec.experts)?;
        kernels::router_matmul(&mut pass.recorder, &pass.weights[self.router], input, &logits)?;
        let bias = self.router_bias.map(|bias| &pass.weights[bias]);
        let routing = &kernels::router_linear(&mut pass.recorder, &logits, bias, self.router_spec)?;

        let Some(projections) = self.latent else {
            let outputs = self.routed.record_experts(pass, routing, input)?;
            let shared = self.shared.as_ref().map(|shared| shared.record_concurrently(pass, input)).transpose()?;
            return kernels::moe_combine(
                &mut pass.recorder,
                routing,
                &outputs,
                shared.as_ref(),
                Epilogue::Add,
                residual,
            );
        };
        let latent = &pass.project(&LATENT, projections.down, input, Epilogue::Store)?;
        let outputs = self.routed.record_experts(pass, routing, &mut MatmulInput::plain(latent))?;
        // `input` is made from the residual on demand, so its last reader has to be the first to change the residual.
        if let Some(shared) = &self.shared {
            shared.record(pass, input, Epilogue::Add, residual)?;
        }
        kernels::moe_combine(&mut pass.recorder, routing, &outputs, None, Epilogue::Store, latent)?;
        pass.matmul(projections.up, &mut MatmulInput::plain(latent), Epilogue::Add, residual)
    }

    /// A MoE layer has no cache.
    fn record_cache_write(&self, _: &mut Pass, _: &mut Hidden) -> Result<()> {
        Ok(())
    }

    fn stage_inputs(&self, _: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        Ok(Vec::new())
    }
}
