//! Asks the backend how much memory is free, since wgpu has no call for that.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heap {
    Device,
    /// The host's memory, as far as a discrete GPU may use it.
    Host,
}

#[cfg(any(target_os = "linux", target_os = "android", windows))]
pub(super) fn free_memory(physical: &wgpu::Adapter, wanted: Heap) -> Option<u64> {
    use ash::vk;

    // SAFETY: the handles are only queried, while `physical` keeps them alive.
    let vulkan = unsafe { physical.as_hal::<wgpu::hal::api::Vulkan>() }?;
    if !vulkan.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME) {
        return None;
    }
    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: as above; the extension that fills `budgets` is supported.
    unsafe { instance.get_physical_device_memory_properties2(vulkan.raw_physical_device(), &mut properties) };
    let memory = properties.memory_properties;
    (memory.memory_heaps_as_slice().iter().enumerate())
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL) == (wanted == Heap::Device))
        .map(|(index, _)| budgets.heap_budget[index].saturating_sub(budgets.heap_usage[index]))
        .max()
}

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
