//! GPU time for each kernel, from timestamp queries.

use super::Gpu;
use crate::{Error, Result};

/// A query set holds 4,096 timestamps at most, and a dispatch takes two.
const CAPACITY: usize = 2048;

/// Times the first [`CAPACITY`] dispatches that it is shown.
pub struct Profile {
    queries: wgpu::QuerySet,
    /// Each timed dispatch has its label and the bytes of weights that it reads.
    dispatches: Vec<(String, u64)>,
}

/// The sums over all dispatches with one label.
#[derive(Debug, Default, serde::Serialize)]
pub struct KernelTime {
    pub kernel: String,
    pub dispatches: u32,
    pub seconds: f64,
    pub weight_bytes: u64,
}

impl Profile {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        if !gpu.0.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Device(format!("{} has no timestamp queries to profile with", gpu.summary().name)));
        }
        let descriptor =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 * CAPACITY as u32 };
        Ok(Self { queries: gpu.0.device.create_query_set(&descriptor), dispatches: Vec::new() })
    }

    pub(super) fn time(&mut self, label: &str, weight_bytes: u64) -> Option<wgpu::ComputePassTimestampWrites<'_>> {
        let first = 2 * self.dispatches.len() as u32;
        (self.dispatches.len() < CAPACITY).then(|| {
            self.dispatches.push((label.to_owned(), weight_bytes));
            wgpu::ComputePassTimestampWrites {
                query_set: &self.queries,
                beginning_of_pass_write_index: Some(first),
                end_of_pass_write_index: Some(first + 1),
            }
        })
    }

    /// Returns each kernel's totals, the slowest first, and starts again.
    pub async fn take(&mut self, gpu: &Gpu) -> Result<Vec<KernelTime>> {
        let count = 2 * self.dispatches.len();
        let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
        let resolved = gpu.allocate("timestamps", 8 * count as u64, usage)?;
        let mut commands = gpu.commands();
        commands.encoder().resolve_query_set(&self.queries, 0..count as u32, resolved.raw(), 0);
        commands.submit();
        let ticks: Vec<[u64; 2]> = gpu.read(&resolved, self.dispatches.len()).await?;

        let tick_seconds = f64::from(gpu.0.queue.get_timestamp_period()) * 1e-9;
        let mut kernels = std::collections::BTreeMap::<String, KernelTime>::new();
        for ((label, weight_bytes), [start, end]) in self.dispatches.drain(..).zip(ticks) {
            let sums = kernels.entry(label.clone()).or_insert(KernelTime { kernel: label, ..KernelTime::default() });
            sums.dispatches += 1;
            sums.seconds += end.saturating_sub(start) as f64 * tick_seconds;
            sums.weight_bytes += weight_bytes;
        }
        let mut kernels: Vec<_> = kernels.into_values().collect();
        kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Ok(kernels)
    }
}
