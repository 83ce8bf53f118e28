//! Describes how a checkpoint stores each of a manifest's matrices and small tensors.

use safetensors::Dtype;

use crate::error::{Error, Result};
use crate::kernels::Format;
use crate::printable::printable;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::Tensor;
use crate::weights::schemes::block_fp8::ScaleBlock;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::fp8_fp4::{E2M1, LARGEST_E4M3, has_e4m3_nan};
use crate::weights::spec::matrix::Module;

/// The tensors of each matrix, and the small tensors, in the manifest's order.
#[derive(Debug)]
pub struct Stored {
    pub matrices: Vec<StoredMatrix>,
    pub tensors: Vec<FloatTensor>,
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
    Packed(Box<PackedTensors>),
    Fp8OrFp4(Box<Fp8OrFp4Tensors>),
}

impl StoredWeights {
    pub fn format(&self) -> Format {
        match self {
            Self::Floats(floats) => floats.float.format(),
            Self::Packed(packed) => packed.format,
            Self::Fp8OrFp4(minifloats) => minifloats.format,
        }
    }

    #[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Floats(floats) => vec![&floats.tensor],
            Self::Packed(packed) => packed.tensors.iter().collect(),
            Self::Fp8OrFp4(module) => {
                [&module.codes, &module.scale.tensor].into_iter().chain(&module.group_scales).collect()
            }
        }
    }
}

/// A module in FP8 or NVFP4.
#[derive(Debug)]
pub struct Fp8OrFp4Tensors {
    pub format: Format,
    pub codes: Tensor,
    /// NVFP4 has these scales, which are E4M3 of the shape `[rows, columns / GROUP]`.
    pub group_scales: Option<Tensor>,
    /// This is the size of the blocks that share a scale. It is `None` if the whole module shares one.
    pub block: Option<ScaleBlock>,
    /// This has one value for each block, or one for the whole module.
    pub(super) scale: FloatTensor,
}

impl Fp8OrFp4Tensors {
    pub async fn scales(&self, checkpoint: &Checkpoint) -> Result<Vec<f32>> {
        let scales = self.scale.values(checkpoint).await?;
        if scales.iter().any(|scale| (scale * LARGEST_E4M3 * E2M1[7]).is_infinite()) {
            return Err(refuse(&self.scale.tensor.name, "is so large that weights would be infinite".into()));
        }
        Ok(scales)
    }
}

#[derive(Debug)]
pub struct FloatTensor {
    pub tensor: Tensor,
    pub float: Float,
}

/// A module in q8 or q4.
#[derive(Debug)]
pub struct PackedTensors {
    pub format: Format,
    /// These are the codes, the group scales and the row scales.
    pub tensors: [Tensor; 3],
}

/// Returns the name, type and shape of a quantised module's codes, group scales and row scales.
pub fn packed_tensors(module: &Module, columns: u32, format: Format) -> [(String, Dtype, Vec<u64>); 3] {
    let name = &module.name;
    [
        (format!("{name}.codes"), Dtype::U8, module.shape(format.code_bytes(columns))),
        (format!("{name}.group_scales"), Dtype::U8, module.shape(format.group_scale_bytes(columns))),
        (format!("{name}.row_scales"), Dtype::F32, module.row_shape.clone()),
    ]
}

impl FloatTensor {
    /// Reads the whole tensor as f32, and refuses NaN and infinity.
    pub async fn values(&self, checkpoint: &Checkpoint) -> Result<Vec<f32>> {
        let bytes = checkpoint.read(&self.tensor, 0..self.tensor.byte_count()).await?;
        require_finite(&self.tensor, &bytes)?;
        Ok(self.float.widen(&bytes))
    }
}

/// Refuses NaN and infinity in `bytes`, which are some or all of `tensor`.
pub fn require_finite(tensor: &Tensor, bytes: &[u8]) -> Result<()> {
    let is_finite = match Float::of(tensor.dtype) {
        Some(float) => float.all_finite(bytes),
        None => tensor.dtype != Dtype::F8_E4M3 || !has_e4m3_nan(bytes),
    };
    if is_finite {
        return Ok(());
    }
    Err(refuse(&tensor.name, format!("holds NaN or infinity; {} is damaged", tensor.file)))
}

/// Makes an error about a tensor. `problem` continues a sentence about it.
pub(super) fn refuse(name: &str, problem: String) -> Error {
    Error::Checkpoint(format!("the tensor `{}` {}", printable(name), printable(problem)))
}
