//! Modules in NVFP4.

use crate::kernels::{Format, GROUP};
use crate::weights::container::index::Tensor;
use crate::weights::schemes::fp8::checked_scales;
use crate::weights::schemes::fp8_fp4::repack_nvfp4;
use crate::weights::schemes::scheme::{Chunk, FloatTensor, ModuleRows, Scheme, pad_rows, padded};
use crate::weights::source::Pending;

#[derive(Debug)]
pub struct Nvfp4 {
    /// Each byte has two E2M1 numbers, the first in its low nibble.
    pub codes: Tensor,
    /// These are E4M3 numbers, of the shape `[rows, columns / GROUP]`.
    pub group_scales: Tensor,
    /// This one number scales the whole module.
    pub scale: FloatTensor,
    /// Whether it divides the weights, or multiplies them.
    pub divides: bool,
}

impl Scheme for Nvfp4 {
    fn format(&self) -> Format {
        Format::Nvfp4
    }

    fn tensors(&self) -> Vec<&Tensor> {
        vec![&self.codes, &self.scale.tensor, &self.group_scales]
    }

    fn read<'a>(&'a self, wanted: ModuleRows<'a>) -> Pending<'a, Chunk> {
        Box::pin(async move {
            let columns = wanted.columns;
            let mut codes = padded(wanted.read(&self.codes).await?, Format::Nvfp4, columns).to_vec();
            repack_nvfp4(&mut codes);
            let factor: fn(f32) -> f32 = if self.divides { f32::recip } else { |scale| scale };
            let scale = checked_scales(&self.scale, wanted.checkpoint, factor).await?[0];
            let (groups, padded_groups) = (columns / GROUP, Format::Nvfp4.group_scale_bytes(columns));
            let stored = wanted.read(&self.group_scales).await?;
            let group_scales = pad_rows(&stored, groups as usize, padded_groups as usize);
            Ok(Chunk { codes: Box::new(codes), group_scales, row_scales: vec![scale; wanted.count()] })
        })
    }
}
