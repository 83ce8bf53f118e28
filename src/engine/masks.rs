//! Computes a request's grammar masks on other threads, where there are any, so that those of a batch are made side
//! by side, and a slow one can be made while the batch goes on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use web_time::Instant;

use super::grammar::{Grammar, Matcher};
use crate::{Error, Result};

/// Runs a job, at once or on another thread.
pub type Spawn = fn(Box<dyn FnOnce() + Send>);

/// Runs a job on the threads that all engines share for their masks.
pub fn spawn(job: Box<dyn FnOnce() + Send>) {
    #[cfg(not(target_arch = "wasm32"))]
    {
        use std::sync::LazyLock;

        use rayon::{ThreadPool, ThreadPoolBuilder};

        /// Matchers recurse, so each thread gets as large a stack as a main thread has.
        const STACK_BYTES: usize = 8 << 20;
        static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
            ThreadPoolBuilder::new().thread_name(|index| format!("masks {index}")).stack_size(STACK_BYTES).build().ok()
        });
        if let Some(pool) = &*POOL {
            return pool.spawn(job);
        }
    }
    job();
}

/// One mask for the next token, and one for the token after each draft token.
type Masks = Vec<Vec<u32>>;

struct Computed {
    matcher: Box<dyn Matcher>,
    masks: Result<Masks>,
    seconds: f64,
}

/// Follows one completion through its grammar.
pub struct Masker {
    grammar: Arc<dyn Grammar>,
    end_tokens: Arc<[u32]>,
    /// The matcher can be large, so it is made only with the first mask. It is away while a job runs.
    matcher: Option<Box<dyn Matcher>>,
    job: Option<Receiver<Computed>>,
    /// What the last job gave, until it is taken.
    masks: Option<Result<Masks>>,
    /// How long each mask of the last job took.
    pub seconds: f64,
}

impl Masker {
    pub fn new(grammar: Arc<dyn Grammar>, end_tokens: &[u32]) -> Self {
        Self { grammar, end_tokens: end_tokens.into(), matcher: None, job: None, masks: None, seconds: 0.0 }
    }

    /// How many of the next tokens are sure to need no mask.
    pub fn free_tokens(&self) -> usize {
        self.matcher.as_ref().map_or(0, |matcher| matcher.free_tokens())
    }

    /// Starts on the masks for the next token and for the token after each draft token, unless that has been done.
    pub fn start(&mut self, draft_tokens: Vec<u32>, spawn: Spawn) {
        if !draft_tokens.is_empty() {
            self.join();
            self.masks.take_if(|masks| masks.is_ok());
        }
        if self.job.is_some() || self.masks.is_some() {
            return;
        }
        let (grammar, end_tokens, matcher) = (self.grammar.clone(), self.end_tokens.clone(), self.matcher.take());
        let (sender, receiver) = channel();
        self.job = Some(receiver);
        let compute = move || {
            let mut matcher = matcher.unwrap_or_else(|| grammar.start());
            let start = Instant::now();
            let masks = compute_masks(&mut *matcher, &draft_tokens, &end_tokens);
            let seconds = start.elapsed().as_secs_f64() / (draft_tokens.len() + 1) as f64;
            // Nobody listens if the request has been cancelled meanwhile.
            drop(sender.send(Computed { matcher, masks, seconds }));
        };
        // A panic drops the sender, which fails this request and no other.
        spawn(Box::new(move || drop(catch_unwind(AssertUnwindSafe(compute)))));
    }

    /// Whether the masks that were started are done.
    pub fn is_ready(&mut self) -> bool {
        match self.job.as_ref().map(Receiver::try_recv) {
            Some(Err(std::sync::mpsc::TryRecvError::Empty)) => return false,
            Some(outcome) => self.receive(outcome.ok()),
            None => {}
        }
        true
    }

    /// Waits for the masks that were started. After a draft token that the grammar cannot follow, they are empty.
    pub fn take(&mut self) -> Result<Masks> {
        self.join();
        self.masks.take().unwrap_or(Ok(Vec::new()))
    }

    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.take()?;
        self.matcher.as_mut().map_or(Ok(()), |matcher| matcher.accept(token))
    }

    /// Fails if the grammar has no mask for the next token, and says why.
    pub fn check(&mut self) -> Result<()> {
        self.start(Vec::new(), |job| job());
        self.take().map(drop)
    }

    fn join(&mut self) {
        if let Some(job) = &self.job {
            self.receive(job.recv().ok());
        }
    }

    fn receive(&mut self, computed: Option<Computed>) {
        self.job = None;
        let Some(Computed { matcher, masks, seconds }) = computed else {
            self.masks = Some(Err(Error::request("an internal error occurred in the request's grammar")));
            return;
        };
        self.matcher = Some(matcher);
        self.masks = Some(masks);
        self.seconds = seconds;
    }
}

fn compute_masks(matcher: &mut dyn Matcher, draft_tokens: &[u32], end_tokens: &[u32]) -> Result<Masks> {
    let mut masks = vec![matcher.mask()?];
    let mut fork = None;
    for &token in draft_tokens {
        let word = masks.last().and_then(|mask| mask.get(token as usize / 32));
        let is_allowed = word.is_some_and(|word| (word >> (token % 32)) & 1 == 1);
        let mut mask = Vec::new();
        if is_allowed && !end_tokens.contains(&token) {
            let fork = fork.get_or_insert_with(|| matcher.fork());
            mask = fork.accept(token).and_then(|()| fork.mask()).unwrap_or_default();
        }
        masks.push(mask);
    }
    Ok(masks)
}
