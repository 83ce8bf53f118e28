//! A router that is a small MLP, with a state that passes from block to block.

use super::{Blueprint, Pass, Small};
use crate::Result;
use crate::kernels::{MlpRouterWeights, MlpRule, Operand, Routing, Tensor};
use crate::weights::{MatrixId, MatrixSpec, VectorId};

pub struct MlpRouterNames {
    pub down: String,
    pub memory_gain: String,
    pub norm: String,
    /// Two hidden layers and the output.
    pub layers: [String; 3],
    pub balance: String,
}

pub struct MlpRouter {
    rule: MlpRule,
    down: MatrixId,
    layers: MatrixId,
    table: VectorId,
}

impl MlpRouter {
    pub fn declare(blueprint: &mut Blueprint, names: MlpRouterNames, input_width: u32, rule: MlpRule) -> Self {
        let width = rule.width;
        let [first, second, _] = &names.layers;
        // With random weights no token skips the experts, so that a benchmark does all the work.
        let balance: Vec<f32> = (0..rule.classes).map(|class| if class < rule.experts { 0.0 } else { -1.0 }).collect();
        let parts = [
            blueprint.bias(true, format!("{first}.bias"), width),
            blueprint.bias(true, format!("{second}.bias"), width),
            blueprint.small(format!("{}.weight", names.norm), &[width], [0.8, 1.2]),
            blueprint.small(names.balance, &[rule.classes], balance),
            if rule.remembers {
                blueprint.small(names.memory_gain, &[width], [-0.5, 0.5])
            } else {
                Small::Filled(width, 0.0)
            },
        ];
        let table = blueprint.table(parts, |[first_bias, second_bias, norm_gain, balance, memory_gain]| {
            MlpRouterWeights { norm_gain, memory_gain, hidden_biases: [first_bias, second_bias], balance }.table()
        });
        let layers = names.layers.into_iter().zip([width, width, rule.classes]);
        let layers = MatrixSpec::stacked(layers, width).unquantised().adapted_as(None);
        let down = MatrixSpec::single(names.down, width, input_width).with_bias(true).unquantised();
        Self { rule, down: blueprint.weights.matrix(down), layers: blueprint.weights.matrix(layers), table }
    }

    /// The state that it takes from the block before, if it takes any.
    pub fn memory(&self, pass: &mut Pass) -> Result<Option<Tensor>> {
        self.rule.remembers.then(|| pass.kernels.router_memory(self.rule)).transpose()
    }

    pub fn record(&self, pass: &mut Pass, input: &mut Operand) -> Result<Routing> {
        let reduced = pass.kernels.tensor("router input", self.rule.width)?;
        pass.kernels.router_product(&pass.weights[self.down], input, &reduced)?;
        pass.kernels.route_mlp(&reduced, &pass.weights[self.layers], &pass.weights[self.table], self.rule)
    }
}
