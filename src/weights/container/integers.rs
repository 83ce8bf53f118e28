//! Tensors of whole numbers, which are read when a model is declared and never reach the GPU as they are.

use safetensors::Dtype;

use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::Tensor;

impl Checkpoint {
    /// Reads a vector of `length` values.
    pub(crate) async fn integers(&self, tensor: &Tensor, length: u32) -> Result<Vec<i64>> {
        let refuse =
            |problem: String| Err(Error::Checkpoint(format!("the tensor `{}` {problem}", printable(&tensor.name))));
        if tensor.shape != [u64::from(length)] {
            return refuse(format!("has the shape {:?}, but config.json implies [{length}]", tensor.shape));
        }
        let bytes = self.read(tensor, 0..tensor.byte_count()).await?;
        match tensor.dtype.scalar() {
            Some(Dtype::I64) => Ok(bytemuck::pod_collect_to_vec(&bytes)),
            Some(Dtype::I32) => {
                Ok(bytemuck::pod_collect_to_vec::<u8, i32>(&bytes).into_iter().map(i64::from).collect())
            }
            _ => refuse(format!("has the type {}; only I64 and I32 are read", tensor.dtype)),
        }
    }
}
