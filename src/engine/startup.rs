//! Puts an engine together: it loads the model, and gives it a scheduler and a runner.

use std::time::Duration;

use web_time::Instant;

use super::check::working_caps;
use super::load::{DeviceMemory, ModelSpec, configure_stages, upload};
use super::memory::CacheClock;
use super::parallel::ranks_per_stage;
use super::runner::{PipelineClient, Runner, StageConfig};
use super::scheduler::Scheduler;
use super::speculation::Speculator;
use super::{Engine, EngineOptions, Limits, Precompile, Prompt, Request};
use crate::gpu::{Caps, Group};
use crate::kernels::{Bucket, PAGE_TOKENS};
use crate::{Checkpoint, Gpu, Progress, Result};

impl Engine {
    /// Checks the checkpoint and that it fits, then streams its weights to the GPU. Experts for which a discrete GPU
    /// has no room stay in host memory.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let (_, own) = OwnStage::plan(checkpoint, options, &[DeviceMemory::of(gpu)]).await?;
        own.load(gpu, OtherDevices::default(), progress).await
    }

    /// Loads one of the self-check's own models, with the features of `caps` and whatever memory it needs.
    pub(super) async fn load_unchecked(
        gpu: &Gpu,
        caps: Caps,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
    ) -> Result<Self> {
        let device = DeviceMemory { free_bytes: None, caps, ..DeviceMemory::of(gpu) };
        let (_, own) = OwnStage::plan(checkpoint, options, &[device]).await?;
        own.load_with(gpu, caps, OtherDevices::default(), &mut |_| {}).await
    }

    /// Runs a prefill in each batch bucket, and a decode step, which leave nothing in the cache. They pay what only a
    /// first step does: wgpu zeroes a buffer when it is first used, and a driver may put off work on a pipeline until it is
    /// launched. A slow GPU, on which that counts for little, leaves the larger buckets out.
    async fn warm_up(&mut self) -> Result<()> {
        const REPLY_TOKENS: usize = 2;
        const SLOW_STEP: Duration = Duration::from_millis(150);
        let room = self.occupancy().pages * PAGE_TOKENS;
        let longest = self.limits.context.min(room).saturating_sub(REPLY_TOKENS).min(self.chunk);
        let mut lengths: Vec<usize> =
            Bucket::all().map(|bucket| longest.min(bucket.capacity() as usize / 2 + 1)).collect();
        lengths.dedup();
        for length in lengths.into_iter().filter(|length| *length > 0) {
            let (request, start) = (Request::generate(Prompt::Ids(vec![0; length]), REPLY_TOKENS), Instant::now());
            self.submit(Request { cache_prompt: false, ..request })?;
            while !self.is_idle() {
                self.next_events().await?;
            }
            if length > Bucket::MAX_SMALL as usize && start.elapsed() > SLOW_STEP {
                break;
            }
        }
        Ok(())
    }
}

/// The ways from the engine's own device to the others that a model is on.
#[derive(Default)]
pub struct OtherDevices {
    pub pipeline: Option<PipelineClient>,
    /// The other ranks of the last stage, under tensor parallelism.
    pub group: Option<Group>,
}

/// The part of a model that the engine's own device is to hold: all of it, unless the model is split.
pub struct OwnStage<'a> {
    checkpoint: &'a Checkpoint,
    options: &'a EngineOptions,
    spec: ModelSpec,
    config: StageConfig,
}

impl<'a> OwnStage<'a> {
    /// Places the model on `devices`, and returns the settings of each beside the part of the engine's own, which is
    /// the first rank of the last stage.
    pub async fn plan(
        checkpoint: &'a Checkpoint,
        options: &'a EngineOptions,
        devices: &[DeviceMemory],
    ) -> Result<(Vec<StageConfig>, Self)> {
        let ranks = ranks_per_stage(devices.len(), options)?;
        let mut specs = ModelSpec::of_ranks(checkpoint, options, ranks).await?;
        let configs = configure_stages(&specs, devices, options)?;
        let own =
            Self { checkpoint, options, spec: specs.swap_remove(0), config: configs[devices.len() - ranks].clone() };
        Ok((configs, own))
    }

    pub async fn load(self, gpu: &Gpu, others: OtherDevices, progress: &mut dyn FnMut(Progress)) -> Result<Engine> {
        let caps = working_caps(gpu, &self.spec, &self.config).await?;
        self.load_with(gpu, caps, others, progress).await
    }

    async fn load_with(
        self,
        gpu: &Gpu,
        caps: Caps,
        others: OtherDevices,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Engine> {
        let (speculator, OtherDevices { pipeline, group }) = (self.speculator(), others);
        let Self { checkpoint, options, spec, config } = self;
        let cache = config.cache;
        let limits = Limits {
            vocabulary: spec.model.embedding_and_head.vocab_size as usize,
            width: spec.model.embedding_and_head.hidden_size as usize,
            needs_ids: spec.model.embedding_and_head.per_layer.is_some(),
            context: cache.context,
            adapters: options.adapters.len(),
            max_sequences: cache.sequences,
        };
        let mut scheduler = Scheduler::new(&cache, cache.manager(&spec.builder.state), speculator);
        if let Some(pipeline) = &pipeline {
            scheduler.stages += pipeline.stages;
        }
        let bits_per_weight = spec.layout(options.quant)?.bits_per_weight();
        let runner = Runner::new(gpu, upload(gpu, caps, checkpoint, spec, config, group, progress).await?, pipeline)?;
        let mut engine = Engine {
            scheduler,
            runner,
            cache_clock: CacheClock::new(options.cache_idle),
            events: Vec::new(),
            submitted: 0,
            limits,
            chunk: options.chunk,
            bits_per_weight,
        };
        if options.precompile.on(gpu.caps()) == Precompile::All {
            engine.warm_up().await?;
        }
        Ok(engine)
    }

    fn speculator(&self) -> Option<Speculator> {
        self.options.draft.as_ref()?;
        let cache = self.config.cache;
        let method = self.spec.draft.as_ref().map(|draft| draft.drafter.method());
        let draft_cache = self.spec.draft_model_state().map(|state| cache.manager(state));
        Some(Speculator::new(method, draft_cache, &cache))
    }
}
