//! A draft as the engine sees it: something that guesses the next few tokens, for its target to verify in one step.

use super::shared_tensors::SavedHiddenState;
use super::{EmbeddingAndHead, Norm, Pass};
use crate::Result;
use crate::kernels::{self, EmbeddedToken, Matrix, RowCopy, RowMapping, Sampler, Scratch, Tensor};
use crate::weights::Weights;

/// The hidden states that a draft's first layer starts from.
pub static DRAFT_INPUT: Scratch = Scratch::new("the draft's input");
/// A draft's logits over its own vocabulary, before they are scattered over the target's.
pub static DRAFT_LOGITS: Scratch = Scratch::new("the draft's own logits");
static NEXT_EMBEDDING: Scratch = Scratch::new("next token's embedding");
static CONCATENATED: Scratch = Scratch::new("embedding and hidden state");

/// The steps in which a draft makes its tokens. `n` is the position of the last token, which the target has not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftMethod {
    /// An autoregressive head (MTP, EAGLE) takes a step of one row for each draft token, from position `n − 1` on. A
    /// row reads the token after its own position. The head's KV cache is in the target's pages.
    AutoregressiveHead,
    /// A block draft takes one step of so many rows from `n` on: the last token, and then mask tokens. Its KV cache is
    /// in the target's pages.
    Block { rows: u32, mask: u32 },
    /// A draft model generates as any model does, with a cache of its own.
    DraftModel,
}

/// What a draft may borrow from its target.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub embedding_and_head: &'a EmbeddingAndHead,
    pub weights: &'a Weights,
    /// The residual stream after the target's last layer.
    pub residual: &'a Tensor,
    pub sampler: &'a Sampler,
}

/// A draft. In each method, `pass` has the draft's own weights and state.
pub trait Drafter: Send + Sync {
    fn method(&self) -> DraftMethod;

    /// Returns the target's layers whose inputs the draft reads, as [`AuxHiddenStates`](super::AuxHiddenStates).
    fn aux_layers(&self) -> &[usize];

    /// Records the draft extend, which fills the draft's cache from the step that the target has just run.
    fn record_extend(&self, pass: &mut Pass, target: Target) -> Result<()>;

    /// Records one of the draft's own steps, up to its [`DraftResidual`](super::DraftResidual).
    fn record_forward(&self, pass: &mut Pass, target: Target, is_first_step: bool) -> Result<()>;

    /// Records the way from there to the logits of that step's outputs, and to its draft tokens.
    fn record_sampling(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()>;
}

/// Keeps each sequence's last row of `hidden`, through a norm if there is one, for its next draft step.
pub fn save_hidden_state(pass: &mut Pass, hidden: &Tensor, norm: Option<Norm>) -> Result<()> {
    let saved = SavedHiddenState { width: hidden.width }.tensor(pass)?;
    let norm = norm.map(|norm| norm.loaded(pass.weights));
    let copy = RowCopy { norm, rows: RowMapping::ToSequenceSlots, first_column: 0 };
    kernels::copy_rows(&mut pass.recorder, hidden, copy, &saved)
}

/// Returns for each row the hidden state that was [saved](save_hidden_state) for its sequence.
pub fn load_hidden_state(pass: &mut Pass, width: u32) -> Result<Tensor> {
    let saved = SavedHiddenState { width }.tensor(pass)?;
    let hidden = pass.recorder.tensor(&DRAFT_INPUT, width)?;
    let copy = RowCopy { rows: RowMapping::FromSequenceSlots, ..RowCopy::default() };
    kernels::copy_rows(&mut pass.recorder, &saved, copy, &hidden)?;
    Ok(hidden)
}

/// Makes the input of an autoregressive head: `[norm(embedding of the next token) | norm(hidden state)]`.
pub struct EmbeddingConcat {
    pub embedding_norm: Norm,
    pub hidden_norm: Norm,
    /// Whether position 0 has zeros for an embedding.
    pub zero_at_start: bool,
}

impl EmbeddingConcat {
    pub fn record(&self, pass: &mut Pass, table: &Matrix, sampler: &Sampler, hidden: &Tensor) -> Result<Tensor> {
        let (recorder, width) = (&mut pass.recorder, hidden.width);
        let embedded = recorder.tensor(&NEXT_EMBEDDING, width)?;
        kernels::embedding(recorder, table, EmbeddedToken::Next, sampler, &embedded)?;

        let output = recorder.tensor(&CONCATENATED, 2 * width)?;
        let rows = if self.zero_at_start { RowMapping::ZeroAtStart } else { RowMapping::Same };
        let first_half = RowCopy { norm: Some(self.embedding_norm.loaded(pass.weights)), rows, first_column: 0 };
        kernels::copy_rows(recorder, &embedded, first_half, &output)?;
        let norm = Some(self.hidden_norm.loaded(pass.weights));
        kernels::copy_rows(recorder, hidden, RowCopy { norm, rows: RowMapping::Same, first_column: width }, &output)?;
        Ok(output)
    }
}
