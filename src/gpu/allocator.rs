//! The source of storage buffers: a device, or a counter that needs none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;

use super::buffer::{check_binding, padded_size};
use super::{Buffer, Caps, Gpu};
use crate::Result;

/// Makes storage buffers. Code that allocates through it can also be run without a GPU, to learn how much memory it
/// takes and whether each buffer fits a binding.
#[derive(Clone)]
pub enum Allocator {
    Device(Gpu),
    /// Makes placeholders, which can be recorded in a plan but not written, read or compiled. Clones share the count.
    Counting {
        caps: Caps,
        live_bytes: Arc<AtomicU64>,
    },
}

impl Allocator {
    /// Starts a count of what a device with `caps` would allocate.
    pub fn counting(caps: Caps) -> Self {
        Self::Counting { caps, live_bytes: Arc::default() }
    }

    /// Returns the device, unless the allocator only counts.
    pub fn gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Device(gpu) => Some(gpu),
            Self::Counting { .. } => None,
        }
    }

    pub fn caps(&self) -> Caps {
        match self {
            Self::Device(gpu) => gpu.caps(),
            Self::Counting { caps, .. } => *caps,
        }
    }

    /// Returns the bytes of device memory in the buffers that have not been dropped.
    pub fn allocated_bytes(&self) -> u64 {
        match self {
            Self::Device(gpu) => gpu.allocated_bytes(),
            Self::Counting { live_bytes, .. } => live_bytes.load(Ordering::Relaxed),
        }
    }

    /// Makes a zeroed buffer in device memory. It fails if the buffer is larger than a binding.
    pub fn buffer(&self, label: &str, bytes: u64) -> Result<Buffer> {
        match self {
            Self::Device(gpu) => gpu.buffer(label, bytes),
            Self::Counting { caps, live_bytes } => {
                check_binding(*caps, label, bytes)?;
                Ok(Buffer::new(None, padded_size(bytes), live_bytes.clone()))
            }
        }
    }

    /// Makes a buffer in device memory that holds `values`.
    pub fn buffer_with<T: Pod>(&self, label: &str, values: &[T]) -> Result<Buffer> {
        match self {
            Self::Device(gpu) => gpu.buffer_with(label, values),
            Self::Counting { .. } => self.buffer(label, size_of_val(values) as u64),
        }
    }

    /// Makes a buffer in host memory, which is not counted.
    pub fn host_buffer(&self, label: &str, bytes: u64) -> Result<Buffer> {
        match self {
            Self::Device(gpu) => gpu.host_buffer(label, bytes),
            Self::Counting { .. } => Ok(Buffer::new(None, padded_size(bytes), Arc::default())),
        }
    }
}

impl From<&Gpu> for Allocator {
    fn from(gpu: &Gpu) -> Self {
        Self::Device(gpu.clone())
    }
}

impl From<&Allocator> for Allocator {
    fn from(allocator: &Self) -> Self {
        allocator.clone()
    }
}
