//! A model that is a hash of all that a real one would read.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::engine::{Grammar, Matcher};
use crate::kernels::TOKEN_NONE;
use crate::{Event, FinishReason, Logprobs, Prompt, Request, Result};

/// The vocabulary is small, so that prompts agree by chance and end tokens come up.
pub const VOCABULARY: usize = 23;

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Computes a position's hidden state, which is also what it caches, from its token and the hidden states before it.
pub fn hidden_state(token: u32, adapter: u32, earlier: &[u64]) -> u64 {
    hash((token, adapter, earlier.iter().fold(0u64, |sum, hidden_state| sum.rotate_left(7) ^ hidden_state)))
}

pub fn logits(hidden_state: u64) -> Vec<f32> {
    vec![(hidden_state >> 40) as f32]
}

pub fn logprobs(hidden_state: u64, token: u32) -> Logprobs {
    Logprobs { chosen: (hash((hidden_state, token)) >> 40) as f32, likeliest: Vec::new() }
}

/// A grammar that allows one token, which follows from all before it.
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

/// The tokens that penalties look at.
#[derive(Clone, Default, Hash)]
pub struct History {
    pub prompt: Vec<u32>,
    pub completion: Vec<u32>,
}

pub fn token(hidden_state: u64, seed: u64, position: usize, penalised: Option<&History>) -> u32 {
    (hash((hidden_state, seed, position, penalised)) % VOCABULARY as u64) as u32
}

/// Returns the events that a request gets with the model to itself. An embedding is one value, which acts as a token.
pub fn alone(request: &Request, context: usize) -> Vec<Event> {
    let (inputs, prompt) = match &request.prompt {
        Prompt::Ids(ids) => (ids.clone(), ids.clone()),
        Prompt::Embeddings(values) => (values.iter().map(|it| *it as u32).collect(), vec![TOKEN_NONE; values.len()]),
    };
    let mut hidden_states = Vec::new();
    let mut events = Vec::new();
    let mut history = History { prompt, completion: Vec::new() };
    let adapter = request.adapter.map_or(0, |index| index as u32 + 1);
    for (position, input) in inputs.iter().enumerate() {
        hidden_states.push(hidden_state(*input, adapter, &hidden_states));
        if request.prompt_logits && position >= request.first_logits {
            events.push(Event::Logits { position, logits: logits(hidden_states[position]) });
        }
        if let Some(next) = inputs.get(position + 1).filter(|_| request.prompt_logprobs) {
            events.push(Event::PromptLogprobs {
                position: position + 1,
                logprobs: logprobs(hidden_states[position], *next),
            });
        }
    }
    let (mut reason, mut matcher) = (FinishReason::Length, request.grammar.as_ref().map(|grammar| grammar.start()));
    while history.completion.len() < request.max_tokens
        && hidden_states.len() < context
        && reason == FinishReason::Length
    {
        let (penalised, last) =
            (request.sampling.has_penalties().then_some(&history), hidden_states[hidden_states.len() - 1]);
        let forced = matcher.as_mut().map(|matcher| matcher.mask().unwrap()[0].ilog2());
        let id = forced.unwrap_or(token(last, request.sampling.seed, hidden_states.len(), penalised));
        if let Some(matcher) = &mut matcher {
            matcher.accept(id).unwrap();
        }
        events.push(Event::Token { id, logprobs: request.logprobs.map(|_| logprobs(last, id)) });
        history.completion.push(id);
        hidden_states.push(hidden_state(id, adapter, &hidden_states));
        if request.end_tokens.contains(&id) {
            reason = FinishReason::Stop;
        }
    }
    events.push(Event::Finished { reason, cached_tokens: 0 });
    events
}
