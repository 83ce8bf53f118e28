//! The GPU: finding and opening a device, its capabilities, buffers, shaders and plans. Nothing else calls wgpu.
//!
//! A [`Variant`] is a WGSL file with the constants and switches that specialise it. A [`Dispatch`] adds its buffers and
//! its grid. A [`Plan`] is a compiled list of dispatches, which [`Commands`] encodes again for every step.
//!
//! wgpu calls a physical device an adapter. In this crate an adapter is a LoRA adapter, so a `wgpu::Adapter` is named
//! `physical` here.

mod allocator;
#[cfg(target_arch = "wasm32")]
mod browser;
mod buffer;
mod caps;
#[cfg_attr(target_arch = "wasm32", allow(dead_code, reason = "a browser offers one device"))]
mod collective;
mod commands;
mod compiler;
mod copy_kernel;
#[cfg(test)]
mod defect;
mod discovery;
#[cfg(not(target_arch = "wasm32"))]
mod disk_cache;
mod driver;
mod memory;
mod overlap;
mod pass_counter;
#[cfg(not(target_arch = "wasm32"))]
mod pipeline_cache;
mod plan;
mod profile;
mod resize;
mod shader;
mod spares;
mod speed;
mod staging;
mod timing;
mod unroll;
mod verdicts;
#[cfg(any(target_os = "linux", target_os = "android", windows))]
mod vulkan;

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

pub(crate) use allocator::Allocator;
pub(crate) use buffer::{Buffer, Readback};
pub use caps::GpuFeature;
pub(crate) use caps::{Caps, Cooperative};
pub(crate) use collective::{Collective, GatheredPart, Group};
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use collective::{Communicator, Contribution};
pub(crate) use commands::{Commands, Fence, PreEncoded};
pub(crate) use compiler::Compilation;
#[cfg(test)]
pub(crate) use defect::Defect;
pub use discovery::{DeviceSummary, devices};
pub(crate) use plan::{Dispatch, Plan, PlannedCollective, folded};
#[cfg(feature = "cli")]
pub(crate) use profile::KernelTime;
pub(crate) use profile::Profile;
pub(crate) use resize::{Replacements, Resizing};
#[cfg(test)]
pub(crate) use shader::Target;
pub(crate) use shader::Variant;
pub(crate) use spares::Spares;
pub use timing::ArithmeticRates;
#[cfg(test)]
pub(crate) use timing::probe_variants;

use crate::{Error, Result};

#[cfg(test)]
thread_local! {
    /// Counts the buffers, bind groups and pipelines that this thread has made.
    pub(crate) static CREATED: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// Says which GPU [`Gpu::open`] opens, and how much of it may be used.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GpuOptions {
    /// An index into [`devices`], or part of a GPU's name. Default: the best real GPU.
    pub device: Option<String>,
    /// Use only what every WebGPU device has: default limits and no optional feature.
    pub portable: bool,
    /// Act as a GPU that lacks these features.
    pub without: Vec<GpuFeature>,
    /// The memory budget in bytes. Default: what the driver reports as free, if it reports anything.
    pub memory: Option<u64>,
    /// Time the GPU's arithmetic again, even if an earlier run has stored the result.
    pub time_again: bool,
    /// An earlier result of [`Gpu::rates`] for this GPU, to use in place of any timing.
    pub rates: Option<ArithmeticRates>,
}

/// An open device. Clones share it, along with its compiled kernels.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    device: wgpu::Device,
    queue: wgpu::Queue,
    caps: Caps,
    /// The timing that `caps` follows, if there is one.
    rates: Option<ArithmeticRates>,
    summary: DeviceSummary,
    memory_limits: MemoryLimits,
    /// The bytes in live buffers, without those in host memory.
    allocated: Arc<AtomicU64>,
    /// The first error that wgpu reported outside an error scope.
    fault: Arc<Mutex<Option<Fault>>>,
    pipelines: compiler::Pipelines,
    last_flush: Mutex<Option<Fence>>,
    spare_staging: staging::SpareStaging,
    pass_counter: Option<pass_counter::PassCounter>,
    passed_checks: Mutex<HashSet<String>>,
    #[cfg(test)]
    defect: Mutex<Option<Defect>>,
}

/// What is known about the memory besides the budget, which is in the [`DeviceSummary`].
#[derive(Clone, Debug)]
struct MemoryLimits {
    /// The device, whose driver can be asked what is free.
    physical: wgpu::Adapter,
    /// Whether the budget comes from the caller, and not from the driver.
    is_stated: bool,
    /// The most host memory that kernels can read weights from.
    host_bytes: u64,
}

impl MemoryLimits {
    /// An integrated GPU's memory is the host's, so it has no host memory to spill to unless the caller set a budget.
    fn new(physical: &wgpu::Adapter, device: &wgpu::Device, is_stated: bool) -> Self {
        let has_separate_memory = is_stated || physical.get_info().device_type == wgpu::DeviceType::DiscreteGpu;
        let is_readable = has_separate_memory && device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
        let host_bytes =
            if is_readable { memory::free_memory(physical, memory::Heap::Host).unwrap_or(u64::MAX) } else { 0 };
        Self { physical: physical.clone(), is_stated, host_bytes }
    }
}

/// An error that wgpu reported after the call that caused it. A browser reports a failed allocation in this way.
struct Fault {
    message: String,
    kind: FaultKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FaultKind {
    /// A kernel or a command was rejected. Other kernels may work.
    Rejected,
    OutOfMemory,
    /// The device was lost, or has dropped some work. Nothing on it can be trusted again.
    Lost,
}

/// Keeps the first fault, unless that is only a rejection and this one is worse.
fn record_fault(first: &Mutex<Option<Fault>>, kind: FaultKind, message: String) {
    let mut first = locked(first);
    if first.as_ref().is_none_or(|first| first.kind == FaultKind::Rejected && kind != FaultKind::Rejected) {
        *first = Some(Fault { message, kind });
    }
}

impl Gpu {
    /// Opens a GPU with every feature that makes a kernel faster on it. To learn which those are, it times the GPU for
    /// some tens of milliseconds. Outside a browser that happens once for each device and driver.
    pub async fn open(options: &GpuOptions) -> Result<Self> {
        let (physical, summary) = discovery::choose(options.device.as_deref()).await?;
        let mut descriptor = Self::device_descriptor(&physical);
        if options.portable {
            // Timestamps serve the profiler alone; no kernel depends on them.
            descriptor.required_features &= wgpu::Features::TIMESTAMP_QUERY;
            descriptor.required_limits = wgpu::Limits::default().or_worse_values_from(&physical.limits());
        }
        let (device, queue) = physical
            .request_device(&descriptor)
            .await
            .map_err(|cause| Error::Device(format!("cannot open {}: {cause}", summary.name)))?;
        if driver::uses_fxc(&physical) {
            log::warn!(
                "Direct3D's old shader compiler is slow, and may reject some kernels; install the GPU's Vulkan driver, \
                 or put Microsoft's dxcompiler.dll beside the program"
            );
        }
        let unjudged = speed::Unjudged::new(&physical, device.features(), &device.limits());
        let summary = DeviceSummary { memory: options.memory.or(summary.memory), ..summary };
        let memory_limits = MemoryLimits::new(&physical, &device, options.memory.is_some());
        let untimed = Self::assemble(device, queue, unjudged.caps(None), None, summary, memory_limits).watched();
        let rates = match options.rates.or_else(|| unjudged.stored_rates().filter(|_| !options.time_again)) {
            None => unjudged.time(&untimed).await?,
            stored => stored,
        };
        let mut caps = options.without.iter().fold(unjudged.caps(rates), |caps, feature| caps.without(*feature));
        caps.packed_dot &= !options.portable;
        // A stated budget leaves the desktop whatever its owner wants to.
        caps.has_display &= options.memory.is_none();
        Ok(untimed.new_handle(caps, rates).watched())
    }

    /// Has the device report its errors and its loss to this handle.
    fn watched(self) -> Self {
        let (on_error, on_loss) = (self.0.fault.clone(), self.0.fault.clone());
        self.0.device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            let is_out_of_memory = matches!(error, wgpu::Error::OutOfMemory { .. });
            let kind = if is_out_of_memory { FaultKind::OutOfMemory } else { FaultKind::Rejected };
            record_fault(&on_error, kind, error.to_string());
        }));
        self.0.device.set_device_lost_callback(move |_, message| {
            record_fault(&on_loss, FaultKind::Lost, format!("the device was lost: {message}"));
        });
        self
    }

    /// Returns what to request of `physical` so that a device given to [`Gpu::from_device`] gets the fastest kernels.
    pub fn device_descriptor(physical: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
        wgpu::DeviceDescriptor {
            label: Some("warpweft"),
            required_features: caps::useful_features(physical),
            required_limits: physical.limits(),
            // SAFETY: this admits cooperative matrices. Before a model uses them, a self-check compares its kinds of
            // kernel with known results. It does not try every tile shape.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // Matrices above the block size get an allocation of their own, so blocks leave little unused.
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: 8 << 20..16 << 20 },
            ..Default::default()
        }
    }

    /// Runs on the caller's device, with whatever features it has. Its error handlers are left as they are. The
    /// device is not timed, but a timing that [`Gpu::open`] has stored is used.
    pub fn from_device(physical: &wgpu::Adapter, device: wgpu::Device, queue: wgpu::Queue) -> Self {
        let unjudged = speed::Unjudged::new(physical, device.features(), &device.limits());
        let rates = unjudged.stored_rates();
        let memory_limits = MemoryLimits::new(physical, &device, false);
        Self::assemble(device, queue, unjudged.caps(rates), rates, DeviceSummary::new(0, physical), memory_limits)
    }

    fn assemble(
        device: wgpu::Device,
        queue: wgpu::Queue,
        caps: Caps,
        rates: Option<ArithmeticRates>,
        summary: DeviceSummary,
        memory_limits: MemoryLimits,
    ) -> Self {
        let summary = DeviceSummary { features: caps.feature_names(), kernels: caps.kernel_names(), ..summary };
        let hides_failures = summary.backend == wgpu::Backend::Metal.to_str() || cfg!(test);
        Self(Arc::new(Shared {
            pass_counter: hides_failures.then(|| pass_counter::PassCounter::new(&device)),
            passed_checks: Mutex::default(),
            #[cfg(test)]
            defect: Mutex::default(),
            device,
            queue,
            caps,
            rates,
            summary,
            memory_limits,
            allocated: new_account(),
            fault: Arc::default(),
            pipelines: Default::default(),
            last_flush: Mutex::default(),
            spare_staging: Default::default(),
        }))
    }

    /// Returns the GPU's name, the memory budget and the kernels in use.
    pub fn summary(&self) -> &DeviceSummary {
        &self.0.summary
    }

    /// Returns a handle to the same device that offers only `caps`.
    #[cfg(test)]
    pub(crate) fn with_caps(&self, caps: Caps) -> Self {
        self.new_handle(caps, self.0.rates)
    }

    fn new_handle(&self, caps: Caps, rates: Option<ArithmeticRates>) -> Self {
        let Shared { device, queue, summary, memory_limits, .. } = &*self.0;
        Self::assemble(device.clone(), queue.clone(), caps, rates, summary.clone(), memory_limits.clone())
    }

    /// Returns the timing of the GPU's arithmetic. A software device has none.
    pub fn rates(&self) -> Option<ArithmeticRates> {
        self.0.rates
    }

    /// Loses the device, as a driver's reset would.
    #[cfg(all(test, feature = "http"))]
    pub(crate) fn lose(&self) {
        self.0.device.destroy();
    }

    pub(crate) fn caps(&self) -> Caps {
        self.0.caps
    }

    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.0.allocated.load(Ordering::Relaxed)
    }

    /// Returns what is left of the memory budget, if there is one.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        self.0.summary.memory.map(|budget| budget.saturating_sub(self.allocated_bytes()))
    }

    /// Returns what the driver now reports as free, which follows what other programs take and give back.
    fn driver_free_bytes(&self) -> Option<u64> {
        memory::free_memory(&self.0.memory_limits.physical, memory::Heap::Device)
    }

    /// Whether the budget is the caller's figure, and not the driver's.
    pub(crate) fn has_stated_budget(&self) -> bool {
        self.0.memory_limits.is_stated
    }

    /// Returns the most bytes that buffers [in host memory](Self::host_buffer) may take.
    pub(crate) fn host_bytes(&self) -> u64 {
        self.0.memory_limits.host_bytes
    }

    /// Fails if wgpu has reported an error that nothing caught.
    pub(crate) fn check(&self) -> Result<()> {
        let Some(fault) = &*locked(&self.0.fault) else { return Ok(()) };
        let message = format!("{} failed: {}", self.0.summary.name, fault.message);
        Err(if fault.kind == FaultKind::OutOfMemory { Error::OutOfMemory(message) } else { Error::Device(message) })
    }

    /// Forgets a reported error, after the kernel that caused it has been replaced. A loss and a lack of memory stay.
    pub(crate) fn clear_fault(&self) {
        locked(&self.0.fault).take_if(|fault| fault.kind == FaultKind::Rejected);
    }

    /// Submits the pending writes and waits for those of the previous flush, which bounds staging memory.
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
        self.commands().submit().wait(self).await?;
        self.0.spare_staging.release();
        Ok(())
    }

    /// Runs `create` and returns any error that wgpu raises for it. A browser reports errors later, in [`Gpu::check`].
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

/// The count of allocated bytes of each device that this process has open, or still has buffers on.
static ACCOUNTS: Mutex<Vec<Weak<AtomicU64>>> = Mutex::new(Vec::new());

fn new_account() -> Arc<AtomicU64> {
    let (account, mut accounts) = (Arc::default(), ACCOUNTS.lock().unwrap_or_else(PoisonError::into_inner));
    accounts.retain(|account| account.strong_count() > 0);
    accounts.push(Arc::downgrade(&account));
    account
}

/// Returns the bytes in the buffers of all devices of this process.
#[cfg(feature = "http")]
pub(crate) fn total_allocated_bytes() -> u64 {
    let accounts = ACCOUNTS.lock().unwrap_or_else(PoisonError::into_inner);
    accounts.iter().filter_map(Weak::upgrade).map(|account| account.load(Ordering::Relaxed)).sum()
}
