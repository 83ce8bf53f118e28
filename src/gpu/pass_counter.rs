//! Notices work that a device has dropped.
//!
//! On Metal, wgpu takes a command buffer that timed out, ran out of memory or faulted for one that has finished
//! (https://github.com/gfx-rs/wgpu/issues/9545). So there each compute pass ends by adding 1 to a counter on the GPU,
//! and every download brings the counter along.

use std::sync::{Mutex, MutexGuard};

use wgpu::BufferUsages;

use super::locked;

pub(super) struct PassCounter {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    counter: wgpu::Buffer,
    submitted: Mutex<u32>,
    spare_readbacks: Mutex<Vec<wgpu::Buffer>>,
}

/// A copy of the counter on its way to the host, with the value that it should have.
pub(super) struct PassCount {
    pub readback: wgpu::Buffer,
    pub expected: u32,
}

fn word(device: &wgpu::Device, usage: BufferUsages) -> wgpu::Buffer {
    let label = Some("the count of passes");
    device.create_buffer(&wgpu::BufferDescriptor { label, size: 4, usage, mapped_at_creation: false })
}

impl PassCounter {
    pub fn new(device: &wgpu::Device) -> Self {
        let module = device.create_shader_module(wgpu::include_wgsl!("../../shaders/device/count_pass.wgsl"));
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("device/count_pass"),
            layout: None,
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let counter = word(device, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: counter.as_entire_binding() }],
        });
        Self { pipeline, bind_group, counter, submitted: Mutex::default(), spare_readbacks: Mutex::default() }
    }

    /// Encodes the last dispatch of a pass.
    pub fn count(&self, pass: &mut wgpu::ComputePass) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// Encodes a copy of the counter, and returns the buffer that it arrives in.
    pub fn download(&self, device: &wgpu::Device, encoder: &mut wgpu::CommandEncoder) -> wgpu::Buffer {
        let spare = locked(&self.spare_readbacks).pop();
        let readback = spare.unwrap_or_else(|| word(device, BufferUsages::MAP_READ | BufferUsages::COPY_DST));
        encoder.copy_buffer_to_buffer(&self.counter, 0, &readback, 0, 4);
        readback
    }

    /// Adds the passes of a submission, and returns the total. The caller submits while it holds that, so that the
    /// submissions of several threads reach the device in the order of their totals.
    pub fn add(&self, passes: u32) -> MutexGuard<'_, u32> {
        let mut submitted = locked(&self.submitted);
        *submitted = submitted.wrapping_add(passes);
        submitted
    }

    /// Whether every pass before a download has run. The download's buffer must be mapped.
    pub fn is_complete(&self, PassCount { readback, expected }: PassCount) -> bool {
        let is_complete = readback.get_mapped_range(..).is_ok_and(|bytes| *bytes == expected.to_le_bytes());
        readback.unmap();
        locked(&self.spare_readbacks).push(readback);
        is_complete
    }
}
