//! Modules in FP8, with a scale for the whole tensor, for each row, or for each block.

use crate::error::Result;
use crate::kernels::Format;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::Tensor;
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::block_fp8::ScaleBlock;
use crate::weights::schemes::fp8_fp4::{E2M1, LARGEST_E4M3};
use crate::weights::schemes::scheme::{Chunk, FloatTensor, ModuleRows, Scheme, padded, refuse};
use crate::weights::source::Pending;

/// The weights that share one scale.
#[derive(Clone, Copy, Debug)]
pub enum Granularity {
    Tensor,
    Row,
    Block(ScaleBlock),
}

impl Granularity {
    pub fn format(self) -> Format {
        if let Self::Block(block) = self { block.format() } else { Format::Fp8 }
    }
}

#[derive(Debug)]
pub struct Fp8 {
    /// The codes are E4M3 numbers, or their `fnuz` variant.
    pub codes: Tensor,
    pub scales: FloatTensor,
    pub granularity: Granularity,
}

impl Scheme for Fp8 {
    fn format(&self) -> Format {
        self.granularity.format()
    }

    fn tensors(&self) -> Vec<&Tensor> {
        vec![&self.codes, &self.scales.tensor]
    }

    fn read<'a>(&'a self, wanted: ModuleRows<'a>) -> Pending<'a, Chunk> {
        Box::pin(async move {
            let codes = padded(wanted.read(&self.codes).await?, self.format(), wanted.columns);
            let scales = checked_scales(&self.scales, wanted.checkpoint, |scale| scale).await?;
            let (group_scales, mut row_scales) = match self.granularity {
                Granularity::Tensor => (Vec::new(), vec![scales[0]; wanted.count()]),
                Granularity::Row => (Vec::new(), scales[wanted.rows.start as usize..][..wanted.count()].to_vec()),
                Granularity::Block(block) => block.expand(&scales, wanted.module, wanted.columns, wanted.rows),
            };
            // The exponent's bias is one higher in `fnuz`, and the decoder reads E4M3's NaN as the number that it is there.
            if self.codes.dtype == TensorType::E4m3Fnuz {
                row_scales.iter_mut().for_each(|scale| *scale /= 2.0);
            }
            Ok(Chunk { codes, group_scales, row_scales })
        })
    }
}

/// Reads the factors of FP8 or NVFP4 codes, which `factor` makes of the stored values, and refuses those that overflow.
pub async fn checked_scales(stored: &FloatTensor, checkpoint: &Checkpoint, factor: fn(f32) -> f32) -> Result<Vec<f32>> {
    let scales: Vec<f32> = stored.values(checkpoint).await?.into_iter().map(factor).collect();
    if scales.iter().any(|scale| (scale * LARGEST_E4M3 * E2M1[7]).is_infinite()) {
        return Err(refuse(&stored.tensor.name, "has a value that would make weights infinite".into()));
    }
    Ok(scales)
}
