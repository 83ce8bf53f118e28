//! The device: adapters, capabilities, buffers, shaders and plans. Nothing else calls wgpu.

mod adapter;
mod allocator;
mod budget;
mod buffer;
mod caps;
mod commands;
mod overlap;
mod plan;
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the benchmark starts a profile"))]
mod profile;
mod shader;
mod staging;
mod unroll;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use adapter::{DeviceSummary, devices};
pub(crate) use allocator::Allocator;
pub(crate) use buffer::{Buffer, Readback};
pub(crate) use caps::{Caps, Cooperative};
pub(crate) use commands::{Commands, Fence, Rehearsal};
pub(crate) use plan::{Dispatch, Plan, folded};
#[cfg(feature = "cli")]
pub(crate) use profile::KernelTime;
pub(crate) use profile::Profile;
#[cfg(test)]
pub(crate) use shader::Target;
pub(crate) use shader::Variant;

use crate::{Error, Result};

#[cfg(test)]
thread_local! {
    /// How many buffers, bind groups and pipelines this thread has made.
    pub(crate) static CREATED: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// Which adapter [`Gpu::open`] takes, and how much of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GpuOptions {
    /// An index into [`devices`], or part of an adapter's name. Default: the best real GPU.
    pub device: Option<String>,
    /// Use only what every WebGPU device has: default limits and no optional feature.
    pub portable: bool,
    /// The memory budget in bytes. Default: what the driver reports as free, if it reports anything.
    pub memory: Option<u64>,
}

/// An open device. Clones share it, along with its compiled kernels.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    device: wgpu::Device,
    queue: wgpu::Queue,
    caps: Caps,
    summary: DeviceSummary,
    allowance: Allowance,
    /// Bytes in live buffers, but for those in the host's memory.
    allocated: Arc<AtomicU64>,
    /// The first error that wgpu reported outside an error scope.
    fault: Arc<Mutex<Option<String>>>,
    pipelines: Mutex<HashMap<Variant, Arc<shader::Pipeline>>>,
    last_flush: Mutex<Option<Fence>>,
    spare_staging: staging::SpareStaging,
}

/// What is known of its memory beyond the budget itself.
#[derive(Clone, Copy, Debug)]
struct Allowance {
    is_stated: bool,
    host_bytes: u64,
}

impl Allowance {
    /// Where the device's memory is the host's, there is no more to be had unless the user has set some aside.
    fn new(adapter: &wgpu::Adapter, device: &wgpu::Device, is_stated: bool) -> Self {
        let is_apart = is_stated || adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
        let is_readable = is_apart && device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
        let host_bytes =
            if is_readable { budget::free_memory(adapter, budget::Heap::Host).unwrap_or(u64::MAX) } else { 0 };
        Self { is_stated, host_bytes }
    }
}

impl Gpu {
    /// Opens an adapter with every feature that a kernel can use.
    pub async fn open(options: &GpuOptions) -> Result<Self> {
        let (adapter, summary) = adapter::choose(options.device.as_deref()).await?;
        let mut descriptor = Self::device_descriptor(&adapter);
        if options.portable {
            // Timestamps serve the profiler alone; no kernel depends on them.
            descriptor.required_features &= wgpu::Features::TIMESTAMP_QUERY;
            descriptor.required_limits = wgpu::Limits::default().or_worse_values_from(&adapter.limits());
        }
        let (device, queue) = adapter
            .request_device(&descriptor)
            .await
            .map_err(|cause| Error::Device(format!("cannot open {}: {cause}", summary.name)))?;
        let mut caps = Caps::new(&adapter, device.features(), &device.limits());
        caps.packed_dot &= !options.portable;
        let summary = DeviceSummary { memory: options.memory.or(summary.memory), ..summary };
        let allowance = Allowance::new(&adapter, &device, options.memory.is_some());
        let gpu = Self::assemble(device, queue, caps, summary, allowance);

        let fault = gpu.0.fault.clone();
        let report = move |message: String| _ = locked(&fault).get_or_insert(message);
        let on_error = report.clone();
        gpu.0.device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| on_error(error.to_string())));
        gpu.0.device.set_device_lost_callback(move |_, message| report(format!("the device was lost: {message}")));
        Ok(gpu)
    }

    /// What to request of `adapter` so that a device given to [`Gpu::from_device`] gets the fastest kernels.
    pub fn device_descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
        wgpu::DeviceDescriptor {
            label: Some("warpweft"),
            required_features: caps::useful_features(adapter),
            required_limits: adapter.limits(),
            // SAFETY: this admits cooperative matrices, whose kernels are checked against known sums before use.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // Matrices above the block size get an allocation of their own, so blocks leave little unused.
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: 8 << 20..16 << 20 },
            ..Default::default()
        }
    }

    /// Runs on the caller's device, with whatever features it has. Its error handlers are left as they are.
    pub fn from_device(adapter: &wgpu::Adapter, device: wgpu::Device, queue: wgpu::Queue) -> Self {
        let caps = Caps::new(adapter, device.features(), &device.limits());
        let allowance = Allowance::new(adapter, &device, false);
        Self::assemble(device, queue, caps, DeviceSummary::new(0, adapter), allowance)
    }

    fn assemble(
        device: wgpu::Device,
        queue: wgpu::Queue,
        caps: Caps,
        summary: DeviceSummary,
        allowance: Allowance,
    ) -> Self {
        let summary = DeviceSummary { features: caps.feature_names(), kernels: caps.kernel_names(), ..summary };
        Self(Arc::new(Shared {
            device,
            queue,
            caps,
            summary,
            allowance,
            allocated: Arc::default(),
            fault: Arc::default(),
            pipelines: Mutex::default(),
            last_flush: Mutex::default(),
            spare_staging: Default::default(),
        }))
    }

    /// The adapter's name, the memory budget and the kernels in use.
    pub fn summary(&self) -> &DeviceSummary {
        &self.0.summary
    }

    /// The same device, taken to offer only `caps`.
    #[cfg(test)]
    pub(crate) fn with_caps(&self, caps: Caps) -> Self {
        Self::assemble(self.0.device.clone(), self.0.queue.clone(), caps, self.0.summary.clone(), self.0.allowance)
    }

    /// As a driver's reset would.
    #[cfg(all(test, feature = "server"))]
    pub(crate) fn lose(&self) {
        self.0.device.destroy();
    }

    pub(crate) fn caps(&self) -> Caps {
        self.0.caps
    }

    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.0.allocated.load(Ordering::Relaxed)
    }

    /// What is left of the budget, if there is one.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        self.0.summary.memory.map(|budget| budget.saturating_sub(self.allocated_bytes()))
    }

    /// Whether the budget is the caller's figure, and not the driver's.
    pub(crate) fn has_stated_budget(&self) -> bool {
        self.0.allowance.is_stated
    }

    /// The most that buffers [in host memory](Self::host_buffer) may take.
    pub(crate) fn host_bytes(&self) -> u64 {
        self.0.allowance.host_bytes
    }

    /// Fails if wgpu has reported an error that nothing caught.
    pub(crate) fn check(&self) -> Result<()> {
        match &*locked(&self.0.fault) {
            Some(fault) => Err(Error::Device(format!("{} failed: {fault}", self.0.summary.name))),
            None => Ok(()),
        }
    }

    /// Forgets a reported error, once the kernel that caused it has been given up.
    pub(crate) fn clear_fault(&self) {
        locked(&self.0.fault).take();
    }

    /// Submits the pending writes and waits for those of the flush before, which bounds staging memory.
    pub(crate) async fn flush(&self) -> Result<()> {
        let fence = self.commands().submit();
        let previous = locked(&self.0.last_flush).replace(fence);
        match previous {
            Some(mut fence) => fence.wait(self).await,
            None => Ok(()),
        }
    }

    /// Submits the pending writes, waits until the device is idle, and frees the staging memory.
    pub(crate) async fn finish(&self) -> Result<()> {
        self.commands().submit().wait(self).await.map(|()| self.0.spare_staging.release())
    }

    /// Runs `create` and catches what wgpu says against it. A browser answers later, through [`Gpu::check`].
    fn catching<T>(&self, create: impl FnOnce(&wgpu::Device) -> T) -> Result<T, wgpu::Error> {
        use std::task::{Context, Poll, Waker};
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};

        #[cfg(test)]
        CREATED.set(CREATED.get() + 1);
        if cfg!(target_arch = "wasm32") {
            return Ok(create(&self.0.device));
        }
        let scopes = [Validation, Internal, OutOfMemory].map(|filter| self.0.device.push_error_scope(filter));
        let mut outcome = Ok(create(&self.0.device));
        for scope in scopes.into_iter().rev() {
            let answer = std::pin::pin!(scope.pop()).poll(&mut Context::from_waker(Waker::noop()));
            if let (Ok(_), Poll::Ready(Some(error))) = (&outcome, answer) {
                outcome = Err(error);
            }
        }
        outcome
    }
}

/// Nothing behind these locks is left half changed by a panic, so poisoning does not matter.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
