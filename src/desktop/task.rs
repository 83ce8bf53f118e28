//! Work that runs beside the window, and wakes it when there is something to show.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use eframe::egui::Context;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::{Error, Result};

/// Updates are drawn at about 30 frames a second, since drawing takes the GPU from the model.
const FRAME: Duration = Duration::from_millis(45);

/// A thread that sends updates `U` and ends with a `T`. Dropping the task ends the thread at its next update.
pub struct Task<T, U = Infallible> {
    updates: UnboundedReceiver<U>,
    outcome: oneshot::Receiver<Result<T>>,
}

/// The thread's side of a [`Task`].
pub struct Reporter<U> {
    updates: UnboundedSender<U>,
    window: Context,
}

impl<T: Send + 'static, U: Send + 'static> Task<T, U> {
    pub fn spawn(window: &Context, work: impl AsyncFnOnce(&Reporter<U>) -> Result<T> + Send + 'static) -> Self {
        let (sender, updates) = unbounded_channel();
        let (finish, outcome) = oneshot::channel();
        let reporter = Reporter { updates: sender, window: window.clone() };
        std::thread::spawn(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| pollster::block_on(work(&reporter))));
            drop(finish.send(outcome.unwrap_or_else(|_| Err(Error::Device("the work ended unexpectedly".into())))));
            reporter.window.request_repaint();
        });
        Self { updates, outcome }
    }

    /// Hands over the updates so far, and gives the outcome once, after the last of them.
    pub fn poll(&mut self, mut on_update: impl FnMut(U)) -> Option<Result<T>> {
        let outcome = self.outcome.try_recv().ok();
        while let Ok(update) = self.updates.try_recv() {
            on_update(update);
        }
        outcome
    }
}

impl<T: Send + 'static> Task<T> {
    pub fn outcome(&mut self) -> Option<Result<T>> {
        self.poll(|_| {})
    }
}

impl<U> Reporter<U> {
    /// Unwinds the thread if the task has been dropped. That is the only way out of a progress callback, and it
    /// releases locks, drafts and GPU buffers as an error would.
    pub fn update(&self, update: U) {
        if self.updates.send(update).is_err() {
            resume_unwind(Box::new("cancelled"));
        }
        self.window.request_repaint_after(FRAME);
    }

    /// Waits until the task is dropped.
    pub async fn cancellation(&self) {
        self.updates.closed().await;
    }
}

/// A value that a task is working out, and that is kept once it is there.
pub struct Awaited<T> {
    task: Task<T>,
    outcome: Option<Result<T>>,
}

impl<T: Send + 'static> Awaited<T> {
    pub fn spawn(window: &Context, work: impl AsyncFnOnce() -> Result<T> + Send + 'static) -> Self {
        Self { task: Task::spawn(window, async move |_| work().await), outcome: None }
    }

    pub fn get(&mut self) -> Option<&Result<T>> {
        if self.outcome.is_none() {
            self.outcome = self.task.outcome();
        }
        self.outcome.as_ref()
    }
}
