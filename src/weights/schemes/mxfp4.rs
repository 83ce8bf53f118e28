//! Modules in MXFP4, as transformers, compressed-tensors and MLX store them.

use crate::kernels::{Format, Grouped};
use crate::weights::container::index::Tensor;
use crate::weights::schemes::bit_fields::unpack_fields;
use crate::weights::schemes::fp8_fp4::e8m0;
use crate::weights::schemes::grouped::{self, Row};
use crate::weights::schemes::scheme::{Chunk, ModuleRows, Scheme, not_finite};
use crate::weights::source::Pending;

/// Rows are whole groups of 32 weights.
#[derive(Debug)]
pub struct Mxfp4 {
    /// Each byte has two E2M1 numbers, the first in its low nibble.
    pub codes: Tensor,
    /// Each group has an E8M0 number.
    pub scales: Tensor,
}

impl Scheme for Mxfp4 {
    fn format(&self) -> Format {
        Format::Grouped(Grouped::MXFP4)
    }

    fn tensors(&self) -> Vec<&Tensor> {
        vec![&self.codes, &self.scales]
    }

    fn read<'a>(&'a self, wanted: ModuleRows<'a>) -> Pending<'a, Chunk> {
        Box::pin(async move {
            let (codes, scales) = (wanted.read(&self.codes).await?, wanted.read(&self.scales).await?);
            let fill = |number: usize, row: &mut Row| {
                let (code_bytes, groups) = (row.codes.len() / 2, row.scales.len());
                unpack_fields(&codes[number * code_bytes..], 4, &mut row.codes);
                // The codes count twice their values.
                row.scales
                    .iter_mut()
                    .zip(&scales[number * groups..])
                    .for_each(|(scale, byte)| *scale = e8m0(*byte) / 2.0);
            };
            let packed = grouped::pack(Grouped::MXFP4, wanted.columns, wanted.count(), fill);
            packed.map(Chunk::from).ok_or_else(|| not_finite(&self.scales))
        })
    }
}
