//! What a model needs in memory: its weights, and the state of its sequences.

use std::collections::BTreeSet;

use super::{FeedForwardSpec, StateSpec};
use crate::weights::{Manifest, TensorId, Typical, VectorId};

#[derive(Debug, Default)]
pub struct Blueprint {
    pub weights: Manifest,
    pub state: StateSpec,
    /// For each shape of experts: how many a row chooses, and the widths of what each of them makes.
    choices: BTreeSet<[u32; 3]>,
}

/// A part of a kernel's table.
#[derive(Clone, Copy, Debug)]
pub enum Small {
    Stored(TensorId),
    /// So many of one value, for a tensor that this model does without.
    Filled(u32, f32),
}

impl Blueprint {
    pub fn small(&mut self, name: String, shape: &[u32], typical: impl Into<Typical>) -> Small {
        Small::Stored(self.weights.tensor(name, shape, typical))
    }

    /// Zeros, unless it is `present`.
    pub fn bias(&mut self, present: bool, name: String, length: u32) -> Small {
        if present { self.small(name, &[length], [-0.02, 0.02]) } else { Small::Filled(length, 0.0) }
    }

    /// A GPU vector that `build` makes from the parts' values while the model loads.
    pub fn table<const N: usize>(
        &mut self,
        parts: [Small; N],
        build: impl Fn([Vec<f32>; N]) -> Vec<f32> + Send + Sync + 'static,
    ) -> VectorId {
        let stored = parts.iter().filter_map(|part| if let Small::Stored(id) = part { Some(*id) } else { None });
        self.weights.derive(stored.collect(), move |values| {
            let mut values = values.into_iter();
            build(parts.map(|part| match part {
                Small::Stored(_) => values.next().unwrap_or_default(),
                Small::Filled(length, value) => vec![value; length as usize],
            }))
        })
    }

    /// Tells the estimate of scratch memory that each row will go through `chosen` of these experts.
    pub fn note_choices(&mut self, chosen: u32, experts: &FeedForwardSpec) {
        self.choices.insert([chosen, experts.up.columns, experts.down.columns]);
    }

    /// At most how many f32 values of scratch a row of a step takes. Layers of one shape share theirs, and each width
    /// that a matrix takes or gives may need a tensor or its encodings.
    pub fn scratch_values(&self, vocabulary: u32) -> u64 {
        let shapes: BTreeSet<[u32; 2]> = self.weights.shapes().filter(|[rows, _]| *rows != vocabulary).collect();
        let of_choices = |[chosen, width, inner]: &[u32; 3]| u64::from(*chosen) * u64::from(width + 2 * inner);
        shapes.into_iter().flatten().map(|width| 2 * u64::from(width)).chain(self.choices.iter().map(of_choices)).sum()
    }
}
