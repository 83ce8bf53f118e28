//! A mixture of experts whose router is one matrix.

use super::{Blueprint, FeedForward, FeedForwardSpec, Layer, Norm, Pass};
use crate::Result;
use crate::kernels::{Epilogue, LinearRule, Operand, Tensor};
use crate::weights::{MatrixId, MatrixSpec, VectorId};

pub struct ExpertsSpec {
    /// The module with the router's weight.
    pub router: String,
    /// The tensor that is added to the scores to choose by.
    pub router_bias: Option<String>,
    pub rule: LinearRule,
    pub routed: FeedForwardSpec,
    /// An expert that every token goes through.
    pub shared: Option<FeedForwardSpec>,
    /// Into and out of a narrower space for the routed experts to work in.
    pub latent: Option<[MatrixSpec; 2]>,
}

/// `x += Σ weight · expert(norm(x)) + shared(norm(x))`
pub struct Experts {
    norm: Norm,
    router: MatrixId,
    bias: Option<VectorId>,
    rule: LinearRule,
    routed: FeedForward,
    shared: Option<FeedForward>,
    latent: Option<[MatrixId; 2]>,
}

impl Experts {
    pub fn declare(blueprint: &mut Blueprint, norm: Norm, spec: ExpertsSpec) -> Self {
        let ExpertsSpec { router, router_bias, rule, routed, shared, latent } = spec;
        let routed = if latent.is_some() { routed } else { routed.fed_by(norm.gain) };
        blueprint.note_choices(rule.chosen, &routed);
        shared.iter().for_each(|shared| blueprint.note_side_tensors(shared.up.columns + shared.down.columns));
        let bias = router_bias.map(|name| blueprint.weights.tensor(name, &[rule.experts], [0.0, 0.0]));
        Self {
            norm,
            router: blueprint.weights.matrix(MatrixSpec::single(router, rule.experts, norm.width).unquantised()),
            bias: bias.map(|bias| blueprint.weights.upload(bias)),
            rule,
            routed: routed.declare(blueprint),
            shared: shared.map(|shared| shared.fed_by(norm.gain).declare(blueprint)),
            latent: latent.map(|[into, out]| [into.fed_by(norm.gain), out].map(|spec| blueprint.weights.matrix(spec))),
        }
    }
}

impl Layer for Experts {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        let input = &mut self.norm.of(pass.weights, stream);
        let logits = pass.kernels.tensor("router logits", self.rule.experts)?;
        pass.kernels.router_product(&pass.weights[self.router], input, &logits)?;
        let routing = pass.kernels.route_linear(&logits, self.bias.map(|bias| &pass.weights[bias]), self.rule)?;

        let latent = self.latent.map(|[into, _]| pass.project("latent", into, input, Epilogue::Store)).transpose()?;
        let outputs = match &latent {
            Some(latent) => self.routed.of_experts(pass, &routing, &mut Operand::plain(latent))?,
            None => self.routed.of_experts(pass, &routing, input)?,
        };
        let Some((latent, [_, out])) = latent.zip(self.latent) else {
            let shared = self.shared.as_ref().map(|shared| shared.on_the_side(pass, input)).transpose()?;
            pass.kernels.mix(&routing, &outputs, shared.as_ref(), Epilogue::Add, stream);
            return Ok(());
        };
        // `input` is made from the stream on demand, so this, its last use, is the first to change the stream.
        if let Some(shared) = &self.shared {
            shared.add_to(pass, input, stream)?;
        }
        pass.kernels.mix(&routing, &outputs, None, Epilogue::Store, &latent);
        pass.add_product(out, &latent, stream)
    }
}
