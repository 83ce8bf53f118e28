//! Collects what a model needs in memory: its weights, and the state of its sequences.

use super::{Rank, StateSpec};
use crate::weights::{Manifest, RandomInit, TensorId, VectorId};

/// Layers declare themselves here. Nothing is read or allocated yet.
#[derive(Debug, Default)]
pub struct ModelBuilder {
    pub weights: Manifest,
    pub state: StateSpec,
    /// The norms that are declared from now on multiply by this plus their stored weight.
    pub norm_offset: f32,
    /// The layers that are declared from now on are sharded for this rank of tensor parallelism.
    pub rank: Rank,
    /// Whether the first rank keeps the whole embedding and LM head, for a draft head that borrows them.
    pub keeps_vocabulary_whole: bool,
}

/// In a model with random weights, a small parameter's values are drawn uniformly from this range.
#[derive(Clone, Copy, Debug)]
pub struct UniformInit {
    pub low: f32,
    pub high: f32,
}

impl UniformInit {
    pub const NORM_WEIGHT: Self = Self { low: 0.8, high: 1.2 };
    pub const BIAS: Self = Self::around_zero(0.02);

    pub const fn around_zero(bound: f32) -> Self {
        Self { low: -bound, high: bound }
    }
}

impl From<UniformInit> for RandomInit {
    fn from(init: UniformInit) -> Self {
        [init.low, init.high].into()
    }
}

/// A small parameter, which becomes a part of a kernel's table.
#[derive(Clone, Copy, Debug)]
pub enum SmallParam {
    Stored(TensorId),
    /// A constant stands in for a tensor that this model does without.
    Constant {
        length: u32,
        value: f32,
    },
}

impl SmallParam {
    pub fn zeros(length: u32) -> Self {
        Self::Constant { length, value: 0.0 }
    }
}

impl ModelBuilder {
    /// What is declared from now on belongs to this layer, and goes to the device that has it.
    pub fn enter_layer(&mut self, index: usize) {
        self.weights.layer = index;
        self.state.layer = index;
    }

    /// Declares a small parameter that the checkpoint stores.
    pub fn small_param(&mut self, name: String, shape: &[u32], random_init: impl Into<RandomInit>) -> SmallParam {
        SmallParam::Stored(self.weights.tensor(name, shape, random_init))
    }

    /// Declares a bias that the checkpoint stores.
    pub fn bias(&mut self, name: String, length: u32) -> SmallParam {
        self.small_param(name, &[length], UniformInit::BIAS)
    }

    /// Declares a bias if the model has one, and else zeros.
    pub fn optional_bias(&mut self, is_present: bool, name: String, length: u32) -> SmallParam {
        if is_present { self.bias(name, length) } else { SmallParam::zeros(length) }
    }

    /// Declares a GPU vector that `build` makes from the parts' values while the model loads.
    pub fn table<const N: usize>(
        &mut self,
        parts: [SmallParam; N],
        build: impl Fn([Vec<f32>; N]) -> Vec<f32> + Send + Sync + 'static,
    ) -> VectorId {
        let stored = parts.iter().filter_map(|part| if let SmallParam::Stored(id) = part { Some(*id) } else { None });
        self.weights.derive(stored.collect(), move |values| {
            let mut values = values.into_iter();
            build(parts.map(|part| match part {
                SmallParam::Stored(_) => values.next().unwrap_or_default(),
                SmallParam::Constant { length, value } => vec![value; length as usize],
            }))
        })
    }
}
