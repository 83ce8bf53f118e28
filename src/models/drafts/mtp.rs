//! Multi-token prediction: a few more layers of the model's own kind, between its last norm and its head.

use crate::Result;
use crate::kernels::{Epilogue, Operand, Splice, Tensor};
use crate::layers::{
    Blueprint, Drafter, Gait, Layer, Norm, Pairing, Pass, Target, draft_stream, features, hand_on, handed_on,
};
use crate::weights::{MatrixId, MatrixSpec};

/// What a family says of its head.
pub struct MtpParts {
    /// The module with `enorm`, `hnorm` and `eh_proj`.
    pub module: String,
    pub layers: Vec<Box<dyn Layer>>,
    /// How many of them have to run, the last only in part, to fill the cache.
    pub caching_layers: usize,
    pub final_norm: Norm,
    /// Whether position 0 has zeros for an embedding.
    pub blank_start: bool,
    /// Whether a chain's later rows attend to just what its first row chose.
    pub shares_selection: bool,
}

pub struct Mtp {
    pairing: Pairing,
    join: MatrixId,
    parts: MtpParts,
}

impl Mtp {
    pub fn declare(blueprint: &mut Blueprint, parts: MtpParts) -> Self {
        let (module, Norm { width, epsilon, .. }) = (&parts.module, parts.final_norm);
        let norms =
            ["enorm", "hnorm"].map(|name| Norm::declare(blueprint, &format!("{module}.{name}"), width, epsilon));
        let join = blueprint.weights.matrix(MatrixSpec::single(format!("{module}.eh_proj"), width, 2 * width));
        Self { pairing: Pairing { norms, blank_start: parts.blank_start }, join, parts }
    }

    /// The stream before the first layer.
    fn start(&self, pass: &mut Pass, target: Target, features: &Tensor) -> Result<Tensor> {
        let pair = self.pairing.record(pass, target, &target.weights[target.ends.embedding], features)?;
        let stream = draft_stream(pass, features.width)?;
        pass.kernels.product(&pass.weights[self.join], &mut Operand::plain(&pair), Epilogue::Store, &stream)?;
        Ok(stream)
    }
}

impl Drafter for Mtp {
    fn gait(&self) -> Gait {
        Gait::Chain
    }

    fn record_follow(&self, pass: &mut Pass, target: Target) -> Result<()> {
        let features = features(pass, target.ends.width)?;
        let norm = target.ends.final_norm().map(|norm| norm.loaded(target.weights));
        pass.kernels.splice(target.stream, Splice { norm, ..Splice::default() }, &features);
        hand_on(pass, &features, None)?;
        let Some((last, earlier)) = self.parts.layers[..self.parts.caching_layers].split_last() else { return Ok(()) };
        let stream = self.start(pass, target, &features)?;
        earlier.iter().try_for_each(|layer| layer.record(pass, &stream))?;
        last.record_cache(pass, &stream)
    }

    fn record_body(&self, pass: &mut Pass, target: Target, is_first_step: bool) -> Result<()> {
        pass.kernels.to_horizon = self.parts.shares_selection && !is_first_step;
        let features = handed_on(pass, target.ends.width)?;
        let stream = self.start(pass, target, &features)?;
        self.parts.layers.iter().try_for_each(|layer| layer.record(pass, &stream))?;
        hand_on(pass, &stream, Some(self.parts.final_norm))
    }

    fn record_proposals(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()> {
        let stream = draft_stream(pass, target.ends.width)?;
        let input = &mut self.parts.final_norm.of(pass.weights, &stream).at_outputs();
        pass.kernels.product(&target.weights[target.ends.head], input, Epilogue::Store, logits)?;
        pass.kernels.sample(logits, target.sampler)
    }
}
