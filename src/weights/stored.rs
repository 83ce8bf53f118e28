//! Finds a manifest's tensors in a checkpoint, strictly: each must be there in its shape, and nothing else may be.

use std::collections::BTreeSet;

use safetensors::Dtype;

use super::checkpoint::Checkpoint;
use super::float::Float;
use super::index::{Tensor, TensorIndex};
use super::manifest::{Manifest, MatrixSpec, Part};
use super::printable::printable;
use crate::error::{Error, Result};
use crate::kernels::Format;

/// The tensors of each matrix and vector, in the manifest's order.
#[derive(Debug)]
pub struct Stored {
    pub matrices: Vec<StoredMatrix>,
    pub vectors: Vec<FloatTensor>,
}

#[derive(Debug)]
pub struct StoredMatrix {
    pub parts: Vec<StoredPart>,
}

#[derive(Debug)]
pub struct StoredPart {
    pub weights: StoredWeights,
    pub bias: Option<FloatTensor>,
}

#[derive(Debug)]
pub enum StoredWeights {
    Floats(FloatTensor),
    Packed(Box<PackedTensors>),
}

#[derive(Debug)]
pub struct FloatTensor {
    pub tensor: Tensor,
    pub float: Float,
}

/// A module of a quantised checkpoint.
#[derive(Debug)]
pub struct PackedTensors {
    pub format: Format,
    /// As [`packed_tensors`] lists them.
    pub tensors: [Tensor; 3],
}

/// The name, type and shape of a quantised module's codes, group scales and row scales.
pub fn packed_tensors(part: &Part, columns: u32, format: Format) -> [(String, Dtype, Vec<u64>); 3] {
    let (module, rows) = (&part.module, u64::from(part.rows));
    [
        (format!("{module}.codes"), Dtype::U8, vec![rows, format.code_bytes(columns)]),
        (format!("{module}.group_scales"), Dtype::U8, vec![rows, format.group_scale_bytes(columns)]),
        (format!("{module}.row_scales"), Dtype::F32, vec![rows]),
    ]
}

impl Stored {
    /// `packed` is the format of a checkpoint that is already quantised.
    pub fn find(manifest: &Manifest, index: &TensorIndex, packed: Option<Format>) -> Result<Self> {
        let mut finder = Finder { index, unclaimed: index.names().collect() };
        let matrices = manifest.matrices.iter().map(|spec| finder.matrix(spec, packed)).collect::<Result<_>>()?;
        let vectors = manifest.vectors.iter().map(|spec| finder.floats(&spec.name, &spec.shape));
        let vectors = vectors.collect::<Result<_>>()?;

        finder.unclaimed.retain(|name| !manifest.skipped.iter().any(|skips| skips(name)));
        let Some(name) = finder.unclaimed.first() else { return Ok(Self { matrices, vectors }) };
        let others = match finder.unclaimed.len() - 1 {
            0 => String::new(),
            count => format!(", like {count} more,"),
        };
        Err(refuse(name, format!("is in the checkpoint but{others} has no place in the model of its config.json")))
    }
}

impl FloatTensor {
    /// The whole tensor, flat.
    pub async fn values(&self, checkpoint: &Checkpoint) -> Result<Vec<f32>> {
        let bytes = checkpoint.read(&self.tensor, 0..self.tensor.byte_count()).await?;
        require_finite(&self.tensor, self.float, &bytes)?;
        Ok(self.float.widen(&bytes))
    }
}

/// `bytes` are some or all of `tensor`.
pub fn require_finite(tensor: &Tensor, float: Float, bytes: &[u8]) -> Result<()> {
    if float.all_finite(bytes) {
        return Ok(());
    }
    Err(refuse(&tensor.name, format!("holds NaN or infinity; {} is damaged", tensor.file)))
}

struct Finder<'a> {
    index: &'a TensorIndex,
    unclaimed: BTreeSet<&'a str>,
}

impl Finder<'_> {
    fn matrix(&mut self, spec: &MatrixSpec, packed: Option<Format>) -> Result<StoredMatrix> {
        let part = |part: &Part| {
            let Part { module, rows } = part;
            let weights = match packed {
                None => StoredWeights::Floats(self.floats(&format!("{module}.weight"), &[*rows, spec.columns])?),
                Some(format) => {
                    let [codes, group_scales, row_scales] = packed_tensors(part, spec.columns, format)
                        .map(|(name, dtype, shape)| self.exactly(&name, dtype, &shape));
                    let tensors = [codes?, group_scales?, row_scales?];
                    StoredWeights::Packed(Box::new(PackedTensors { format, tensors }))
                }
            };
            let bias = spec.bias.then(|| self.floats(&format!("{module}.bias"), &[*rows])).transpose()?;
            Ok(StoredPart { weights, bias })
        };
        Ok(StoredMatrix { parts: spec.parts.iter().map(part).collect::<Result<_>>()? })
    }

    fn floats(&mut self, name: &str, shape: &[u32]) -> Result<FloatTensor> {
        let tensor = self.claim(name, &shape.iter().map(|&size| size.into()).collect::<Vec<_>>())?;
        match Float::of(tensor.dtype) {
            Some(float) => Ok(FloatTensor { tensor, float }),
            None => Err(refuse(name, format!("has the type {}; only BF16, F16 and F32 are read", tensor.dtype))),
        }
    }

    fn exactly(&mut self, name: &str, dtype: Dtype, shape: &[u64]) -> Result<Tensor> {
        let tensor = self.claim(name, shape)?;
        if tensor.dtype != dtype {
            return Err(refuse(name, format!("has the type {}, not {dtype}", tensor.dtype)));
        }
        Ok(tensor)
    }

    fn claim(&mut self, name: &str, shape: &[u64]) -> Result<Tensor> {
        let tensor = self.index.get(name).ok_or_else(|| refuse(name, "is missing from the checkpoint".into()))?;
        if tensor.shape != shape {
            return Err(refuse(name, format!("has the shape {:?}, but config.json implies {shape:?}", tensor.shape)));
        }
        self.unclaimed.remove(name);
        Ok(tensor.clone())
    }
}

fn refuse(name: &str, problem: String) -> Error {
    Error::Checkpoint(format!("the tensor `{}` {}", printable(name), printable(problem)))
}
