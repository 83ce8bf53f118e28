//! The requests that the benchmark times. They go through the engine as any other's do.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::engine::MAX_STEP_ROWS;
use crate::{Engine, Error, Event, Prompt, Request, Result};

#[derive(Clone, Copy, Debug)]
pub enum Phase {
    /// Prefills the tokens, and samples one.
    Prefill,
    /// Decodes the tokens. A draft proposes `draft_tokens` for each verify step, or else as many as pay.
    Decode { draft_tokens: Option<usize> },
    /// Prefills the tokens `rows` a step. As in a verify step, each row gets logits, which are reduced on the GPU.
    Verify { rows: usize },
}

/// A workload adds `tokens` tokens to each of `sequences` sequences that have `depth` in the KV cache.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub sequences: usize,
    pub depth: usize,
    pub tokens: usize,
    pub phase: Phase,
    pub temperature: f32,
}

impl Workload {
    pub fn context(self) -> usize {
        self.depth + self.tokens + 1
    }

    /// Leaves each sequence's first `depth` tokens in the cache, and nothing after them.
    pub async fn fill_cache(self, engine: &mut Engine) -> Result<()> {
        if self.context() > engine.context() {
            return Err(Error::request(format!("this benchmark needs a --context of {}", self.context())));
        }
        for sequence in 0..self.sequences {
            engine.submit(self.request(engine, sequence, None, 0))?;
        }
        drain(engine).await.map(drop)
    }

    /// Submits the requests of one timing. Each `round` has other tokens.
    pub fn submit(self, engine: &mut Engine, round: usize) -> Result<()> {
        for sequence in 0..self.sequences {
            let request = match self.phase {
                Phase::Prefill => self.request(engine, sequence, Some((round, self.tokens)), 1),
                Phase::Decode { draft_tokens } => {
                    engine.restart_speculation(draft_tokens);
                    self.request(engine, sequence, Some((round, 1)), self.tokens)
                }
                Phase::Verify { rows } => {
                    engine.set_chunk(rows);
                    let request = self.request(engine, sequence, Some((round, self.tokens)), 0);
                    Request { prompt_logprobs: true, first_logits: self.depth, ..request }
                }
            };
            engine.submit(request)?;
        }
        Ok(())
    }

    pub async fn run(self, engine: &mut Engine, round: usize) -> Result<()> {
        self.submit(engine, round)?;
        let cached = drain(engine).await?;
        engine.set_chunk(MAX_STEP_ROWS);
        match cached.into_iter().find(|cached| *cached < self.depth) {
            Some(cached) => Err(Error::OutOfMemory(format!("the cache kept only {cached} of {} tokens", self.depth))),
            None => Ok(()),
        }
    }

    /// Returns a request for the sequence's own start, followed in a round by so many more tokens. The start is a whole prompt, so that the
    /// prefix cache gives all of it to the rounds, also where it ends inside a page.
    fn request(self, engine: &Engine, sequence: usize, rest: Option<(usize, usize)>, max_tokens: usize) -> Request {
        let random = |key: [usize; 3]| {
            let mut hasher = DefaultHasher::new();
            key.hash(&mut hasher);
            // Token 0 is kept for a filling of no depth, so that no round finds anything of that one cached.
            (1 + hasher.finish() % (engine.vocab_size() as u64 - 1).max(1)) as u32
        };
        let mut ids: Vec<u32> = (0..self.depth).map(|position| random([sequence, position, usize::MAX])).collect();
        match rest {
            Some((round, tokens)) => ids.extend((0..tokens).map(|position| random([sequence, position, round]))),
            None if ids.is_empty() => ids.push(0),
            None => {}
        }
        let mut request = Request::generate(Prompt::Ids(ids), max_tokens);
        request.adapter = engine.only_adapter();
        request.sampling.temperature = self.temperature;
        request.sampling.seed = sequence as u64;
        request
    }
}

/// Runs all requests to their end, and says how many tokens each found cached.
async fn drain(engine: &mut Engine) -> Result<Vec<usize>> {
    let mut cached = Vec::new();
    while !engine.is_idle() {
        for (_, event) in engine.next_events().await? {
            match event {
                Event::Finished { cached_tokens, .. } => cached.push(cached_tokens),
                Event::Failed { message } => return Err(Error::request(message)),
                _ => {}
            }
        }
    }
    Ok(cached)
}
