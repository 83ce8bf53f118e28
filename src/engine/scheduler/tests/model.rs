//! A model that is a hash of all that a real one would read.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::engine::{Grammar, Matcher};
use crate::kernels::TOKEN_NONE;
use crate::{Event, FinishReason, Logprobs, Prompt, Request, Result};

/// Small, so that prompts agree by chance and end tokens come up.
pub const VOCABULARY: usize = 23;

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A position's stream, which is also what it caches, from its token and the streams before it.
pub fn stream(token: u32, adapter: u32, earlier: &[u64]) -> u64 {
    hash((token, adapter, earlier.iter().fold(0u64, |sum, stream| sum.rotate_left(7) ^ stream)))
}

pub fn logits(stream: u64) -> Vec<f32> {
    vec![(stream >> 40) as f32]
}

pub fn logprobs(stream: u64, token: u32) -> Logprobs {
    Logprobs { chosen: (hash((stream, token)) >> 40) as f32, likeliest: Vec::new() }
}

/// Allows one token, which follows from all before it.
#[derive(Clone, Copy, Debug)]
pub struct Chain(pub u64);

impl Grammar for Chain {
    fn start(&self) -> Box<dyn Matcher> {
        Box::new(*self)
    }
}

impl Matcher for Chain {
    fn mask(&mut self) -> Result<Vec<u32>> {
        Ok(vec![1 << (self.0 % VOCABULARY as u64)])
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.0 = hash((self.0, token));
        Ok(())
    }

    fn fork(&self) -> Box<dyn Matcher> {
        self.start()
    }
}

/// A prompt and its reply so far.
pub type History = (Vec<u32>, Vec<u32>);

pub fn token(stream: u64, seed: u64, position: usize, penalised: Option<&History>) -> u32 {
    (hash((stream, seed, position, penalised)) % VOCABULARY as u64) as u32
}

/// What a request gets with the model to itself. An embedding is one value, which acts as a token.
pub fn alone(request: &Request, context: usize) -> Vec<Event> {
    let (inputs, prompt): History = match &request.prompt {
        Prompt::Ids(ids) => (ids.clone(), ids.clone()),
        Prompt::Embeddings(values) => (values.iter().map(|it| *it as u32).collect(), vec![TOKEN_NONE; values.len()]),
    };
    let (mut streams, mut events, mut history) = (Vec::new(), Vec::new(), (prompt, Vec::new()));
    let adapter = request.adapter.map_or(0, |index| index as u32 + 1);
    for (position, input) in inputs.iter().enumerate() {
        streams.push(stream(*input, adapter, &streams));
        if request.prompt_logits && position >= request.first_logits {
            events.push(Event::Logits { position, logits: logits(streams[position]) });
        }
        if let Some(next) = inputs.get(position + 1).filter(|_| request.prompt_logprobs) {
            events.push(Event::PromptLogprobs { position: position + 1, logprobs: logprobs(streams[position], *next) });
        }
    }
    let (mut reason, mut matcher) = (FinishReason::Length, request.grammar.as_ref().map(|grammar| grammar.start()));
    while history.1.len() < request.max_tokens && streams.len() < context && reason == FinishReason::Length {
        let (penalised, last) = (request.sampling.has_penalties().then_some(&history), streams[streams.len() - 1]);
        let forced = matcher.as_mut().map(|matcher| matcher.mask().unwrap()[0].ilog2());
        let id = forced.unwrap_or(token(last, request.sampling.seed, streams.len(), penalised));
        matcher.iter_mut().for_each(|matcher| matcher.accept(id).unwrap());
        events.push(Event::Token { id, logprobs: request.logprobs.map(|_| logprobs(last, id)) });
        history.1.push(id);
        streams.push(stream(id, adapter, &streams));
        reason = if request.end_tokens.contains(&id) { FinishReason::Stop } else { reason };
    }
    events.push(Event::Finished { reason, cached_tokens: 0 });
    events
}
