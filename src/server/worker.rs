//! The thread that owns the engine.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use pollster::block_on;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use super::ApiError;
use super::metrics::Metrics;
use crate::chat::{Reply, ReplyDecoder, ReplyEvent};
use crate::engine::Limits;
use crate::{Engine, Error, Event, Logprobs, Occupancy, Request, RequestId, Result};

/// How often an idle device is checked.
const IDLE_CHECK: Duration = Duration::from_secs(1);
/// The pauses before a failed engine is loaded again double from the first to the second.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];

/// One reply to make. It is cancelled when its `updates` are no longer received.
pub struct Job {
    pub request: Request,
    pub decoder: ReplyDecoder,
    /// Its index among the replies of one HTTP request.
    pub choice: usize,
    pub updates: UnboundedSender<(usize, Result<Update, ApiError>)>,
    /// In the queue, if it came by HTTP.
    pub place: Option<OwnedSemaphorePermit>,
}

pub enum Update {
    /// For each token of the prompt but the first, if they were asked for.
    Prompt(Logprobs),
    /// A token, and the part of the reply that it settles.
    Token { id: u32, logprobs: Option<Logprobs>, events: Vec<ReplyEvent> },
    /// The last one, with what had been held back.
    Done { events: Vec<ReplyEvent>, reply: Reply, cached_tokens: usize },
}

/// What handlers can know of the engine without waiting for it.
#[derive(Default)]
pub struct Monitor {
    /// `None` until the first load ends; an error while the engine is being loaded again.
    state: Mutex<Option<Result<Limits, String>>>,
    metrics: Mutex<Metrics>,
}

impl Monitor {
    /// Fails unless the engine can answer.
    pub fn limits(&self) -> Result<Limits, ApiError> {
        let state = locked(&self.state).clone().unwrap_or_else(|| Err("the model is still loading".into()));
        state.map_err(|reason| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason))
    }

    /// Why the engine is being loaded again, if it is.
    #[cfg(feature = "desktop")]
    pub fn failure(&self) -> Option<String> {
        locked(&self.state).clone()?.err()
    }

    pub fn metrics(&self) -> MutexGuard<'_, Metrics> {
        locked(&self.metrics)
    }

    fn report_failure(&self, error: &Error) {
        let reason = format!("the engine failed, and is being loaded again: {error}");
        log::warn!("{reason}");
        *locked(&self.state) = Some(Err(reason));
        self.metrics().occupancy = Occupancy::default();
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns when no more jobs can come, or if the engine cannot be loaded the first time.
pub fn run(mut load: impl FnMut() -> Result<Engine>, inbox: &Receiver<Job>, monitor: &Monitor) -> Result<()> {
    let (mut loaded, mut pause) = (Ok(without_panic(&mut load)?), RETRY_PAUSES[0]);
    loop {
        let mut running = HashMap::new();
        let served = loaded.and_then(|mut engine| {
            (*locked(&monitor.state), pause) = (Some(Ok(engine.limits())), RETRY_PAUSES[0]);
            let served = without_panic(|| Batch { engine: &mut engine, running: &mut running, monitor }.serve(inbox));
            // Dropping a lost device may take a while, and clients should not wait for that.
            served.inspect_err(|error| {
                monitor.report_failure(error);
                monitor.metrics().engine_failures += 1;
                running.drain().for_each(|(_, it)| refuse(&it.job, monitor));
            })
        });
        if served.is_ok() {
            return Ok(());
        }
        // Jobs may have been on their way.
        let retry_time = Instant::now() + pause;
        loop {
            match inbox.recv_timeout(retry_time.saturating_duration_since(Instant::now())) {
                Ok(job) => refuse(&job, monitor),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
        pause = RETRY_PAUSES[1].min(2 * pause);
        loaded = without_panic(&mut load).inspect_err(|error| monitor.report_failure(error));
    }
}

/// wgpu panics at some calls on a lost device.
fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::Device("the device stopped answering".into())))
}

fn refuse(job: &Job, monitor: &Monitor) {
    if let Err(error) = monitor.limits() {
        job.send(Err(error));
    }
}

impl Job {
    fn send(&self, update: Result<Update, ApiError>) {
        // A client that has hung up is noticed before the next step.
        drop(self.updates.send((self.choice, update)));
    }
}

struct Running {
    job: Job,
    /// Until its first token.
    waiting_since: Option<Instant>,
}

struct Batch<'a> {
    engine: &'a mut Engine,
    running: &'a mut HashMap<RequestId, Running>,
    monitor: &'a Monitor,
}

impl Batch<'_> {
    fn serve(&mut self, inbox: &Receiver<Job>) -> Result<()> {
        loop {
            self.monitor.metrics().occupancy = self.engine.occupancy();
            if self.engine.is_idle() {
                match inbox.recv_timeout(IDLE_CHECK) {
                    Ok(job) => self.start(job),
                    Err(RecvTimeoutError::Timeout) => block_on(self.engine.check_device())?,
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
            inbox.try_iter().for_each(|job| self.start(job));
            for (id, _) in self.running.extract_if(|_, it| it.job.updates.is_closed()) {
                self.engine.cancel(id);
                self.monitor.metrics().cancellations += 1;
            }
            for (id, event) in block_on(self.engine.next_events())? {
                if let Err(error) = self.pass_on(id, event) {
                    self.engine.cancel(id);
                    if let Some(Running { job, .. }) = self.running.remove(&id) {
                        job.send(Err(error));
                    }
                }
            }
        }
    }

    fn start(&mut self, job: Job) {
        match self.engine.submit(job.request.clone()) {
            Ok(id) => drop(self.running.insert(id, Running { job, waiting_since: Some(Instant::now()) })),
            Err(error) => job.send(Err(error.into())),
        }
    }

    fn pass_on(&mut self, request: RequestId, event: Event) -> Result<(), ApiError> {
        let Some(Running { job, waiting_since }) = self.running.get_mut(&request) else { return Ok(()) };
        let ending = match event {
            Event::PromptLogprobs { logprobs, .. } => {
                job.send(Ok(Update::Prompt(logprobs)));
                None
            }
            Event::Token { id, logprobs } if !job.decoder.is_done() => {
                let mut metrics = self.monitor.metrics();
                metrics.generated_tokens += 1;
                if let Some(start) = waiting_since.take() {
                    metrics.count_first_token(start.elapsed());
                }
                let events = job.decoder.push(id)?;
                job.send(Ok(Update::Token { id, logprobs, events }));
                // If the engine has ended the request too, its last event is still to come.
                job.decoder.is_done().then(|| self.engine.cancel(request)).flatten().map(|cached| (cached, Vec::new()))
            }
            Event::Finished { reason, cached_tokens } => Some((cached_tokens, job.decoder.finish(reason)?)),
            Event::Failed { message } => return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)),
            _ => None,
        };
        if let Some((cached_tokens, events)) = ending
            && let Some(Running { job, .. }) = self.running.remove(&request)
        {
            let mut metrics = self.monitor.metrics();
            metrics.prompt_tokens += job.request.ids().len();
            metrics.cached_tokens += cached_tokens;
            metrics.occupancy = self.engine.occupancy();
            // The client may ask again as soon as it has the end.
            drop(job.place);
            let update = Update::Done { events, reply: job.decoder.reply().clone(), cached_tokens };
            drop(job.updates.send((job.choice, Ok(update))));
        }
        Ok(())
    }
}
