//! A mixture of experts whose router is one matrix.

use super::{Blueprint, FeedForward, FeedForwardSpec, Layer, Norm, Pass};
use crate::Result;
use crate::kernels::{Epilogue, LinearRule, MAX_CHOSEN, MAX_EXPERTS, Operand, Scores, Tensor};
use crate::weights::{Config, MatrixId, MatrixSpec, VectorId};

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

/// How a family writes its router's keys, and what it takes an absent one for. One without a default is required.
#[derive(Clone, Copy, Debug)]
pub struct RuleDialect {
    pub scores: Scores,
    /// The spellings of the number of experts.
    pub experts_keys: &'static [&'static str],
    pub experts: Option<u32>,
    pub chosen: Option<u32>,
    pub renormalise: Option<bool>,
    pub scale: Option<f32>,
}

impl RuleDialect {
    /// DeepSeek-V3's, which has no defaults.
    pub const REQUIRED: Self = Self {
        scores: Scores::Sigmoid,
        experts_keys: &["n_routed_experts"],
        experts: None,
        chosen: None,
        renormalise: None,
        scale: None,
    };
}

pub fn read_linear_rule(config: &Config, dialect: &RuleDialect) -> Result<LinearRule> {
    let key = config.spelling(dialect.experts_keys)?;
    let experts = config.size_within(key, config.size_or_required(key, dialect.experts)?, MAX_EXPERTS)?;
    let groups = config.size_or("n_group", 1)?;
    if !experts.is_multiple_of(groups) || (groups > 1 && experts / groups < 2) {
        return Err(config.refuse("n_group", format!("must cut the {experts} experts into equal groups of 2 or more")));
    }
    let kept_groups = if groups > 1 { config.size_within("topk_group", 1, groups)? } else { 1 };
    let scale: f32 = config.or_required("routed_scaling_factor", dialect.scale)?;
    if !scale.is_finite() {
        return Err(config.refuse("routed_scaling_factor", "must be finite"));
    }
    let chosen = config.size_or_required("num_experts_per_tok", dialect.chosen)?;
    Ok(LinearRule {
        scores: dialect.scores,
        experts,
        chosen: config.size_within("num_experts_per_tok", chosen, MAX_CHOSEN.min(experts / groups * kept_groups))?,
        groups,
        kept_groups,
        renormalise: config.or_required("norm_topk_prob", dialect.renormalise)?,
        scale,
    })
}
