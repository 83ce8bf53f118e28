//! A loaded model with its compiled plans. A plan is recorded and compiled when a step first needs it, and replayed by
//! all later steps.

use std::collections::HashMap;

use super::buffers::{StepBufferShape, StepBuffers};
use super::config::StageConfig;
use super::plan_key::{DraftPlanKey, PlanCall, PlanKey, small_buckets};
use super::recording::{ModelMemory, PlanSource};
use crate::engine::cache::Copies;
use crate::gpu::{Allocator, Caps, Commands, Gpu, Plan, PreEncoded};
use crate::kernels::{Bucket, DynamicDims, IntermediateTensor, Recorder, Step, Workspace, working_caps};
use crate::layers::{DraftMethod, Drafter, Model};
use crate::{Error, Result};

/// One stage of a model whose weights and cache are on the device.
pub struct LoadedModel {
    pub model: Model,
    pub drafter: Option<Box<dyn Drafter>>,
    pub config: StageConfig,
    pub memory: ModelMemory,
}

impl LoadedModel {
    fn plan_source<'a>(&'a self, buffers: &'a StepBuffers) -> PlanSource<'a> {
        let Self { model, drafter, config, memory } = self;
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
    pub async fn new(gpu: &Gpu, loaded: LoadedModel, shape: StepBufferShape) -> Result<Self> {
        let config = &loaded.config;
        let caps = working_caps(gpu, config.precision).await?;
        let allocator = &Allocator::from(gpu);
        let buffers = StepBuffers::new(allocator, shape, config.cache.sequences, config.cache.outputs)?;
        let source = loaded.plan_source(&buffers);
        let mut workspace = source.new_workspace(allocator)?;
        let mut runner = Self {
            inputs: source.stage_inputs(&mut workspace, caps, config.partition.layers.start)?,
            #[cfg(not(target_arch = "wasm32"))]
            outputs: source.stage_inputs(&mut workspace, caps, config.partition.layers.end)?,
            buffers,
            loaded,
            workspace,
            caps,
            compiled: HashMap::new(),
            pre_encoded: None,
        };
        if runner.speculates() && !caps.software {
            runner.compile_for_speculation()?;
        }
        Ok(runner)
    }

    /// Whether steps may verify draft tokens.
    pub fn speculates(&self) -> bool {
        self.loaded.config.speculates
    }

    /// Drafts change their length as they go, and compiling for each would stall a request for longer than they save.
    fn compile_for_speculation(&mut self) -> Result<()> {
        let source = self.loaded.plan_source(&self.buffers);
        let mut keys: Vec<_> =
            small_buckets().flat_map(|bucket| PlanKey::for_speculation(bucket, source.has_head())).collect();
        if source.draft_method() == Some(DraftMethod::DraftModel) {
            keys.push(PlanKey::Draft(DraftPlanKey::Forward { bucket: Bucket::Large, is_first_step: true }));
        }
        for key in keys {
            self.plan(key)?;
        }
        Ok(())
    }

    /// Uploads a step's data, which takes effect with the next submission.
    pub fn write_step(&self, step: &Step, copies: &Copies) {
        self.workspace.write_step(step);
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
            commands.run(self.plan(call.key)?, &call.dims);
        }
        Ok(())
    }

    /// Encodes the layers of a small step that has just been submitted once more, since the next step will probably
    /// have its shape. That hides the encoding on a stage that cannot be given a step before it has finished the last.
    pub fn pre_encode(&mut self, step: &Step) {
        let call = PlanCall::layers(step);
        self.pre_encoded = None;
        if call.key.bucket().is_small()
            && let Some(plan) = self.compiled.get(&call.key)
        {
            let mut commands = self.workspace.gpu().commands();
            commands.run(plan, &call.dims);
            self.pre_encoded = Some((call, commands.pre_encode()));
        }
    }

    pub fn compiled_count(&self) -> usize {
        self.compiled.len()
    }

    /// Returns a compiled plan. If the driver rejects a kernel, the plan is made again with fewer optional features.
    fn plan(&mut self, key: PlanKey) -> Result<&Plan<DynamicDims>> {
        while !self.compiled.contains_key(&key) {
            let caps = self.caps;
            let fallback = if caps.cooperative.is_some() { Caps { cooperative: None, ..caps } } else { caps.plain() };
            match self.record(key)?.compile() {
                Ok(plan) => {
                    self.compiled.insert(key, plan);
                }
                Err(Error::Device(fault)) if fallback != caps => {
                    log::warn!("falling back to more portable kernels: {fault}");
                    self.caps = fallback;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(&self.compiled[&key])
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
        self.compiled.clear();
    }

    pub fn all_keys(&self, has_lora: bool) -> Vec<PlanKey> {
        self.loaded.plan_source(&self.buffers).all_keys(has_lora)
    }

    pub fn compiled_keys(&self) -> impl Iterator<Item = PlanKey> {
        self.compiled.keys().copied()
    }
}
