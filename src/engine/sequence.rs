//! A request under way: its tokens so far, and what it still needs from the GPU.

use std::ops::Range;

use super::batch::{PenaltyHistory, SamplerInit};
use super::cache::{CacheQuery, Namespace, SequenceCache};
use super::masks::{Masker, Spawn};
use super::request::{FinishReason, Prompt, Request, RequestId};
use crate::kernels::{PAGE_TOKENS, SampleParams, TOKEN_NONE, TOKEN_PLACEHOLDER};
use crate::{Error, Result};

/// Below this temperature, dividing by it could overflow, and no sample would differ from the greedy one.
const GREEDY_TEMPERATURE: f32 = 1e-6;

pub struct Sequence {
    pub id: RequestId,
    /// The request. The token ids of its prompt have been moved to `tokens`.
    pub request: Request,
    pub namespace: Namespace,
    /// The prompt, with [`TOKEN_NONE`] for each embedding, and the completion as far as it has been read back.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// How many tokens the GPU has been asked to sample that have not been read back yet.
    pub pending_tokens: usize,
    /// The first position of the prompt whose logits have still to be asked for.
    pub next_logits: usize,
    /// How many tokens the prefix cache had when the sequence was first admitted.
    pub cached_tokens: Option<usize>,
    /// The older sequence whose prefill this one is waiting to reuse.
    pub awaited_prefix: Option<SharedPrefix>,
    /// The state of the request's grammar, if it has one.
    pub masker: Option<Masker>,
    /// The length at which the sequence ends, prompt included.
    max_length: usize,
}

/// The first `length` tokens of the prompt of the request `owner`.
#[derive(Clone, Copy, Debug)]
pub struct SharedPrefix {
    pub owner: RequestId,
    pub length: usize,
}

/// A sequence that has been admitted to the batch, with its part of the cache.
pub struct RunningSequence {
    pub sequence: Sequence,
    pub cache: SequenceCache,
}

impl RunningSequence {
    /// How many positions could run now and have not been submitted.
    pub fn remaining_rows(&self) -> usize {
        self.sequence.runnable_length() - self.cache.num_computed_tokens
    }

    /// Whether its prefill is over. A preempted sequence is in prefill again while it recomputes its completion.
    pub fn is_decoding(&self) -> bool {
        self.cache.num_computed_tokens >= self.sequence.prompt_length && self.remaining_rows() <= 1
    }

    /// Whether a verify step could start here: only the completion's last token is left to run, and the slot has
    /// the hidden state of the position before it, which a draft head reads.
    pub fn can_speculate(&self) -> bool {
        let computed = self.cache.num_computed_tokens;
        self.cache.has_run && computed >= self.sequence.prompt_length && computed + 1 == self.sequence.length()
    }
}

impl Sequence {
    pub fn new(id: RequestId, mut request: Request, hidden_size: usize, context: usize) -> Self {
        let tokens = match &mut request.prompt {
            Prompt::Ids(ids) => std::mem::take(ids),
            Prompt::Embeddings(values) => vec![TOKEN_NONE; values.len() / hidden_size],
        };
        let wants_logits = request.prompt_logits || request.prompt_logprobs;
        Self {
            id,
            namespace: Namespace::of(id, &request),
            prompt_length: tokens.len(),
            pending_tokens: 0,
            next_logits: if wants_logits { request.first_logits } else { tokens.len() },
            cached_tokens: None,
            awaited_prefix: None,
            masker: request.grammar.clone().map(|grammar| Masker::new(grammar, &request.end_tokens)),
            max_length: tokens.len().saturating_add(request.max_tokens).min(context),
            tokens,
            request,
        }
    }

    pub fn cache_query(&self) -> CacheQuery<'_> {
        // Logits are not cached, so the last token always runs, and so does each whose logits were asked for.
        let mut max_cached = self.tokens.len() - 1;
        if self.next_logits < self.prompt_length {
            max_cached = max_cached.min(self.next_logits);
        }
        let Self { id, namespace, prompt_length, .. } = *self;
        let needs_table_row = self.needs_table_row();
        CacheQuery { id, namespace, tokens: &self.tokens, prompt_length, max_cached, needs_table_row }
    }

    /// Whether the sampler has to keep token counts or a logit bias for the sequence.
    pub fn needs_table_row(&self) -> bool {
        self.request.sampling.has_penalties() || !self.request.sampling.logit_bias.is_empty()
    }

    /// Whether the prompt is token ids rather than embeddings.
    pub fn is_text(&self) -> bool {
        self.tokens[0] != TOKEN_NONE
    }

    /// The LoRA adapter as the kernels number it: from 1, with 0 for none.
    pub fn lora_number(&self) -> u32 {
        self.request.adapter.map_or(0, |index| index as u32 + 1)
    }

    /// The first position after `position` at which a snapshot of the recurrent state is worth keeping.
    ///
    /// A later prompt that differs after a bookmark can match only whole pages, so the snapshot is taken at the page
    /// boundary before it. A repeat of the whole prompt can also use a bookmark just before the last token.
    pub fn next_snapshot(&self, position: usize) -> Option<usize> {
        if self.namespace.is_private() {
            return None;
        }
        let bookmarks = self.request.bookmarks.iter().copied().filter(|bookmark| *bookmark <= self.prompt_length);
        let boundaries = bookmarks.clone().map(|bookmark| bookmark / PAGE_TOKENS * PAGE_TOKENS);
        let before_last_token = bookmarks.filter(|bookmark| bookmark + 1 == self.prompt_length);
        boundaries.chain(before_last_token).chain([self.prompt_length]).filter(|snapshot| *snapshot > position).min()
    }

    pub fn sampler_init(&self, table_row: u32) -> SamplerInit {
        let sampling = &self.request.sampling;
        let (prompt, completion) = self.tokens.split_at(self.prompt_length);
        let history = sampling
            .has_penalties()
            .then(|| PenaltyHistory { prompt: prompt.to_vec(), completion: completion.to_vec() });
        SamplerInit { table_row, history, logit_bias: sampling.logit_bias.clone() }
    }

    /// How many positions could have run by now. The last token of a completion is sampled but never run.
    pub fn runnable_length(&self) -> usize {
        self.length().min(self.max_length - 1).max(self.prompt_length)
    }

    /// The token at a position, or the placeholder for one that only the GPU knows so far.
    pub fn token(&self, position: usize) -> u32 {
        self.tokens.get(position).copied().unwrap_or(TOKEN_PLACEHOLDER)
    }

    /// The part of `positions` whose logits the caller still waits for.
    pub fn wanted_logits(&self, positions: &Range<usize>) -> Range<usize> {
        let start = positions.start.max(self.next_logits);
        start..positions.end.min(self.prompt_length).max(start)
    }

    /// Whether a token is to be sampled after running up to `end`.
    pub fn samples_at(&self, end: usize) -> bool {
        end == self.length() && end < self.max_length
    }

    /// Whether the request generates no token.
    pub fn is_prefill_only(&self) -> bool {
        self.max_length == self.prompt_length
    }

    /// How many more tokens may be sampled.
    pub fn tokens_left(&self) -> usize {
        self.max_length - self.length()
    }

    /// The parameters for sampling the next token, or the one after `drafts_before` draft tokens. The caller says
    /// which logits to read and where to keep the scores.
    pub fn sample_params(&self, cache: &SequenceCache, drafts_before: usize) -> SampleParams {
        let sampling = &self.request.sampling;
        let is_greedy = sampling.temperature < GREEDY_TEMPERATURE || sampling.top_k == 1;
        let mut flags = 0;
        if !sampling.logit_bias.is_empty() {
            flags |= SampleParams::BIASED;
        }
        if self.masker.as_ref().is_some_and(|masker| self.pending_tokens + drafts_before >= masker.free_tokens()) {
            flags |= SampleParams::MASKED;
        }
        SampleParams {
            output: 0,
            score_row: 0,
            sequence_slot: cache.slot,
            table_row: cache.table_row.unwrap_or(0),
            position: (self.length() + drafts_before) as u32,
            drafts_before: drafts_before as u32,
            seed: [sampling.seed as u32, (sampling.seed >> 32) as u32],
            temperature: if is_greedy { 0.0 } else { sampling.temperature },
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            flags,
        }
    }

    /// Whether a step that sampled the next token would probably wait for its mask for longer than `patience` seconds.
    /// If so, the mask is started as soon as the tokens before it are known.
    pub fn awaits_slow_mask(&mut self, patience: f64, spawn: Spawn) -> bool {
        let is_over = self.tokens_left() == 0;
        let Some(masker) = &mut self.masker else { return false };
        if is_over || masker.seconds <= patience || self.pending_tokens < masker.free_tokens() {
            return false;
        }
        if self.pending_tokens > 0 {
            return true;
        }
        masker.start(Vec::new(), spawn);
        !masker.is_ready()
    }

    /// Appends a token that was read back, and says whether it ends the sequence.
    pub fn append(&mut self, token: u32) -> Result<Option<FinishReason>> {
        if token == TOKEN_NONE {
            // A grammar that failed after a draft token left no token to sample, and can say why.
            if let Some(masker) = &mut self.masker {
                masker.check()?;
            }
            return Err(Error::Checkpoint(
                "the model's logits are not finite; its weights may be damaged, or it may need exact precision".into(),
            ));
        }
        self.pending_tokens -= 1;
        self.tokens.push(token);
        if self.request.end_tokens.contains(&token) {
            return Ok(Some(FinishReason::Stop));
        }
        if let Some(masker) = &mut self.masker {
            masker.accept(token)?;
        }
        Ok((self.tokens.len() == self.max_length).then_some(FinishReason::Length))
    }

    /// The number of tokens, counting those that have not been read back.
    fn length(&self) -> usize {
        self.tokens.len() + self.pending_tokens
    }
}
