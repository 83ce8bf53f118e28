//! The part of a model's weights that one device holds.

use std::ops::Range;

use crate::kernels::Format;
use crate::weights::load::layout::{Layout, matrix_size, vector_bytes};
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::MatrixSpec;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Share {
    pub layers: Range<usize>,
    /// The most that experts may take of its own memory. Those of later layers then stay in the host's.
    pub expert_bytes: u64,
}

impl Share {
    pub const ALL: Self = Self { layers: 0..usize::MAX, expert_bytes: u64::MAX };
}

impl Layout {
    /// For each matrix that the share has: how many of its experts are in the device's own memory.
    pub(in crate::weights) fn residents(&self, manifest: &Manifest, share: &Share) -> Vec<Option<u32>> {
        let mut room = share.expert_bytes;
        let resident = |(index, (spec, format)): (usize, (&MatrixSpec, &Format))| {
            manifest.reads_matrix(&share.layers, index).then(|| {
                if spec.experts == 1 {
                    return 1;
                }
                let each = u64::from(spec.rows()) * format.row_bytes(spec.columns);
                let count = (room / each).min(spec.experts.into());
                room -= count * each;
                count as u32
            })
        };
        manifest.matrices.iter().zip(&self.formats).enumerate().map(resident).collect()
    }

    /// What the share's experts take in the device's memory, and in the host's.
    pub fn expert_bytes(&self, manifest: &Manifest, share: &Share) -> [u64; 2] {
        let mut bytes = [0u64; 2];
        for ((spec, format), resident) in
            manifest.matrices.iter().zip(&self.formats).zip(self.residents(manifest, share))
        {
            let Some(resident) = resident.filter(|_| spec.experts > 1) else { continue };
            let each = u64::from(spec.rows()) * format.row_bytes(spec.columns);
            for (sum, count) in bytes.iter_mut().zip([resident, spec.experts - resident]) {
                *sum = sum.saturating_add(each.saturating_mul(count.into()));
            }
        }
        bytes
    }

    /// What the weights of these layers take, wherever they are.
    pub fn bytes_of(&self, manifest: &Manifest, layers: &Range<usize>) -> u64 {
        let matrices = (0..manifest.matrices.len()).filter(|index| manifest.reads_matrix(layers, *index));
        let matrices = matrices.map(|index| matrix_size(&manifest.matrices[index], self.formats[index]).0);
        let vectors = manifest.vectors.iter().filter(|spec| layers.contains(&spec.layer));
        matrices.chain(vectors.map(|spec| vector_bytes(manifest.source_length(spec)))).fold(0, u64::saturating_add)
    }
}
