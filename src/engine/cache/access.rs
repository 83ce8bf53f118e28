//! Who may reuse what the prefix cache holds.
//!
//! A request learns how much of its prompt was cached, from `cached_tokens` and from its own latency. If a match could
//! end after any token, a client could read another's prompt by guessing one token at a time. So requests share only
//! within a [`Namespace`], and there a match ends at a page boundary or at a [`ResumePoint`].

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

use crate::engine::request::{Request, RequestId};

/// A keyed 128-bit hash. The keys are random for each process, so a client cannot look for collisions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest([u64; 2]);

impl Digest {
    fn of(value: &(impl Hash + ?Sized)) -> Self {
        static KEYS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);
        Self([KEYS[0].hash_one(value), KEYS[1].hash_one(value)])
    }
}

/// A part of the prefix cache. Sequences in different namespaces share nothing and never wait for one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Namespace {
    scope: Scope,
    /// The LoRA adapter, which changes the keys and values that a token gives.
    lora: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Scope {
    /// All requests with this `cache_salt`. A digest stands for the salt, so a long salt takes no more memory.
    Salt(Digest),
    /// One request with `cache_prompt` off. It still finds its own pages after it has been preempted.
    Private(RequestId),
}

impl Namespace {
    pub fn of(id: RequestId, request: &Request) -> Self {
        let scope =
            if request.cache_prompt { Scope::Salt(Digest::of(&request.cache_salt)) } else { Scope::Private(id) };
        Self { scope, lora: request.adapter }
    }

    /// The same scope in the cache of a draft model, which runs without LoRA adapters.
    pub fn without_lora(self) -> Self {
        Self { lora: None, ..self }
    }

    pub fn is_private(self) -> bool {
        matches!(self.scope, Scope::Private(_))
    }
}

/// A position inside a page from which some requests may continue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResumePoint {
    /// The number of tokens before the point, counted from the start of the sequence.
    pub position: usize,
    pub access: Access,
}

/// Which of the requests that match the tokens before a [`ResumePoint`] may continue from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// All of them may, because the point is the end of a whole prompt, or of a prompt and its reply.
    Anyone,
    /// A prefill stopped half way here. Only a request that starts with all that it was to compute may continue it.
    StartsWith { length: usize, digest: Digest },
    /// This request was preempted here. Other clients can cause preemptions, so no other request may see the point.
    Only(RequestId),
}

impl Access {
    pub fn starts_with(tokens: &[u32]) -> Self {
        Self::StartsWith { length: tokens.len(), digest: Digest::of(tokens) }
    }

    pub fn admits(self, id: RequestId, tokens: &[u32]) -> bool {
        match self {
            Self::Anyone => true,
            Self::StartsWith { length, digest } => tokens.get(..length).is_some_and(|it| Digest::of(it) == digest),
            Self::Only(owner) => owner == id,
        }
    }
}
