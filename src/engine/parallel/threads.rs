//! Runs each device of a sharded model on a thread of its own, since the ranks of a group wait for each other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use web_time::Instant;

use super::{Shutdown, Stage};
use crate::engine::runner::{MicroBatch, Transport};
use crate::parallel::pause;
use crate::{Error, Result};

/// A thread polls for this long after its last step, since the next one then starts sooner than if it slept.
const LONGEST_POLL: Duration = Duration::from_millis(5);

/// The pipeline of one rank, through stages that each have a thread.
pub struct ThreadPipeline {
    /// The threads end once this has been dropped.
    first: Option<Sender<MicroBatch>>,
    last: Receiver<MicroBatch>,
    threads: Vec<JoinHandle<()>>,
    shutdown: Shutdown,
}

impl ThreadPipeline {
    pub fn start(stages: Vec<Stage>, shutdown: &Shutdown) -> Result<Self> {
        let (first, last) = channel();
        let mut pipeline = Self { first: Some(first), last, threads: Vec::new(), shutdown: shutdown.clone() };
        for stage in stages {
            let (outbox, next) = channel();
            let (inbox, shutdown) = (std::mem::replace(&mut pipeline.last, next), shutdown.clone());
            let name = stage.name();
            let thread = std::thread::Builder::new().name(name.clone()).spawn(move || {
                match catch_unwind(AssertUnwindSafe(|| run(stage, &inbox, &outbox))) {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => shutdown.begin(format!("{name}: {error}")),
                    Err(_) => shutdown.begin(format!("{name} has crashed")),
                }
            });
            pipeline.threads.push(thread.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?);
        }
        Ok(pipeline)
    }
}

fn run(mut stage: Stage, inbox: &Receiver<MicroBatch>, outbox: &Sender<MicroBatch>) -> Result<()> {
    while let Some(micro_batch) = next(inbox) {
        stage.submit(micro_batch)?;
        let start = Instant::now();
        while stage.is_busy() {
            match stage.collect()? {
                // A later thread that has ended has given its own cause.
                Some(done) => drop(outbox.send(done)),
                None => pause(start),
            }
        }
    }
    Ok(())
}

fn next(inbox: &Receiver<MicroBatch>) -> Option<MicroBatch> {
    let start = Instant::now();
    while start.elapsed() < LONGEST_POLL {
        if let Ok(micro_batch) = inbox.try_recv() {
            return Some(micro_batch);
        }
        std::thread::yield_now();
    }
    inbox.recv().ok()
}

impl Transport for ThreadPipeline {
    fn send(&mut self, micro_batch: MicroBatch) -> Result<()> {
        if let Some(first) = &self.first {
            drop(first.send(micro_batch));
        }
        self.shutdown.check()
    }

    fn receive(&mut self) -> Result<Option<MicroBatch>> {
        self.shutdown.check().map(|()| self.last.try_recv().ok())
    }
}

/// Waits for the threads, so that their devices' memory is free afterwards.
impl Drop for ThreadPipeline {
    fn drop(&mut self) {
        self.shutdown.begin("the engine has been dropped".into());
        self.first = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
