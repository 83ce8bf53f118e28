//! Finds a manifest's tensors in a checkpoint, strictly: each must be there in its shape, and nothing else may be.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;

use crate::error::{Error, Result};
use crate::kernels::{Format, GROUP};
use crate::printable::printable;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::{Tensor, TensorIndex};
use crate::weights::schemes::block_fp8::ScaleBlock;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::fp8_fp4::{E2M1, LARGEST_E4M3, has_e4m3_nan};
use crate::weights::schemes::modelopt::UNUSED_SCALES;
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::{MatrixSpec, Module};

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
    Minifloats(Box<MinifloatTensors>),
}

impl StoredWeights {
    pub fn format(&self) -> Format {
        match self {
            Self::Floats(floats) => floats.float.format(),
            Self::Packed(packed) => packed.format,
            Self::Minifloats(minifloats) => minifloats.format,
        }
    }

    #[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Floats(floats) => vec![&floats.tensor],
            Self::Packed(packed) => packed.tensors.iter().collect(),
            Self::Minifloats(module) => {
                [&module.codes, &module.scale.tensor].into_iter().chain(&module.group_scales).collect()
            }
        }
    }
}

/// A module in FP8 or NVFP4.
#[derive(Debug)]
pub struct MinifloatTensors {
    pub format: Format,
    pub codes: Tensor,
    /// `[rows, columns / GROUP]` E4M3, in NVFP4.
    pub group_scales: Option<Tensor>,
    /// The weights that share one of the module's scales, unless all do.
    pub block: Option<ScaleBlock>,
    /// One value for each block, or for the whole module.
    scale: FloatTensor,
}

impl MinifloatTensors {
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
    /// `packed` is the format of a checkpoint that is already quantised. `block` is that of its FP8 scales, if they have one.
    pub fn find(
        manifest: &Manifest,
        index: &TensorIndex,
        packed: Option<Format>,
        block: Option<ScaleBlock>,
    ) -> Result<Self> {
        let mut finder = Finder::new(manifest, index, block)?;
        let matrices = manifest.matrices.iter().map(|spec| finder.matrix(spec, packed)).collect::<Result<_>>()?;
        let tensors = manifest.tensors.iter().map(|spec| finder.floats(&spec.name, &spec.shape));
        let tensors = tensors.collect::<Result<_>>()?;

        finder.unclaimed.retain(|name| !manifest.skips(name) && !UNUSED_SCALES.iter().any(|end| name.ends_with(end)));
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
        require_finite(&self.tensor, &bytes)?;
        Ok(self.float.widen(&bytes))
    }
}

/// `bytes` are some or all of `tensor`.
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

/// Goes by names as the manifest spells them.
struct Finder<'a> {
    tensors: BTreeMap<String, &'a Tensor>,
    unclaimed: BTreeSet<String>,
    block: Option<ScaleBlock>,
}

impl<'a> Finder<'a> {
    fn new(manifest: &Manifest, index: &'a TensorIndex, block: Option<ScaleBlock>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in index.tensors() {
            if let Some(other) = tensors.insert(manifest.respelled(&tensor.name), tensor) {
                return Err(refuse(&tensor.name, format!("is ambiguous: `{}` is another name for it", other.name)));
            }
        }
        Ok(Self { unclaimed: tensors.keys().cloned().collect(), tensors, block })
    }

    fn matrix(&mut self, spec: &MatrixSpec, packed: Option<Format>) -> Result<StoredMatrix> {
        // A saved checkpoint keeps some matrices as the original had them.
        let packed = packed.filter(|_| spec.quantisable && !self.tensors.contains_key(&spec.modules[0].weight));
        let module = |module: &Module| {
            let weights = match packed {
                None => self.weights(module, spec.columns)?,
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

    /// The type of a module's `weight` tells its format.
    fn weights(&mut self, module: &Module, columns: u32) -> Result<StoredWeights> {
        let (name, shape) = (&module.name, |per_item: u32| module.shape((columns / per_item).into()));
        let minifloats = match self.tensors.get(&module.weight).map(|tensor| tensor.dtype) {
            Some(Dtype::F8_E4M3) => MinifloatTensors {
                format: self.block.map_or(Format::Fp8, ScaleBlock::format),
                codes: self.claim(&module.weight, &shape(1))?,
                group_scales: None,
                block: self.block,
                scale: match self.block {
                    // Despite their name, these scales multiply the codes.
                    Some(block) => {
                        self.floats(&format!("{}_scale_inv", module.weight), &block.grid_shape(module, columns))?
                    }
                    None => self.scalar(&format!("{name}.weight_scale"))?,
                },
            },
            Some(Dtype::U8) if !columns.is_multiple_of(GROUP) => {
                return Err(refuse(&module.weight, format!("is U8, but NVFP4 cannot hold rows of {columns} weights")));
            }
            Some(Dtype::U8) => MinifloatTensors {
                format: Format::Nvfp4,
                codes: self.claim(&module.weight, &shape(2))?,
                group_scales: Some(self.exactly(&format!("{name}.weight_scale"), Dtype::F8_E4M3, &shape(GROUP))?),
                block: None,
                scale: self.scalar(&format!("{name}.weight_scale_2"))?,
            },
            _ => return self.floats(&module.weight, &shape(1)).map(StoredWeights::Floats),
        };
        Ok(StoredWeights::Minifloats(Box::new(minifloats)))
    }

    fn scalar(&mut self, name: &str) -> Result<FloatTensor> {
        let is_list = self.tensors.get(name).is_some_and(|tensor| tensor.shape == [1]);
        self.floats(name, if is_list { &[1] } else { &[] })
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
