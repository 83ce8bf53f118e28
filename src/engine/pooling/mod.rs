//! Runs a pooling model: token ids in, one vector or score for each input out.
//!
//! Inputs are packed into ragged steps, with no padding, and a few steps are under way at a time. Nothing is kept between
//! inputs, so all layers share the keys and values of one.
//!
//! An input that is longer than a step runs layer by layer, since an encoder's first tokens attend to its last. The
//! residual stream of each of its steps is saved in between.

mod load;
mod packing;
mod plans;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

pub use load::PoolingShape;
use plans::{Part, PoolingMemory, bucket_of};
use web_time::Instant;

use super::runner::SubmissionLimiter;
use crate::gpu::{Buffer, Caps, Commands, Fence, Plan, Profile, Readback};
use crate::kernels::{Bucket, DynamicDims, MAX_ROWS, MAX_SPANS, PAGE_TOKENS, PoolingParams, Step};
use crate::layers::{Backbone, PoolingModel};
use crate::{Error, Gpu, Result};

/// So many groups of inputs are submitted before the first is waited for, which keeps the GPU busy while the host encodes.
const GROUPS_AHEAD: usize = 3;

/// One text, or one pair of texts.
#[derive(Clone, Debug)]
pub struct PoolingInput {
    pub ids: Vec<u32>,
    /// So many first tokens are an instruction, which some models leave out of their pooling.
    pub prompt_tokens: usize,
    /// The tokens from this index on have the token type 1. They are the second text of a pair.
    pub second_type_from: usize,
    /// The result is cut to so many values, before any normalisation.
    pub dimensions: usize,
}

impl PoolingInput {
    pub fn new(ids: Vec<u32>, dimensions: usize) -> Self {
        Self { ids, prompt_tokens: 0, second_type_from: usize::MAX, dimensions }
    }
}

impl PoolingShape {
    /// Refuses an input that the model cannot take.
    pub fn check(&self, input: &PoolingInput) -> Result<()> {
        if let Some(id) = input.ids.iter().find(|id| **id as usize >= self.vocab_size) {
            return Err(Error::request(format!(
                "token id {id} is out of range; the vocabulary has {} tokens",
                self.vocab_size
            )));
        }
        if !(1..=self.width).contains(&input.dimensions) {
            return Err(Error::invalid_param("dimensions", format!("must be from 1 to {}", self.width)));
        }
        match input.ids.len() {
            0 => Err(Error::request("an input is empty")),
            length if length > self.context => Err(Error::context_overflow(length, self.context)),
            _ => Ok(()),
        }
    }
}

/// A pooling model on a GPU.
pub struct PoolingEngine {
    gpu: Gpu,
    model: PoolingModel,
    shape: PoolingShape,
    memory: PoolingMemory,
    /// The device's features, less those that failed the self-check or did not compile.
    caps: Caps,
    compiled: HashMap<(Part, Bucket), Plan<DynamicDims>>,
    limiter: SubmissionLimiter,
    spare_readbacks: Vec<Readback>,
}

/// A step, with what its kernels read besides.
#[derive(Default)]
struct PoolingStep {
    step: Step,
    table_rows: Vec<[u32; 2]>,
    params: Vec<PoolingParams>,
    /// The pages of the longest input, all of which an encoder attends to.
    max_pages: u32,
}

/// The inputs of one step, or one longer input, on their way through the GPU.
struct InFlight {
    /// The index of the input in each row of the result.
    inputs: Vec<usize>,
    readback: Readback,
    fence: Fence,
    /// A step that is worth timing, with its number of dispatches and its start.
    timed: Option<(Step, usize, Instant)>,
}

impl PoolingEngine {
    pub fn shape(&self) -> PoolingShape {
        self.shape
    }

    /// Returns the result of each input, in their order.
    pub async fn run(&mut self, inputs: &[PoolingInput]) -> Result<Vec<Vec<f32>>> {
        self.run_with(inputs, None).await
    }

    /// Runs inputs that each fit a step, and returns the time of each kernel.
    #[cfg(feature = "cli")]
    pub async fn profile(&mut self, inputs: &[PoolingInput]) -> Result<Vec<crate::gpu::KernelTime>> {
        let mut profile = Profile::new(&self.gpu)?;
        self.run_with(inputs, Some(&mut profile)).await?;
        profile.take(&self.gpu).await
    }

    async fn run_with(&mut self, inputs: &[PoolingInput], mut profile: Option<&mut Profile>) -> Result<Vec<Vec<f32>>> {
        inputs.iter().try_for_each(|input| self.shape.check(input))?;
        let mut results = vec![Vec::new(); inputs.len()];
        let mut in_flight = VecDeque::new();
        let mut groups = packing::pack(inputs.iter().map(|input| input.ids.len())).into_iter();
        loop {
            while in_flight.len() < GROUPS_AHEAD
                && let Some(group) = groups.next()
            {
                in_flight.push_back(self.submit(inputs, group, profile.as_deref_mut()).await?);
            }
            let Some(InFlight { inputs: indices, readback, mut fence, timed }) = in_flight.pop_front() else {
                return Ok(results);
            };
            fence.wait(&self.gpu).await?;
            if let Some((step, dispatches, started)) = timed {
                self.limiter.finished(&step, dispatches, Some(started));
            }
            let stride = self.memory.output.stride() as usize;
            for (index, row) in indices.iter().zip(readback.take::<f32>(indices.len() * stride)?.chunks(stride)) {
                results[*index] = row[..inputs[*index].dimensions].to_vec();
                if !results[*index].iter().all(|value| value.is_finite()) {
                    return Err(Error::request("the model's result is not finite; try exact precision"));
                }
            }
            self.spare_readbacks.push(readback);
        }
    }

    async fn submit(
        &mut self,
        inputs: &[PoolingInput],
        group: Vec<usize>,
        profile: Option<&mut Profile>,
    ) -> Result<InFlight> {
        let (gpu, started, known_plans) = (self.gpu.clone(), Instant::now(), self.compiled.len());
        let is_long = inputs[group[0]].ids.len() > MAX_ROWS;
        let mut step = PoolingStep::default();
        let mut commands;
        if is_long {
            self.run_layer_by_layer(&inputs[group[0]]).await?;
            commands = gpu.commands();
        } else {
            group.iter().for_each(|index| self.add_span(&mut step, &inputs[*index], 0..inputs[*index].ids.len()));
            commands = self.start(&gpu, &step).profiled(profile);
            for part in Part::FORWARD_PASS {
                self.encode(&mut commands, part, step.dims())?;
            }
        }
        self.encode(&mut commands, Part::Head, DynamicDims::of_rows(group.len()))?;

        let row_bytes = 4 * u64::from(self.memory.output.stride());
        let readback = self.spare_readbacks.pop().map_or_else(|| gpu.readback(MAX_SPANS as u64 * row_bytes), Ok)?;
        commands.download(&self.memory.output.buffer, &readback, group.len() as u64 * row_bytes);
        let is_typical = !is_long && self.compiled.len() == known_plans;
        let timed = is_typical.then(|| (step.step, commands.dispatches(), started));
        Ok(InFlight { inputs: group, readback, fence: commands.submit(), timed })
    }

    /// Runs an input of several steps up to its pooling.
    async fn run_layer_by_layer(&mut self, input: &PoolingInput) -> Result<()> {
        let (gpu, residual) = (&self.gpu.clone(), &self.memory.residual.buffer.clone());
        let mut steps: Vec<(PoolingStep, Buffer)> = Vec::new();
        for start in (0..input.ids.len()).step_by(MAX_ROWS) {
            let mut step = PoolingStep::default();
            self.add_span(&mut step, input, start..input.ids.len().min(start + MAX_ROWS));
            steps.push((step, gpu.buffer("a saved residual stream", residual.bytes())?));
        }
        let is_encoder = matches!(self.model.backbone, Backbone::Encoder(_));
        for part in Part::layer_by_layer(&self.model) {
            let cache_write =
                if let (Part::Layer(layer), true) = (part, is_encoder) { Some(Part::CacheWrite(layer)) } else { None };
            for part in cache_write.into_iter().chain([part]) {
                for (step, saved) in &steps {
                    let mut commands = self.start(gpu, step);
                    commands.copy(saved, residual);
                    self.encode(&mut commands, part, step.dims())?;
                    commands.copy(residual, saved);
                    drop(commands.submit());
                }
            }
            // This bounds the submissions that wait, each of which holds a copy of its step.
            gpu.finish().await?;
        }
        Ok(())
    }

    /// Adds these `positions` of `input` to a step, with pages for all of the input.
    fn add_span(&self, step: &mut PoolingStep, input: &PoolingInput, positions: Range<usize>) {
        let (length, pooler) = (input.ids.len(), self.model.pooler);
        let (first_page, pages) = (step.step.block_tables.len() as u32, length.div_ceil(PAGE_TOKENS) as u32);
        step.step.block_tables.extend(first_page..first_page + pages);
        step.max_pages = step.max_pages.max(pages);
        let tokens = input.ids[positions.clone()].iter().copied();
        step.step.add_span(0, first_page, positions.start, tokens).non_causal_limit = length as u32 - 1;
        if let Backbone::Encoder(embeddings) = &self.model.backbone {
            step.table_rows.extend(&embeddings.table_rows(&input.ids, input.second_type_from)[positions]);
        }
        let first_pooled = if pooler.includes_prompt { 0 } else { input.prompt_tokens.min(length - 1) };
        step.params.push(PoolingParams::new(pooler.mode, first_pooled..length, input.dimensions));
    }

    /// Uploads a step's data, and starts its commands.
    fn start<'a>(&self, gpu: &'a Gpu, step: &PoolingStep) -> Commands<'a> {
        self.memory.workspace.write_step(&step.step);
        gpu.write(&self.memory.table_rows, 0, &step.table_rows);
        gpu.write(&self.memory.params, 0, &step.params);
        gpu.commands().in_submissions_of(self.limiter.dispatches_per_submission(&step.step))
    }

    /// If the driver rejects a kernel, the plan is made again without any optional feature.
    fn encode(&mut self, commands: &mut Commands, part: Part, dims: DynamicDims) -> Result<()> {
        let key = (part, bucket_of(dims.rows));
        while !self.compiled.contains_key(&key) {
            match self.memory.record(&self.model, self.caps, part, key.1)?.compile() {
                Ok(plan) => drop(self.compiled.insert(key, plan)),
                Err(Error::Device(fault)) if self.caps != self.caps.plain() => {
                    log::warn!("falling back to more portable kernels: {fault}");
                    self.caps = self.caps.plain();
                }
                Err(error) => return Err(error),
            }
        }
        commands.run(&self.compiled[&key], &dims);
        Ok(())
    }
}

impl PoolingStep {
    fn dims(&self) -> DynamicDims {
        DynamicDims { max_pages: self.max_pages, ..self.step.extent() }
    }
}
