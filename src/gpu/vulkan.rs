//! Asks a Vulkan driver for what wgpu does not pass on.

use ash::vk;
use wgpu::hal::api::Vulkan;

use super::memory::Heap;

fn has_extension(instance: &ash::Instance, device: vk::PhysicalDevice, name: &std::ffi::CStr) -> bool {
    // SAFETY: the handles are only queried, and the caller keeps them alive.
    let extensions = unsafe { instance.enumerate_device_extension_properties(device) }.unwrap_or_default();
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

/// Returns the free bytes of the largest heap of this kind, or its size if the driver reports no budget. All heaps of
/// an integrated GPU are the same RAM, however the driver divides it, so there they count together.
pub(super) fn free_memory(physical: &wgpu::Adapter, wanted: Heap) -> Option<u64> {
    // SAFETY: the handles are only queried, while `physical` keeps them alive.
    let vulkan = unsafe { physical.as_hal::<Vulkan>() }?;
    let (instance, device) = (vulkan.shared_instance().raw_instance(), vulkan.raw_physical_device());
    // wgpu leaves this extension out of its own list on RADV, over a fault with imported buffers, which we have none of.
    let has_budgets = has_extension(instance, device, ash::ext::memory_budget::NAME);

    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    // SAFETY: as above.
    let memory = unsafe { instance.get_physical_device_memory_properties(device) };
    if has_budgets {
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
        // SAFETY: as above; the extension that fills `budgets` is supported.
        unsafe { instance.get_physical_device_memory_properties2(device, &mut properties) };
    } else {
        budgets.heap_budget = memory.memory_heaps.map(|heap| heap.size);
    }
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

/// Returns the number of multiprocessors or compute units, which NVIDIA's and AMD's drivers give.
pub(super) fn compute_units(physical: &wgpu::Adapter) -> Option<u32> {
    // SAFETY: the handles are only queried, while `physical` keeps them alive.
    let vulkan = unsafe { physical.as_hal::<Vulkan>() }?;
    let (instance, device) = (vulkan.shared_instance().raw_instance(), vulkan.raw_physical_device());
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut properties = if has_extension(instance, device, ash::nv::shader_sm_builtins::NAME) {
        vk::PhysicalDeviceProperties2::default().push_next(&mut nvidia)
    } else if has_extension(instance, device, ash::amd::shader_core_properties2::NAME) {
        vk::PhysicalDeviceProperties2::default().push_next(&mut amd)
    } else {
        return None;
    };
    // SAFETY: as above; the extension that fills the structure is supported.
    unsafe { instance.get_physical_device_properties2(device, &mut properties) };
    Some(nvidia.shader_sm_count.max(amd.active_compute_unit_count)).filter(|units| *units > 0)
}
