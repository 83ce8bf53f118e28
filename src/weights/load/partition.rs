//! The part of a model's weights that one device holds.

use std::ops::Range;

use super::layout::{Layout, matrix_bytes, vector_bytes};
use super::segments::expert_bytes;
use crate::weights::spec::manifest::Manifest;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Partition {
    pub layers: Range<usize>,
    /// Experts may take at most so many bytes of the device's memory. Those of later layers stay in host memory. A
    /// look-up table counts as one expert.
    pub expert_bytes: u64,
}

impl Partition {
    pub const ALL: Self = Self { layers: 0..usize::MAX, expert_bytes: u64::MAX };
}

impl Layout {
    /// Returns, for each matrix, how many of its experts are in the device's own memory. A dense matrix counts as one
    /// expert, and a matrix outside the partition gives `None`.
    pub(super) fn resident_experts(&self, manifest: &Manifest, partition: &Partition) -> Vec<Option<u32>> {
        let mut free_bytes = partition.expert_bytes;
        let mut counts = Vec::new();
        for (index, spec) in manifest.matrices.iter().enumerate() {
            if !manifest.reads_matrix(&partition.layers, index) {
                counts.push(None);
            } else if !spec.may_stay_on_host() {
                counts.push(Some(1));
            } else {
                let mut count = 0;
                for bytes in self.expert_sizes(manifest, index) {
                    let Some(left) = free_bytes.checked_sub(bytes) else { break };
                    (free_bytes, count) = (left, count + 1);
                }
                counts.push(Some(count));
            }
        }
        counts
    }

    /// Returns the bytes that the partition's experts take in the device's memory, and in the host's.
    pub fn expert_bytes(&self, manifest: &Manifest, partition: &Partition) -> [u64; 2] {
        let (mut on_device, mut on_host) = (0u64, 0u64);
        for (index, resident) in self.resident_experts(manifest, partition).into_iter().enumerate() {
            if let Some(resident) = resident
                && manifest.matrices[index].may_stay_on_host()
            {
                let mut sizes = self.expert_sizes(manifest, index);
                on_device = sizes.by_ref().take(resident as usize).fold(on_device, u64::saturating_add);
                on_host = sizes.fold(on_host, u64::saturating_add);
            }
        }
        [on_device, on_host]
    }

    /// Returns the bytes that the weights of these layers take, on the device and on the host together.
    pub fn bytes_of(&self, manifest: &Manifest, layers: &Range<usize>) -> u64 {
        let matrices = (0..manifest.matrices.len()).filter(|index| manifest.reads_matrix(layers, *index));
        let matrices = matrices.map(|index| {
            let held = self.held(manifest, index);
            matrix_bytes(&held, &self.formats[index], held.own_experts())
        });
        let vectors = manifest.vectors.iter().filter(|spec| layers.contains(&spec.layer));
        matrices.chain(vectors.map(|spec| vector_bytes(manifest.source_length(spec)))).fold(0, u64::saturating_add)
    }

    /// Returns the bytes of each expert that the device holds of a matrix.
    fn expert_sizes(&self, manifest: &Manifest, index: usize) -> impl Iterator<Item = u64> {
        let held = self.held(manifest, index);
        held.own_experts().map(move |expert| expert_bytes(&held, &self.formats[index], expert))
    }
}
