//! Asks a Vulkan driver for what wgpu does not pass on.

use ash::vk;
use wgpu::hal::api::Vulkan;

use super::memory::Heap;

/// Returns the free bytes of the largest heap of this kind, or `None` if `physical` is not a Vulkan device. All heaps
/// of an integrated GPU are the same RAM, however the driver divides it, so there they count together.
pub(super) fn free_memory(physical: &wgpu::Adapter, wanted: Heap) -> Option<u64> {
    // SAFETY: the handles are only queried, while `physical` keeps them alive.
    let vulkan = unsafe { physical.as_hal::<Vulkan>() }?;
    let (instance, device) = (vulkan.shared_instance().raw_instance(), vulkan.raw_physical_device());
    // wgpu leaves this extension out of its own list on RADV, over a fault with imported buffers, which we have none of.
    // SAFETY: as above.
    let extensions = unsafe { instance.enumerate_device_extension_properties(device) }.ok()?;
    if !extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(ash::ext::memory_budget::NAME)) {
        return None;
    }

    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    // SAFETY: as above; the extension that fills `budgets` is supported.
    unsafe { instance.get_physical_device_memory_properties2(device, &mut properties) };
    let memory = properties.memory_properties;
    let heaps = memory.memory_heaps_as_slice();
    // Intel's Windows driver reports budgets that exceed their heaps.
    let free =
        |index: usize| budgets.heap_budget[index].min(heaps[index].size).saturating_sub(budgets.heap_usage[index]);
    if wanted == Heap::Device && physical.get_info().device_type == wgpu::DeviceType::IntegratedGpu {
        return Some((0..heaps.len()).map(free).sum());
    }
    let is_wanted =
        |index: &usize| heaps[*index].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL) == (wanted == Heap::Device);
    (0..heaps.len()).filter(is_wanted).map(free).max()
}

/// Whether the driver says that the dot product of packed signed int8 is accelerated.
pub(super) fn has_packed_dot(physical: &wgpu::Adapter) -> bool {
    // SAFETY: the handles are only queried, while `physical` keeps them alive.
    let Some(vulkan) = (unsafe { physical.as_hal::<Vulkan>() }) else { return false };
    let capabilities = vulkan.physical_device_capabilities();
    if capabilities.properties().api_version < vk::API_VERSION_1_3
        && !capabilities.supports_extension(ash::khr::shader_integer_dot_product::NAME)
    {
        return false;
    }
    let mut dot_products = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut dot_products);
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: as above; the driver knows the structure, from Vulkan 1.3 or from the extension.
    unsafe { instance.get_physical_device_properties2(vulkan.raw_physical_device(), &mut properties) };
    dot_products.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE
}
