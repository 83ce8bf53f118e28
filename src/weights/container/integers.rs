//! Short vectors that are read when a model is declared, and never reach the GPU as they are.

use safetensors::Dtype;

use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::Tensor;
use crate::weights::schemes::float::Float;

impl Checkpoint {
    /// Reads a vector of at most `limit` floats.
    pub(crate) async fn floats(&self, tensor: &Tensor, limit: u64) -> Result<Vec<f32>> {
        match (Float::of(tensor.dtype), &tensor.shape[..]) {
            (Some(float), &[length]) if length <= limit => {
                Ok(float.widen(&self.read(tensor, 0..tensor.byte_count()).await?))
            }
            _ => Err(Error::Checkpoint(format!(
                "the tensor `{}` must be a vector of at most {limit} floats",
                printable(&tensor.name)
            ))),
        }
    }

    /// Reads a tensor of floats of any shape.
    #[cfg(test)]
    pub(crate) fn all_floats(&self, tensor: &Tensor) -> Vec<f32> {
        let bytes = pollster::block_on(self.read(tensor, 0..tensor.byte_count())).unwrap();
        Float::of(tensor.dtype).unwrap().widen(&bytes)
    }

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
