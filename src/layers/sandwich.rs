//! The joint between two half-layers in a model that normalises both their inputs and their outputs.

use super::{Blueprint, Pass, Small};
use crate::Result;
use crate::kernels::{SandwichOutputs, SandwichWeights, StreamChange, Tensor};
use crate::weights::{MatrixId, TensorId, VectorId};

/// What follows a joint.
pub struct Intake {
    /// That of its norm.
    pub gain: TensorId,
    /// The matrix that reads the norm's result, unless that is the head.
    pub reader: Option<MatrixId>,
    /// A matrix that reads a blend of that and the token's embedding, and the logit of the norm's share in it.
    pub blend: Option<(MatrixId, TensorId)>,
}

/// `x += norm(update)`, and the next norm of `x`.
#[derive(Clone)]
pub struct Sandwich {
    table: VectorId,
    width: u32,
    epsilon: f32,
    readers: Vec<MatrixId>,
}

impl Sandwich {
    /// A model's first has no update, and so no gain for one.
    pub fn declare(
        blueprint: &mut Blueprint,
        width: u32,
        epsilon: f32,
        update_gain: Option<TensorId>,
        next: Intake,
    ) -> Self {
        let (blend_reader, logit) = next.blend.unzip();
        let parts = [
            update_gain.map_or(Small::Filled(width, 0.0), Small::Stored),
            Small::Stored(next.gain),
            logit.map_or(Small::Filled(1, 0.0), Small::Stored),
        ];
        let table = blueprint.table(parts, |[update_gain, gain, logit]| {
            SandwichWeights { update_gain, gain, share: 1.0 / (1.0 + (-logit[0]).exp()) }.table()
        });
        Self { table, width, epsilon, readers: next.reader.into_iter().chain(blend_reader).collect() }
    }

    /// Where it leaves the inputs of what follows. Between two devices, each has one side of it, and those are floats.
    pub fn outputs(&self, pass: &mut Pass) -> Result<SandwichOutputs> {
        let readers: Option<Vec<_>> = self.readers.iter().map(|id| pass.weights.matrix(*id)).collect();
        let readers = readers.filter(|_| pass.weights.vector(self.table).is_some()).unwrap_or_default();
        pass.kernels.sandwich_outputs(self.width, self.readers.len() > 1, &readers)
    }

    pub fn record(&self, pass: &mut Pass, change: StreamChange, stream: &Tensor) -> Result<()> {
        let outputs = self.outputs(pass)?;
        pass.kernels.sandwich(&pass.weights[self.table], self.epsilon, change, stream, &outputs)
    }
}
