//! Matrices whose columns are in GPTQ's activation order. `schemes/column_groups.rs` explains that order.

use super::stored::{StoredMatrix, StoredWeights};
use crate::error::Result;
use crate::kernels::Format;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::schemes::column_groups::ColumnGroups;
use crate::weights::schemes::scheme::refuse;
use crate::weights::spec::matrix::MatrixSpec;

impl StoredMatrix {
    /// Whether the matrix's columns are reordered on the GPU, where its modules get those `formats`. The matmul then
    /// reorders its one input, so no other kernel may read the matrix and all its modules must take part.
    pub fn is_reordered(&self, spec: &MatrixSpec, formats: &[Format]) -> Result<bool> {
        let kept = self.modules.iter().zip(formats).filter(|(module, format)| module.weights.format() == **format);
        let reordered: Vec<_> = kept.filter_map(|(module, _)| activation_order(&module.weights)).collect();
        let Some(first) = reordered.first() else { return Ok(false) };
        let place = match spec {
            MatrixSpec { experts: 2.., .. } => "experts",
            MatrixSpec { head_split: Some(_), .. } => "`kv_b_proj`",
            _ if reordered.len() < self.modules.len() => "only some of the modules that share an input",
            _ => return Ok(true),
        };
        let problem = format!("is in activation order (`desc_act` or `actorder`), which is not supported for {place}");
        Err(refuse(&first.tensor.name, problem))
    }

    /// Reads the order of a matrix that [is reordered](Self::is_reordered).
    pub async fn column_order(&self, checkpoint: &Checkpoint) -> Result<Vec<u32>> {
        let mut shared = Vec::new();
        for groups in self.modules.iter().filter_map(|module| activation_order(&module.weights)) {
            let order = groups.order(checkpoint).await?;
            if !shared.is_empty() && order != shared {
                let problem = "differs from that of another module with the same input, which is not supported";
                return Err(refuse(&groups.tensor.name, problem.into()));
            }
            shared = order;
        }
        Ok(shared)
    }
}

fn activation_order(weights: &StoredWeights) -> Option<&ColumnGroups> {
    if let StoredWeights::Released(scheme) = weights { scheme.activation_order() } else { None }
}

/// Puts the columns of `[rows, columns]` weights, which are in that `order`, back into the module's own.
pub fn restore_order(weights: &mut [f32], order: &[u32]) {
    for row in weights.chunks_mut(order.len()) {
        let permuted = row.to_vec();
        for (weight, column) in permuted.into_iter().zip(order) {
            row[*column as usize] = weight;
        }
    }
}
