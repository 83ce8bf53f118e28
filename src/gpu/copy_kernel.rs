//! Small copies between storage buffers and mapped ones, made by a kernel.
//!
//! A copy command ends the compute pass, and a driver may hand it to another engine of the GPU. For a few rows, that
//! takes several times as long as the copy itself.

use std::collections::HashMap;
use std::num::NonZeroU64;

use super::Gpu;

/// From this size on, a copy command is the faster.
pub(super) const MAX_BYTES: u64 = 1 << 20;
/// What one workgroup of the shader copies.
const WORKGROUP_BYTES: u64 = 64 * 16;

/// The first `bytes` of `source` go to the start of `target`. They are a multiple of 16.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Transfer {
    pub source: wgpu::Buffer,
    pub target: wgpu::Buffer,
    pub bytes: u64,
}

pub(super) struct CopyKernel {
    pipeline: wgpu::ComputePipeline,
    bind_groups: HashMap<Transfer, wgpu::BindGroup>,
}

impl CopyKernel {
    /// Whether the device's kernels can bind mapped buffers.
    pub fn is_possible(gpu: &Gpu) -> bool {
        gpu.0.device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS)
    }

    pub fn new(gpu: &Gpu) -> Self {
        let device = &gpu.0.device;
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("device/copy"),
            layout: None,
            module: &device.create_shader_module(wgpu::include_wgsl!("../../shaders/device/copy.wgsl")),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        Self { pipeline, bind_groups: HashMap::new() }
    }

    pub fn encode(&mut self, gpu: &Gpu, pass: &mut wgpu::ComputePass, transfer: Transfer) {
        let workgroups = transfer.bytes.div_ceil(WORKGROUP_BYTES) as u32;
        let bind_group = self.bind_groups.entry(transfer).or_insert_with_key(|Transfer { source, target, bytes }| {
            let entries = [(0, source), (1, target)].map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset: 0,
                    size: NonZeroU64::new(*bytes),
                }),
            });
            let layout = &self.pipeline.get_bind_group_layout(0);
            gpu.0.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &*bind_group, &[]);
        pass.dispatch_workgroups(workgroups, 1, 1);
    }

    /// Lets go of the buffers of earlier copies.
    pub fn forget_buffers(&mut self) {
        self.bind_groups.clear();
    }
}
