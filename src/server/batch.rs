//! Turns a parsed request into the engine's requests, one for each reply, within the limits on what one may ask for.

use axum::http::StatusCode;
use tokio::sync::OwnedSemaphorePermit;

use super::access::Tenant;
use super::call::Call;
use crate::chat::{Conversation, ReplyDecoder};
use crate::engine::Limits;
use crate::protocol::{ApiError, Generation};
use crate::{Error, Request, Result};

/// Each reply holds its own copy of its prompt, so the prompts of a request's replies have a limit in total.
const MAX_PROMPT_TOKENS: usize = 1 << 23;
/// A request for several replies may ask for this many log-probabilities, counting each of the likeliest tokens.
const MAX_LOGPROBS: usize = 1 << 20;
/// Each reply under a grammar keeps a parser whose memory grows with its length.
const MAX_CONSTRAINED_REPLIES: usize = 128;

/// The replies that one request asks for.
pub struct Batch {
    pub replies: Vec<(Request, ReplyDecoder)>,
    /// This has a permit of the server's queue for each reply.
    pub permits: OwnedSemaphorePermit,
    pub replies_per_prompt: usize,
    pub is_streamed: bool,
    /// Each prompt counts once, however many replies it has.
    pub prompt_tokens: usize,
    pub limits: Limits,
    adapter: Option<usize>,
    tenant: Tenant,
    reply_count: usize,
}

impl Batch {
    /// Takes places in the queue for the replies to `prompts` prompts, before any time is spent on those.
    pub fn admit(call: &Call, generation: &Generation, prompts: usize) -> Result<Self, ApiError> {
        let limits = call.model.generator()?.worker.limits()?;
        let queue = call.server.queue(&call.choice.offer.name, limits.max_sequences);
        let capacity = queue.capacity;
        let reply_count = prompts.saturating_mul(generation.replies_per_prompt);
        if !(1..=capacity).contains(&reply_count) {
            let limit = format!("it must be from 1 to {capacity}, which --max-queue raises");
            return Err(Error::request(format!("the request asks for {reply_count} replies; {limit}")).into());
        }
        let permits = queue.permits.clone().try_acquire_many_owned(reply_count as u32).map_err(|_| {
            let message = format!("the queue is full: --max-sequences and --max-queue allow {capacity} replies");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
        })?;
        Ok(Self {
            replies: Vec::new(),
            permits,
            replies_per_prompt: generation.replies_per_prompt,
            is_streamed: generation.is_streamed,
            prompt_tokens: 0,
            limits,
            adapter: call.choice.adapter,
            tenant: call.tenant,
            reply_count,
        })
    }

    /// The replies that are the assistant's next turn in `conversation`.
    pub fn for_chat(call: &Call, generation: &Generation, conversation: &Conversation) -> Result<Self, ApiError> {
        let chat = call.model.generator()?.text.chat()?;
        let mut batch = Self::admit(call, generation, 1)?;
        let (request, decoder) = chat.prepare_within(conversation, &generation.settings, batch.limits.context)?;
        batch.add_prompt(generation, request, &decoder)?;
        Ok(batch)
    }

    /// Adds the replies to the prompt of `request`.
    pub fn add_prompt(&mut self, generation: &Generation, mut request: Request, decoder: &ReplyDecoder) -> Result<()> {
        generation.apply_to(&mut request, self.tenant.0);
        request.adapter = self.adapter;
        request.check(self.limits)?;
        if request.grammar.is_some() && self.reply_count > MAX_CONSTRAINED_REPLIES {
            let problem = format!("is over {MAX_CONSTRAINED_REPLIES}, the limit for replies that follow a grammar");
            return Err(Error::invalid_param("n", problem));
        }
        self.prompt_tokens += request.ids().len();
        if self.reply_count > 1 {
            if self.prompt_tokens * self.replies_per_prompt > MAX_PROMPT_TOKENS {
                let message =
                    format!("the prompts of the request's replies have more than {MAX_PROMPT_TOKENS} tokens in all");
                return Err(Error::request(format!("{message}; ask for fewer replies at a time")));
            }
            self.limit_logprobs(&mut request, generation.settings.max_tokens.is_some())?;
        }
        for _ in 0..self.replies_per_prompt {
            self.replies.push((request.clone(), decoder.clone()));
            request.sampling.seed = request.sampling.seed.wrapping_add(Generation::SEED_STEP);
        }
        Ok(())
    }

    /// Holds one reply to its share of [`MAX_LOGPROBS`]. If the client has set no limit on its length, the share is one.
    fn limit_logprobs(&self, request: &mut Request, has_token_limit: bool) -> Result<()> {
        let Some(likeliest) = request.logprobs else { return Ok(()) };
        let most_positions = MAX_LOGPROBS / self.reply_count / (likeliest + 1);
        let prompt_length = request.ids().len();
        let scored = if request.prompt_logprobs { prompt_length } else { 0 };
        if !has_token_limit {
            request.max_tokens = most_positions.saturating_sub(scored).max(1);
        }
        if scored + request.max_tokens.min(self.limits.context - prompt_length) > most_positions {
            let problem =
                format!("asks for more than {MAX_LOGPROBS} values in all; ask for fewer replies or tokens at a time");
            return Err(Error::invalid_param("logprobs", problem));
        }
        Ok(())
    }
}
