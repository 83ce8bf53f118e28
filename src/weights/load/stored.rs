//! Describes how a checkpoint stores each of a manifest's matrices and small tensors.

use safetensors::Dtype;

use crate::error::Result;
use crate::kernels::Format;
use crate::weights::container::index::Tensor;
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::scheme::{FloatTensor, Scheme};
use crate::weights::spec::matrix::Module;
use crate::weights::{Checkpoint, TensorId};

/// The tensors of each matrix, and the small tensors, in the manifest's order.
#[derive(Debug)]
pub struct Stored {
    pub matrices: Vec<StoredMatrix>,
    pub tensors: Vec<FloatTensor>,
    /// The manifest's offset of each small tensor.
    pub offsets: Vec<f32>,
}

impl Stored {
    /// Reads a small tensor, and adds its offset.
    pub async fn values(&self, checkpoint: &Checkpoint, id: TensorId) -> Result<Vec<f32>> {
        let values = self.tensors[id.0].values(checkpoint).await?;
        Ok(values.into_iter().map(|value| value + self.offsets[id.0]).collect())
    }
}

#[derive(Debug)]
pub struct StoredMatrix {
    pub modules: Vec<StoredModule>,
}

#[derive(Debug)]
pub struct StoredModule {
    pub weights: StoredWeights,
    pub bias: Option<FloatTensor>,
}

#[derive(Debug)]
pub enum StoredWeights {
    Floats(FloatTensor),
    /// The module was saved by `quantize`.
    Packed(Box<PackedTensors>),
    /// The module was released in some quantised form.
    Released(Box<dyn Scheme>),
}

impl StoredWeights {
    pub fn format(&self) -> Format {
        match self {
            Self::Floats(floats) => floats.float.format(),
            Self::Packed(packed) => packed.format,
            Self::Released(scheme) => scheme.format(),
        }
    }

    #[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Floats(floats) => vec![&floats.tensor],
            Self::Packed(packed) => packed.tensors.iter().collect(),
            Self::Released(scheme) => scheme.tensors(),
        }
    }
}

/// A module in q8 or q4.
#[derive(Debug)]
pub struct PackedTensors {
    pub format: Format,
    /// These are the codes, the group scales and the row scales.
    pub tensors: [Tensor; 3],
}

/// Returns the name, type and shape of a quantised module's codes, group scales and row scales.
pub fn packed_tensors(module: &Module, columns: u32, format: Format) -> [(String, TensorType, Vec<u64>); 3] {
    let name = &module.name;
    [
        (format!("{name}.codes"), Dtype::U8.into(), module.shape(format.code_bytes(columns))),
        (format!("{name}.group_scales"), Dtype::U8.into(), module.shape(format.group_scale_bytes(columns))),
        (format!("{name}.row_scales"), Dtype::F32.into(), module.row_shape.clone()),
    ]
}
