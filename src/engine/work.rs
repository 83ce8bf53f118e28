//! What passes between the scheduler and the runner.

use std::ops::Range;

use super::RequestId;
use super::seats::Copies;
use crate::kernels::{Inquiry, Step};

/// A step, and what the host has to see to before it runs.
#[derive(Default)]
pub struct Work {
    pub step: Step,
    pub copies: Copies,
    /// The first row, and the `[rows, width]` values that start there.
    pub embeddings: Vec<(usize, Vec<f32>)>,
    pub seatings: Vec<Seating>,
    pub inquiries: Vec<Inquiry>,
    pub claims: Vec<Claim>,
}

/// What sampling has to know of a sequence that has just been seated.
pub struct Seating {
    pub seat: u32,
    /// The prompt and the reply so far, if it has penalties.
    pub history: Option<[Vec<u32>; 2]>,
    pub logit_bias: Vec<(u32, f32)>,
}

/// What one sequence gets from a step.
pub struct Claim {
    pub id: RequestId,
    /// The positions whose logits are to be reported, and the output that has the first of them.
    pub logits: Range<usize>,
    pub first_output: usize,
    /// The positions of the prompt whose tokens' log-probabilities are to be reported.
    pub logprobs: Range<usize>,
    /// The inquiry about the first of them. One about the drawn token would come after the last.
    pub first_inquiry: usize,
    pub draw: Option<usize>,
    /// Whether the step reads the end of a prompt that has no reply.
    pub completes: bool,
}

/// What a step gave.
#[derive(Default)]
pub struct Results {
    pub claims: Vec<Claim>,
    pub drawn: Vec<u32>,
    /// Of each output, as far as they are claimed.
    pub logits: Vec<Vec<f32>>,
    /// For each inquiry.
    pub logprobs: Vec<super::Logprobs>,
}
