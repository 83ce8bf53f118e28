//! ggml's block types, in which GGUF files hold their matrices. Each has a grouped format with the same codes and scales.

use half::f16;

use crate::kernels::{Format, Grouped, PackedRows};
use crate::weights::container::index::Tensor;
use crate::weights::container::tensor_type::BlockType;
use crate::weights::schemes::fp8_fp4::e8m0;
use crate::weights::schemes::grouped::{self, Row, grid_codes};
use crate::weights::schemes::scheme::{Chunk, ModuleRows, Scheme, not_finite};
use crate::weights::source::Pending;

/// A module in one tensor of blocks.
#[derive(Debug)]
pub struct Blocks {
    pub tensor: Tensor,
    pub block: BlockType,
}

impl Scheme for Blocks {
    fn format(&self) -> Format {
        Format::Grouped(format_of(self.block))
    }

    fn tensors(&self) -> Vec<&Tensor> {
        vec![&self.tensor]
    }

    fn read<'a>(&'a self, wanted: ModuleRows<'a>) -> Pending<'a, Chunk> {
        Box::pin(async move {
            let packed = repack(self.block, wanted.columns, &wanted.read(&self.tensor).await?);
            packed.map(Chunk::from).ok_or_else(|| not_finite(&self.tensor))
        })
    }
}

/// Returns the format that holds a block type's weights on the GPU.
pub fn format_of(block: BlockType) -> Grouped {
    match block {
        BlockType::Q4_0 => Grouped::Q4_0,
        BlockType::Q5_0 => Grouped::Q5_0,
        BlockType::Q5_1 => Grouped::Q5_1,
        BlockType::Q8_0 => Grouped::Q8_0,
        BlockType::Q3K => Grouped::Q3_K,
        BlockType::Q4K => Grouped::Q4_K,
        BlockType::Q5K => Grouped::Q5_K,
        BlockType::Q6K => Grouped::Q6_K,
        BlockType::Iq4Nl => Grouped::IQ4_NL,
        BlockType::Iq3S => Grouped::IQ3_S,
        BlockType::Iq4Xs => Grouped::IQ4_XS,
        BlockType::Mxfp4 => Grouped::MXFP4,
    }
}

/// Packs whole rows of blocks for the GPU. Returns `None` if a weight could be NaN or infinite.
fn repack(block: BlockType, columns: u32, bytes: &[u8]) -> Option<PackedRows<'static>> {
    let row_bytes = columns as usize / block.values() * block.bytes();
    let fill = |number: usize, row: &mut Row| unpack_row(block, &bytes[number * row_bytes..][..row_bytes], row);
    grouped::pack(format_of(block), columns, bytes.len() / row_bytes, fill)
}

/// Returns the values of whole blocks.
pub fn dequantise(block: BlockType, bytes: &[u8]) -> Vec<f32> {
    let format = format_of(block);
    let (mut row, mut values) = (Row::zeros(format, block.values() as u32), Vec::new());
    for bytes in bytes.chunks_exact(block.bytes()) {
        unpack_row(block, bytes, &mut row);
        values.extend(row.weights(format));
    }
    values
}

fn unpack_row(block: BlockType, bytes: &[u8], row: &mut Row) {
    let groups = block.values() / format_of(block).group as usize;
    for (number, bytes) in bytes.chunks_exact(block.bytes()).enumerate() {
        let codes = &mut row.codes[number * block.values()..][..block.values()];
        let scales = &mut row.scales[number * groups..][..groups];
        let minimums = &mut row.offsets[number * groups..][..groups];
        match block {
            BlockType::Q4_0 | BlockType::Iq4Nl => {
                scales[0] = half(bytes);
                set_nibbles(codes, &bytes[2..], 16);
            }
            BlockType::Q5_0 => {
                scales[0] = half(bytes);
                five_bit_codes(codes, &bytes[2..]);
            }
            BlockType::Q5_1 => {
                (scales[0], minimums[0]) = (half(bytes), half(&bytes[2..]));
                five_bit_codes(codes, &bytes[4..]);
            }
            BlockType::Q8_0 => {
                scales[0] = half(bytes);
                codes.iter_mut().zip(&bytes[2..]).for_each(|(code, signed)| *code = signed ^ 0x80);
            }
            BlockType::Mxfp4 => {
                // The codes count twice their values.
                scales[0] = e8m0(bytes[0]) / 2.0;
                set_nibbles(codes, &bytes[1..], 16);
            }
            BlockType::Q3K => row.super_scales[number] = q3_k(bytes, codes, scales),
            BlockType::Q4K | BlockType::Q5K => row.super_scales[number] = q4_or_q5_k(bytes, codes, scales, minimums),
            BlockType::Q6K => row.super_scales[number] = q6_k(bytes, codes, scales),
            BlockType::Iq3S => row.super_scales[number] = iq3_s(bytes, codes, scales),
            BlockType::Iq4Xs => row.super_scales[number] = iq4_xs(bytes, codes, scales),
        }
    }
}

/// Reads the f16 at the start of `bytes`.
fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Adds a field of `width` bits to each code, at its bit `place`. In each `run` of `bytes`, the lowest fields of all
/// bytes belong to the first codes, the next fields to the following codes, and so on.
#[inline(always)]
fn add_fields(codes: &mut [u8], place: usize, bytes: &[u8], width: usize, run: usize) {
    let mask = u64::from_le_bytes([(1 << width) - 1; 8]);
    let moved = |bytes: u64, field: usize| (bytes >> (field * width) & mask) << place;
    for (codes, bytes) in codes.chunks_exact_mut(run * 8 / width).zip(bytes.chunks_exact(run)) {
        for (field, codes) in codes.chunks_exact_mut(run).enumerate() {
            // Eight codes at a time are several times as fast, and the compiler does not find that by itself.
            let (eights, others) = codes.as_chunks_mut();
            for (codes, bytes) in eights.iter_mut().zip(bytes.as_chunks().0) {
                *codes = (u64::from_le_bytes(*codes) | moved(u64::from_le_bytes(*bytes), field)).to_le_bytes();
            }
            for (code, byte) in others.iter_mut().zip(bytes.as_chunks::<8>().1) {
                *code |= moved((*byte).into(), field) as u8;
            }
        }
    }
}

#[inline(always)]
fn set_nibbles(codes: &mut [u8], bytes: &[u8], run: usize) {
    codes.fill(0);
    add_fields(codes, 0, bytes, 4, run);
}

/// `bytes` has each code's fifth bit, in order, and then the nibbles.
fn five_bit_codes(codes: &mut [u8], bytes: &[u8]) {
    set_nibbles(codes, &bytes[4..], 16);
    add_fields(codes, 4, &bytes[..4], 1, 1);
}

/// A block has 32 bytes of third bits, 64 of low bits, 12 of 6-bit scales, and the super scale.
fn q3_k(bytes: &[u8], codes: &mut [u8], scales: &mut [f32]) -> [f32; 2] {
    codes.fill(0);
    add_fields(codes, 2, &bytes[..32], 1, 32);
    add_fields(codes, 0, &bytes[32..96], 2, 32);
    let mut biased = [0; 16];
    add_fields(&mut biased, 0, &bytes[96..104], 4, 8);
    add_fields(&mut biased, 4, &bytes[104..108], 2, 4);
    scales.iter_mut().zip(biased).for_each(|(scale, biased)| *scale = f32::from(biased) - 32.0);
    [half(&bytes[108..]), 0.0]
}

/// A block has two super scales, 12 bytes of 6-bit scales and minimums, in Q5_K 32 of fifth bits, and 128 of nibbles.
/// The minimums are subtracted.
fn q4_or_q5_k(bytes: &[u8], codes: &mut [u8], scales: &mut [f32], minimums: &mut [f32]) -> [f32; 2] {
    let (fifth_bits, nibbles) = bytes[16..].split_at(bytes.len() - 16 - 128);
    set_nibbles(codes, nibbles, 32);
    add_fields(codes, 4, fifth_bits, 1, 32);
    // Each of the first four values shares its byte with the two high bits of one of the last four.
    for (values, sixes, shift) in [(scales, &bytes[4..8], 0), (minimums, &bytes[8..12], 4)] {
        for (group, (six, nibbles)) in sixes.iter().zip(&bytes[12..16]).enumerate() {
            values[group] = f32::from(six & 63);
            values[group + 4] = f32::from(six >> 6 << 4 | nibbles >> shift & 15);
        }
    }
    [half(bytes), -half(&bytes[2..])]
}

/// A block has 128 bytes of nibbles, 64 of high bits, 16 signed scales, and the super scale.
fn q6_k(bytes: &[u8], codes: &mut [u8], scales: &mut [f32]) -> [f32; 2] {
    set_nibbles(codes, &bytes[..128], 64);
    add_fields(codes, 4, &bytes[128..192], 2, 32);
    scales.iter_mut().zip(&bytes[192..208]).for_each(|(scale, byte)| *scale = byte.cast_signed().into());
    [half(&bytes[208..]), 0.0]
}

/// A block has the super scale, 64 low bytes of indices into the grid, 8 bytes of their ninth bits, 32 of signs, and 4 of
/// scales, whose nibble `n` stands for `2n + 1`.
fn iq3_s(bytes: &[u8], codes: &mut [u8], scales: &mut [f32]) -> [f32; 2] {
    for (point, four) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        let index = usize::from(bytes[2 + point]) | usize::from(bytes[66 + point / 8] >> (point % 8) & 1) << 8;
        *four = grid_codes(index, bytes[74 + point / 2] >> (point % 2 * 4));
    }
    let mut nibbles = [0; 8];
    add_fields(&mut nibbles, 0, &bytes[106..], 4, 1);
    scales.iter_mut().zip(nibbles).for_each(|(scale, nibble)| *scale = f32::from(2 * nibble + 1));
    [half(bytes), 0.0]
}

/// A block has the super scale, 2 bytes of the scales' high bits, 4 of their nibbles, and 128 of codes.
fn iq4_xs(bytes: &[u8], codes: &mut [u8], scales: &mut [f32]) -> [f32; 2] {
    set_nibbles(codes, &bytes[8..], 16);
    let mut biased = [0; 8];
    add_fields(&mut biased, 4, &bytes[2..4], 2, 1);
    add_fields(&mut biased, 0, &bytes[4..8], 4, 1);
    scales.iter_mut().zip(biased).for_each(|(scale, biased)| *scale = f32::from(biased) - 32.0);
    [half(bytes), 0.0]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use safetensors::SafeTensors;

    use super::*;
    use crate::weights::schemes::float::Float;
    use crate::weights::testing::seeded;

    /// `scripts/fixtures/ggml_blocks.py` made these random blocks, and restored them with the `gguf` package.
    #[test]
    fn every_type_has_the_values_that_ggml_gives_it() {
        let file = std::fs::read("tests/formats/ggml-blocks.safetensors").unwrap();
        let tensors = SafeTensors::deserialize(&file).unwrap();
        for block in BlockType::ALL {
            let [blocks, values] = ["blocks", "values"].map(|it| tensors.tensor(&format!("{}.{it}", block.name())));
            let (blocks, values) = (blocks.unwrap(), values.unwrap());
            let (columns, expected) = (values.shape()[1] as u32, Float::F32.widen(values.data()));
            assert!(dequantise(block, blocks.data()) == expected, "{block:?}");
            let packed = repack(block, columns, blocks.data()).unwrap();
            assert!(grouped::widen(format_of(block), columns, &packed) == expected, "{block:?}, repacked");
        }
    }

    #[test]
    fn every_type_is_about_as_small_on_the_gpu() {
        for block in BlockType::ALL {
            let stored = (2048 / block.values() * block.bytes()) as f64;
            let ratio = Format::Grouped(format_of(block)).row_bytes(2048) as f64 / stored;
            assert!(ratio < 1.06, "{block:?}: {ratio}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        /// Random bytes have scales of wildly different sizes, and the least of a row may be lost beside its largest.
        #[test]
        fn any_bytes_repack_to_their_values_or_are_refused(
            block in prop::sample::select(&BlockType::ALL), bytes in prop::collection::vec(any::<u8>(), 6 * 210),
            blocks in 1..4usize,
        ) {
            let (bytes, columns) = (&bytes[..2 * blocks * block.bytes()], blocks * block.values());
            let values = dequantise(block, bytes);
            let Some(packed) = repack(block, columns as u32, bytes) else {
                prop_assert!(values.iter().any(|value| !(value * 24.0).is_finite()));
                return Ok(());
            };
            let restored = grouped::widen(format_of(block), columns as u32, &packed);
            for (at, (restored, value)) in restored.iter().zip(&values).enumerate() {
                let row_scale = packed.row_scales[at / columns];
                prop_assert!((restored - value).abs() <= row_scale / 2048.0, "{restored} for {value} at {at}");
            }
        }
    }
}
