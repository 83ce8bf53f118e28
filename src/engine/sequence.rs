//! A request under way.

use std::ops::Range;

use super::batch::SamplerInit;
use super::{FinishReason, Matcher, Prompt, Request, RequestId};
use crate::kernels::{Draw, PAGE_TOKENS, TOKEN_FED, TOKEN_NONE};
use crate::{Error, Result};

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
    pub matcher: Option<Box<dyn Matcher>>,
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
            next_logits: if request.prompt_logits || request.prompt_logprobs {
                request.first_logits
            } else {
                tokens.len()
            },
            cached_tokens: None,
            matcher: request.grammar.as_ref().map(|grammar| grammar.start()),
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

    pub fn is_text(&self) -> bool {
        self.tokens[0] != TOKEN_NONE
    }

    /// As a span states it.
    pub fn adapter(&self) -> u32 {
        self.request.adapter.map_or(0, |index| index as u32 + 1)
    }

    /// Whether `other`, which has run `filled` positions, is about to cache a page's worth that this one could use.
    pub fn could_share_next_page(&self, other: &Self, num_computed_tokens: usize) -> bool {
        let end = num_computed_tokens + PAGE_TOKENS;
        self.is_text()
            && self.adapter() == other.adapter()
            && end <= other.prompt_length
            && self.reusable().starts_with(&other.tokens[..end])
    }

    /// The first position after `position` at which its fixed state is worth keeping.
    pub fn next_snapshot(&self, position: usize) -> Option<usize> {
        let marks = self.request.bookmarks.iter().copied().chain([self.prompt_length]);
        marks.filter(|mark| (position + 1..=self.prompt_length).contains(mark)).min()
    }

    pub fn sampler_init(&self, seat: u32) -> SamplerInit {
        let ((prompt, reply), sampling) = (self.tokens.split_at(self.prompt_length), &self.request.sampling);
        let history = sampling.has_penalties().then(|| [prompt.to_vec(), reply.to_vec()]);
        SamplerInit { seat, history, logit_bias: sampling.logit_bias.clone() }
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

    /// Whether, with so many positions run, all that is left to run is the last token of its reply.
    pub fn replies_at(&self, num_computed_tokens: usize) -> bool {
        num_computed_tokens >= self.prompt_length && num_computed_tokens + 1 == self.length()
    }

    /// How many more it may draw.
    pub fn tokens_left(&self) -> usize {
        self.limit - self.length()
    }

    /// For its next token, or for the one after so many proposals. The output and the slot are the caller's to set.
    pub fn draw(&self, seat: u32, proposals_before: usize) -> Draw {
        let sampling = &self.request.sampling;
        // Below this, dividing by the temperature could overflow, and no draw would differ from the greedy one.
        let greedy = sampling.temperature < 1e-6 || sampling.top_k == 1;
        let flag = |on: bool, flag: u32| if on { flag } else { 0 };
        Draw {
            output: 0,
            slot: 0,
            seat,
            position: (self.length() + proposals_before) as u32,
            proposals_before: proposals_before as u32,
            seed: [sampling.seed as u32, (sampling.seed >> 32) as u32],
            temperature: if greedy { 0.0 } else { sampling.temperature },
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            flags: flag(!sampling.logit_bias.is_empty(), Draw::BIASED) | flag(self.matcher.is_some(), Draw::MASKED),
        }
    }

    /// If it has a grammar: the tokens that may come next, and those that may come after each of the proposals. Past a
    /// proposal that the grammar cannot follow, none may.
    pub fn masks(&mut self, proposals: impl Iterator<Item = u32>) -> Result<Vec<Vec<u32>>> {
        let Some(matcher) = &mut self.matcher else { return Ok(Vec::new()) };
        let (mut masks, mut fork) = (vec![matcher.mask()?], None);
        for token in proposals {
            let word = masks.last().and_then(|mask| mask.get(token as usize / 32));
            let goes_on =
                word.is_some_and(|word| word >> (token % 32) & 1 == 1) && !self.request.end_tokens.contains(&token);
            let next = goes_on.then(|| {
                let fork = fork.get_or_insert_with(|| matcher.fork());
                fork.accept(token).and_then(|()| fork.mask()).ok()
            });
            masks.push(next.flatten().unwrap_or_default());
        }
        Ok(masks)
    }

    /// Takes a token that was read back, and says whether it ends the sequence.
    pub fn accept(&mut self, token: u32) -> Result<Option<FinishReason>> {
        if token == TOKEN_NONE {
            // A grammar that failed after a proposal left no token to draw, and can say why.
            self.matcher.as_mut().map(|matcher| matcher.mask()).transpose()?;
            return Err(Error::Checkpoint(
                "the model's logits are not finite; its weights may be damaged, or it may need --precision exact"
                    .into(),
            ));
        }
        self.unread -= 1;
        self.tokens.push(token);
        if self.request.end_tokens.contains(&token) {
            return Ok(Some(FinishReason::Stop));
        }
        self.matcher.as_mut().map(|matcher| matcher.accept(token)).transpose()?;
        Ok((self.tokens.len() == self.limit).then_some(FinishReason::Length))
    }

    fn length(&self) -> usize {
        self.tokens.len() + self.unread
    }
}
