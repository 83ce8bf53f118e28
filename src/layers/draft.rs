//! A draft as the engine sees it: something that proposes the next few tokens, for its target to verify in one step.

use super::{Ends, Norm, Pass};
use crate::Result;
use crate::kernels::{Matrix, Sampler, Splice, SplicedRows, Tensor};
use crate::weights::Weights;

/// The steps in which a draft makes its proposals. `n` is the position of the last token, which the target has not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gait {
    /// A step of one row for each proposal, from position `n − 1` on. A row reads the token after its own position. The
    /// draft's cache is in the target's pages.
    Chain,
    /// One step of so many rows from `n` on: the last token, and then masks. Its cache is in the target's pages.
    Block { rows: u32, mask: u32 },
    /// As any model generates, with a cache of its own.
    Model,
}

/// What a draft may borrow.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub ends: &'a Ends,
    pub weights: &'a Weights,
    /// After the last layer.
    pub stream: &'a Tensor,
    pub sampler: &'a Sampler,
}

/// In each method, `pass` has the draft's own weights and state.
pub trait Drafter: Send + Sync {
    fn gait(&self) -> Gait;

    /// The target's layers whose input it reads, side by side in [`tapped`].
    fn taps(&self) -> &[usize] {
        &[]
    }

    /// Fills its cache from the step that the target has just run.
    fn record_follow(&self, _pass: &mut Pass, _target: Target) -> Result<()> {
        Ok(())
    }

    /// One of its own steps, up to the [`draft_stream`].
    fn record_body(&self, pass: &mut Pass, target: Target, is_first_step: bool) -> Result<()>;

    /// From there to the logits of that step's outputs, and to its draws.
    fn record_proposals(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()>;
}

pub fn tapped(pass: &mut Pass, taps: &[usize], target_width: u32) -> Result<Tensor> {
    pass.kernels.tensor("taps", taps.len() as u32 * target_width)
}

pub fn draft_stream(pass: &mut Pass, width: u32) -> Result<Tensor> {
    pass.kernels.tensor("draft stream", width)
}

/// Keeps each sequence's last row, through a norm if there is one, as the feature of its chain's next step.
pub fn hand_on(pass: &mut Pass, rows: &Tensor, norm: Option<Norm>) -> Result<()> {
    let kept = pass.kernels.seat_tensor("next features", rows.width)?;
    let norm = norm.map(|norm| norm.loaded(pass.weights));
    pass.kernels.splice(rows, Splice { norm, rows: SplicedRows::ToSeats, first_column: 0 }, &kept);
    Ok(())
}

/// What was [handed on](hand_on) to the rows of this step.
pub fn handed_on(pass: &mut Pass, width: u32) -> Result<Tensor> {
    let (kept, features) = (pass.kernels.seat_tensor("next features", width)?, features(pass, width)?);
    pass.kernels.splice(&kept, Splice { rows: SplicedRows::FromSeats, ..Splice::default() }, &features);
    Ok(features)
}

pub fn features(pass: &mut Pass, width: u32) -> Result<Tensor> {
    pass.kernels.tensor("features", width)
}

/// How a row of a chain starts: `[norm(embedding of the next token) | norm(feature)]`.
pub struct Pairing {
    pub norms: [Norm; 2],
    /// Whether position 0 has zeros for an embedding.
    pub blank_start: bool,
}

impl Pairing {
    pub fn record(&self, pass: &mut Pass, target: Target, table: &Matrix, features: &Tensor) -> Result<Tensor> {
        let width = features.width;
        let (embedded, pair) = (pass.kernels.tensor("next embedding", width)?, pass.kernels.tensor("pair", 2 * width)?);
        let [first, second] = self.norms.map(|norm| Some(norm.loaded(pass.weights)));
        let rows = if self.blank_start { SplicedRows::BlankStart } else { SplicedRows::Same };
        pass.kernels.embed_next(table, &target.sampler.recent, &embedded);
        pass.kernels.splice(&embedded, Splice { norm: first, rows, first_column: 0 }, &pair);
        pass.kernels.splice(features, Splice { norm: second, rows: SplicedRows::Same, first_column: width }, &pair);
        Ok(pair)
    }
}
