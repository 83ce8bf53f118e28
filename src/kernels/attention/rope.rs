//! Rotary position embedding (RoPE), as the kernels that import `lib/rope` take it.

use std::f64::consts::TAU;

use crate::Result;
use crate::gpu::{Buffer, Dispatch};
use crate::kernels::{DynamicDims, Recorder};

/// One layer's RoPE, with the two factors that YaRN adds.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The inverse frequencies: radians for each position, for each pair of channels that is rotated.
    pub frequencies: Vec<f64>,
    /// The rotated channels are multiplied by this.
    pub attention_factor: f32,
    /// The attention scores are multiplied by this.
    pub softmax_factor: f32,
}

impl Rope {
    /// Returns the number of channels that are rotated.
    pub(in crate::kernels) fn channels(&self) -> u32 {
        2 * self.frequencies.len() as u32
    }

    /// Gives a dispatch the frequencies and the amplitude.
    pub(in crate::kernels) fn bind(
        &self,
        recorder: &mut Recorder,
        mut dispatch: Dispatch<DynamicDims>,
    ) -> Result<Dispatch<DynamicDims>> {
        dispatch.variant =
            dispatch.variant.float("ATTENTION_FACTOR", self.attention_factor).int("ROTARY_PAIRS", self.channels() / 2);
        Ok(dispatch.bind("frequencies", &frequency_table(recorder, &self.frequencies)?))
    }
}

/// Returns a `Frequency` of `shaders/lib/rope.wgsl`. It counts in 2⁻³² of a revolution, as a whole number and a
/// fraction, so that the angle stays exact at positions where an f32 would lose it.
pub(super) fn fixed_point(radians: f64) -> (u32, f32) {
    let units = (radians / TAU).fract() * 2f64.powi(32);
    (units as u32, units.fract() as f32)
}

pub(super) fn frequency_table(recorder: &mut Recorder, frequencies: &[f64]) -> Result<Buffer> {
    let words = frequencies.iter().copied().map(fixed_point).flat_map(|(whole, fraction)| [whole, fraction.to_bits()]);
    recorder.workspace.table(words.collect())
}
