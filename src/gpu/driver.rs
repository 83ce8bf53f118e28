//! What a driver says of its device beyond wgpu's features and limits. Each back end is asked in its own way.

use wgpu::{Backend, DeviceType, Features};

#[cfg(any(target_os = "linux", target_os = "android", windows))]
use super::vulkan;

/// What is known of the dot product of packed int8 before any timing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Int8 {
    Fast,
    /// Shaders may use it, and the driver does not say whether it is emulated.
    Offered,
    SlowOrAbsent,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct DriverReport {
    pub int8: Int8,
    /// The number of multiprocessors (NVIDIA) or compute units (AMD).
    pub compute_units: Option<u32>,
    /// Whether this is an Apple GPU of the M1's family or later. Those have subgroups of 32 and real matrices.
    pub is_apple_silicon: bool,
}

impl DriverReport {
    pub fn of(physical: &wgpu::Adapter) -> Self {
        let info = physical.get_info();
        let offered_if = |is_offered| if is_offered { Int8::Offered } else { Int8::SlowOrAbsent };
        let (int8, compute_units) = match info.backend {
            #[cfg(any(target_os = "linux", target_os = "android", windows))]
            Backend::Vulkan if info.device_type != DeviceType::Cpu => {
                let int8 = if vulkan::has_packed_dot(physical) { Int8::Fast } else { Int8::SlowOrAbsent };
                (int8, vulkan::compute_units(physical))
            }
            Backend::Dx12 => (offered_if(!uses_fxc(physical)), None),
            Backend::BrowserWebGpu => (offered_if(browser_has_packed_dot()), None),
            _ => (Int8::Offered, None),
        };
        // A CPU has nothing faster to use in its place, and so it runs the kernels that most GPUs run.
        let int8 = if int8 == Int8::Offered && info.device_type == DeviceType::Cpu { Int8::Fast } else { int8 };
        Self { int8, compute_units, is_apple_silicon: is_apple_silicon(physical) }
    }
}

/// Returns the driver's name and version. Metal gives none, and is part of the system.
pub(super) fn name(physical: &wgpu::Adapter) -> String {
    let info = physical.get_info();
    #[cfg(target_vendor = "apple")]
    if info.backend == Backend::Metal {
        return sysinfo::System::long_os_version().unwrap_or_default();
    }
    format!("{} {}", info.driver, info.driver_info).trim().to_owned()
}

/// Whether shaders go through Direct3D's old compiler, which has neither subgroups nor packed dot products.
pub(super) fn uses_fxc(physical: &wgpu::Adapter) -> bool {
    physical.get_info().backend == Backend::Dx12 && !physical.features().contains(Features::SUBGROUP)
}

fn browser_has_packed_dot() -> bool {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    instance.wgsl_language_features().contains(wgpu::WgslLanguageFeatures::Packed4x8IntegerDotProduct)
}

#[cfg(target_vendor = "apple")]
fn is_apple_silicon(physical: &wgpu::Adapter) -> bool {
    use objc2_metal::{MTLDevice, MTLGPUFamily};

    // SAFETY: the handle is only queried, while `physical` keeps it alive.
    let metal = unsafe { physical.as_hal::<wgpu::hal::api::Metal>() };
    metal.is_some_and(|metal| metal.raw_device().supportsFamily(MTLGPUFamily::Apple7))
}

#[cfg(not(target_vendor = "apple"))]
fn is_apple_silicon(_: &wgpu::Adapter) -> bool {
    false
}
