//! Turns variants into pipelines, and keeps those for as long as the device lives. They outlast bind groups, so a plan
//! can be bound to other buffers without compiling anything.
//!
//! A variant is compiled when a plan first needs it, or ahead of that by a [`Compilation`], which works beside its
//! caller: on threads of its own, or in a browser on the browser's. Only a `Compilation` learns that a browser has
//! rejected a kernel. Without one, that error comes later and fails the device.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::shader::{Binding, Library, Linked};
use super::{Gpu, Variant, locked};
use crate::{Error, Result};

pub(super) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub bindings: Vec<Binding>,
}

impl Pipeline {
    pub fn new(raw: wgpu::ComputePipeline, bindings: Vec<Binding>) -> Self {
        Self { layout: raw.get_bind_group_layout(0), raw, bindings }
    }
}

/// A pipeline, or the reason why there is none.
type Outcome = Result<Arc<Pipeline>, String>;

/// All that a device has compiled or rejected.
#[derive(Default)]
pub(super) struct Pipelines {
    outcomes: Mutex<HashMap<Variant, Outcome>>,
    #[cfg(not(target_arch = "wasm32"))]
    on_disk: std::sync::OnceLock<Option<super::pipeline_cache::PipelineCache>>,
}

/// The variants that no worker has taken yet.
type Queue = Arc<Mutex<Vec<Variant>>>;

#[cfg(not(target_arch = "wasm32"))]
type Worker = std::thread::JoinHandle<()>;
/// The channel closes when its task ends.
#[cfg(target_arch = "wasm32")]
type Worker = futures_channel::oneshot::Receiver<()>;

/// Variants that are being compiled. Dropping this abandons those that have not been started.
#[must_use]
pub struct Compilation {
    queue: Queue,
    workers: Vec<Worker>,
}

impl Compilation {
    /// Waits for all variants. One that was rejected fails the plan that needs it.
    pub async fn finish(mut self) {
        while let Some(worker) = self.workers.pop() {
            #[cfg(not(target_arch = "wasm32"))]
            let _ = worker.join();
            #[cfg(target_arch = "wasm32")]
            let _ = worker.await;
        }
    }
}

impl Drop for Compilation {
    fn drop(&mut self) {
        locked(&self.queue).clear();
        // A driver may crash if the process exits while a thread is in its compiler.
        #[cfg(not(target_arch = "wasm32"))]
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl Gpu {
    /// Starts to compile those of `variants` that are new to the device.
    pub(crate) fn compile_ahead<'a>(
        &self,
        library: Library,
        variants: impl IntoIterator<Item = &'a Variant>,
    ) -> Compilation {
        let mut seen = HashSet::new();
        let is_new = |variant: &&'a Variant| seen.insert(*variant) && self.outcome(variant).is_none();
        let new: Vec<Variant> = variants.into_iter().filter(is_new).cloned().collect();
        let count = new.len();
        let queue = Arc::new(Mutex::new(new));
        Compilation { workers: self.start_workers(library, &queue, count), queue }
    }

    /// Compiles a variant, the first time that it is asked for.
    pub(super) fn pipeline(&self, library: Library, variant: &Variant) -> Result<Arc<Pipeline>> {
        let outcome = self.outcome(variant).unwrap_or_else(|| self.note(variant, self.compile(library, variant)));
        outcome.map_err(Error::Device)
    }

    /// Whether the variant has been tried, and did not compile.
    pub(crate) fn has_rejected(&self, variant: &Variant) -> bool {
        matches!(self.outcome(variant), Some(Err(_)))
    }

    /// Vulkan and Direct3D keep a stray access within its buffer, and Metal does not. So there the kernels that take
    /// little time keep naga's bounds checks.
    fn checks_bounds(&self, variant: &Variant) -> bool {
        self.summary().backend == wgpu::Backend::Metal.to_str() && !variant.is_hot()
    }

    fn outcome(&self, variant: &Variant) -> Option<Outcome> {
        locked(&self.0.pipelines.outcomes).get(variant).cloned()
    }

    fn note(&self, variant: &Variant, outcome: Result<Pipeline, String>) -> Outcome {
        let outcome = outcome.map(Arc::new);
        let outcome = outcome.map_err(|cause| format!("the {} kernel does not compile: {cause}", variant.file));
        locked(&self.0.pipelines.outcomes).entry(variant.clone()).or_insert(outcome).clone()
    }

    fn compile(&self, library: Library, variant: &Variant) -> Result<Pipeline, String> {
        let Linked { wgsl, bindings } = variant.link(library, self.target()).map_err(|cause| cause.to_string())?;
        #[cfg(not(target_arch = "wasm32"))]
        let cache = self.pipeline_cache().map(|cache| &cache.raw);
        #[cfg(target_arch = "wasm32")]
        let cache = None;
        let compile = |device: &wgpu::Device| {
            let module = create_module(device, variant.file, wgsl, self.checks_bounds(variant));
            Pipeline::new(create_pipeline(device, variant.file, &module, cache), bindings)
        };
        self.catching(compile).map_err(|cause| cause.to_string())
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Gpu {
    /// Starts a thread for each core. Rayon's threads would not do, since the upload waits for those. If no thread can
    /// be had, the variants are compiled when they are needed.
    fn start_workers(&self, library: Library, queue: &Queue, variants: usize) -> Vec<Worker> {
        let start = |_| {
            let (gpu, queue) = (self.clone(), queue.clone());
            let work = move || {
                while let Some(variant) = next(&queue) {
                    let _ = gpu.pipeline(library, &variant);
                }
            };
            std::thread::Builder::new().name("shader compiler".into()).spawn(work).ok()
        };
        (0..variants.min(rayon::current_num_threads())).filter_map(start).collect()
    }

    /// A software driver has nothing to keep there.
    fn pipeline_cache(&self) -> Option<&super::pipeline_cache::PipelineCache> {
        let open = || super::pipeline_cache::PipelineCache::open(&self.0.device);
        self.0.pipelines.on_disk.get_or_init(|| if self.summary().software { None } else { open() }).as_ref()
    }

    /// Keeps what has been compiled for later runs of the program. Dropping the device does so too.
    pub(crate) fn save_pipelines(&self) {
        if let Some(cache) = self.pipeline_cache() {
            cache.save();
        }
    }
}

#[cfg(target_arch = "wasm32")]
impl Gpu {
    /// Starts tasks that each link a variant and wait for the browser to compile it. The upload runs meanwhile.
    fn start_workers(&self, library: Library, queue: &Queue, variants: usize) -> Vec<Worker> {
        const TASKS: usize = 16;
        let start = |_| {
            let (gpu, queue) = (self.clone(), queue.clone());
            let (running, worker) = futures_channel::oneshot::channel();
            wasm_bindgen_futures::spawn_local(async move {
                while let Some(variant) = next(&queue) {
                    let _ = gpu.note(&variant, gpu.compile_in_background(library, &variant).await);
                }
                drop(running);
            });
            worker
        };
        (0..variants.min(TASKS)).map(start).collect()
    }

    async fn compile_in_background(&self, library: Library, variant: &Variant) -> Result<Pipeline, String> {
        let Linked { wgsl, bindings } = variant.link(library, self.target()).map_err(|cause| cause.to_string())?;
        let device = &self.0.device;
        let scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
        let module = create_module(device, variant.file, wgsl, self.checks_bounds(variant));
        if let Some(error) = scope.pop().await {
            return Err(error.to_string());
        }
        let create = || create_pipeline(device, variant.file, &module, None);
        Ok(Pipeline::new(super::browser::create_asynchronously(device, create).await?, bindings))
    }
}

#[cfg(test)]
impl Gpu {
    pub(crate) fn compiled_variants(&self) -> Vec<Variant> {
        locked(&self.0.pipelines.outcomes).keys().cloned().collect()
    }

    /// Acts as a driver that cannot compile `variant`.
    pub(crate) fn reject(&self, variant: &Variant) {
        let _ = self.note(variant, Err("the test rejects it".into()));
    }
}

fn next(queue: &Queue) -> Option<Variant> {
    locked(queue).pop()
}

fn create_module(device: &wgpu::Device, label: &str, wgsl: String, bounds_checks: bool) -> wgpu::ShaderModule {
    let checks = wgpu::ShaderRuntimeChecks { bounds_checks, ..wgpu::ShaderRuntimeChecks::unchecked() };
    let source = wgpu::ShaderModuleDescriptor { label: Some(label), source: wgpu::ShaderSource::Wgsl(wgsl.into()) };
    // SAFETY: the shaders are this crate's own. Their loops end, and every index comes from shapes and ids that the
    // host has checked. The checks would cost the cooperative kernels 40% of their speed.
    unsafe { device.create_shader_module_trusted(source, checks) }
}

fn create_pipeline(
    device: &wgpu::Device,
    label: &str,
    module: &wgpu::ShaderModule,
    cache: Option<&wgpu::PipelineCache>,
) -> wgpu::ComputePipeline {
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(label),
        layout: None,
        module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache,
    })
}
