//! Puts an engine together: it loads the model, and gives it a scheduler and a runner.

use super::check::working_caps;
use super::load::{DeviceMemory, ModelSpec, configure_stages, upload};
use super::memory::CacheClock;
#[cfg(not(target_arch = "wasm32"))]
use super::parallel::Stage;
use super::runner::{PipelineClient, Runner, StageConfig};
use super::scheduler::Scheduler;
use super::speculation::Speculator;
use super::{Engine, EngineOptions, Limits, Precompile, Prompt, Request};
use crate::gpu::Caps;
use crate::kernels::Bucket;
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
        let (_, last) = LastStage::plan(checkpoint, options, &[DeviceMemory::of(gpu)]).await?;
        last.load(gpu, None, progress).await
    }

    /// Does what [`load`](Self::load) does, with the layers split over several GPUs in this order.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn load_split(
        gpus: &[Gpu],
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let devices: Vec<DeviceMemory> = gpus.iter().map(DeviceMemory::of).collect();
        let (earlier, last) = LastStage::plan(checkpoint, options, &devices).await?;
        let mut stages = Vec::new();
        for (gpu, config) in gpus.iter().zip(earlier) {
            stages.push(Stage::load(gpu, checkpoint, &options.adapters, config, progress).await?);
        }
        let count = stages.len();
        let pipeline = (count > 0).then(|| PipelineClient::new(stages, count));
        last.load(&gpus[count], pipeline, progress).await
    }

    /// Loads one of the self-check's own models, with the features of `caps` and whatever memory it needs.
    pub(super) async fn load_unchecked(
        gpu: &Gpu,
        caps: Caps,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
    ) -> Result<Self> {
        let device = DeviceMemory { free_bytes: None, caps, ..DeviceMemory::of(gpu) };
        let (_, last) = LastStage::plan(checkpoint, options, &[device]).await?;
        last.load_with(gpu, caps, None, &mut |_| {}).await
    }

    /// Runs a short prefill and a decode step, which leave nothing in the cache. They pay what only a first step does:
    /// wgpu zeroes a buffer when it is first used, and a driver may put off work on a pipeline until it is launched.
    async fn warm_up(&mut self) -> Result<()> {
        const REPLY_TOKENS: usize = 2;
        let length = (Bucket::MAX_SMALL as usize + 1).min(self.limits.context.saturating_sub(REPLY_TOKENS));
        if length > 0 {
            let request = Request::generate(Prompt::Ids(vec![0; length]), REPLY_TOKENS);
            self.submit(Request { cache_prompt: false, ..request })?;
        }
        while !self.is_idle() {
            self.next_events().await?;
        }
        Ok(())
    }
}

/// The part of a model that the engine's own device is to hold: all of it, unless the model is split.
pub struct LastStage<'a> {
    checkpoint: &'a Checkpoint,
    options: &'a EngineOptions,
    spec: ModelSpec,
    config: StageConfig,
}

impl<'a> LastStage<'a> {
    /// Places the model on `devices`, and returns the settings of the earlier stages beside the last one.
    pub async fn plan(
        checkpoint: &'a Checkpoint,
        options: &'a EngineOptions,
        devices: &[DeviceMemory],
    ) -> Result<(Vec<StageConfig>, Self)> {
        let spec = ModelSpec::with_options(checkpoint, options).await?;
        let mut earlier = configure_stages(&spec, devices, options)?;
        let config = earlier.remove(devices.len() - 1);
        Ok((earlier, Self { checkpoint, options, spec, config }))
    }

    /// `pipeline` leads to the earlier stages, if there are any.
    pub async fn load(
        self,
        gpu: &Gpu,
        pipeline: Option<PipelineClient>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Engine> {
        let caps = working_caps(gpu, &self.spec, &self.config).await?;
        self.load_with(gpu, caps, pipeline, progress).await
    }

    async fn load_with(
        self,
        gpu: &Gpu,
        caps: Caps,
        pipeline: Option<PipelineClient>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Engine> {
        let speculator = self.speculator();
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
        let runner = Runner::new(gpu, upload(gpu, caps, checkpoint, spec, config, progress).await?, pipeline)?;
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

#[cfg(not(target_arch = "wasm32"))]
impl Stage {
    /// Loads one of the earlier stages of a split model.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        adapters: &[Checkpoint],
        config: StageConfig,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let options = EngineOptions { adapters: adapters.to_vec(), ..EngineOptions::default() };
        let spec = ModelSpec::with_options(checkpoint, &options).await?;
        let caps = working_caps(gpu, &spec, &config).await?;
        Ok(Self::new(gpu, upload(gpu, caps, checkpoint, spec, config, progress).await?))
    }
}
