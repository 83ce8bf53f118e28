//! Token ids in, token ids out. A step is three moves: the scheduler picks rows, the runner submits them, and the
//! scheduler accounts for what comes back.

mod batch;
mod cache;
mod flight;
mod grammar;
mod loading;
#[cfg(feature = "cli")]
mod measure;
mod options;
mod pacer;
mod part;
mod placement;
mod plans;
mod request;
mod runner;
mod scheduler;
mod sequence;
mod sizing;
mod speculation;
#[cfg_attr(target_arch = "wasm32", allow(dead_code, reason = "a browser offers one adapter"))]
mod stages;
mod survey;
#[cfg(test)]
mod tests;

use cache as seats; // RENAME
use cache::{CacheManager, PrefixCache, SlidingWindowCache, StatePool};
pub use grammar::{Grammar, Matcher};
pub use options::{Draft, EngineOptions};
#[cfg(feature = "cli")]
pub use placement::{Placed, Room, place};
pub use request::{Event, FinishReason, Limits, Logprobs, Prompt, Request, RequestId, Sampling};
use runner::Runner;
pub use scheduler::Occupancy;
use scheduler::Scheduler;
use sequence::Sequence;
#[cfg(any(feature = "cli", feature = "web"))]
pub use sizing::SMALLEST_DEFAULT_CONTEXT;
#[cfg(not(target_arch = "wasm32"))]
pub use survey::quantize;
pub use survey::{Inspection, inspect};
#[cfg(feature = "mpi")]
pub use {
    loading::LastStage,
    stages::{Assignment, Parcel, Stage, Transport, Upstream, pause},
};

use crate::Result;
use crate::kernels::MAX_ROWS;

/// A model on a GPU, running any number of requests as one batch.
///
/// Requests share a prefix cache, which outlasts them, so the start that a prompt has in common with an earlier
/// sequence is not computed again. [`Request::cache_salt`] says which requests share it.
pub struct Engine {
    scheduler: Scheduler,
    runner: Runner,
    /// Collected and not yet handed over.
    events: Vec<(RequestId, Event)>,
    submitted: u64,
    limits: Limits,
    chunk: usize,
    bits_per_weight: f64,
}

impl Engine {
    /// Queues a request. It starts with the next [`step`](Self::step) or [`next_events`](Self::next_events).
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.limits)?;
        let id = RequestId(self.submitted);
        self.submitted += 1;
        self.scheduler.add(Sequence::new(id, request, self.limits.width, self.limits.context));
        Ok(id)
    }

    /// Ends a request, which then has no more events. If it was running, says how many of its prompt's tokens it had
    /// found in the cache.
    pub fn cancel(&mut self, id: RequestId) -> Option<usize> {
        self.events.retain(|(owner, _)| *owner != id);
        self.scheduler.remove(id)?.cached_tokens
    }

    /// Takes what the GPU has finished and gives it more to do, without waiting for it.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        while let Some(results) = self.runner.collect()? {
            self.scheduler.update_from_output(results, &mut self.events);
        }
        self.submit_steps()?;
        Ok(std::mem::take(&mut self.events))
    }

    /// Waits for the GPU to finish one step, and gives its events. A step in the middle of a prompt has none.
    pub async fn next_events(&mut self) -> Result<Vec<(RequestId, Event)>> {
        self.submit_steps()?;
        self.runner.wait().await?;
        self.step()
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.events.is_empty()
    }

    /// How many requests there are, and what they hold.
    pub fn occupancy(&self) -> Occupancy {
        self.scheduler.occupancy()
    }

    /// The longest sequence, reply included.
    pub fn context(&self) -> usize {
        self.limits.context
    }

    /// Token ids are below this.
    pub fn vocab_size(&self) -> usize {
        self.limits.vocabulary
    }

    /// The width of an embedding.
    pub fn hidden_size(&self) -> usize {
        self.limits.width
    }

    /// The weights' memory, scales included, over their number.
    pub fn bits_per_weight(&self) -> f64 {
        self.bits_per_weight
    }

    fn submit_steps(&mut self) -> Result<()> {
        loop {
            self.runner.advance(|sequences, recent| self.scheduler.masks(sequences, recent, &mut self.events))?;
            let chunk = self.runner.room().map(|paced_chunk| paced_chunk.min(self.chunk).min(MAX_ROWS));
            let Some(batch) = chunk.and_then(|chunk| self.scheduler.schedule(chunk)) else { return Ok(()) };
            self.runner.submit(batch)?;
        }
    }
}
