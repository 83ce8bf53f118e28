//! Buffers that are allocated before a resize, and those that wait to be freed after it.
//!
//! A driver takes about 20 ms to allocate a gigabyte, and nearly as long to free it, which would stop every running
//! sequence. Allocating is spread over steps, and so happens while the host would only wait for the GPU. Freeing stalls the
//! GPU itself, so it waits for a pause in the work, or until memory gets short.

use super::buffer::padded_size;
use super::{Buffer, Gpu};

/// While there are spare buffers, the free memory is looked up once in so many steps.
const CHECK_STEPS: u32 = 64;

#[derive(Default)]
pub struct Spares {
    /// Unused buffers of the sizes that the next resize will probably want.
    ready: Vec<Buffer>,
    /// Buffers that a resize has replaced.
    retired: Vec<Buffer>,
    steps: u32,
}

impl Spares {
    /// Does one step's work. It allocates one of the buffers that are `wanted`, in bytes, if all of them fit in half of the
    /// free memory. If the spare buffers hold more than is free, it frees the retired ones, or else the ready ones.
    pub fn tend(&mut self, gpu: &Gpu, wanted: impl Iterator<Item = u64>) {
        let held = self.bytes() + self.retired.iter().map(Buffer::bytes).sum::<u64>();
        self.steps = (self.steps + 1) % CHECK_STEPS;
        if self.steps == 0 && held > 0 && gpu.room_to_grow().is_none_or(|room| room < held) {
            if self.retired.is_empty() {
                self.ready.clear();
            }
            self.free_retired();
        }
        let missing = self.missing(wanted.map(padded_size));
        let needed = self.bytes() + 2 * missing.iter().sum::<u64>();
        if let Some(bytes) = missing.first()
            && gpu.room_to_grow().is_some_and(|room| needed <= room)
        {
            self.ready.extend(gpu.buffer("the cache", *bytes).ok());
        }
    }

    /// Returns those of the `wanted` sizes for which no buffer is ready.
    fn missing(&self, wanted: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut ready: Vec<u64> = self.ready.iter().map(Buffer::bytes).collect();
        let mut take = |bytes: u64| ready.iter().position(|it| *it == bytes).map(|index| ready.swap_remove(index));
        wanted.filter(|bytes| take(*bytes).is_none()).collect()
    }

    /// Retires the ready buffers that are not `wanted`.
    pub(super) fn keep_only(&mut self, wanted: impl Iterator<Item = u64>) {
        let kept = wanted.filter_map(|bytes| self.take(bytes)).collect();
        self.retired.extend(std::mem::replace(&mut self.ready, kept));
    }

    pub(super) fn take(&mut self, bytes: u64) -> Option<Buffer> {
        let index = self.ready.iter().position(|buffer| buffer.bytes() == bytes)?;
        Some(self.ready.swap_remove(index))
    }

    pub(super) fn retire(&mut self, buffer: Buffer) {
        self.retired.push(buffer);
    }

    pub(super) fn free_retired(&mut self) {
        self.retired.drain(..).for_each(|buffer| buffer.raw().destroy());
    }

    /// The memory of the ready buffers.
    pub(super) fn bytes(&self) -> u64 {
        self.ready.iter().map(Buffer::bytes).sum()
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        self.free_retired();
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::*;
    use crate::GpuOptions;
    use crate::gpu::Resizing;

    #[test]
    fn a_resize_takes_the_buffers_that_are_ready_and_the_old_ones_go_once_memory_is_short() {
        let gpu = &block_on(Gpu::open(&GpuOptions { memory: Some(1 << 20), ..GpuOptions::default() })).unwrap();
        let (mut buffer, mut spares) = (gpu.buffer_with("the test", &[7_u32; 256]).unwrap(), Spares::default());
        // The first size would take more than half of the budget, and the second is a wrong guess.
        for (wanted, allocated) in [(600_000, 1024), (4096, 1024 + 4096), (2048, 1024 + 4096 + 2048)] {
            (0..3).for_each(|_| spares.tend(gpu, [wanted].into_iter()));
            assert_eq!(gpu.allocated_bytes(), allocated);
        }
        let ready = spares.ready[1].clone();
        let mut resizing = Resizing::new(gpu, [(buffer.clone(), 2048)].into_iter(), false, spares);
        assert_eq!(resizing.poll(gpu).unwrap(), Some(true));
        assert!(resizing.replacements.apply(&mut buffer) && buffer.is_same(&ready));
        assert_eq!(block_on(gpu.read::<u32>(&buffer, 512)).unwrap(), [[7; 256], [0; 256]].concat());
        let mut allocated_after_some_steps = || {
            (0..CHECK_STEPS).for_each(|_| resizing.spares.tend(gpu, std::iter::empty()));
            gpu.allocated_bytes()
        };
        assert_eq!(allocated_after_some_steps(), 1024 + 4096 + 2048);
        let taken = gpu.buffer("another model", gpu.free_bytes().unwrap() - 4096).unwrap();
        assert_eq!(allocated_after_some_steps(), 2048 + taken.bytes());
    }

    #[test]
    fn ready_buffers_give_way_to_another_model() {
        let gpu = &block_on(Gpu::open(&GpuOptions { memory: Some(1 << 20), ..GpuOptions::default() })).unwrap();
        let mut spares = Spares::default();
        let mut allocated_after_some_steps = || {
            (0..CHECK_STEPS).for_each(|_| spares.tend(gpu, [200_000; 2].into_iter()));
            gpu.allocated_bytes()
        };
        assert_eq!(allocated_after_some_steps(), 400_000);
        let _taken = gpu.buffer("another model", 400_000).unwrap();
        assert_eq!(allocated_after_some_steps(), 400_000);
    }
}
