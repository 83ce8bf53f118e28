//! GPTQ's `g_idx`, which gives each column's group.
//!
//! With activation order, a group is not a run of neighbours. The GPU's matrix then has its columns sorted by group, and
//! a matmul gathers its input into the same order first.

use crate::error::Result;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::Tensor;
use crate::weights::schemes::scheme::refuse;

#[derive(Debug)]
pub struct ColumnGroups {
    /// This has an I32 for each column.
    pub tensor: Tensor,
    /// The number of columns in a group.
    pub size: u32,
    /// Whether the config says that the groups are out of order.
    pub has_activation_order: bool,
}

impl ColumnGroups {
    /// Returns, for each column on the GPU, the one of the module that it holds.
    pub async fn order(&self, checkpoint: &Checkpoint) -> Result<Vec<u32>> {
        let columns = self.tensor.shape[0] as u32;
        let groups = checkpoint.integers(&self.tensor, columns).await?;
        let mut order: Vec<u32> = (0..columns).collect();
        if self.has_activation_order {
            order.sort_by_key(|column| groups[*column as usize]);
        }
        if (0..).zip(&order).all(|(place, column)| groups[*column as usize] == place / i64::from(self.size)) {
            return Ok(order);
        }
        let cause = if self.has_activation_order { "" } else { " that are in order, as config.json says they are" };
        Err(refuse(&self.tensor.name, format!("does not make groups of {} columns{cause}", self.size)))
    }
}
