//! Storage buffers, and transfers between them and the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;
use wgpu::BufferUsages;

use super::{Caps, Gpu};
use crate::{Error, Result};

/// A storage buffer, which starts out zeroed. Clones share it.
#[derive(Clone, Debug)]
pub struct Buffer(Arc<Allocation>);

#[derive(Debug)]
struct Allocation {
    /// A placeholder has a size but no memory.
    raw: Option<wgpu::Buffer>,
    bytes: u64,
    account: Arc<AtomicU64>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.account.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Buffer {
    /// Adds `bytes` to `account` for as long as the buffer lives.
    pub(super) fn new(raw: Option<wgpu::Buffer>, bytes: u64, account: Arc<AtomicU64>) -> Self {
        account.fetch_add(bytes, Ordering::Relaxed);
        Self(Arc::new(Allocation { raw, bytes, account }))
    }

    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }

    /// Whether the buffer comes from a counting [`Allocator`](super::Allocator), and so has no memory.
    pub fn is_placeholder(&self) -> bool {
        self.0.raw.is_none()
    }

    /// Whether both are clones of one buffer.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn raw(&self) -> &wgpu::Buffer {
        self.0.raw.as_ref().expect("a placeholder buffer is never given to a device")
    }
}

/// Buffers are whole vec4s and never empty, so that any buffer can be bound as any array.
pub(super) fn padded_size(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(16)
}

/// Refuses a buffer that is larger than one storage binding.
pub(super) fn check_binding(caps: Caps, label: &str, bytes: u64) -> Result<()> {
    let limit = caps.binding_bytes;
    if bytes > limit {
        return Err(Error::OutOfMemory(format!("{label} needs {bytes} bytes; this device binds at most {limit}")));
    }
    Ok(())
}

/// Host-visible memory that [`Commands::download`](super::Commands::download) fills, again and again.
pub struct Readback(pub(super) Buffer);

impl Readback {
    /// Returns the first `count` values. Call this once for each download, after the submission's fence has passed.
    pub fn take<T: Pod>(&self, count: usize) -> Result<Vec<T>> {
        let raw = self.0.raw();
        let view = raw
            .get_mapped_range(..(count * size_of::<T>()) as u64)
            .map_err(|cause| Error::Device(format!("cannot read results from the device: {cause}")))?;
        let values = bytemuck::pod_collect_to_vec(&view);
        drop(view);
        raw.unmap();
        Ok(values)
    }
}

impl Gpu {
    pub(crate) fn buffer(&self, label: &str, bytes: u64) -> Result<Buffer> {
        check_binding(self.caps(), label, bytes)?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_DST | BufferUsages::COPY_SRC;
        self.allocate(label, bytes, usage).or_else(|full| {
            // An integrated GPU's budget covers all of its heaps, of which the device-local one may be small.
            let may_be_mapped = self.0.device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
            if !self.caps().unified_memory || !may_be_mapped {
                return Err(full);
            }
            let raw = self.create(label, bytes, usage | BufferUsages::MAP_READ).ok_or(full)?;
            Ok(Buffer::new(Some(raw), padded_size(bytes), self.0.allocated.clone()))
        })
    }

    /// Makes a buffer in host memory, which kernels read over the bus. A backend puts a buffer there if it can be mapped
    /// for reading.
    pub(crate) fn host_buffer(&self, label: &str, bytes: u64) -> Result<Buffer> {
        self.allocate(label, bytes, BufferUsages::STORAGE | BufferUsages::COPY_DST | BufferUsages::MAP_READ)
    }

    pub(crate) fn buffer_with<T: Pod>(&self, label: &str, values: &[T]) -> Result<Buffer> {
        let buffer = self.buffer(label, size_of_val(values) as u64)?;
        self.write(&buffer, 0, values);
        Ok(buffer)
    }

    pub(crate) fn readback(&self, bytes: u64) -> Result<Readback> {
        self.allocate("readback", bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST).map(Readback)
    }

    /// Writes `values` before the next submission runs. `offset` is in bytes, and a multiple of 4. An incomplete last
    /// word is padded with zeros.
    pub(crate) fn write<T: Pod>(&self, buffer: &Buffer, offset: u64, values: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let (words, rest) = bytes.split_at(bytes.len() & !3);
        let staged = self.write_staged(buffer, offset, words);
        self.0.queue.write_buffer(buffer.raw(), offset + staged as u64, &words[staged..]);
        if !rest.is_empty() {
            let mut last = [0; 4];
            last[..rest.len()].copy_from_slice(rest);
            self.0.queue.write_buffer(buffer.raw(), offset + words.len() as u64, &last);
        }
    }

    /// Reads the first `count` values of a buffer, once all submitted work is done.
    pub(crate) async fn read<T: Pod>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let bytes = (count * size_of::<T>()) as u64;
        let readback = self.readback(bytes)?;
        let mut commands = self.commands();
        commands.download(buffer, &readback, bytes);
        commands.submit().wait(self).await?;
        readback.take(count)
    }

    fn create(&self, label: &str, bytes: u64, usage: BufferUsages) -> Option<wgpu::Buffer> {
        #[cfg(test)]
        if matches!(self.defect(), Some(super::Defect::HasNoDeviceMemory)) && !usage.contains(BufferUsages::MAP_READ) {
            return None;
        }
        let size = padded_size(bytes);
        let descriptor = wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        self.catching(|device| device.create_buffer(&descriptor)).ok()
    }

    pub(super) fn allocate(&self, label: &str, bytes: u64, usage: BufferUsages) -> Result<Buffer> {
        let size = padded_size(bytes);
        let raw = self.create(label, bytes, usage).ok_or_else(|| {
            Error::OutOfMemory(format!(
                "{} has no room for {label} ({} MB) beside the {} MB in use; q4 weights or a shorter context need less",
                self.summary().name,
                size.div_ceil(1_000_000),
                self.allocated_bytes() / 1_000_000,
            ))
        })?;
        let account = if usage.contains(BufferUsages::MAP_READ) { Arc::default() } else { self.0.allocated.clone() };
        Ok(Buffer::new(Some(raw), size, account))
    }
}
