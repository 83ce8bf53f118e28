//! The engine: token ids in, token ids out. A step is three moves: the scheduler picks rows, the runner submits them,
//! and the scheduler accounts for what comes back.
//!
//! The folders import one another in one direction only. Each may use those above it in this list:
//!
//! | folder | job |
//! |---|---|
//! | `cache/` | block tables, the prefix cache, recurrent states and sliding windows |
//! | `speculation/` | plans the drafts and verify steps of speculative decoding |
//! | `scheduler/` | continuous batching: admission, preemption, each step's token budget, and when the cache grows |
//! | `runner/` | records plans, submits steps and reads their results back |
//! | `parallel/` | the other devices of a model that is split by layers or sharded |
//! | `load/` | declares a model, plans its memory and uploads it |
//! | `check/` | tries a GPU on small cases with known results |
//! | `pooling/` | runs embedding models and cross-encoders, which need no scheduler and keep no cache |

mod batch;
mod cache;
#[cfg(not(target_arch = "wasm32"))]
mod calibrate;
mod check;
mod grammar;
mod load;
mod masks;
#[cfg(feature = "cli")]
mod measure;
mod memory;
mod options;
mod parallel;
mod pooling;
mod request;
mod runner;
mod scheduler;
mod sequence;
mod speculation;
#[cfg(not(target_arch = "wasm32"))]
mod split_startup;
mod startup;
#[cfg(test)]
mod tests;

pub use check::{CheckReport, CheckResult, check};
pub use grammar::{Grammar, Matcher};
#[cfg(any(feature = "cli", feature = "desktop", feature = "web"))]
pub use load::MemoryPlan;
#[cfg(any(feature = "desktop", feature = "web"))]
pub use load::SMALLEST_DEFAULT_CONTEXT;
#[cfg(feature = "cli")]
pub use load::{DeviceMemory, Placed, inspect_for, place};
pub use load::{Inspection, inspect};
use memory::CacheClock;
pub use options::{Draft, EngineOptions, Parallelism};
pub use pooling::{PoolingEngine, PoolingInput, PoolingShape};
pub use request::{Event, FinishReason, Limits, Logprobs, Prompt, Request, RequestId, Sampling};
pub use runner::Precompile;
use runner::Runner;
#[cfg(feature = "mpi")]
pub use runner::{MicroBatch, PipelineClient, StageConfig};
pub use scheduler::Occupancy;
use scheduler::Scheduler;
use sequence::Sequence;
#[cfg(not(target_arch = "wasm32"))]
pub use {
    calibrate::calibrate,
    load::{quantize, quantize_calibrated, read_imatrix},
};
#[cfg(feature = "mpi")]
pub use {
    parallel::{Stage, ranks_per_stage},
    runner::Transport,
    startup::{OtherDevices, OwnStage},
};

use crate::Result;
use crate::kernels::MAX_ROWS;
#[cfg(feature = "cli")]
pub(crate) use crate::{
    gpu::KernelTime,
    kernels::{MAX_ROWS as MAX_STEP_ROWS, MAX_SPANS as MAX_SEQUENCES, copy_bytes_per_second},
};

/// A model on a GPU, running any number of requests as one batch.
///
/// Requests share a prefix cache, which outlasts them, so the start that a prompt has in common with an earlier
/// sequence is not computed again. [`Request::cache_salt`] says which requests share it.
///
/// The cache starts small and grows as requests need it. If there is no memory for that, they wait until there is.
pub struct Engine {
    scheduler: Scheduler,
    runner: Runner,
    cache_clock: CacheClock,
    /// The events that have not been handed to the caller yet.
    events: Vec<(RequestId, Event)>,
    /// The number of requests so far, which gives the next one its id.
    submitted: u64,
    limits: Limits,
    /// The most rows of prefill in one step.
    chunk: usize,
    bits_per_weight: f64,
}

impl Engine {
    /// Queues a request. It starts with the next [`step`](Self::step) or [`next_events`](Self::next_events).
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.limits)?;
        let id = RequestId(self.submitted);
        self.submitted += 1;
        self.cache_clock.note_busy();
        self.scheduler.add(Sequence::new(id, request, self.limits.width, self.limits.context));
        Ok(id)
    }

    /// Ends a request, which then has no more events. If it was running, says how many of its prompt's tokens it had
    /// found in the cache.
    pub fn cancel(&mut self, id: RequestId) -> Option<usize> {
        self.events.retain(|(owner, _)| *owner != id);
        self.scheduler.remove(id)?.cached_tokens
    }

    /// Takes what the GPU has finished and gives it more to do, without waiting for it except under tensor parallelism.
    /// Once the engine has been idle for [`EngineOptions::cache_idle`], these calls give the cache's memory back.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        self.keep_time();
        self.collect_steps()?;
        // Under tensor parallelism it takes a whole forward pass to submit a step, which events must not wait for.
        if self.events.is_empty() || !self.runner.model.is_sharded() {
            self.submit_steps()?;
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// Waits for the GPU to finish one step, and gives its events. A step in the middle of a prompt has none.
    pub async fn next_events(&mut self) -> Result<Vec<(RequestId, Event)>> {
        self.submit_steps()?;
        self.wait_for_memory().await?;
        self.prepare_growth();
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

    /// The bits that a weight takes on average, scales included.
    pub fn bits_per_weight(&self) -> f64 {
        self.bits_per_weight
    }

    /// Names the optional features of the device that have not failed a check or been rejected.
    #[cfg(all(feature = "web", target_arch = "wasm32"))]
    pub(crate) fn features(&self) -> Vec<&'static str> {
        self.runner.model.caps().feature_names()
    }

    #[cfg(feature = "http")]
    pub(crate) fn limits(&self) -> Limits {
        self.limits
    }

    /// Fails if the device has been lost, which an idle engine would not notice.
    #[cfg(feature = "http")]
    pub(crate) async fn check_device(&self) -> Result<()> {
        self.runner.gpu.finish().await
    }

    fn collect_steps(&mut self) -> Result<()> {
        while let Some(output) = self.runner.collect()? {
            self.scheduler.update_from_output(output, &mut self.events);
        }
        Ok(())
    }

    fn submit_steps(&mut self) -> Result<()> {
        loop {
            self.runner.advance(|sequences, recent| self.scheduler.masks(sequences, recent, &mut self.events))?;
            self.poll_resize()?;
            let Some(budget) = self.runner.prefill_budget() else { return Ok(()) };
            if self.start_resize() {
                continue;
            }
            match self.scheduler.schedule(budget.min(self.chunk).min(MAX_ROWS)) {
                Some(batch) => self.runner.submit(batch)?,
                // Admission may have found the cache too small.
                None if self.start_resize() => {}
                None => return Ok(()),
            }
        }
    }
}
