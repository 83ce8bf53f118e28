//! A device's capabilities, which are read once. Kernels choose their variants from this and never ask for the vendor.

use wgpu::Features;

use super::driver::{DriverReport, Int8};
use super::memory;

/// Returns the optional features that the kernels can use, that the device has, and that work on it.
pub(super) fn useful_features(physical: &wgpu::Adapter) -> Features {
    let mut useful =
        Features::SHADER_F16 | Features::SUBGROUP | Features::MAPPABLE_PRIMARY_BUFFERS | Features::TIMESTAMP_QUERY;
    // lavapipe lists cooperative matrices with subgroups of any size, and crashes on them with any but 8.
    let info = physical.get_info();
    let is_unsound = info.device_type == wgpu::DeviceType::Cpu && info.subgroup_max_size != 8;
    useful.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, !is_unsound);
    useful.insert(Features::PIPELINE_CACHE);
    useful & physical.features()
}

/// An optional feature that makes kernels faster. [`GpuOptions::without`](super::GpuOptions::without) turns it off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuFeature {
    /// Cooperative matrices (tensor cores).
    Matrices,
    /// Dot products of packed int8 (DP4a).
    Int8,
    /// Arithmetic in f16, which cooperative matrices need too.
    F16,
    /// Subgroup operations, which cooperative matrices need too.
    Subgroups,
}

impl std::str::FromStr for GpuFeature {
    type Err = crate::Error;

    fn from_str(name: &str) -> crate::Result<Self> {
        match name {
            "matrices" => Ok(Self::Matrices),
            "int8" => Ok(Self::Int8),
            "f16" => Ok(Self::F16),
            "subgroups" => Ok(Self::Subgroups),
            _ => Err(crate::Error::request("the feature must be matrices, int8, f16 or subgroups")),
        }
    }
}

/// The features and limits that decide which kernel variants a device gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Caps {
    /// Whether subgroup operations are available. Subgroups may have any size.
    pub subgroups: bool,
    /// The fewest threads that the driver may put in a subgroup.
    pub min_subgroup_threads: u32,
    /// Whether `dot4I8Packed` (DP4a) is an instruction of the device, and not emulated.
    pub packed_dot: bool,
    /// Whether the device computes in f16, at no less than the rate of f32.
    pub packed_f16: bool,
    /// The cooperative matrices (tensor cores), if they are not emulated and have a shape that the kernels can use.
    pub cooperative: Option<Cooperative>,
    /// Whether the device is a CPU, for which barriers and large kernels are very slow.
    pub software: bool,
    /// Whether the device works in the host's memory, as an integrated GPU does.
    pub unified_memory: bool,
    /// Whether a desktop probably shares the device's own memory.
    pub has_display: bool,
    /// The device's size: how many workgroups of about 128 threads fill it. It is 64, 128, 256 or 512.
    pub filling_workgroups: u32,
    /// The fewest threads that a workgroup with a barrier should have.
    pub min_barrier_threads: u32,
    /// The size of the largest storage buffer that can be bound.
    pub binding_bytes: u64,
    /// The most workgroup memory that a kernel may declare.
    pub workgroup_bytes: u32,
    /// The most threads in a workgroup.
    pub workgroup_threads: u32,
}

/// Square cooperative matrices with f16 inputs and f32 accumulators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Cooperative {
    /// The rows and the columns of a fragment: 8 or 16.
    pub side: u32,
    /// The most threads that the driver may put in a subgroup.
    pub subgroup_threads: u32,
    /// Whether fragments load through pointers to `vec4<f16>`.
    pub vec4_pointers: bool,
}

impl Caps {
    /// Returns all that shaders may use on a device, fast or not, with a guess at its size. `speed.rs` judges those.
    pub(super) fn offered(
        physical: &wgpu::Adapter,
        driver: DriverReport,
        features: Features,
        limits: &wgpu::Limits,
    ) -> Self {
        let (info, features) = (physical.get_info(), features & useful_features(physical));
        let metal = info.backend == wgpu::Backend::Metal;
        let software = info.device_type == wgpu::DeviceType::Cpu;
        let shapes = physical.cooperative_matrix_properties();
        let offered = |side: &u32| {
            shapes.iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [*side; 3]
                    && shape.ab_type == wgpu::CooperativeScalarType::F16
                    && shape.cr_type == wgpu::CooperativeScalarType::F32
            })
        };
        let needed = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP;
        // Metal reports a range of subgroup sizes, and matrices on Intel Macs too. Only Apple's own GPUs always have 32.
        let subgroup_threads = if driver.is_apple_silicon { 32 } else { info.subgroup_max_size };
        let has_large_workgroups = limits.max_compute_workgroup_storage_size >= 32 << 10
            && limits.max_compute_invocations_per_workgroup >= 8 * subgroup_threads;
        let has_matrices = features.contains(needed) && has_large_workgroups && (driver.is_apple_silicon || !metal);
        let side = [16, 8].into_iter().find(offered).filter(|_| has_matrices);
        let unified_memory = info.device_type == wgpu::DeviceType::IntegratedGpu;
        Self {
            subgroups: features.contains(Features::SUBGROUP),
            min_subgroup_threads: if driver.is_apple_silicon { subgroup_threads } else { info.subgroup_min_size },
            packed_dot: driver.int8 != Int8::SlowOrAbsent,
            // A CPU converts to and from f16 around each operation. Tests run those kernels all the same.
            packed_f16: features.contains(Features::SHADER_F16) && (!software || cfg!(test)),
            cooperative: side.map(|side| Cooperative { side, subgroup_threads, vec4_pointers: !metal }),
            software,
            unified_memory,
            has_display: info.device_type == wgpu::DeviceType::DiscreteGpu && memory::has_display(),
            filling_workgroups: if software || unified_memory { 64 } else { 256 },
            // Barriers have given wrong results on an M2 in kernels of one subgroup
            // (https://github.com/KhronosGroup/MoltenVK/issues/2711).
            min_barrier_threads: if metal { 64 } else { 1 },
            // Shaders index with u32, and buffers are whole vec4s.
            binding_bytes: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31) & !255,
            workgroup_bytes: limits.max_compute_workgroup_storage_size,
            workgroup_threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x),
        }
    }

    /// Returns the same limits with no optional feature.
    pub fn plain(self) -> Self {
        Self { subgroups: false, packed_dot: false, packed_f16: false, cooperative: None, ..self }
    }

    /// Returns the capabilities of the same device without `feature`, and without what builds on that.
    pub fn without(self, feature: GpuFeature) -> Self {
        match feature {
            GpuFeature::Matrices => Self { cooperative: None, ..self },
            GpuFeature::F16 => Self { packed_f16: false, cooperative: None, ..self },
            GpuFeature::Int8 => Self { packed_dot: false, ..self },
            GpuFeature::Subgroups => Self { subgroups: false, cooperative: None, ..self },
        }
    }

    pub fn feature_names(&self) -> Vec<&'static str> {
        let side = self.cooperative.map(|cooperative| cooperative.side);
        let features = [
            (self.subgroups, "subgroups"),
            (self.packed_dot, "packed int8 dot product"),
            (self.packed_f16, "f16"),
            (side == Some(8), "cooperative matrices 8x8"),
            (side == Some(16), "cooperative matrices 16x16"),
        ];
        features.into_iter().filter_map(|(present, name)| present.then_some(name)).collect()
    }

    pub(super) fn kernel_names(&self) -> Vec<&'static str> {
        let decode = if self.packed_dot { "int8 and float decode" } else { "float decode" };
        let prefill = if self.cooperative.is_some() {
            "cooperative prefill"
        } else if self.packed_dot {
            "int8 prefill"
        } else if self.packed_f16 {
            "f16 prefill"
        } else {
            "portable prefill"
        };
        vec![decode, prefill, if self.subgroups { "subgroup sums" } else { "workgroup sums" }]
    }
}
