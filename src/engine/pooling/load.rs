//! Plans the memory of a pooling model, and loads it.

use std::collections::{HashMap, HashSet};

use super::PoolingEngine;
use super::plans::{BUCKETS, Part, PoolingMemory};
use crate::engine::check::working_caps_for;
use crate::engine::load::{REFERENCE_CAPS, size};
use crate::engine::runner::SubmissionLimiter;
use crate::error::{Alternatives, DoesNotFit};
use crate::gpu::{Allocator, Caps, Variant};
use crate::kernels::{self, MAX_ROWS, PAGE_TOKENS};
use crate::models::{PoolingSpec, declare_pooling_model};
use crate::weights::{Layout, LoraAdapters, Partition, Weights};
use crate::{Checkpoint, EngineOptions, Error, Gpu, Precompile, Progress, Result};

/// This is set aside for pipelines, read-backs and the gaps in the driver's allocator.
const DRIVER_RESERVE_BYTES: u64 = 32 << 20;

/// What a pooling model takes and gives, and its size.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only `inspect` shows all of it"))]
pub struct PoolingShape {
    pub family: &'static str,
    pub parameters: u64,
    pub layers: usize,
    pub vocab_size: usize,
    /// The number of values in one result.
    pub width: usize,
    pub is_cross_encoder: bool,
    /// The longest input, in tokens.
    pub context: usize,
    pub weight_bytes: u64,
    /// All GPU memory, with an input of the full context.
    pub total_bytes: u64,
}

struct MemoryPlan {
    spec: PoolingSpec,
    layout: Layout,
    shape: PoolingShape,
}

impl MemoryPlan {
    /// `usual_context` holds unless the options give a context, or the model or the device allow only less.
    async fn new(checkpoint: &Checkpoint, options: &EngineOptions, usual_context: usize, caps: Caps) -> Result<Self> {
        if options.draft.is_some() || !options.adapters.is_empty() || !options.split.is_empty() {
            return Err(Error::request("an embedding model takes no draft, no LoRA adapter and no split"));
        }
        let spec = declare_pooling_model(checkpoint).await?;
        let layout = Layout::new(&spec.builder.weights, spec.tensors.as_ref(), &spec.config, options.quant)?;
        let (model, longest) = (&spec.model, spec.model.max_context as usize);
        let bindable_pages = spec.builder.state.most_pages(options.kv_format(), caps.binding_bytes);
        let bindable = usize::try_from(bindable_pages).unwrap_or(usize::MAX).saturating_mul(PAGE_TOKENS);
        let context = options.context.unwrap_or(usual_context.min(longest).min(bindable));
        if !(1..=longest).contains(&context) {
            return Err(Error::request(format!(
                "the context is {context}; it must be from 1 to {longest} for this model"
            )));
        }
        let shape = PoolingShape {
            family: model.family,
            parameters: layout.parameters(),
            layers: model.layers.len(),
            vocab_size: model.vocab_size as usize,
            width: model.output_width() as usize,
            is_cross_encoder: model.classifier.is_some(),
            context,
            weight_bytes: layout.bytes(),
            total_bytes: 0,
        };
        let mut plan = Self { spec, layout, shape };
        plan.shape.total_bytes = plan.layout.bytes() + plan.rehearse(options, caps)?.0 + DRIVER_RESERVE_BYTES;
        Ok(plan)
    }

    /// Records every plan without a device. Returns the bytes besides the weights, and the shader variants.
    fn rehearse(&self, options: &EngineOptions, caps: Caps) -> Result<(u64, HashSet<Variant>)> {
        let (model, manifest, context) = (&self.spec.model, &self.spec.builder.weights, self.shape.context);
        let [placeholders, counter] = &[(); 2].map(|()| Allocator::counting(caps));
        let weights =
            Weights::placeholders(placeholders, manifest, &self.layout, &Partition::ALL, &LoraAdapters::default())?;
        let mut memory = PoolingMemory::new(counter, &self.spec, weights, options, context)?;
        let mut variants = HashSet::new();
        for bucket in BUCKETS {
            for part in Part::FORWARD_PASS.into_iter().chain([Part::Head]) {
                variants.extend(memory.record(model, caps, part, bucket)?.variants().cloned());
            }
        }
        let saved_steps = if context > MAX_ROWS { context.div_ceil(MAX_ROWS) as u64 } else { 0 };
        Ok((counter.allocated_bytes() + saved_steps * memory.residual.buffer.bytes(), variants))
    }
}

impl PoolingEngine {
    /// Refuses what [`load`](Self::load) would on any device, and reads no weights.
    pub async fn inspect(
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        usual_context: usize,
    ) -> Result<PoolingShape> {
        Ok(MemoryPlan::new(checkpoint, options, usual_context, REFERENCE_CAPS).await?.shape)
    }

    /// `usual_context` is the longest input, unless the options give one, or the model allows only less.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        usual_context: usize,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let plan = MemoryPlan::new(checkpoint, options, usual_context, gpu.caps()).await?;
        if let Some(available) = gpu.free_bytes() {
            plan.shape.check_fits(available)?;
        }
        // The attention and the matmuls are those of a plain decoder.
        let layouts = std::slice::from_ref(&plan.layout);
        let caps = working_caps_for(gpu, "Llama", layouts, options.precision, options.kv_format()).await?;
        let precompiles = options.precompile.on(caps) == Precompile::All;
        let variants = if precompiles { plan.rehearse(options, caps)?.1 } else { HashSet::new() };
        let compilation = gpu.compile_ahead(kernels::library, &variants);

        let MemoryPlan { spec, layout, shape } = plan;
        let weights = Weights::load(gpu, checkpoint, &spec.builder.weights, &layout, &Partition::ALL, progress).await?;
        let memory = PoolingMemory::new(&gpu.into(), &spec, weights, options, shape.context)?;
        compilation.finish().await;
        gpu.finish().await?;
        #[cfg(not(target_arch = "wasm32"))]
        gpu.save_pipelines();
        Ok(Self {
            gpu: gpu.clone(),
            model: spec.model,
            shape,
            memory,
            caps,
            compiled: HashMap::new(),
            limiter: SubmissionLimiter::new(caps),
            spare_readbacks: Vec::new(),
        })
    }

    /// Returns the shader variants that a device with `caps` would get.
    #[cfg(test)]
    pub async fn variants(checkpoint: &Checkpoint, options: &EngineOptions, caps: Caps) -> HashSet<Variant> {
        MemoryPlan::new(checkpoint, options, usize::MAX, caps).await.unwrap().rehearse(options, caps).unwrap().1
    }
}

impl PoolingShape {
    /// Refuses a model that needs more than so many bytes.
    pub fn check_fits(&self, available: u64) -> Result<()> {
        let needed = self.total_bytes;
        if needed <= available {
            return Ok(());
        }
        let [total, weights, budget] = [needed, self.weight_bytes, available].map(size);
        let message = format!("the model needs {total} (weights {weights}) and the GPU has {budget}");
        Err(Error::DoesNotFit(Box::new(DoesNotFit {
            needed,
            available,
            alternatives: Alternatives::default(),
            message,
        })))
    }
}
