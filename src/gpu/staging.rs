//! Large writes, through staging buffers that are used again and again.
//!
//! wgpu's own writes allocate, map and free staging memory each time. For weights that means thousands of calls to the
//! driver, one thread at a time, and a page fault for every page.

use std::sync::{Arc, Mutex};

use wgpu::{BufferUsages, MapMode};

use super::{Buffer, Gpu, locked};

const STAGING_BYTES: usize = 1 << 20;
/// Smaller writes share wgpu's allocations, and are not worth a submission.
const MIN_STAGED_BYTES: usize = STAGING_BYTES / 4;

/// The staging buffers that are mapped and free. A buffer returns here by itself once its copy has run.
#[derive(Default)]
pub(super) struct SpareStaging(Arc<Mutex<Vec<wgpu::Buffer>>>);

impl SpareStaging {
    pub fn release(&self) {
        locked(&self.0).clear();
    }
}

impl Gpu {
    /// Submits a write of as much of the start of `words` as it can, and returns the number of bytes written. In a
    /// browser it writes nothing, since browsers reuse their staging memory already.
    pub(super) fn write_staged(&self, buffer: &Buffer, offset: u64, words: &[u8]) -> usize {
        if cfg!(target_arch = "wasm32") || words.len() < MIN_STAGED_BYTES {
            return 0;
        }
        let (mut encoder, mut written) = (self.encoder(), 0);
        for part in words.chunks(STAGING_BYTES) {
            let Some(staging) = self.staging_with(part) else { break };
            encoder.copy_buffer_to_buffer(&staging, 0, buffer.raw(), offset + written as u64, part.len() as u64);
            written += part.len();
            let spare = self.0.spare_staging.0.clone();
            encoder.map_buffer_on_submit(&staging.clone(), MapMode::Write, .., move |outcome| {
                if outcome.is_ok() {
                    locked(&spare).push(staging);
                }
            });
        }
        self.0.queue.submit([encoder.finish()]);
        written
    }

    /// Returns a staging buffer that holds `bytes`, or `None` if the device is lost or full. A plain write then reports
    /// the error.
    fn staging_with(&self, bytes: &[u8]) -> Option<wgpu::Buffer> {
        let descriptor = wgpu::BufferDescriptor {
            label: Some("staging"),
            size: STAGING_BYTES as u64,
            usage: BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
            mapped_at_creation: true,
        };
        let spare = locked(&self.0.spare_staging.0).pop();
        let staging = spare.or_else(|| self.catching(|device| device.create_buffer(&descriptor)).ok())?;
        staging.get_mapped_range_mut(..bytes.len() as u64).ok()?.copy_from_slice(bytes);
        staging.unmap();
        Some(staging)
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;
    use rayon::prelude::*;

    use super::*;
    use crate::gpu::CREATED;
    use crate::testing::{Random, gpu};

    #[test]
    fn writes_of_any_length_arrive_whole_from_many_threads() {
        let lengths = [MIN_STAGED_BYTES - 4, MIN_STAGED_BYTES, STAGING_BYTES, STAGING_BYTES + 4, 2 * STAGING_BYTES + 7];
        (0..4 * lengths.len()).into_par_iter().for_each(|case| {
            let (length, offset) = (lengths[case % lengths.len()], 4 * case);
            let values = Random::new(case as u64).values(length.div_ceil(4), 1.0);
            let bytes = &bytemuck::cast_slice::<f32, u8>(&values)[..length];
            let mut expected = [&vec![0; offset], bytes].concat();
            expected.resize(expected.len().next_multiple_of(4) + 4, 0);
            let buffer = gpu().buffer("the test", expected.len() as u64).unwrap();
            // A later write wins, whichever way each goes.
            gpu().write(&buffer, offset as u64, &[u32::MAX]);
            gpu().write(&buffer, offset as u64, bytes);
            assert!(block_on(gpu().read::<u8>(&buffer, expected.len())).unwrap() == expected, "{length} bytes");
        });
    }

    #[test]
    fn staging_buffers_are_used_again() {
        const WRITES: u64 = 16;
        // This handle has spare buffers of its own, which no other test takes.
        let gpu = gpu().with_caps(gpu().caps());
        let (buffer, before) = (gpu.buffer("the test", STAGING_BYTES as u64).unwrap(), CREATED.get());
        for _ in 0..WRITES {
            gpu.write(&buffer, 0, &vec![1u8; STAGING_BYTES]);
            block_on(gpu.flush()).unwrap();
        }
        assert!((1..WRITES / 2).contains(&(CREATED.get() - before)));
    }
}
