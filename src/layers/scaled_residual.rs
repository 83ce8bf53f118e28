//! A residual connection with learned scales and biases, fused with the norm after it.

use super::{ModelBuilder, Norm, NormedHidden, Pass, SmallParam, UniformInit};
use crate::Result;
use crate::kernels::{self, MatmulInput, NormKind, ResidualScaleWeights, ScaledSum, SublayerOutput, Tensor};
use crate::weights::{TensorId, VectorId};

/// The names of one connection's tensors. A side without a name is neither scaled nor shifted.
pub struct ScaledResidualNames {
    /// The residual's scale and bias are called this, followed by `_scale` and `_bias`.
    pub residual: Option<String>,
    /// The scale and the bias of the sublayer's output are named in the same way.
    pub output: Option<String>,
    /// The name of the norm's module.
    pub norm: String,
}

/// `x = (x + bias) ⊙ scale + (output + bias) ⊙ scale`, and then the norm of `x`.
#[derive(Clone, Copy)]
pub struct ScaledResidual {
    /// The norm's weight on the host. It tells the quantiser which columns of the next matrix matter most.
    pub norm_weight: TensorId,
    /// The norm's result is left here.
    pub normed: NormedHidden,
    norm: NormKind,
    table: VectorId,
}

impl ScaledResidual {
    pub fn declare(builder: &mut ModelBuilder, names: ScaledResidualNames, hidden_size: u32, norm: NormKind) -> Self {
        let mut scale_and_bias = |name: Option<String>| match name {
            Some(name) => (
                builder.small_param(format!("{name}_scale"), &[hidden_size], UniformInit { low: 0.9, high: 1.1 }),
                builder.bias(format!("{name}_bias"), hidden_size),
            ),
            None => (SmallParam::Constant { length: hidden_size, value: 1.0 }, SmallParam::zeros(hidden_size)),
        };
        let (residual_scale, residual_bias) = scale_and_bias(names.residual);
        let (output_scale, output_bias) = scale_and_bias(names.output);
        let norm_weight = Norm::declare_weight(builder, &names.norm, hidden_size);
        let norm_bias = builder.optional_bias(norm.is_layer_norm, format!("{}.bias", names.norm), hidden_size);

        let parts =
            [residual_scale, residual_bias, output_scale, output_bias, SmallParam::Stored(norm_weight), norm_bias];
        let table = builder.table(
            parts,
            |[residual_scale, residual_bias, output_scale, output_bias, norm_weight, norm_bias]| {
                let shift_at = |at: usize| residual_scale[at] * residual_bias[at] + output_scale[at] * output_bias[at];
                let shift = (0..norm_weight.len()).map(shift_at).collect();
                ResidualScaleWeights { residual_scale, output_scale, shift, norm_weight, norm_bias }.table()
            },
        );
        Self { norm_weight, normed: NormedHidden { width: hidden_size }, norm, table }
    }

    /// Writes the sum of `residual` and `output` to `new_residual`. Returns its norm, and the terms of the sum.
    pub fn record(
        &self,
        pass: &mut Pass,
        residual: &Tensor,
        output: SublayerOutput,
        new_residual: &Tensor,
    ) -> Result<(MatmulInput, ScaledSum)> {
        let sum =
            ScaledSum { table: pass.weights[self.table].clone(), norm: self.norm, residual: residual.clone(), output };
        let normed = self.normed.tensor(pass)?;
        Ok((kernels::residual_scale_norm(&mut pass.recorder, &sum, new_residual, &normed)?, sum))
    }
}
