//! Asks the backend and the operating system how much memory is free, since wgpu has no call for that.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heap {
    Device,
    /// The host's memory, as far as a discrete GPU may use it.
    Host,
}

/// The host's memory, in bytes.
#[derive(Clone, Copy)]
struct Ram {
    total: u64,
    /// What programs can take without any being swapped out.
    available: u64,
}

impl Ram {
    /// A driver offers an integrated GPU a fixed share of the RAM, whatever else runs. Whatever that share has beyond
    /// the system's total was set aside by the firmware, and no other program can be using it.
    fn bound(self, budget: u64) -> u64 {
        budget.min(self.available + budget.saturating_sub(self.total))
    }
}

pub(super) fn free_memory(physical: &wgpu::Adapter, wanted: Heap) -> Option<u64> {
    let info = physical.get_info();
    let budget = match info.backend {
        #[cfg(any(target_os = "linux", target_os = "android", windows))]
        wgpu::Backend::Vulkan => super::vulkan::free_memory(physical, wanted),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => free_on_direct3d(physical, wanted),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => free_on_metal(physical, wanted),
        _ => None,
    }?;
    let is_ram = wanted == Heap::Host || info.device_type == wgpu::DeviceType::IntegratedGpu;
    Some(is_ram.then(ram).flatten().map_or(budget, |ram| ram.bound(budget)))
}

/// Whether a desktop is probably drawn on the machine's GPUs. Its windows need memory that comes and goes.
pub(super) fn has_display() -> bool {
    cfg!(any(windows, target_vendor = "apple"))
        || ["WAYLAND_DISPLAY", "DISPLAY"].iter().any(|name| std::env::var_os(name).is_some_and(|it| !it.is_empty()))
}

/// On an integrated GPU the local segment group is all of the memory that it shares with the host.
#[cfg(windows)]
fn free_on_direct3d(physical: &wgpu::Adapter, wanted: Heap) -> Option<u64> {
    use windows::Win32::Graphics::Dxgi::{DXGI_MEMORY_SEGMENT_GROUP_LOCAL, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL};

    // SAFETY: the handle is only queried, while `physical` keeps it alive.
    let direct3d = unsafe { physical.as_hal::<wgpu::hal::api::Dx12>() }?;
    let group = match wanted {
        Heap::Device => DXGI_MEMORY_SEGMENT_GROUP_LOCAL,
        Heap::Host => DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL,
    };
    let memory = direct3d.raw_adapter().query_video_memory_info(group).ok()?;
    Some(memory.Budget.saturating_sub(memory.CurrentUsage))
}

#[cfg(target_vendor = "apple")]
fn free_on_metal(physical: &wgpu::Adapter, wanted: Heap) -> Option<u64> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only queried, while `physical` keeps it alive.
    let metal = unsafe { physical.as_hal::<wgpu::hal::api::Metal>() }?;
    (wanted == Heap::Device).then(|| metal.raw_device().recommendedMaxWorkingSetSize())
}

#[cfg(any(windows, target_vendor = "apple"))]
fn ram() -> Option<Ram> {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_memory();
    (system.total_memory() > 0).then(|| Ram { total: system.total_memory(), available: system.available_memory() })
}

#[cfg(not(any(windows, target_vendor = "apple")))]
fn ram() -> Option<Ram> {
    let lines = std::fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |key: &str| {
        let kibibytes = lines.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"))?;
        Some(1024 * kibibytes.trim().parse::<u64>().ok()?)
    };
    Some(Ram { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_in_ram_is_bound_by_what_is_available_and_what_the_firmware_set_aside() {
        assert_eq!(Ram { total: 32, available: 28 }.bound(21), 21);
        assert_eq!(Ram { total: 32, available: 9 }.bound(21), 9);
        assert_eq!(Ram { total: 32, available: 28 }.bound(112), 108);
        let ram = ram().unwrap();
        assert!(ram.total > 1 << 28 && (1..=ram.total).contains(&ram.available));
    }
}
