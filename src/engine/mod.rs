//! Token ids in, token ids out. A step is three moves: the scheduler picks rows, the runner submits them, and the
//! scheduler accounts for what comes back.

#[cfg(feature = "cli")]
mod measure;
mod options;
mod pacer;
mod plans;
mod request;
mod runner;
mod scheduler;
mod seats;
mod sequence;
mod sizing;
mod survey;
#[cfg(test)]
mod tests;

pub use options::EngineOptions;
use plans::Plans;
pub use request::{Event, FinishReason, Prompt, Request, RequestId, Sampling};
use runner::Runner;
use scheduler::Scheduler;
use seats::{Rings, Seats};
use sequence::Sequence;
#[cfg(feature = "cli")]
pub use sizing::SMALLEST_DEFAULT_CONTEXT;
use survey::Survey;
#[cfg(not(target_arch = "wasm32"))]
pub use survey::quantize;
pub use survey::{Inspection, inspect};

use crate::weights::Weights;
use crate::{Checkpoint, Error, Gpu, Progress, Result};

/// A model on a GPU, running any number of requests as one batch.
///
/// It keeps the cache of finished requests, so a prompt that starts like an earlier sequence is not read again.
pub struct Engine {
    scheduler: Scheduler,
    runner: Runner,
    /// Collected and not yet handed over.
    events: Vec<(RequestId, Event)>,
    submitted: u64,
    context: usize,
    chunk: usize,
    bits_per_weight: f64,
}

impl Engine {
    /// Checks the checkpoint and that it fits, then streams its weights to the GPU.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let survey = Survey::new(checkpoint).await?;
        options.check(&survey.model)?;
        let layout = survey.layout(options.quant)?;
        let sizes = sizing::sizes(gpu, &survey, layout.bytes(), options)?;
        let Survey { model, blueprint, .. } = survey;
        let weights = Weights::load(gpu, checkpoint, &blueprint.weights, &layout, progress).await?;
        let plans = Plans::new(gpu, model, weights, &blueprint.state, &sizes, options.precision).await?;
        gpu.finish().await?;
        let rings = blueprint.state.shortest_ring().map(|shortest| Rings { shortest, context: sizes.context });
        Ok(Self {
            scheduler: Scheduler::new(
                Seats::new(sizes.seats, sizes.pages, blueprint.state.bytes_per_slot() > 0).with_rings(rings),
                sizes.outputs,
            ),
            runner: Runner::new(gpu, plans)?,
            events: Vec::new(),
            submitted: 0,
            context: sizes.context,
            chunk: options.chunk,
            bits_per_weight: layout.bits_per_weight(),
        })
    }

    /// Queues a request. It starts with the next [`step`](Self::step) or [`next_events`](Self::next_events).
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.vocab_size(), self.hidden_size(), self.context)?;
        let id = RequestId(self.submitted);
        self.submitted += 1;
        self.scheduler.add(Sequence::new(id, request, self.hidden_size(), self.context));
        Ok(id)
    }

    /// Ends a request, if it is still under way. It has no more events.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.remove(id);
        self.events.retain(|(owner, _)| *owner != id);
    }

    /// Takes what the GPU has finished and gives it more to do, without waiting for it.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        let (vocabulary, stride) = (self.vocab_size(), self.runner.plans.logits.stride() as usize);
        while let Some(results) = self.runner.collect()? {
            let logits_of = |output: usize| results.logits[output * stride..][..vocabulary].to_vec();
            if self.scheduler.account(&results.claims, &results.drawn, logits_of, &mut self.events).is_some() {
                return Err(Error::Checkpoint(
                    "the model's logits are not finite; its weights may be damaged, or it may need --precision exact"
                        .into(),
                ));
            }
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

    /// The longest sequence, reply included.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Token ids are below this.
    pub fn vocab_size(&self) -> usize {
        self.runner.plans.model.ends.vocabulary as usize
    }

    /// The width of an embedding.
    pub fn hidden_size(&self) -> usize {
        self.runner.plans.model.ends.width as usize
    }

    /// The weights' memory, scales included, over their number.
    pub fn bits_per_weight(&self) -> f64 {
        self.bits_per_weight
    }

    fn submit_steps(&mut self) -> Result<()> {
        self.runner
            .fill(|paced_chunk| self.scheduler.schedule(self.chunk.min(paced_chunk).min(crate::kernels::MAX_ROWS)))
    }
}
