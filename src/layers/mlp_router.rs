//! A MoE router that is a small MLP, with a state that passes from layer to layer.

use super::shared_tensors::RouterState;
use super::{ModelBuilder, Pass, SmallParam, UniformInit};
use crate::Result;
use crate::kernels::{
    self, IntermediateTensor, MatmulInput, MlpRouterBuffers, MlpRouterSpec, MlpRouterWeights, Routing, ScaledSum,
    Scratch,
};
use crate::weights::{MatrixId, MatrixSpec, VectorId};

static INPUT: Scratch = Scratch::new("router input");

/// The names of one router's modules and tensors.
pub struct MlpRouterNames {
    /// This module projects the hidden states to the router's width.
    pub down: String,
    /// This tensor scales the previous layer's state.
    pub state_scale: String,
    pub norm: String,
    /// These modules are the two hidden layers and the output layer.
    pub layers: [String; 3],
    /// This tensor is the bias that balances the experts' load.
    pub balancing_bias: String,
}

/// A declared MLP router.
pub struct MlpRouter {
    spec: MlpRouterSpec,
    down: MatrixId,
    layers: MatrixId,
    table: VectorId,
    state: RouterState,
}

impl MlpRouter {
    pub fn declare(builder: &mut ModelBuilder, names: MlpRouterNames, hidden_size: u32, spec: MlpRouterSpec) -> Self {
        let width = spec.width;
        let [first, second, _] = &names.layers;
        // With random weights no token skips the experts, so that a benchmark does all the work.
        let never_skip: Vec<f32> =
            (0..spec.logits).map(|class| if class < spec.experts { 0.0 } else { -1.0 }).collect();
        let parts = [
            builder.bias(format!("{first}.bias"), width),
            builder.bias(format!("{second}.bias"), width),
            builder.small_param(format!("{}.weight", names.norm), &[width], UniformInit::NORM_WEIGHT),
            builder.small_param(names.balancing_bias, &[spec.logits], never_skip),
            if spec.adds_previous_state {
                builder.small_param(names.state_scale, &[width], UniformInit::around_zero(0.5))
            } else {
                SmallParam::zeros(width)
            },
        ];
        let table = builder.table(parts, |[first_bias, second_bias, norm_weight, balancing_bias, state_scale]| {
            MlpRouterWeights { norm_weight, state_scale, hidden_biases: [first_bias, second_bias], balancing_bias }
                .table()
        });
        let layers = names.layers.into_iter().zip([width, width, spec.logits]);
        let layers = MatrixSpec::stacked(layers, width).unquantised().with_lora_name(None);
        let down = MatrixSpec::single(names.down, width, hidden_size).with_bias(true).unquantised();
        Self {
            spec,
            down: builder.weights.matrix(down),
            layers: builder.weights.matrix(layers),
            table,
            state: RouterState { width },
        }
    }

    /// Returns the state that the router takes from the previous layer, if it takes any.
    pub fn stage_input(&self, pass: &mut Pass) -> Result<Option<IntermediateTensor>> {
        if self.spec.adds_previous_state { Ok(Some(self.state.tensor(pass)?.into())) } else { Ok(None) }
    }

    /// Chooses each token's experts. The input is the norm of `source`.
    pub fn record(&self, pass: &mut Pass, input: &mut MatmulInput, source: &ScaledSum) -> Result<Routing> {
        let (recorder, down) = (&mut pass.recorder, &pass.weights[self.down]);
        let projected = if let Some(projected) = kernels::residual_scale_gemv(recorder, source, down, &INPUT)? {
            projected
        } else {
            let projected = recorder.tensor(&INPUT, self.spec.width)?;
            kernels::router_matmul(recorder, down, input, &projected)?;
            projected
        };
        let state = &self.state.tensor(pass)?;
        let buffers = MlpRouterBuffers { layers: &pass.weights[self.layers], table: &pass.weights[self.table], state };
        kernels::router_mlp(&mut pass.recorder, &projected, self.spec, buffers)
    }
}
