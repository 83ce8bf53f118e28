//! The thread that owns a pooling model, and runs the inputs of all requests on it as shared batches.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use pollster::block_on;
use tokio::sync::oneshot;

use super::{JobError, WorkerStats, catching_panics, locked, spawn_engine_thread};
use crate::engine::{PoolingEngine, PoolingInput};
use crate::{Error, Result};

/// The jobs share about so many tokens in each batch, so that a query does not wait for a whole corpus.
const BATCH_TOKENS: usize = 16_384;

/// A handle on the thread, which ends once this is dropped.
pub struct PoolingWorker {
    jobs: Sender<Job>,
    stats: Arc<Mutex<WorkerStats>>,
}

struct Job {
    inputs: std::vec::IntoIter<PoolingInput>,
    /// The results of the inputs that have been taken.
    results: Vec<Vec<f32>>,
    answer: oneshot::Sender<Result<Vec<Vec<f32>>, JobError>>,
}

impl PoolingWorker {
    /// Starts the thread. After a failure of the device, the next job makes it call `reload`.
    pub fn start(
        engine: PoolingEngine,
        reload: impl FnMut() -> Result<PoolingEngine> + Send + 'static,
    ) -> Result<(Self, JoinHandle<()>)> {
        let ((jobs, inbox), stats) = (mpsc::channel(), Arc::default());
        let worker = Self { jobs, stats: Arc::clone(&stats) };
        Ok((worker, spawn_engine_thread(move || serve(Some(engine), reload, &inbox, &stats))?))
    }

    /// Returns the result of each input. Dropping the future cancels what has not been run.
    pub async fn run(&self, inputs: Vec<PoolingInput>) -> Result<Vec<Vec<f32>>, JobError> {
        let (answer, results) = oneshot::channel();
        drop(self.jobs.send(Job { inputs: inputs.into_iter(), results: Vec::new(), answer }));
        results.await.map_err(|_| JobError::Unavailable("the engine has stopped".into()))?
    }

    pub fn stats(&self) -> WorkerStats {
        *locked(&self.stats)
    }
}

impl Job {
    /// Takes inputs until they have `tokens` tokens or more.
    fn take(&mut self, mut tokens: usize) -> Vec<PoolingInput> {
        let mut taken = Vec::new();
        while tokens > 0
            && let Some(input) = self.inputs.next()
        {
            tokens = tokens.saturating_sub(input.ids.len());
            taken.push(input);
        }
        taken
    }
}

fn serve(
    mut engine: Option<PoolingEngine>,
    mut reload: impl FnMut() -> Result<PoolingEngine>,
    inbox: &Receiver<Job>,
    stats: &Mutex<WorkerStats>,
) {
    let mut jobs = Vec::new();
    loop {
        if jobs.is_empty() {
            let Ok(job) = inbox.recv() else { return };
            jobs.push(job);
        }
        jobs.extend(inbox.try_iter());
        locked(stats).cancellations += jobs.extract_if(.., |job| job.answer.is_closed()).count();
        locked(stats).occupancy.running = jobs.len();

        let share = BATCH_TOKENS.div_ceil(jobs.len().max(1));
        let shares: Vec<Vec<PoolingInput>> = jobs.iter_mut().map(|job| job.take(share)).collect();
        let batch = shares.concat();
        let outcome = catching_panics(|| match &mut engine {
            Some(engine) => block_on(engine.run(&batch)),
            None => block_on(engine.insert(reload()?).run(&batch)),
        });
        match outcome {
            Ok(results) => {
                let mut results = results.into_iter();
                jobs.iter_mut()
                    .zip(shares)
                    .for_each(|(job, share)| job.results.extend(results.by_ref().take(share.len())));
                let done: Vec<Job> = jobs.extract_if(.., |job| job.inputs.len() == 0).collect();
                let mut stats = locked(stats);
                stats.prompt_tokens += batch.iter().map(|input| input.ids.len()).sum::<usize>();
                stats.occupancy.running = jobs.len();
                done.into_iter().for_each(|job| drop(job.answer.send(Ok(job.results))));
            }
            Err(error) => {
                let is_lost = !matches!(error, Error::Request(_));
                let failure = if is_lost { JobError::Unavailable } else { JobError::Failed };
                locked(stats).occupancy.running = 0;
                jobs.drain(..).for_each(|job| drop(job.answer.send(Err(failure(error.to_string())))));
                if is_lost && engine.take().is_some() {
                    locked(stats).engine_failures += 1;
                }
            }
        }
    }
}
