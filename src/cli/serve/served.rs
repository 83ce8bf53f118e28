//! One model of `warpweft serve`: what is offered, and how it is loaded.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pollster::block_on;

use super::args::ServedArgs;
use super::settings::{Model, split_name};
use crate::cli::output::note;
use crate::cli::{job, progress_bars};
use crate::embedding::{Preprocessor, Task};
use crate::engine::{MAX_SEQUENCES, MemoryPlan, PoolingEngine};
use crate::runtime::pool::{Description, EngineThread, Generator, Loaded, Offer, TextModel};
use crate::runtime::worker::{PoolingWorker, Worker};
use crate::{Checkpoint, Engine, EngineOptions, Error, HubFiles, Quant, RequestError, Result};

/// The default batch of a CPU, of a GPU whose memory is not known, and of one model among several.
const MODEST_SEQUENCES: usize = 16;
/// A CPU takes seconds over a full chunk, and every stream would wait for it.
const SOFTWARE_CHUNK: usize = 64;

#[derive(Clone)]
pub struct Served {
    pub offer: Arc<Offer>,
    pub args: ServedArgs,
    pub options: EngineOptions,
}

impl Served {
    /// Downloads what is missing of a model that the operator has named, once it is known to be supported.
    pub async fn fetch(model: Model) -> Result<Self> {
        let args = &model.args;
        describe(&model, &args.model.checkpoint(HubFiles::Text).await?, HubFiles::Text).await?;
        let checkpoint = args.model.checkpoint(HubFiles::All).await?;
        let name = args.name.clone().unwrap_or_else(|| args.model.name().into());
        let aliases = Vec::from_iter(args.name.is_none().then(|| checkpoint.name().to_owned()));
        let served = Self::new(model, checkpoint, name, |offer| Offer { aliases, ..offer }).await?;
        // A bad template or default stops the server at its start, and not the model's first request.
        if served.offer.description.task == Task::Generate && served.offer.overrides != Default::default() {
            TextModel::load(&served.offer.checkpoint, &served.offer.overrides).await?;
        }
        Ok(served)
    }

    /// `complete` may add to the offer.
    pub async fn new(
        model: Model,
        checkpoint: Checkpoint,
        name: String,
        complete: impl FnOnce(Offer) -> Offer,
    ) -> Result<Self> {
        let (description, options) = describe(&model, &checkpoint, HubFiles::All).await?;
        let offer = Offer {
            adapters: model.args.model.lora.iter().map(|adapter| named(adapter).0).collect(),
            overrides: model.args.defaults.read()?,
            is_pinned: job::is_split_over_ranks(),
            ..Offer::new(name, checkpoint, description)
        };
        Ok(Self { offer: complete(offer).into(), args: model.args, options })
    }

    /// `is_alone` says that the model has the GPU to itself, and may size its batch by that.
    pub fn load(self, is_alone: bool) -> Result<(Loaded, EngineThread)> {
        let Offer { checkpoint, overrides, description, .. } = &*self.offer.clone();
        if description.task == Task::Generate {
            let text = Arc::new(block_on(TextModel::load(checkpoint, overrides))?);
            let load = move || block_on(self.load_engine(is_alone));
            let (worker, thread) = Worker::start(load()?, load)?;
            return Ok((Loaded::Generator(Generator { text, worker }), Some(thread)));
        }
        let mut preprocessor = block_on(Preprocessor::load(checkpoint, &self.options))?;
        let context = preprocessor.shape.context;
        let load = move || block_on(self.load_pooling_engine(context));
        let engine = load()?;
        preprocessor.shape = engine.shape();
        let (worker, thread) = PoolingWorker::start(engine, load)?;
        Ok((Loaded::Pooling(preprocessor.into(), worker), Some(thread)))
    }

    async fn load_engine(&self, is_alone: bool) -> Result<Engine> {
        let (gpus, checkpoint, mut options) =
            (self.args.model.gpus().await?, &self.offer.checkpoint, self.options.clone());
        let is_software = gpus.iter().any(|gpu| gpu.summary().software);
        if is_software {
            options.chunk = SOFTWARE_CHUNK;
        }
        if is_alone
            && self.args.max_sequences.is_none()
            && let Some(smallest) = gpus.iter().min_by_key(|gpu| gpu.summary().memory)
            && let Some(budget) = smallest.summary().memory
        {
            if !is_software {
                options.max_sequences = MAX_SEQUENCES;
            }
            let plan = MemoryPlan::for_model(checkpoint, &options, smallest.caps()).await?;
            options.max_sequences = plan.affordable_sequences(budget);
        }
        let engine = job::load(&gpus, checkpoint, &options).await?;
        let (name, sequences, context) = (&self.offer.name, engine.limits().max_sequences, engine.context());
        note(format_args!("{name} is ready, with batches of up to {sequences}, and a context of {context} tokens"));
        Ok(engine)
    }

    async fn load_pooling_engine(&self, context: usize) -> Result<PoolingEngine> {
        let (gpu, checkpoint) = (self.args.model.gpus().await?.remove(0), &self.offer.checkpoint);
        let engine = PoolingEngine::load(&gpu, checkpoint, &self.options, context, &mut progress_bars()).await?;
        note(format_args!("{} is ready, for inputs of up to {} tokens", self.offer.name, engine.shape().context));
        Ok(engine)
    }
}

/// Checks a model against its options, and returns those. A shared context is only a limit, and a shared format leaves a
/// quantised model as it is.
async fn describe(
    model: &Model,
    checkpoint: &Checkpoint,
    draft_files: HubFiles,
) -> Result<(Description, EngineOptions)> {
    let args = &model.args;
    let mut options = EngineOptions {
        max_sequences: args.max_sequences.map_or(MODEST_SEQUENCES, |count| count as usize),
        cache_tokens: args.cache_tokens.map(NonZeroUsize::get),
        cache_idle: Duration::from_secs(args.cache_idle),
        snapshot_bytes: args.snapshot_memory,
        ..args.model.options_with(&adapter_folders(args), draft_files).await?
    };
    let shared_context = options.context.take_if(|_| !model.has_own_context);
    let mut description = Description::of(checkpoint, &options).await;
    if !model.has_own_quant && matches!(description, Err(Error::Request(RequestError::AlreadyQuantised { .. }))) {
        options.quant = Quant::None;
        description = Description::of(checkpoint, &options).await;
    }
    let description = description?;
    options.context = options.context.or(shared_context.map(|context| context.min(description.max_context)));
    Ok((description, options))
}

pub fn adapter_folders(args: &ServedArgs) -> Vec<String> {
    args.model.lora.iter().map(|adapter| named(adapter).1).collect()
}

/// The name and the folder in `NAME=DIR`. A plain folder goes by its own name.
fn named(adapter: &str) -> (String, String) {
    let own_name = Path::new(adapter).file_name().and_then(|name| name.to_str()).unwrap_or(adapter);
    let (name, folder) = split_name(adapter).unwrap_or((own_name, adapter));
    (name.into(), folder.into())
}
