//! What passes between the scheduler and the runner: a [`ScheduledBatch`] one way, and a [`StepOutput`] back.

use std::ops::Range;

use super::cache::Copies;
use super::request::{Logprobs, RequestId};
use crate::kernels::{LogprobRequest, SampleParams, Step, TOKEN_PLACEHOLDER};

/// One step of the model, and what the host has to prepare before it runs.
#[derive(Default)]
pub struct ScheduledBatch {
    /// The steps of the draft, which run before the model's own.
    pub draft_steps: Vec<DraftStep>,
    pub step: Step,
    pub copies: Copies,
    /// The rows of the step that are given as embeddings, in rising order, each with its values.
    pub embeddings: Vec<(usize, Vec<f32>)>,
    pub sampler_inits: Vec<SamplerInit>,
    pub host_tokens: Vec<HostToken>,
    pub logprob_requests: Vec<LogprobRequest>,
    /// Which of the step's outputs belong to which sequence.
    pub sequences: Vec<SequenceOutputs>,
    /// The step's shape, if its duration is of use in choosing how many tokens to draft.
    pub shape: Option<StepShape>,
}

impl ScheduledBatch {
    /// Samples a token from the step's last output. `top_logprobs` asks for the token's log-probability, and for those
    /// of so many of the likeliest tokens.
    pub fn add_sample(&mut self, params: SampleParams, top_logprobs: Option<usize>) {
        let output = self.step.outputs.len() as u32 - 1;
        let index = self.step.samples.len() as u32;
        if let Some(count) = top_logprobs {
            self.logprob_requests.push(LogprobRequest {
                output,
                token: TOKEN_PLACEHOLDER,
                sample: index,
                top_logprobs: count as u32,
            });
        }
        self.step.samples.push(SampleParams { output, score_row: index, ..params });
    }

    pub fn is_verify_step(&self) -> bool {
        self.shape.is_some_and(StepShape::is_verify_step)
    }

    /// The step's input as `[rows, stride]` f32 values, with zeros in the rows that have a token id. It is empty if no
    /// row is given as an embedding.
    pub fn embedded_rows(&self, stride: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        if self.embeddings.is_empty() {
            return bytes;
        }
        for (row, values) in &self.embeddings {
            bytes.resize(4 * stride * row, 0);
            bytes.extend_from_slice(bytemuck::cast_slice(values));
        }
        bytes.resize(4 * stride * self.step.rows.len(), 0);
        bytes
    }

    /// Whether sampling has to wait for the masks of a grammar.
    pub fn needs_masks(&self) -> bool {
        self.step.samples.iter().any(|params| params.flags & SampleParams::MASKED != 0)
    }
}

/// The shape of a step in which every sequence decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub sequences: usize,
    /// The most draft tokens that any sequence has; 0 in a plain decode step.
    pub length: usize,
}

impl StepShape {
    pub fn is_verify_step(self) -> bool {
        self.length > 0
    }
}

#[derive(Default)]
pub struct DraftStep {
    pub step: Step,
    /// The copies to make within the cache of a draft model.
    pub copies: Copies,
}

/// What the sampler has to know of a sequence with penalties or a logit bias that has just been admitted.
pub struct SamplerInit {
    pub table_row: u32,
    /// The tokens so far, if the request has penalties.
    pub history: Option<PenaltyHistory>,
    pub logit_bias: Vec<(u32, f32)>,
}

/// The tokens that penalties count. The repetition penalty looks at both lists, and the others at the completion.
pub struct PenaltyHistory {
    pub prompt: Vec<u32>,
    pub completion: Vec<u32>,
}

/// A token that the host writes among the sampler's recent tokens, where kernels will look for it: an n-gram draft
/// token, or the token of a prompt that follows a chunk.
pub struct HostToken {
    pub slot: u32,
    pub position: usize,
    pub token: u32,
}

/// The tokens that a grammar allows one of a step's samples to take.
pub struct SampleMask {
    /// The sample's index in its step.
    pub sample: u32,
    /// One bit for each token of the vocabulary.
    pub allowed: Vec<u32>,
}

/// Where in a [`StepOutput`] the results of one sequence are.
pub struct SequenceOutputs {
    pub id: RequestId,
    /// The positions whose logits are to be reported.
    pub logits: Range<usize>,
    /// The output row that has the first of those logits.
    pub first_output: usize,
    /// The positions of the prompt whose tokens' log-probabilities are to be reported.
    pub prompt_logprobs: Range<usize>,
    /// The index of the sequence's first log-probability. Those of sampled tokens follow those of the prompt.
    pub first_logprob: usize,
    /// The indices of its sampled tokens. In a verify step, each but the last verifies a draft token.
    pub samples: Range<usize>,
    /// The class of its draft tokens, by which the draft-length controller keeps acceptance rates.
    pub draft_class: usize,
    /// Whether the step ends the prefill of a request that generates no token.
    pub finishes: bool,
}

impl SequenceOutputs {
    /// The outputs of a sequence that gets nothing from a step.
    pub fn empty(id: RequestId) -> Self {
        Self {
            id,
            logits: 0..0,
            first_output: 0,
            prompt_logprobs: 0..0,
            first_logprob: 0,
            samples: 0..0,
            draft_class: 0,
            finishes: false,
        }
    }

    /// The sequence's new tokens: the accepted draft tokens, and the one that the model sampled after them.
    pub fn accepted_tokens<'a>(&self, sampled: &'a [u32]) -> &'a [u32] {
        let own = &sampled[self.samples.clone()];
        let count = own.iter().take_while(|token| **token != TOKEN_PLACEHOLDER).count();
        &own[..count]
    }
}

/// The results of one step, read back from the GPU.
#[derive(Default)]
pub struct StepOutput {
    pub sequences: Vec<SequenceOutputs>,
    /// The sampled tokens. A sample that came after a rejected draft token is [`TOKEN_PLACEHOLDER`].
    pub sampled: Vec<u32>,
    /// The logits of each output row, up to the last one that a sequence asked for.
    pub logits: Vec<Vec<f32>>,
    /// The answer to each of the batch's requests for log-probabilities.
    pub logprobs: Vec<Logprobs>,
    pub shape: Option<StepShape>,
    /// How long the step held the engine up, unless that included compiling kernels.
    pub seconds: Option<f64>,
}

impl StepOutput {
    pub fn is_verify_step(&self) -> bool {
        self.shape.is_some_and(StepShape::is_verify_step)
    }
}
