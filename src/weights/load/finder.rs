//! Finds a manifest's tensors in a checkpoint. Each must be there in its shape, and nothing else may be: a tensor that
//! the model does not read means that the config describes another model.

use super::stored::{PackedTensors, Stored, StoredMatrix, StoredModule, StoredWeights, packed_tensors};
use crate::error::Result;
use crate::kernels::Format;
use crate::weights::container::index::{Tensor, TensorIndex};
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::claims::Claims;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::ggml::Blocks;
use crate::weights::schemes::methods::Method;
use crate::weights::schemes::scheme::FloatTensor;
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::{MatrixSpec, Module};

/// Finds every tensor of `manifest`. `packed` has the formats of a checkpoint that is already in q8 or q4, and `method`
/// is that of the release.
pub fn find(manifest: &Manifest, index: &TensorIndex, packed: &[Format], method: &dyn Method) -> Result<Stored> {
    let mut finder = Finder { claims: Claims::new(manifest, index)?, method };
    method.adapt(&mut finder.claims)?;
    let matrices = manifest.matrices.iter().map(|spec| finder.matrix(spec, packed)).collect::<Result<_>>()?;
    let tensors = manifest.tensors.iter().map(|it| finder.claims.floats(&it.name, &it.shape)).collect::<Result<_>>()?;
    finder.claims.refuse_unclaimed()?;
    Ok(Stored { matrices, tensors, offsets: manifest.tensors.iter().map(|it| it.offset).collect() })
}

struct Finder<'a> {
    claims: Claims<'a>,
    method: &'a dyn Method,
}

impl Finder<'_> {
    /// transformers holds a layer's experts in one tensor, and can save them so. This cuts such a tensor into the
    /// modules that `spec` declares, which are equally large and lie there in the same order.
    fn unstack_experts(&mut self, spec: &MatrixSpec) -> Result<()> {
        let Some(name) = spec.stacked_experts_name() else { return Ok(()) };
        let shape = [spec.experts, spec.rows(), spec.columns].map(u64::from);
        let fits = self.claims.get(&name).is_some_and(|it| it.shape == shape && Float::of(it.dtype).is_some());
        if !fits || self.claims.get(&spec.modules[0].weight).is_some() {
            return Ok(());
        }
        let stacked = self.claims.claim(&name, &shape)?;
        let module_bytes = stacked.byte_count() / spec.modules.len() as u64;
        for (index, module) in (0..).zip(&spec.modules) {
            let start = stacked.bytes.start + index * module_bytes;
            let (name, shape) = (module.weight.clone(), module.shape(spec.columns.into()));
            let slice = Tensor { name: name.clone(), shape, bytes: start..start + module_bytes, ..stacked.clone() };
            self.claims.insert(name, slice)?;
        }
        Ok(())
    }

    fn matrix(&mut self, spec: &MatrixSpec, packed: &[Format]) -> Result<StoredMatrix> {
        self.unstack_experts(spec)?;
        let module = |module: &Module| {
            let weights = self.weights(module, spec.columns, if spec.quantisable { packed } else { &[] })?;
            let bias = module.bias.as_ref().map(|bias| self.claims.floats(bias, &module.row_shape)).transpose()?;
            Ok(StoredModule { weights, bias })
        };
        Ok(StoredMatrix { modules: spec.modules.iter().map(module).collect::<Result<_>>()? })
    }

    /// Finds a module's weights. Even a checkpoint that is `packed` keeps some modules as the original had them.
    fn weights(&mut self, module: &Module, columns: u32, packed: &[Format]) -> Result<StoredWeights> {
        let (claims, shape) = (&mut self.claims, module.shape(columns.into()));
        if let Some(scheme) = self.method.find(claims, module, columns)? {
            return Ok(StoredWeights::Released(scheme));
        }
        // The width of the group scales tells the format. Failing that, the error names the usual one's shape.
        let width = claims.width(&format!("{}.group_scales", module.name));
        let packed = packed.iter().find(|format| format.group_scale_bytes(columns) == width).or(packed.first());
        match (claims.dtype(&module.weight), packed.copied()) {
            (Some(TensorType::Blocks(block)), _) => {
                Ok(StoredWeights::Released(Box::new(Blocks { tensor: claims.claim(&module.weight, &shape)?, block })))
            }
            (None, Some(format)) => {
                let [codes, group_scales, row_scales] = packed_tensors(module, columns, format)
                    .map(|(name, dtype, shape)| claims.exactly(&name, dtype, &shape));
                let tensors = [codes?, group_scales?, row_scales?];
                Ok(StoredWeights::Packed(Box::new(PackedTensors { format, tensors })))
            }
            _ if module.is_transposed => {
                let FloatTensor { tensor, float } = claims.floats(&module.weight, &module.float_shape(columns))?;
                Ok(StoredWeights::Floats(FloatTensor { tensor: tensor.transposed(), float }))
            }
            _ => claims.floats(&module.weight, &shape).map(StoredWeights::Floats),
        }
    }
}
