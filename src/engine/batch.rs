//! What passes between the scheduler and the runner.

use std::ops::Range;

use super::RequestId;
use super::cache::Copies;
use super::speculation::StepShape;
use crate::kernels::{Draw, Inquiry, Step, TOKEN_FED};

/// A step, and what the host has to see to before it runs.
#[derive(Default)]
pub struct ScheduledBatch {
    /// They run first.
    pub draft_steps: Vec<DraftStep>,
    pub step: Step,
    pub copies: Copies,
    /// The rows that have one, in their order.
    pub embeddings: Vec<(usize, Vec<f32>)>,
    pub sampler_inits: Vec<SamplerInit>,
    pub host_tokens: Vec<HostToken>,
    pub inquiries: Vec<Inquiry>,
    pub sequences: Vec<SequenceOutputs>,
    /// If its time is of use in choosing the length of rounds.
    pub shape: Option<StepShape>,
}

impl ScheduledBatch {
    /// Adds a draw from the step's last output. `alternatives` asks for its log-probability, and for so many others.
    pub fn add_draw(&mut self, draw: Draw, alternatives: Option<usize>) {
        let (output, index) = (self.step.outputs.len() as u32 - 1, self.step.draws.len() as u32);
        let inquiry = |count: usize| Inquiry { output, token: TOKEN_FED, draw: index, alternatives: count as u32 };
        self.inquiries.extend(alternatives.map(inquiry));
        self.step.draws.push(Draw { output, slot: index, ..draw });
    }

    pub fn is_verify_step(&self) -> bool {
        self.shape.is_some_and(|shape| shape.length > 0)
    }

    /// The stream's rows, each `stride` values long; or nothing, if none has an embedding.
    pub fn embedded_rows(&self, stride: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (row, values) in &self.embeddings {
            bytes.resize(4 * stride * row, 0);
            bytes.extend_from_slice(bytemuck::cast_slice(values));
        }
        bytes.resize(if bytes.is_empty() { 0 } else { 4 * stride * self.step.rows.len() }, 0);
        bytes
    }

    pub fn needs_masks(&self) -> bool {
        self.step.draws.iter().any(|draw| draw.flags & Draw::MASKED != 0)
    }
}

#[derive(Default)]
pub struct DraftStep {
    pub step: Step,
    /// Within the draft's own cache.
    pub copies: Copies,
}

/// What sampling has to know of a sequence that has just been seated.
pub struct SamplerInit {
    pub seat: u32,
    /// The prompt and the reply so far, if it has penalties.
    pub history: Option<[Vec<u32>; 2]>,
    pub logit_bias: Vec<(u32, f32)>,
}

/// A token that the GPU did not draw and will look for among those it did: a proposal, or the prompt's next.
pub struct HostToken {
    pub seat: u32,
    pub position: usize,
    pub token: u32,
}

/// What one sequence gets from a step.
pub struct SequenceOutputs {
    pub id: RequestId,
    /// The positions whose logits are to be reported, and the output that has the first of them.
    pub logits: Range<usize>,
    pub first_output: usize,
    /// The positions of the prompt whose tokens' log-probabilities are to be reported.
    pub logprobs: Range<usize>,
    /// The inquiry about the first of them. Those about drawn tokens come after the last.
    pub first_inquiry: usize,
    /// In a round, all but the last verify a proposal.
    pub draws: Range<usize>,
    /// That of its proposals, as the governor counts them.
    pub class: usize,
    /// Whether the step reads the end of a prompt that has no reply.
    pub completes: bool,
}

impl SequenceOutputs {
    /// Its draws, up to the one that replaced a proposal.
    pub fn accepted_tokens<'a>(&self, drawn: &'a [u32]) -> &'a [u32] {
        let own = &drawn[self.draws.clone()];
        &own[..own.iter().take_while(|token| **token != TOKEN_FED).count()]
    }

    /// To nothing.
    pub fn new(id: RequestId) -> Self {
        Self {
            id,
            logits: 0..0,
            first_output: 0,
            logprobs: 0..0,
            first_inquiry: 0,
            draws: 0..0,
            class: 0,
            completes: false,
        }
    }
}

/// What a step gave.
#[derive(Default)]
pub struct StepOutput {
    pub sequences: Vec<SequenceOutputs>,
    /// `TOKEN_FED` for a draw that came after a rejected proposal.
    pub drawn: Vec<u32>,
    /// Of each output, as far as they are claimed.
    pub logits: Vec<Vec<f32>>,
    /// For each inquiry.
    pub logprobs: Vec<super::Logprobs>,
    pub shape: Option<StepShape>,
    /// How long it held the engine up, unless that included compiling kernels.
    pub seconds: Option<f64>,
}

impl StepOutput {
    pub fn is_verify_step(&self) -> bool {
        self.shape.is_some_and(|shape| shape.length > 0)
    }
}
