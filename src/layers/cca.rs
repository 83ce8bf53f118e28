//! Compressed convolutional attention: queries and keys are mixed over the last few tokens, and half of the values
//! come a token late.

use super::{Blueprint, FixedId, Pass, PoolId};
use crate::Result;
use crate::kernels::{ConvolutionBuffers, ConvolutionWeights, ConvolvedHeads, Epilogue, Operand, Tensor};
use crate::weights::{MatrixId, MatrixSpec, TensorId, VectorId};

pub struct CcaSpec {
    pub shape: ConvolvedHeads,
    pub frequencies: Vec<f64>,
    pub bias: bool,
    /// Whether the temperature is stored as its logarithm, to be clamped.
    pub log_temperature: bool,
}

pub struct CcaNames {
    /// Queries, keys, values now and values late.
    pub projections: [String; 4],
    pub convolutions: [String; 2],
    pub temperature: String,
    pub output: String,
}

pub struct Cca {
    shape: ConvolvedHeads,
    frequencies: Vec<f64>,
    fused: MatrixId,
    table: VectorId,
    output: MatrixId,
    state: FixedId,
    pools: [PoolId; 2],
}

impl Cca {
    /// The input is `width` wide and comes from a norm with the gain `input_gain`.
    pub fn declare(
        blueprint: &mut Blueprint,
        names: CcaNames,
        width: u32,
        input_gain: TensorId,
        spec: CcaSpec,
    ) -> Self {
        let CcaSpec { shape, frequencies, bias, log_temperature } = spec;
        let (heads, channels) = (shape.heads, shape.channels());
        let kv_width = heads.kv * heads.size;
        let rows = [heads.query * heads.size, kv_width, kv_width / 2, kv_width / 2];
        let [query, key, now, late] =
            [0, 1, 2, 3].map(|part| blueprint.bias(bias, format!("{}.bias", names.projections[part]), rows[part]));
        let [first, second] = &names.convolutions;
        let spread = (3.0 / (heads.size * shape.taps[1]) as f32).sqrt();
        let parts = [
            query,
            key,
            now,
            late,
            blueprint.small(format!("{first}.weight"), &[channels, 1, shape.taps[0]], [-1.0, 1.0]),
            blueprint.small(format!("{second}.weight"), &[channels, heads.size, shape.taps[1]], [-spread, spread]),
            blueprint.bias(true, format!("{first}.bias"), channels),
            blueprint.bias(true, format!("{second}.bias"), channels),
            blueprint.small(names.temperature, &[heads.kv], [1.0, 2.0]),
        ];
        let table =
            blueprint.table(parts, move |[query, key, now, late, first, second, first_bias, second_bias, stored]| {
                let temperature = |stored: f32| if log_temperature { stored.clamp(1e-7, 2.0).exp() } else { stored };
                let weights = ConvolutionWeights {
                    projection_bias: [query, key, now, late].concat(),
                    weights: [first, second],
                    biases: [first_bias, second_bias],
                    temperatures: stored.into_iter().map(temperature).collect(),
                };
                weights.table()
            });
        let fused = MatrixSpec::stacked(names.projections.into_iter().zip(rows), width).fed_by(input_gain);
        Self {
            shape,
            frequencies,
            fused: blueprint.weights.matrix(fused),
            table,
            output: blueprint.weights.matrix(MatrixSpec::single(names.output, width, rows[0]).with_bias(bias)),
            state: blueprint.state.fixed(shape.state_values()),
            pools: blueprint.state.kv_pools(heads),
        }
    }

    pub fn record(&self, pass: &mut Pass, input: &Tensor) -> Result<Tensor> {
        let projected = self.projected(pass)?;
        pass.kernels.product(&pass.weights[self.fused], &mut Operand::plain(input), Epilogue::Store, &projected)?;
        let queries = self.record_convolution(pass)?;
        let attended = pass.kernels.attend(&queries, self.shape.heads, pass.state.kv_cache(self.pools))?;
        pass.project("update", self.output, &mut Operand::plain(&attended), Epilogue::Store)
    }

    /// From the projections of the input to the state, the cache and the queries.
    pub fn record_convolution(&self, pass: &mut Pass) -> Result<Tensor> {
        let (projected, cache) = (self.projected(pass)?, pass.state.kv_cache(self.pools));
        let buffers = ConvolutionBuffers { table: &pass.weights[self.table], state: &pass.state[self.state], cache };
        pass.kernels.convolve_heads(&projected, self.shape, &self.frequencies, buffers)
    }

    fn projected(&self, pass: &mut Pass) -> Result<Tensor> {
        pass.kernels.recurrence_input("fused heads", self.state.0, pass.weights[self.fused].rows)
    }
}
