//! A loaded model with its compiled plans. A plan is recorded and compiled with the model or when a step first needs
//! it, and replayed by all later steps.

use std::collections::HashMap;

use super::buffers::{StepBufferShape, StepBuffers};
use super::config::StageConfig;
use super::plan_key::{PlanCall, PlanKey};
use super::recording::{ModelMemory, PlanSource};
use crate::engine::cache::{CacheSize, Copies, Resize, TableEntries};
use crate::gpu::{Allocator, Buffer, Caps, Commands, Gpu, GpuFeature, Group, Plan, PreEncoded, Resizing, Spares};
use crate::kernels::{DynamicDims, IntermediateTensor, Recorder, Step, Workspace, library};
use crate::layers::{Drafter, Model};
use crate::{Error, Result};

/// One stage of a model whose weights and cache are on the device.
pub struct LoadedModel {
    pub model: Model,
    pub drafter: Option<Box<dyn Drafter>>,
    pub config: StageConfig,
    pub memory: ModelMemory,
    /// The ranks that share the stage's layers, under tensor parallelism.
    pub group: Option<Group>,
}

impl LoadedModel {
    fn plan_source<'a>(&'a self, buffers: &'a StepBuffers) -> PlanSource<'a> {
        let Self { model, drafter, config, memory, .. } = self;
        PlanSource { model, drafter: drafter.as_deref(), config, memory, buffers }
    }
}

pub struct ModelRunner {
    pub buffers: StepBuffers,
    /// The intermediate tensors that the stage before this one fills. The first stage has only the residual stream.
    inputs: Vec<IntermediateTensor>,
    /// The intermediate tensors that go to the next stage.
    #[cfg(not(target_arch = "wasm32"))]
    pub outputs: Vec<IntermediateTensor>,
    loaded: LoadedModel,
    workspace: Workspace,
    /// The device's features, less those that failed the self-check or did not compile.
    caps: Caps,
    compiled: HashMap<PlanKey, Plan<DynamicDims>>,
    pre_encoded: Option<(PlanCall, PreEncoded)>,
}

impl ModelRunner {
    pub async fn new(gpu: &Gpu, caps: Caps, loaded: LoadedModel, shape: StepBufferShape) -> Result<Self> {
        let config = &loaded.config;
        let allocator = &Allocator::from(gpu);
        let buffers = StepBuffers::new(allocator, shape, &config.cache, config.cache.initial)?;
        let source = loaded.plan_source(&buffers);
        let mut workspace = source.new_workspace(allocator)?;
        let precompiled_keys = source.precompiled_keys(caps);
        let mut runner = Self {
            inputs: source.stage_inputs(&mut workspace, caps, config.partition.layers.start)?,
            #[cfg(not(target_arch = "wasm32"))]
            outputs: if source.has_head() {
                Vec::new()
            } else {
                source.stage_inputs(&mut workspace, caps, config.partition.layers.end)?
            },
            buffers,
            loaded,
            workspace,
            caps,
            compiled: HashMap::new(),
            pre_encoded: None,
        };
        for key in precompiled_keys {
            runner.precompile(gpu, key).await?;
        }
        Ok(runner)
    }

    /// Returns the features that plans are made with.
    pub fn caps(&self) -> Caps {
        self.caps
    }

    #[cfg(not(target_arch = "wasm32"))]
    pub fn config(&self) -> &StageConfig {
        &self.loaded.config
    }

    /// Whether the device is one of several ranks of tensor parallelism.
    pub fn is_sharded(&self) -> bool {
        self.loaded.group.is_some()
    }

    /// Whether the device has the LM head, or a shard of it.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn has_head(&self) -> bool {
        self.loaded.plan_source(&self.buffers).has_head()
    }

    /// Whether steps may verify draft tokens.
    pub fn speculates(&self) -> bool {
        self.loaded.config.speculates
    }

    /// Uploads a step's data, which takes effect with the next submission.
    pub fn write_step(&self, step: &Step, copies: &Copies) {
        self.workspace.write_step(step);
        for TableEntries { start, entries } in &copies.tables {
            self.workspace.write_block_table(*start, entries);
        }
        self.buffers.page_copies.write(self.workspace.gpu(), &copies.pages);
        self.buffers.ring_copies.write(self.workspace.gpu(), &copies.rings);
    }

    /// Uploads `rows` rows of each input tensor. `bytes` has one tensor after the other. For the first stage it has
    /// the prompt's embeddings, or else is empty.
    pub fn write_inputs(&self, rows: usize, mut bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() && self.loaded.config.partition.layers.start == 0 {
            return Ok(());
        }
        for IntermediateTensor { buffer, row_bytes } in &self.inputs {
            let Some(own) = bytes.split_off(..rows * row_bytes) else {
                return Err(Error::Device("an earlier stage sent too little".into()));
            };
            self.workspace.gpu().write(buffer, 0, own);
        }
        Ok(())
    }

    /// Adds the dispatches of those calls that have any rows.
    pub fn encode(&mut self, commands: &mut Commands, calls: &[PlanCall]) -> Result<()> {
        for call in calls.iter().filter(|call| call.dims.rows > 0) {
            if let Some((_, encoded)) = self.pre_encoded.take_if(|(expected, _)| expected == call)
                && commands.submit_pre_encoded(encoded)
            {
                continue;
            }
            match self.loaded.group.clone() {
                Some(group) => commands.run_in_group(self.plan(call.key)?, &call.dims, &group)?,
                None => commands.run(self.plan(call.key)?, &call.dims),
            }
        }
        Ok(())
    }

    /// Encodes the layers of a small step that has just been submitted once more, since the next step will probably
    /// have its shape. That hides the encoding on a stage that cannot be given a step before it has finished the last.
    pub fn pre_encode(&mut self, step: &Step) {
        let call = PlanCall::layers(step);
        self.pre_encoded = None;
        if call.key.bucket().is_small()
            && !self.is_sharded()
            && let Some(plan) = self.compiled.get(&call.key)
        {
            let mut commands = self.workspace.gpu().commands();
            commands.run(plan, &call.dims);
            self.pre_encoded = Some((call, commands.pre_encode()));
        }
    }

    /// Starts to give the cache another size. No plan may run until [`poll_resize`](Self::poll_resize) has ended that.
    pub fn start_resize(&mut self, resize: Resize, spares: Spares) -> Resizing {
        let gpu = self.workspace.gpu().clone();
        let buffers = self.cache_buffers(resize.size).map(|(buffer, bytes)| (buffer.clone(), bytes));
        Resizing::new(&gpu, buffers, resize.is_essential, spares)
    }

    /// Does a little of the allocating that a resize to `expected` would need, or of the freeing that the last one left.
    pub fn tend_spares(&mut self, spares: &mut Spares, expected: Option<CacheSize>) {
        let gpu = self.workspace.gpu().clone();
        let buffers = expected.map(|size| self.cache_buffers(size)).into_iter().flatten();
        spares.tend(&gpu, buffers.filter(|(buffer, bytes)| *bytes > buffer.bytes()).map(|(_, bytes)| bytes));
    }

    /// Goes on with a resize. At its end, binds the plans to the new buffers, and says whether it has succeeded.
    pub fn poll_resize(&mut self, resize: Resize, resizing: &mut Resizing) -> Result<Option<bool>> {
        let Some(has_succeeded) = resizing.poll(self.workspace.gpu())? else { return Ok(None) };
        for (buffer, _) in self.cache_buffers(resize.size) {
            resizing.replacements.apply(buffer);
        }
        for plan in self.compiled.values_mut() {
            plan.rebind(self.workspace.gpu(), &resizing.replacements)?;
        }
        self.pre_encoded = None;
        if resize.size.is_zero() {
            self.workspace.clear_block_tables();
        }
        Ok(Some(has_succeeded))
    }

    /// Lists the buffers that follow the size of the cache, each with the bytes that it needs for `size`.
    fn cache_buffers(&mut self, size: CacheSize) -> impl Iterator<Item = (&mut Buffer, u64)> {
        let cache = self.loaded.config.cache;
        let capacity = cache.capacity(size);
        let ModelMemory { state, draft_state, .. } = &mut self.loaded.memory;
        let states = std::iter::once(state).chain(draft_state).flat_map(move |state| state.sized_for(capacity));
        states.chain(self.buffers.sampler.sized_for(self.buffers.shape.sampler_rows(&cache, size)))
    }

    /// Lends the weights to be changed. The plans that were recorded with them are dropped.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn weights_mut(&mut self) -> &mut crate::weights::Weights {
        self.compiled.clear();
        self.pre_encoded = None;
        &mut self.loaded.memory.weights
    }

    pub fn compiled_count(&self) -> usize {
        self.compiled.len()
    }

    /// Returns a compiled plan. If the driver rejects a kernel, the plan is made again with fewer optional features.
    fn plan(&mut self, key: PlanKey) -> Result<&Plan<DynamicDims>> {
        while !self.compiled.contains_key(&key) {
            let outcome = self.record(key)?.compile();
            self.keep_or_fall_back(key, outcome)?;
        }
        Ok(&self.compiled[&key])
    }

    /// Does what [`plan`](Self::plan) does, but waits for the compiler, without which a browser reports no rejection.
    async fn precompile(&mut self, gpu: &Gpu, key: PlanKey) -> Result<()> {
        while !self.compiled.contains_key(&key) {
            let recorder = self.record(key)?;
            gpu.compile_ahead(library, recorder.variants()).finish().await;
            let outcome = recorder.compile();
            self.keep_or_fall_back(key, outcome)?;
        }
        Ok(())
    }

    /// After a failure, gives up the first feature without which the plan has no rejected kernel, or else all of them.
    fn keep_or_fall_back(&mut self, key: PlanKey, outcome: Result<Plan<DynamicDims>>) -> Result<()> {
        let fault = match outcome {
            Ok(plan) => {
                self.compiled.insert(key, plan);
                return Ok(());
            }
            Err(Error::Device(fault)) => fault,
            Err(error) => return Err(error),
        };
        let (gpu, caps) = (self.workspace.gpu().clone(), self.caps);
        let features = [GpuFeature::Matrices, GpuFeature::F16, GpuFeature::Int8, GpuFeature::Subgroups];
        let fallbacks = features.into_iter().map(|feature| caps.without(feature)).chain([caps.plain()]);
        for fallback in fallbacks.filter(|fallback| *fallback != caps) {
            let recorder = self.loaded.plan_source(&self.buffers).record(&mut self.workspace, fallback, key)?;
            if !recorder.variants().any(|variant| gpu.has_rejected(variant)) {
                log::warn!("falling back to more portable kernels: {fault}");
                self.caps = fallback;
                return Ok(());
            }
        }
        Err(Error::Device(fault))
    }

    pub fn record(&mut self, key: PlanKey) -> Result<Recorder<'_>> {
        self.loaded.plan_source(&self.buffers).record(&mut self.workspace, self.caps, key)
    }
}

#[cfg(test)]
impl ModelRunner {
    /// Records later plans for another device. With another precision they no longer fit the cache, and must not run.
    pub fn assume(&mut self, caps: Caps, precision: crate::Precision) {
        self.caps = caps;
        self.loaded.config.precision = precision;
        self.loaded.config.kv_format = crate::KvFormat::default_for(precision);
        self.compiled.clear();
    }

    /// Follows [`assume`](Self::assume), for a KV cache in another format than the precision's own.
    pub fn assume_kv_format(&mut self, kv_format: crate::KvFormat) {
        self.loaded.config.kv_format = kv_format;
    }

    pub fn all_keys(&self, has_lora: bool) -> Vec<PlanKey> {
        self.loaded.plan_source(&self.buffers).all_keys(has_lora)
    }

    pub fn speculation_keys(&self, bucket: crate::kernels::Bucket) -> Vec<PlanKey> {
        self.loaded.plan_source(&self.buffers).speculation_keys(bucket)
    }

    pub fn compiled_keys(&self) -> impl Iterator<Item = PlanKey> {
        self.compiled.keys().copied()
    }
}
