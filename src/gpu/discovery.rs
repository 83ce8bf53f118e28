//! Lists the machine's GPUs and picks one.

use super::speed::Unjudged;
use super::{driver, memory};
use crate::{Error, Result};

/// One GPU, as the engine sees it.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// The GPU's index in [`devices`].
    pub index: usize,
    /// The name that the driver gives the GPU.
    pub name: String,
    /// The graphics API: `vulkan`, `metal`, `dx12` or `webgpu`.
    pub backend: String,
    /// The type of device: `discrete`, `integrated`, `virtual`, `software` or `unknown`.
    pub kind: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether the device is a CPU that stands in for a GPU.
    pub software: bool,
    /// The memory budget in bytes, if it is known.
    pub memory: Option<u64>,
    /// The optional features that kernels use.
    pub features: Vec<&'static str>,
    /// The kinds of kernel that run on the device.
    pub kernels: Vec<&'static str>,
}

impl DeviceSummary {
    pub(super) fn new(index: usize, physical: &wgpu::Adapter) -> Self {
        let info = physical.get_info();
        let unjudged = Unjudged::new(physical, physical.features(), &physical.limits());
        let caps = unjudged.caps(unjudged.stored_rates());
        Self {
            index,
            backend: info.backend.to_string(),
            kind: rank_and_kind(info.device_type).1.to_owned(),
            driver: driver::name(physical),
            software: info.device_type == wgpu::DeviceType::Cpu,
            // Browsers do not reveal the name.
            name: if info.name.is_empty() { "the GPU".into() } else { info.name },
            memory: memory::free_memory(physical, memory::Heap::Device),
            features: caps.feature_names(),
            kernels: caps.kernel_names(),
        }
    }
}

/// Lists every GPU, the best first.
pub async fn devices() -> Vec<DeviceSummary> {
    enumerate().await.iter().enumerate().map(|(index, physical)| DeviceSummary::new(index, physical)).collect()
}

/// Picks the GPU with this index, or with this text in its name. By default it picks the best one.
pub(super) async fn choose(wanted: Option<&str>) -> Result<(wgpu::Adapter, DeviceSummary)> {
    let mut physical_devices = enumerate().await;
    if physical_devices.is_empty() {
        return Err(Error::Device(
            "no GPU adapter was found; install your GPU's Vulkan driver, or a software one such as Mesa's lavapipe"
                .into(),
        ));
    }
    let names: Vec<String> = physical_devices.iter().map(|physical| physical.get_info().name).collect();
    let index = wanted.map_or(Ok(0), |wanted| find(&names, wanted))?;
    let physical = physical_devices.swap_remove(index);
    let summary = DeviceSummary::new(index, &physical);
    Ok((physical, summary))
}

/// A number is an index if there is such a GPU. Otherwise a number above 15 is part of a name, as in `4090`.
fn find(names: &[String], wanted: &str) -> Result<usize> {
    let by_index = wanted.parse().ok().filter(|index| *index < names.len());
    let by_name = || names.iter().position(|name| name.to_lowercase().contains(&wanted.to_lowercase()));
    let could_be_a_name = wanted.parse::<u8>().map_or(true, |number| number > 15);
    by_index.or_else(|| by_name().filter(|_| could_be_a_name)).ok_or_else(|| {
        let list: Vec<String> = names.iter().enumerate().map(|(index, name)| format!("{index} ({name})")).collect();
        Error::Device(format!("no adapter matches {wanted:?}; choose from {}", list.join(", ")))
    })
}

async fn enumerate() -> Vec<wgpu::Adapter> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    if cfg!(target_arch = "wasm32") {
        // A browser offers one GPU. On a laptop that is the integrated one, unless the other is asked for.
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        return instance.request_adapter(&options).await.into_iter().collect();
    }
    let mut physical_devices = instance.enumerate_adapters(wgpu::Backends::all()).await;
    let all: Vec<_> = physical_devices.iter().map(wgpu::Adapter::get_info).collect();
    physical_devices.retain(|physical| !is_twin(&physical.get_info(), &all));
    physical_devices.sort_by_cached_key(|physical| {
        let info = physical.get_info();
        (rank_and_kind(info.device_type).0, info.backend == wgpu::Backend::Dx12)
    });
    physical_devices
}

/// Windows lists a GPU under Vulkan and again under DX12, where it has no cooperative matrices. `WGPU_BACKEND=dx12`
/// hides the first, and so shows the second.
fn is_twin(info: &wgpu::AdapterInfo, all: &[wgpu::AdapterInfo]) -> bool {
    let is_same = |other: &wgpu::AdapterInfo| (other.vendor, other.device) == (info.vendor, info.device);
    info.backend == wgpu::Backend::Dx12 && all.iter().any(|it| it.backend == wgpu::Backend::Vulkan && is_same(it))
}

fn rank_and_kind(device_type: wgpu::DeviceType) -> (u8, &'static str) {
    match device_type {
        wgpu::DeviceType::DiscreteGpu => (0, "discrete"),
        wgpu::DeviceType::IntegratedGpu => (1, "integrated"),
        wgpu::DeviceType::VirtualGpu => (2, "virtual"),
        wgpu::DeviceType::Other => (3, "unknown"),
        wgpu::DeviceType::Cpu => (4, "software"),
    }
}

#[cfg(test)]
mod tests {
    use wgpu::Backend::{Dx12, Vulkan};

    #[test]
    fn a_gpu_is_listed_under_dx12_only_if_vulkan_lacks_it() {
        let all = [(Vulkan, 1), (Vulkan, 1), (Dx12, 1), (Dx12, 1), (Dx12, 2)].map(|(backend, device)| {
            wgpu::AdapterInfo { device, ..wgpu::AdapterInfo::new(wgpu::DeviceType::DiscreteGpu, backend) }
        });
        assert_eq!(all.each_ref().map(|info| super::is_twin(info, &all)), [false, false, true, true, false]);
    }

    #[test]
    fn a_gpu_is_found_by_index_or_by_part_of_its_name() {
        let names = ["NVIDIA GeForce RTX 4090".to_owned(), "llvmpipe (LLVM 21.1, 256 bits)".to_owned()];
        let find = |wanted| super::find(&names, wanted).ok();
        assert_eq!([find("1"), find("4090"), find("geforce"), find("LLVM")], [Some(1), Some(0), Some(0), Some(1)]);
        assert_eq!([find("2"), find("radeon")], [None, None]);
    }
}
