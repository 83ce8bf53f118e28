//! Brings a model onto the GPU, in two steps, so that the one before it can answer until the files are there.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eframe::egui::Context;
use pollster::block_on;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{Loaded, Meter, Plan};
use crate::desktop::task::{Reporter, Task};
use crate::runtime::pool::{Description, Generator, Offer, TextModel};
use crate::runtime::store::Store;
use crate::runtime::worker::Worker;
use crate::{Checkpoint, Engine, Gpu, GpuOptions, Progress, Result};

/// The right to have a model on the GPU. A model is dropped on its own thread, and the next must wait for its memory.
#[derive(Clone)]
pub struct GpuLease(Arc<Mutex<()>>);

impl GpuLease {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub async fn take(&self) -> OwnedMutexGuard<()> {
        self.0.clone().lock_owned().await
    }
}

/// A model on its way to the GPU. Dropping this cancels the load, and what was downloaded stays.
pub struct Loading {
    pub plan: Plan,
    pub meter: Option<Meter>,
    /// How much longer the hub's rate limit holds the download up, if it does.
    pub rate_limit: Option<Duration>,
    stage: Stage,
}

enum Stage {
    Fetching(Task<Checkpoint, LoadUpdate>),
    Fetched(Checkpoint),
    Uploading(Task<Loaded, LoadUpdate>),
}

/// What the loading thread tells the window.
enum LoadUpdate {
    Progress(Meter),
    RateLimit(Duration),
}

pub enum Step {
    Working,
    /// The files are ready, and [`Loading::upload`] is due.
    NeedsGpu(Checkpoint),
    Done(Box<Loaded>),
}

impl Loading {
    pub fn start(window: &Context, store: Arc<Store>, plan: Plan) -> Self {
        let wanted = plan.clone();
        let task = Task::spawn(window, async move |reporter| {
            let on_rate_limit = |wait| reporter.update(LoadUpdate::RateLimit(wait));
            store.fetch(&wanted.source, wanted.quant, wanted.keeps_copy, &mut metering(reporter), &on_rate_limit).await
        });
        Self { plan, meter: None, rate_limit: None, stage: Stage::Fetching(task) }
    }

    pub fn advance(&mut self) -> Result<Step> {
        let mut measure = |update| match update {
            LoadUpdate::Progress(reading) => {
                self.meter = Some(reading.after(self.meter.as_ref()));
                self.rate_limit = None;
            }
            LoadUpdate::RateLimit(wait) => self.rate_limit = Some(wait),
        };
        if let Stage::Fetching(task) = &mut self.stage
            && let Some(checkpoint) = task.poll(&mut measure)
        {
            self.stage = Stage::Fetched(checkpoint?);
        }
        Ok(match &mut self.stage {
            Stage::Fetching(_) => Step::Working,
            Stage::Fetched(checkpoint) => Step::NeedsGpu(checkpoint.clone()),
            Stage::Uploading(task) => match task.poll(measure) {
                Some(loaded) => Step::Done(Box::new(loaded?)),
                None => Step::Working,
            },
        })
    }

    pub fn is_fetching(&self) -> bool {
        matches!(self.stage, Stage::Fetching(_))
    }

    /// Says what the load is doing while no bytes move.
    pub fn activity(&self) -> &'static str {
        match (&self.stage, &self.meter) {
            (Stage::Fetching(_), None) => "finding the files",
            (Stage::Fetching(_), Some(_)) => "checking the files",
            (Stage::Fetched(_), _) => "waiting for the reply to end",
            (Stage::Uploading(_), None) => "opening the GPU",
            (Stage::Uploading(_), Some(_)) => "preparing the GPU",
        }
    }

    pub fn upload(&mut self, window: &Context, checkpoint: Checkpoint, gpu: GpuOptions, lease: GpuLease) {
        let plan = self.plan.clone();
        let task = Task::spawn(window, async move |reporter| upload(plan, checkpoint, gpu, lease, reporter).await);
        self.stage = Stage::Uploading(task);
        self.meter = None;
        self.rate_limit = None;
    }
}

async fn upload(
    plan: Plan,
    checkpoint: Checkpoint,
    gpu: GpuOptions,
    lease: GpuLease,
    reporter: &Reporter<LoadUpdate>,
) -> Result<Loaded> {
    let name = plan.source.entry().map_or_else(|| plan.source.name(), |entry| entry.id.clone());
    let description = Description::of(&checkpoint, &plan.engine_options()).await?;
    let offer = Arc::new(Offer { is_pinned: true, ..Offer::new(name, checkpoint.clone(), description) });
    let text = Arc::new(TextModel::load(&checkpoint, &offer.overrides).await?);
    let chat = text.chat()?.clone();
    let (lease, options) = (lease.take().await, plan.engine_options());
    let load = async move |progress: &mut dyn FnMut(Progress)| {
        // The engine's thread keeps this closure, and so the lease, for as long as it has an engine.
        let _lease = &lease;
        Engine::load(&Gpu::open(&gpu).await?, &checkpoint, &options, progress).await
    };
    let engine = load(&mut metering(reporter)).await?;
    let context = engine.context();
    let (worker, _) = Worker::start(engine, move || block_on(load(&mut |_| {})))?;
    let generator = Generator { text, worker };
    Ok(Loaded { plan, context, chat, generator, offer, api: None, token_counts: HashMap::new(), last_fit: None })
}

fn metering(reporter: &Reporter<LoadUpdate>) -> impl FnMut(Progress) {
    |progress| reporter.update(LoadUpdate::Progress(Meter::new(progress, Instant::now())))
}
