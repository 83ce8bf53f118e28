//! A mixture of experts with a sigmoid router.

use super::{Blueprint, FeedForward, FeedForwardSpec, Layer, Norm, Pass};
use crate::Result;
use crate::kernels::{Epilogue, MAX_CHOSEN, MAX_EXPERTS, Operand, SigmoidRule, Tensor};
use crate::weights::{Config, MatrixId, MatrixSpec, VectorId};

pub struct ExpertsSpec {
    /// The module with the router's weight, and the name of its bias.
    pub router: [String; 2],
    pub rule: SigmoidRule,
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
    bias: VectorId,
    rule: SigmoidRule,
    routed: FeedForward,
    shared: Option<FeedForward>,
    latent: Option<[MatrixId; 2]>,
}

impl Experts {
    pub fn declare(blueprint: &mut Blueprint, norm: Norm, spec: ExpertsSpec) -> Self {
        let ExpertsSpec { router: [router, bias], rule, routed, shared, latent } = spec;
        let routed = if latent.is_some() { routed } else { routed.fed_by(norm.gain) };
        blueprint.note_choices(rule.chosen, &routed);
        let bias = blueprint.weights.tensor(bias, &[rule.experts], [0.0, 0.0]);
        Self {
            norm,
            router: blueprint.weights.matrix(MatrixSpec::single(router, rule.experts, norm.width).unquantised()),
            bias: blueprint.weights.upload(bias),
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
        let routing = pass.kernels.route_sigmoid(&logits, &pass.weights[self.bias], self.rule)?;

        let latent = self.latent.map(|[into, _]| pass.project("latent", into, input, Epilogue::Store)).transpose()?;
        let outputs = match &latent {
            Some(latent) => self.routed.of_experts(pass, &routing, &mut Operand::plain(latent))?,
            None => self.routed.of_experts(pass, &routing, input)?,
        };
        // `input` is made from the stream on demand, so this, its last use, is the first to change the stream.
        if let Some(shared) = &self.shared {
            shared.add_to(pass, input, stream)?;
        }
        let Some((latent, [_, out])) = latent.zip(self.latent) else {
            pass.kernels.mix(&routing, &outputs, Epilogue::Add, stream);
            return Ok(());
        };
        pass.kernels.mix(&routing, &outputs, Epilogue::Store, &latent);
        pass.add_product(out, &latent, stream)
    }
}

/// The keys that DeepSeek-V3 and its kin share.
pub fn read_sigmoid_rule(config: &Config, default_experts: u32, default_chosen: u32) -> Result<SigmoidRule> {
    let experts = config.size_within("n_routed_experts", default_experts, MAX_EXPERTS)?;
    let groups = config.size_or("n_group", 1)?;
    if !experts.is_multiple_of(groups) || (groups > 1 && experts / groups < 2) {
        return Err(config.refuse("n_group", format!("must cut the {experts} experts into equal groups of 2 or more")));
    }
    let kept_groups = if groups > 1 { config.size_within("topk_group", 1, groups)? } else { 1 };
    let scale: f32 = config.or("routed_scaling_factor", 1.0)?;
    if !scale.is_finite() {
        return Err(config.refuse("routed_scaling_factor", "must be finite"));
    }
    Ok(SigmoidRule {
        experts,
        chosen: config.size_within(
            "num_experts_per_tok",
            default_chosen,
            MAX_CHOSEN.min(experts / groups * kept_groups),
        )?,
        groups,
        kept_groups,
        renormalise: config.or("norm_topk_prob", true)?,
        scale,
    })
}
