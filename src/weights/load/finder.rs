//! Finds a manifest's tensors in a checkpoint. Each must be there in its shape, and nothing else may be: a tensor that
//! the model does not read means that the config describes another model.

use std::collections::{BTreeMap, BTreeSet};

use safetensors::Dtype;

use super::stored::{PackedTensors, Stored, StoredMatrix, StoredModule, StoredWeights, packed_tensors};
use crate::error::{Error, Result};
use crate::kernels::{Format, GROUP};
use crate::weights::container::index::{Tensor, TensorIndex};
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::block_fp8::ScaleBlock;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::fp8::{Fp8, Granularity};
use crate::weights::schemes::ggml::Blocks;
use crate::weights::schemes::modelopt::UNUSED_SCALES;
use crate::weights::schemes::nvfp4::Nvfp4;
use crate::weights::schemes::scheme::{FloatTensor, Scheme, refuse};
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::{MatrixSpec, Module};

/// Finds every tensor of `manifest`. `packed` is the format of a checkpoint that is already in q8 or q4, and `block` is
/// the size of the blocks that share a scale in an FP8 checkpoint.
pub fn find(
    manifest: &Manifest,
    index: &TensorIndex,
    packed: Option<Format>,
    block: Option<ScaleBlock>,
) -> Result<Stored> {
    let mut finder = Finder::new(manifest, index, block)?;
    let matrices = manifest.matrices.iter().map(|spec| finder.matrix(spec, packed)).collect::<Result<_>>()?;
    let tensors = manifest.tensors.iter().map(|spec| finder.floats(&spec.name, &spec.shape)).collect::<Result<_>>()?;
    finder.refuse_unclaimed()?;
    Ok(Stored { matrices, tensors })
}

struct Finder<'a> {
    manifest: &'a Manifest,
    /// The checkpoint's tensors, under the names by which the manifest declares them.
    tensors: BTreeMap<String, Tensor>,
    unclaimed: BTreeSet<String>,
    block: Option<ScaleBlock>,
}

impl<'a> Finder<'a> {
    fn new(manifest: &'a Manifest, index: &TensorIndex, block: Option<ScaleBlock>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in index.tensors() {
            if let Some(other) = tensors.insert(manifest.canonical_name(&tensor.name), tensor.clone()) {
                return Err(refuse(&tensor.name, format!("is ambiguous: `{}` is another name for it", other.name)));
            }
        }
        Ok(Self { manifest, unclaimed: tensors.keys().cloned().collect(), tensors, block })
    }

    /// transformers holds a layer's experts in one tensor, and can save them so. This cuts such a tensor into the
    /// modules that `spec` declares, which are equally large and lie there in the same order.
    fn unstack_experts(&mut self, spec: &MatrixSpec) {
        let Some(name) = spec.stacked_experts_name() else { return };
        let Some(stacked) = self.tensors.get(&name).cloned() else { return };
        let fits = stacked.shape == [spec.experts, spec.rows(), spec.columns].map(u64::from);
        if !fits || Float::of(stacked.dtype).is_none() || self.tensors.contains_key(&spec.modules[0].weight) {
            return;
        }
        self.unclaimed.remove(&name);
        let module_bytes = stacked.byte_count() / spec.modules.len() as u64;
        for (index, module) in (0..).zip(&spec.modules) {
            let start = stacked.bytes.start + index * module_bytes;
            let (name, shape) = (module.weight.clone(), module.shape(spec.columns.into()));
            let slice = Tensor { name: name.clone(), shape, bytes: start..start + module_bytes, ..stacked.clone() };
            self.tensors.insert(name, slice);
        }
    }

    fn matrix(&mut self, spec: &MatrixSpec, packed: Option<Format>) -> Result<StoredMatrix> {
        self.unstack_experts(spec);
        let module = |module: &Module| {
            // A quantised checkpoint keeps some modules as the original had them.
            let weights = match packed.filter(|_| spec.quantisable && !self.tensors.contains_key(&module.weight)) {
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

    /// Finds a module's weights. The type of its `weight` tensor tells its format.
    fn weights(&mut self, module: &Module, columns: u32) -> Result<StoredWeights> {
        let (name, shape) = (&module.name, |per_item: u32| module.shape((columns / per_item).into()));
        let scheme: Box<dyn Scheme> = match self.tensors.get(&module.weight).map(|tensor| tensor.dtype) {
            Some(TensorType::Blocks(block)) => {
                Box::new(Blocks { tensor: self.claim(&module.weight, &shape(1))?, block })
            }
            Some(TensorType::Scalar(Dtype::F8_E4M3) | TensorType::E4m3Fnuz) => Box::new(Fp8 {
                codes: self.claim(&module.weight, &shape(1))?,
                scales: match self.block {
                    // Despite their name, these scales multiply the codes.
                    Some(block) => {
                        self.floats(&format!("{}_scale_inv", module.weight), &block.grid_shape(module, columns))?
                    }
                    None => self.scalar(&format!("{name}.weight_scale"))?,
                },
                granularity: self.block.map_or(Granularity::Tensor, Granularity::Block),
            }),
            Some(TensorType::Scalar(Dtype::U8)) if !columns.is_multiple_of(GROUP) => {
                return Err(refuse(&module.weight, format!("is U8, but NVFP4 cannot hold rows of {columns} weights")));
            }
            Some(TensorType::Scalar(Dtype::U8)) => Box::new(Nvfp4 {
                codes: self.claim(&module.weight, &shape(2))?,
                group_scales: self.exactly(&format!("{name}.weight_scale"), Dtype::F8_E4M3, &shape(GROUP))?,
                scale: self.scalar(&format!("{name}.weight_scale_2"))?,
                divides: false,
            }),
            _ => return self.floats(&module.weight, &shape(1)).map(StoredWeights::Floats),
        };
        Ok(StoredWeights::Released(scheme))
    }

    /// Finds a single float, whose shape may be `[]` or `[1]`.
    fn scalar(&mut self, name: &str) -> Result<FloatTensor> {
        let is_list = self.tensors.get(name).is_some_and(|tensor| tensor.shape == [1]);
        self.floats(name, if is_list { &[1] } else { &[] })
    }

    fn floats(&mut self, name: &str, shape: &[u64]) -> Result<FloatTensor> {
        let tensor = self.claim(name, shape)?;
        match Float::of(tensor.dtype) {
            Some(float) => Ok(FloatTensor { tensor, float }),
            None => Err(refuse(name, format!("has the type {}; only BF16, F16, F32 and F64 are read", tensor.dtype))),
        }
    }

    fn exactly(&mut self, name: &str, dtype: impl Into<TensorType>, shape: &[u64]) -> Result<Tensor> {
        let (tensor, dtype) = (self.claim(name, shape)?, dtype.into());
        if tensor.dtype != dtype {
            return Err(refuse(name, format!("has the type {}, not {dtype}", tensor.dtype)));
        }
        Ok(tensor)
    }

    fn claim(&mut self, name: &str, shape: &[u64]) -> Result<Tensor> {
        let Some(tensor) = self.tensors.get(name) else {
            let cause = if name == "lm_head.weight" { ", and `tie_word_embeddings` is not true" } else { "" };
            return Err(self.mismatch(name, format!("is missing from the checkpoint{cause}")));
        };
        if tensor.shape != shape {
            let problem = format!("has the shape {:?}, but config.json implies {shape:?}", tensor.shape);
            return Err(self.mismatch(name, problem));
        }
        self.unclaimed.remove(name);
        Ok(tensor.clone())
    }

    fn refuse_unclaimed(&self) -> Result<()> {
        let is_harmless = |name: &str| self.manifest.skips(name) || UNUSED_SCALES.iter().any(|end| name.ends_with(end));
        let mut unclaimed = self.unclaimed.iter().filter(|name| !is_harmless(name));
        let Some(first) = unclaimed.next() else { return Ok(()) };
        let others = match unclaimed.count() {
            0 => String::new(),
            count => format!(", like {count} more,"),
        };
        let problem = format!("is in the checkpoint but{others} has no place in the model of its config.json");
        Err(self.mismatch(&self.tensors[first].name, problem))
    }

    /// Makes the error for a tensor that contradicts the config, whose absent keys may be the cause.
    fn mismatch(&self, name: &str, problem: String) -> Error {
        let keys = &self.manifest.defaulted_keys;
        if keys.is_empty() {
            return refuse(name, problem);
        }
        let note = format!("config.json leaves `{}` to transformers' defaults", keys.join("`, `"));
        Error::Checkpoint(format!("{} ({note})", refuse(name, problem)))
    }
}
