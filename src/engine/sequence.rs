//! A request under way.

use std::ops::Range;

use super::{FinishReason, Prompt, Request, RequestId};
use crate::kernels::{Draw, TOKEN_FED, TOKEN_NONE};

pub struct Sequence {
    pub id: RequestId,
    pub request: Request,
    /// The prompt, with [`TOKEN_NONE`] for each embedding, and the reply as far as it has been read back.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// Draws that have been submitted and not yet read back.
    pub unread: usize,
    /// The first position whose logits are still to be asked for.
    pub next_logits: usize,
    pub cached_tokens: Option<usize>,
    /// The length at which it ends.
    limit: usize,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, width: usize, context: usize) -> Self {
        let tokens = match &request.prompt {
            Prompt::Ids(ids) => ids.clone(),
            Prompt::Embeddings(values) => vec![TOKEN_NONE; values.len() / width],
        };
        Self {
            id,
            prompt_length: tokens.len(),
            unread: 0,
            next_logits: if request.prompt_logits { request.first_logits } else { tokens.len() },
            cached_tokens: None,
            limit: tokens.len().saturating_add(request.max_tokens).min(context),
            tokens,
            request,
        }
    }

    /// The tokens that need not be run again if they are cached. Logits are not kept, so the last one always runs.
    pub fn reusable(&self) -> &[u32] {
        let first_logits = if self.next_logits < self.prompt_length { self.next_logits } else { usize::MAX };
        &self.tokens[..first_logits.min(self.tokens.len() - 1)]
    }

    /// How many positions could run by now. The last token of a reply is drawn but never run.
    pub fn runnable(&self) -> usize {
        self.length().min(self.limit - 1).max(self.prompt_length)
    }

    pub fn token(&self, position: usize) -> u32 {
        self.tokens.get(position).copied().unwrap_or(TOKEN_FED)
    }

    /// Those of `positions` whose logits the caller still waits for.
    pub fn wanted_logits(&self, positions: &Range<usize>) -> Range<usize> {
        let start = positions.start.max(self.next_logits);
        start..positions.end.min(self.prompt_length).max(start)
    }

    /// Whether a token is to be drawn after running up to `end`.
    pub fn draws_at(&self, end: usize) -> bool {
        end == self.length() && end < self.limit
    }

    pub fn only_reads(&self) -> bool {
        self.limit == self.prompt_length
    }

    pub fn next_draw(&mut self, output: u32, seat: u32) -> Draw {
        let position = self.length() as u32;
        self.unread += 1;
        let sampling = &self.request.sampling;
        // Below this, dividing by the temperature could overflow, and no draw would differ from the greedy one.
        let greedy = sampling.temperature < 1e-6 || sampling.top_k == 1;
        Draw {
            output,
            seat,
            position,
            seed: [sampling.seed as u32, (sampling.seed >> 32) as u32],
            temperature: if greedy { 0.0 } else { sampling.temperature },
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
        }
    }

    /// Takes a token that was read back, and says whether it ends the sequence.
    pub fn accept(&mut self, token: u32) -> Option<FinishReason> {
        self.unread -= 1;
        self.tokens.push(token);
        if self.request.end_tokens.contains(&token) {
            Some(FinishReason::Stop)
        } else {
            (self.tokens.len() == self.limit).then_some(FinishReason::Length)
        }
    }

    fn length(&self) -> usize {
        self.tokens.len() + self.unread
    }
}
