//! Keeps the driver's compiled pipelines on disk, from one run to the next. Only Vulkan has such a cache.
//!
//! There is one file for each model of GPU. It holds a checksum and then wgpu's data, whose header names the driver's
//! version. wgpu checks that header but not the rest, and a driver may crash on damaged data.

use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::disk_cache;

const KIND: &str = "pipelines-1";
/// A cache only grows, and every start reads it. So one that has passed this size is begun again.
const MAX_BYTES: usize = 64 << 20;

pub(super) struct PipelineCache {
    pub raw: wgpu::PipelineCache,
    key: String,
    /// The length of the data that the file has too.
    saved_bytes: AtomicUsize,
}

impl PipelineCache {
    /// Returns `None` if the device has no such cache. A file that is damaged or outdated counts as empty.
    pub fn open(device: &wgpu::Device) -> Option<Self> {
        let key = wgpu::util::pipeline_cache_key(&device.adapter_info())?;
        let raw = restore(device, &disk_cache::read(KIND, &key).unwrap_or_default())?;
        Some(Self { saved_bytes: raw.get_data()?.len().into(), raw, key })
    }

    /// Writes the file, if any pipeline has been added.
    pub fn save(&self) {
        let Some(data) = self.raw.get_data() else { return };
        if self.saved_bytes.swap(data.len(), Ordering::Relaxed) != data.len() {
            disk_cache::write(KIND, &self.key, &sealed(&data));
        }
    }
}

impl Drop for PipelineCache {
    fn drop(&mut self) {
        self.save();
    }
}

fn restore(device: &wgpu::Device, file: &[u8]) -> Option<wgpu::PipelineCache> {
    if !device.features().contains(wgpu::Features::PIPELINE_CACHE) {
        return None;
    }
    let create = |data| {
        let scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
        let descriptor = wgpu::PipelineCacheDescriptor { label: None, data, fallback: true };
        // SAFETY: the checksum shows that the data is what `get_data` once returned.
        let cache = unsafe { device.create_pipeline_cache(&descriptor) };
        pollster::block_on(scope.pop()).is_none().then_some(cache)
    };
    create(unsealed(file)).or_else(|| create(None))
}

fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

fn sealed(data: &[u8]) -> Vec<u8> {
    [&checksum(data), data].concat()
}

fn unsealed(file: &[u8]) -> Option<&[u8]> {
    let (stated, data) = file.split_first_chunk()?;
    (data.len() <= MAX_BYTES && *stated == checksum(data)).then_some(data)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::gpu;

    #[test]
    fn a_file_with_any_byte_changed_or_missing_is_ignored() {
        let data: Vec<u8> = (0..100).collect();
        let file = sealed(&data);
        assert_eq!(unsealed(&file), Some(&data[..]));
        for index in 0..file.len() {
            let mut changed = file.clone();
            changed[index] ^= 1 << (index % 8);
            assert_eq!([unsealed(&changed), unsealed(&file[..index])], [None, None], "byte {index}");
        }
    }

    #[test]
    fn a_vulkan_device_gets_a_cache_whatever_the_file_holds() {
        let device = &gpu().0.device;
        let data = restore(device, &[]).and_then(|cache| cache.get_data());
        assert_eq!(data.is_some(), gpu().summary().backend == "vulkan");
        let data = data.unwrap_or_default();
        // Each byte of wgpu's header stands for another device, driver or version.
        let foreign =
            (0..data.len().min(64)).map(|index| [&data[..index], &[!data[index]], &data[index + 1..]].concat());
        for stored in foreign.chain([data.clone(), b"no cache".to_vec()]) {
            let restored = restore(device, &sealed(&stored)).and_then(|cache| cache.get_data());
            assert_eq!(restored.unwrap_or_default(), data);
        }
        gpu().check().unwrap();
    }
}
