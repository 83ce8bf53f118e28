//! What memory planning has to know of a device.

use serde::{Deserialize, Serialize};

use crate::gpu::{Caps, Cooperative, Gpu};

/// A recent discrete GPU with every optional feature. It stands in for a device that is not known.
pub const REFERENCE_CAPS: Caps = Caps {
    subgroups: true,
    min_subgroup_threads: 32,
    packed_dot: true,
    packed_f16: true,
    cooperative: Some(Cooperative { side: 16, subgroup_threads: 32, vec4_pointers: true }),
    software: false,
    unified_memory: false,
    has_display: false,
    filling_workgroups: 512,
    min_barrier_threads: 1,
    binding_bytes: 1 << 31,
    workgroup_bytes: 48 << 10,
    workgroup_threads: 1024,
};

/// The memory and the limits of a device. It is plain data, so the ranks of an MPI job can send it to the first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceMemory {
    pub name: String,
    /// The memory budget, less what is already in use, if it is known.
    pub free_bytes: Option<u64>,
    /// The host memory that the device's kernels can read.
    pub host_bytes: u64,
    pub caps: Caps,
    /// Names the physical GPU, if `free_bytes` is all that it has: stages on the same one must then share that.
    pub physical_gpu: Option<String>,
}

impl DeviceMemory {
    pub fn of(gpu: &Gpu) -> Self {
        let summary = gpu.summary();
        Self {
            name: summary.name.clone(),
            free_bytes: gpu.free_bytes(),
            host_bytes: gpu.host_bytes(),
            caps: gpu.caps(),
            physical_gpu: (!gpu.has_stated_budget()).then(|| format!("{} {}", summary.index, summary.name)),
        }
    }

    /// A usual discrete GPU, of which only the memory is known.
    #[cfg(feature = "cli")]
    pub fn of_size(bytes: u64) -> Self {
        let name = "the GPU".into();
        Self { name, free_bytes: Some(bytes), host_bytes: u64::MAX, caps: REFERENCE_CAPS, physical_gpu: None }
    }

    /// The free memory of all the devices together, if there are any and each has a budget.
    #[cfg(feature = "cli")]
    pub fn total_bytes(devices: &[Self]) -> Option<u64> {
        let each: Vec<u64> = devices.iter().map(|it| it.shared_among(devices).free_bytes).collect::<Option<_>>()?;
        each.into_iter().reduce(u64::saturating_add)
    }

    /// The same device with only its own share of the memory, if others of `devices` are on the same physical GPU.
    pub(super) fn shared_among(&self, devices: &[Self]) -> Self {
        let users = devices
            .iter()
            .filter(|other| other.physical_gpu.is_some() && other.physical_gpu == self.physical_gpu)
            .count();
        Self { free_bytes: self.free_bytes.map(|bytes| bytes / users.max(1) as u64), ..self.clone() }
    }
}
