//! The thread that owns an engine and runs every reply on it, as one continuous batch.
//!
//! A front end submits [`Job`]s and receives each one's [`Update`]s on a channel. If the device is lost, the running
//! jobs fail and the engine is loaded again. A second thread makes the [replies] from the engine's tokens.

mod pooling;
mod replies;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pollster::block_on;
pub use pooling::PoolingWorker;
use replies::{Message, Replies};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::chat::ReplyDecoder;
use crate::engine::Limits;
use crate::printable::printable;
use crate::protocol::Update;
use crate::{Engine, Error, Occupancy, Request, RequestId, Result};

/// How often an idle engine checks its device, and whether to give its cache back.
const IDLE_CHECK: Duration = Duration::from_secs(1);
/// The pause before a failed engine is loaded again doubles from the first of these to the second.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(30);
/// Shader compilers, grammar matchers and reply parsers recurse, so each thread gets as large a stack as a main thread has.
pub const STACK_BYTES: usize = 8 << 20;

/// One reply to generate. It is cancelled when its `updates` are no longer received.
pub struct Job {
    pub request: Request,
    pub decoder: ReplyDecoder,
    /// Several jobs may share a channel, so each update comes with this number.
    pub index: usize,
    pub updates: UnboundedSender<(usize, Result<Update, JobError>)>,
    /// The job's place in a bounded queue, which it gives back when it ends.
    pub permit: Option<OwnedSemaphorePermit>,
}

/// Why a job ended without its reply.
#[derive(Debug, thiserror::Error)]
pub enum JobError {
    /// The engine or the decoder refused this job.
    #[error(transparent)]
    Refused(#[from] Error),
    /// This job failed in mid-reply. The others go on.
    #[error("{0}")]
    Failed(String),
    /// The engine is being loaded.
    #[error("{0}")]
    Unavailable(String),
}

/// What the worker has done since it started.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerStats {
    pub occupancy: Occupancy,
    /// These two count the prompts of finished replies.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub cancellations: usize,
    pub engine_failures: usize,
}

impl WorkerStats {
    /// Returns the counts of this worker and of a `later` one together, with what the later one holds.
    pub fn followed_by(self, later: Self) -> Self {
        let (before, after) = (self.occupancy, later.occupancy);
        Self {
            occupancy: Occupancy {
                preemptions: before.preemptions + after.preemptions,
                resizes: before.resizes + after.resizes,
                drafted: before.drafted + after.drafted,
                accepted: before.accepted + after.accepted,
                ..after
            },
            prompt_tokens: self.prompt_tokens + later.prompt_tokens,
            cached_tokens: self.cached_tokens + later.cached_tokens,
            generated_tokens: self.generated_tokens + later.generated_tokens,
            cancellations: self.cancellations + later.cancellations,
            engine_failures: self.engine_failures + later.engine_failures,
        }
    }
}

/// A handle on the thread, which ends once every clone is dropped and its jobs are done.
#[derive(Clone)]
pub struct Worker {
    jobs: Sender<Job>,
    status: Arc<Status>,
}

/// What other threads can know of the engine without waiting for it.
struct Status {
    /// This is an error while the engine is being loaded again.
    limits: Mutex<Result<Limits, String>>,
    stats: Mutex<WorkerStats>,
}

impl Worker {
    /// Starts the thread, which calls `reload` after each failure of the engine.
    pub fn start(
        engine: Engine,
        reload: impl FnMut() -> Result<Engine> + Send + 'static,
    ) -> Result<(Self, JoinHandle<()>)> {
        let (jobs, inbox) = mpsc::channel();
        let stats = WorkerStats { occupancy: engine.occupancy(), ..WorkerStats::default() };
        let status = Arc::new(Status { limits: Ok(engine.limits()).into(), stats: stats.into() });
        let worker = Self { jobs, status: status.clone() };
        Ok((worker, spawn_engine_thread(move || run(engine, reload, &inbox, &status))?))
    }

    /// If the thread has ended, the job's channel closes with no update.
    pub fn submit(&self, job: Job) {
        drop(self.jobs.send(job));
    }

    /// What the engine can take, or why it cannot answer now.
    pub fn limits(&self) -> Result<Limits, JobError> {
        self.status.limits()
    }

    /// Why the engine is being loaded again, if it is.
    #[cfg(feature = "desktop")]
    pub fn failure(&self) -> Option<String> {
        locked(&self.status.limits).clone().err()
    }

    pub fn stats(&self) -> WorkerStats {
        *locked(&self.status.stats)
    }
}

impl Status {
    fn limits(&self) -> Result<Limits, JobError> {
        locked(&self.limits).clone().map_err(JobError::Unavailable)
    }

    fn report_failure(&self, error: &Error) {
        let reason = format!("the engine failed, and is being loaded again: {error}");
        log::warn!("{reason}");
        *locked(&self.limits) = Err(reason);
        locked(&self.stats).occupancy = Occupancy::default();
    }

    /// Tells `job` why the engine cannot answer.
    fn turn_away(&self, job: &Job) {
        if let Err(error) = self.limits() {
            job.send(Err(error));
        }
    }
}

fn spawn_engine_thread(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name("engine".into()).stack_size(STACK_BYTES);
    builder.spawn(work).map_err(Error::io("the engine's thread"))
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns when no more jobs can come.
fn run(mut engine: Engine, mut load: impl FnMut() -> Result<Engine>, inbox: &Receiver<Job>, status: &Status) {
    loop {
        locked(&status.stats).occupancy = engine.occupancy();
        *locked(&status.limits) = Ok(engine.limits());
        if serve(&mut engine, inbox, status).is_ok() {
            return;
        }
        // Dropping a lost device may take a while, so the clients have been answered first.
        drop(engine);
        match reload(&mut load, inbox, status) {
            Some(reloaded) => engine = reloaded,
            None => return,
        }
    }
}

/// Runs jobs until no more can come, or else until the engine fails, which is then reported to its jobs.
fn serve(engine: &mut Engine, inbox: &Receiver<Job>, status: &Status) -> Result<()> {
    thread::scope(|scope| {
        let (replies, messages) = mpsc::channel();
        let (cancel, cancellations) = mpsc::channel();
        let builder = thread::Builder::new().name("replies".into()).stack_size(STACK_BYTES);
        let started = builder.spawn_scoped(scope, move || Replies::new(cancel, status).run(messages));
        let mut batch = Batch { engine, replies, cancellations, status };
        let outcome =
            started.map_err(Error::io("the replies' thread")).and_then(|_| catching_panics(|| batch.run(inbox)));
        if let Err(error) = &outcome {
            status.report_failure(error);
            locked(&status.stats).engine_failures += 1;
        }
        outcome
    })
}

/// Tries `load` until it succeeds, turning jobs away in between. Returns `None` when no more jobs can come.
fn reload(load: &mut impl FnMut() -> Result<Engine>, inbox: &Receiver<Job>, status: &Status) -> Option<Engine> {
    let mut pause = FIRST_RETRY_PAUSE;
    loop {
        let retry_time = Instant::now() + pause;
        loop {
            match inbox.recv_timeout(retry_time.saturating_duration_since(Instant::now())) {
                Ok(job) => status.turn_away(&job),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return None,
            }
        }
        match catching_panics(&mut *load) {
            Ok(engine) => return Some(engine),
            Err(error) => status.report_failure(&error),
        }
        pause = LONGEST_RETRY_PAUSE.min(2 * pause);
    }
}

/// wgpu panics at some calls on a lost device, and so would a bug in the engine. The message tells them apart.
pub fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::Device(describe_panic(&*panic))))
}

fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    format!("an internal error occurred: {}", printable(message.unwrap_or("no message")))
}

impl Job {
    fn send(&self, update: Result<Update, JobError>) {
        // A receiver that has gone is noticed before the next step.
        drop(self.updates.send((self.index, update)));
    }
}

struct Batch<'a> {
    engine: &'a mut Engine,
    replies: Sender<Message>,
    cancellations: Receiver<RequestId>,
    status: &'a Status,
}

impl Batch<'_> {
    fn run(&mut self, inbox: &Receiver<Job>) -> Result<()> {
        loop {
            if self.engine.is_idle() {
                match inbox.recv_timeout(IDLE_CHECK) {
                    Ok(job) => self.start(job),
                    Err(RecvTimeoutError::Timeout) => block_on(self.engine.check_device())?,
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
            for job in inbox.try_iter() {
                self.start(job);
            }
            while let Ok(request) = self.cancellations.try_recv() {
                if let Some(cached_tokens) = self.engine.cancel(request) {
                    self.send(Message::Cancelled { request, cached_tokens });
                }
            }
            locked(&self.status.stats).occupancy = self.engine.occupancy();
            let events = block_on(self.engine.next_events())?;
            self.send(Message::Events(events));
        }
    }

    fn start(&mut self, job: Job) {
        match self.engine.submit(job.request.clone()) {
            Ok(request) => self.send(Message::Started(request, Box::new(job))),
            Err(error) => job.send(Err(error.into())),
        }
    }

    /// A client that has the end of its reply must not find the reply in the statistics, so those are updated first.
    fn send(&self, message: Message) {
        locked(&self.status.stats).occupancy = self.engine.occupancy();
        // The other thread catches its panics, and so listens for as long as this one speaks.
        drop(self.replies.send(message));
    }
}

#[cfg(all(test, feature = "desktop"))]
mod tests {
    use super::*;
    use crate::chat::Settings;
    use crate::{Checkpoint, EngineOptions, Gpu, GpuOptions};

    #[test]
    fn a_shared_engine_says_when_its_device_is_lost_and_comes_back() {
        let checkpoint = block_on(Checkpoint::open("tests/fixtures/llama")).unwrap();
        let settings = block_on(Settings::load_for_continuation(&checkpoint, None)).unwrap();
        let open = || block_on(Gpu::open(&GpuOptions::default())).unwrap();
        let load = move |gpu: &Gpu| block_on(Engine::load(gpu, &checkpoint, &EngineOptions::default(), &mut |_| {}));
        let gpu = open();
        let (allow, allowed) = mpsc::channel::<()>();
        let first = load(&gpu).unwrap();
        let (worker, thread) = Worker::start(first, move || allowed.recv().map(|()| load(&open())).unwrap()).unwrap();
        let first_update = || {
            let (updates, mut receiver) = tokio::sync::mpsc::unbounded_channel();
            let decoder = ReplyDecoder::for_continuation(None, &[1], &settings).unwrap();
            worker.submit(Job {
                request: settings.request(vec![1]).unwrap(),
                decoder,
                index: 0,
                updates,
                permit: None,
            });
            receiver.blocking_recv().unwrap().1
        };

        gpu.lose();
        assert!(first_update().is_err() && worker.failure().is_some());
        allow.send(()).unwrap();
        let is_back = |_| {
            thread::sleep(Duration::from_millis(100));
            matches!(first_update(), Ok(Update::Token { .. }))
        };
        assert!((0..3000).any(is_back));
        assert_eq!(worker.failure(), None);
        drop(worker);
        thread.join().unwrap();
    }
}
