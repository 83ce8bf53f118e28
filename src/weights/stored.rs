//! Finds a manifest's tensors in a checkpoint, strictly: each must be there in its shape, and nothing else may be.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;

use super::checkpoint::Checkpoint;
use super::float::Float;
use super::index::{Tensor, TensorIndex};
use super::manifest::Manifest;
use super::matrix_spec::{MatrixSpec, Module};
use super::printable::printable;
use crate::error::{Error, Result};
use crate::kernels::Format;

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
pub fn packed_tensors(module: &Module, columns: u32, format: Format) -> [(String, Dtype, Vec<u64>); 3] {
    let name = &module.name;
    [
        (format!("{name}.codes"), Dtype::U8, module.shape(format.code_bytes(columns))),
        (format!("{name}.group_scales"), Dtype::U8, module.shape(format.group_scale_bytes(columns))),
        (format!("{name}.row_scales"), Dtype::F32, module.row_shape.clone()),
    ]
}

impl Stored {
    /// `packed` is the format of a checkpoint that is already quantised.
    pub fn find(manifest: &Manifest, index: &TensorIndex, packed: Option<Format>) -> Result<Self> {
        let mut finder = Finder::new(manifest, index)?;
        let matrices = manifest.matrices.iter().map(|spec| finder.matrix(spec, packed)).collect::<Result<_>>()?;
        let tensors = manifest.tensors.iter().map(|spec| finder.floats(&spec.name, &spec.shape));
        let tensors = tensors.collect::<Result<_>>()?;

        finder.unclaimed.retain(|name| !manifest.skips(name));
        let Some(name) = finder.unclaimed.first() else { return Ok(Self { matrices, tensors }) };
        let name = &finder.tensors[name].name;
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

/// Goes by names as the manifest spells them.
struct Finder<'a> {
    tensors: BTreeMap<String, &'a Tensor>,
    unclaimed: BTreeSet<String>,
}

impl<'a> Finder<'a> {
    fn new(manifest: &Manifest, index: &'a TensorIndex) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in index.tensors() {
            if let Some(other) = tensors.insert(manifest.respelled(&tensor.name), tensor) {
                return Err(refuse(&tensor.name, format!("is ambiguous: `{}` is another name for it", other.name)));
            }
        }
        Ok(Self { unclaimed: tensors.keys().cloned().collect(), tensors })
    }

    fn matrix(&mut self, spec: &MatrixSpec, packed: Option<Format>) -> Result<StoredMatrix> {
        let module = |module: &Module| {
            let weights = match packed.filter(|_| spec.quantisable) {
                None => StoredWeights::Floats(self.floats(&module.weight, &module.shape(spec.columns.into()))?),
                Some(format) => {
                    let [codes, group_scales, row_scales] = packed_tensors(module, spec.columns, format)
                        .map(|(name, dtype, shape)| self.exactly(&name, dtype, &shape));
                    let tensors = [codes?, group_scales?, row_scales?];
                    StoredWeights::Packed(Box::new(PackedTensors { format, tensors }))
                }
            };
            let bias = module.bias.as_ref().map(|bias| self.floats(bias, &module.row_shape)).transpose()?;
            Ok(StoredModule { weights, bias })
        };
        Ok(StoredMatrix { modules: spec.modules.iter().map(module).collect::<Result<_>>()? })
    }

    fn floats(&mut self, name: &str, shape: &[u64]) -> Result<FloatTensor> {
        let tensor = self.claim(name, shape)?;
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
        let tensor = *self.tensors.get(name).ok_or_else(|| refuse(name, "is missing from the checkpoint".into()))?;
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
