//! Asks the backend how much memory is free, since wgpu has no call for that.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heap {
    Device,
    /// The host's memory, as far as a discrete GPU may use it.
    Host,
}

#[cfg(any(target_os = "linux", target_os = "android", windows))]
pub(super) use super::vulkan::free_memory;

#[cfg(target_vendor = "apple")]
pub(super) fn free_memory(physical: &wgpu::Adapter, wanted: Heap) -> Option<u64> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only queried, while `physical` keeps it alive.
    let metal = unsafe { physical.as_hal::<wgpu::hal::api::Metal>() }?;
    (wanted == Heap::Device).then(|| metal.raw_device().recommendedMaxWorkingSetSize())
}

#[cfg(not(any(target_os = "linux", target_os = "android", windows, target_vendor = "apple")))]
pub(super) fn free_memory(_: &wgpu::Adapter, _: Heap) -> Option<u64> {
    None
}
