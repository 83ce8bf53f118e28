//! The measured size of each matrix's inputs, which tells the quantiser what an error in each column costs.

pub mod imatrix;

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::kernels::InputSquares;
use crate::printable::printable;
use crate::weights::load::upload::Weights;
use crate::weights::spec::manifest::{Manifest, MatrixId};
use crate::weights::spec::matrix::MatrixSpec;

/// Every column gets this share of a typical column's importance on top of its own, since other texts will use the
/// columns that were idle in the calibration text.
const DAMPING: f64 = 0.25;
/// Measurements count as if they came with so many tokens in which all columns were typical. That keeps an expert that
/// met few tokens from being fitted to them.
const PRIOR_TOKENS: f64 = 16.0;

/// The mean square of each input channel of a model's matrices, over some text.
///
/// [`calibrate`](crate::calibrate) measures one, [`read_imatrix`](crate::read_imatrix) reads one, and
/// [`quantize_calibrated`](crate::quantize_calibrated) uses it.
#[derive(Clone, Debug, Default)]
pub struct Calibration {
    /// A matrix goes by the name of its first module.
    matrices: BTreeMap<String, Measurement>,
}

/// What one matrix has met.
#[derive(Clone, Debug)]
struct Measurement {
    /// `[experts, columns]`: the sums of the inputs' squares, or any multiple of them.
    squares: Vec<f32>,
    /// `[experts]`: the number of tokens in those sums, which is infinite if it is not known.
    tokens: Vec<f32>,
}

impl Calibration {
    /// Returns the number of matrices that have been measured. Fused modules, and a layer's experts, count as one.
    pub fn matrices(&self) -> usize {
        self.matrices.len()
    }

    /// Makes the matmuls of all later plans add up the squares of their inputs.
    pub(crate) fn start(gpu: &Gpu, manifest: &Manifest, weights: &mut Weights) -> Result<()> {
        for (index, spec) in manifest.matrices.iter().enumerate().filter(|(_, spec)| spec.quantisable) {
            if let Some(matrix) = weights.matrix_mut(MatrixId(index)) {
                matrix.input_squares = Some(InputSquares::new(gpu, spec.experts, spec.columns)?);
            }
        }
        Ok(())
    }

    /// Reads what has been added up since [`start`](Self::start).
    pub(crate) async fn collect(gpu: &Gpu, manifest: &Manifest, weights: &Weights) -> Result<Self> {
        let mut calibration = Self::default();
        for (index, spec) in manifest.matrices.iter().enumerate() {
            let Some(sums) = weights.matrix(MatrixId(index)).and_then(|it| it.input_squares.as_ref()) else { continue };
            let (squares, tokens) = sums.read(gpu).await?;
            let measurement = Measurement { squares, tokens: tokens.into_iter().map(|count| count as f32).collect() };
            if !measurement.is_sound() {
                let name = printable(&spec.modules[0].name);
                return Err(Error::Checkpoint(format!(
                    "the inputs of `{name}` are not finite; the model may be damaged"
                )));
            }
            calibration.insert(spec, measurement);
        }
        Ok(calibration)
    }

    /// Refuses a calibration that was made for another model.
    pub(crate) fn check(&self, manifest: &Manifest) -> Result<()> {
        let specs: BTreeMap<_, _> = manifest.matrices.iter().map(|spec| (&spec.modules[0].name, spec)).collect();
        for (name, Measurement { squares, tokens }) in &self.matrices {
            let shape = specs.get(name).map(|spec| [spec.experts as usize, spec.columns as usize]);
            if shape != Some([tokens.len(), squares.len() / tokens.len()]) {
                let name = printable(name);
                return Err(Error::request(format!("the calibration is of another model: its `{name}` does not fit")));
            }
        }
        Ok(())
    }

    /// Keeps a measurement, unless it has seen nothing, as that of an embedding has.
    fn insert(&mut self, spec: &MatrixSpec, measurement: Measurement) {
        if measurement.squares.iter().any(|&square| square > 0.0) {
            self.matrices.insert(spec.modules[0].name.clone(), measurement);
        }
    }

    /// Returns the cost of a squared error in each column of one expert, from 0 to 1, if it has met any token.
    pub(in crate::weights) fn importance(&self, spec: &MatrixSpec, expert: usize) -> Option<Vec<f32>> {
        let Measurement { squares, tokens } = self.matrices.get(&spec.modules[0].name)?;
        let squares = squares.chunks(spec.columns as usize).nth(expert)?;
        let mut active: Vec<f32> = squares.iter().copied().filter(|&square| square > 0.0).collect();
        active.sort_by(f32::total_cmp);
        let (&median, &largest) = active.get(active.len() / 2).zip(active.last()).filter(|_| tokens[expert] > 0.0)?;
        let floor = f64::from(median) * (DAMPING + PRIOR_TOKENS / f64::from(tokens[expert]));
        Some(
            squares.iter().map(|&square| ((f64::from(square) + floor) / (f64::from(largest) + floor)) as f32).collect(),
        )
    }
}

impl Measurement {
    fn is_sound(&self) -> bool {
        self.squares.iter().all(|square| square.is_finite() && *square >= 0.0)
            && self.tokens.iter().all(|count| *count >= 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expert_that_met_few_tokens_is_trusted_less() {
        let spec = MatrixSpec::stacked_experts("up".into(), 3, 2, 4, false);
        let squares = [[0.0, 1.0, 1.0, 99.0], [0.0, 1.0, 1.0, 99.0], [0.0; 4]].concat();
        let mut calibration = Calibration::default();
        calibration.insert(&spec, Measurement { squares, tokens: vec![f32::INFINITY, 1.0, 0.0] });
        let [many, few, none] = [0, 1, 2].map(|expert| calibration.importance(&spec, expert));
        assert_eq!(many.unwrap(), [0.25, 1.25, 1.25, 99.25].map(|it: f64| (it / 99.25) as f32));
        assert_eq!(few.unwrap(), [16.25, 17.25, 17.25, 115.25].map(|it: f64| (it / 115.25) as f32));
        assert_eq!(none, None);
    }
}
