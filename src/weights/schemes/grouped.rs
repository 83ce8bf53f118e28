//! Packs plain codes and scales into a [`Grouped`] format, and takes them out again.

use std::array;

use half::f16;

use crate::kernels::{BLOCK, Codes, Format, Grouped, IQ3_GRID, Offsets, PackedRows, SUPER_BLOCK, Scales};

const EACH_BYTE: u32 = 0x0101_0101;
/// A row's scale brings its largest possible weight between this and twice this, which is the decoder's `MAX_WEIGHT`.
const LEAST_PEAK: f32 = 128.0;

/// The codes of 32 weights, four in each word.
type Block = [u32; 8];

/// One padded row, with each of its numbers on its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Each weight's unsigned integer, or its index into a table. In [`Codes::Grid`], the code of an odd value `v` is
    /// `|v| / 2`, plus 8 if `v` is negative.
    pub codes: Vec<u8>,
    /// Each group's scale. It must be a number that the format's [`Scales`] can hold, times any power of two that is the
    /// same for the whole row; with [`Scales::Bytes`], it is the byte.
    pub scales: Vec<f32>,
    /// Each group's minimum or zero point, likewise. They are ignored if the format has neither.
    pub offsets: Vec<f32>,
    /// With [`Scales::Bytes`], the factors of the scales and of the minimums in each super-block.
    pub super_scales: Vec<[f32; 2]>,
}

impl Row {
    pub fn zeros(format: Grouped, columns: u32) -> Self {
        let groups = format.groups(columns) as usize;
        let super_blocks = if format.scales == Scales::Bytes { columns.div_ceil(SUPER_BLOCK) } else { 0 };
        Self {
            codes: vec![0; columns.next_multiple_of(BLOCK) as usize],
            scales: vec![0.0; groups],
            offsets: vec![0.0; groups],
            super_scales: vec![[0.0; 2]; super_blocks as usize],
        }
    }

    /// Returns the weights that the row stands for, with its padding.
    pub fn weights(&self, format: Grouped) -> impl Iterator<Item = f32> {
        self.codes.chunks(format.group as usize).enumerate().flat_map(move |(group, codes)| {
            let [scale, offset] = self.scale_and_offset(format, group);
            codes.iter().map(move |&code| match (format.codes, format.codes.table(), format.offsets) {
                (_, Some(table), _) => scale * f32::from(table[usize::from(code)]),
                (Codes::Grid, ..) => scale * f32::from(2 * (code & 7) + 1) * if code < 8 { 1.0 } else { -1.0 },
                (_, _, Offsets::None) => scale * (f32::from(code) - format.codes.largest()),
                (_, _, Offsets::Minimum) => scale * f32::from(code) + offset,
                (_, _, Offsets::ZeroPoint) => scale * (f32::from(code) - offset),
            })
        })
    }

    /// Returns a group's scale and its minimum or zero point, with their super scales.
    fn scale_and_offset(&self, format: Grouped, group: usize) -> [f32; 2] {
        let super_block = group * format.group as usize / SUPER_BLOCK as usize;
        let factors = self.super_scales.get(super_block).unwrap_or(&[1.0; 2]);
        [self.scales[group] * factors[0], self.offsets[group] * factors[1]]
    }

    /// Returns the row's scale, unless a weight could be NaN or infinite. Dividing by a power of two rounds nothing.
    fn row_scale(&self, format: Grouped) -> Option<f32> {
        let largest_code = format.codes.largest();
        let bound = |group| {
            let [scale, offset] = self.scale_and_offset(format, group);
            let middle = match format.offsets {
                Offsets::None => 0.0,
                Offsets::Minimum => scale * largest_code + offset,
                Offsets::ZeroPoint => scale * (largest_code - offset),
            };
            scale.abs() * largest_code + middle.abs()
        };
        let bounds = (0..self.scales.len()).map(bound).chain(self.super_scales.as_flattened().iter().copied());
        // The bits of NaN are the highest of all, whereas `max` would pass over it.
        let peak = f32::from_bits(bounds.fold(0, |peak, bound| peak.max(bound.abs().to_bits())));
        let power = f32::from_bits(peak.to_bits() & f32::INFINITY.to_bits());
        peak.is_finite().then_some((power / LEAST_PEAK).max(f32::MIN_POSITIVE))
    }
}

/// Packs so many `rows`. `fill` gets each one's number, and sets a row that still holds the one before.
///
/// Returns `None` if a weight could be NaN or infinite.
pub fn pack(
    format: Grouped,
    columns: u32,
    rows: usize,
    mut fill: impl FnMut(usize, &mut Row),
) -> Option<PackedRows<'static>> {
    let code_bytes = Format::Grouped(format).code_bytes(columns) as usize;
    let layout = format.scale_row(columns);
    let scale_bytes = 4 * layout.length as usize;
    let (mut codes, mut group_scales) = (vec![0; rows * code_bytes], vec![0; rows * scale_bytes]);
    let (mut row, mut row_scales) = (Row::zeros(format, columns), Vec::with_capacity(rows));
    for (number, (codes, scales)) in codes.chunks_mut(code_bytes).zip(group_scales.chunks_mut(scale_bytes)).enumerate()
    {
        fill(number, &mut row);
        let row_scale = row.row_scale(format)?;
        let (scales, super_scales) = scales.split_at_mut(4 * layout.first_super_scale as usize);
        let (extra, entries) = scales.split_at_mut(4 * layout.first_entry as usize);
        pack_entries(format, &row, row_scale.recip(), entries);
        for (factor, half) in row.super_scales.as_flattened().iter().zip(super_scales.as_chunks_mut().0) {
            *half = f16::from_f32(factor / row_scale).to_le_bytes();
        }
        pack_codes(format.codes, &row.codes, codes, extra, entries);
        row_scales.push(row_scale);
    }
    Some(PackedRows { codes: codes.into(), group_scales, row_scales })
}

/// Writes the entries of a row whose weights are multiplied by `factor`.
fn pack_entries(format: Grouped, row: &Row, factor: f32, entries: &mut [u8]) {
    let encode = |value: f32, bytes: &mut [u8]| match format.scales {
        Scales::F32 => bytes.copy_from_slice(&value.to_le_bytes()),
        Scales::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        Scales::PowerOfTwo => bytes[0] = (value.to_bits() >> 23) as u8,
        Scales::Bytes => bytes[0] = (value as i8).cast_unsigned(),
    };
    let factor = if format.scales == Scales::Bytes { 1.0 } else { factor };
    let values = row.scales.iter().zip(&row.offsets);
    for ((scale, offset), entry) in values.zip(entries.chunks_exact_mut(format.entry_bytes() as usize)) {
        let (first, second) = entry.split_at_mut(format.scales.bytes() as usize);
        encode(scale * factor, first);
        match format.offsets {
            Offsets::None => {}
            Offsets::Minimum => encode(offset * factor, second),
            Offsets::ZeroPoint => encode(*offset, second),
        }
    }
}

fn pack_codes(kind: Codes, plain: &[u8], codes: &mut [u8], extra: &mut [u8], entries: &mut [u8]) {
    let (codes, extra) = (codes.as_chunks_mut().0, extra.as_chunks_mut().0);
    match kind {
        Codes::Integer(2) => pack_integers::<2, 0>(plain, codes, extra),
        Codes::Integer(3) => pack_integers::<2, 1>(plain, codes, extra),
        Codes::Integer(4) => pack_integers::<4, 0>(plain, codes, extra),
        Codes::Integer(5) => pack_integers::<4, 1>(plain, codes, extra),
        Codes::Integer(6) => pack_integers::<4, 2>(plain, codes, extra),
        Codes::Integer(8) => pack_integers::<8, 0>(plain, codes, extra),
        Codes::Integer(bits) => unreachable!("no format has codes of {bits} bits"),
        Codes::Nonlinear | Codes::E2m1 => {
            for (block, codes) in blocks(plain).zip(codes.as_chunks_mut::<4>().0) {
                *codes = array::from_fn(|bit| plane::<1>(&block, bit)[0]);
            }
        }
        Codes::Grid => {
            for (number, block) in blocks(plain).enumerate() {
                let indices = block.map(grid_index);
                codes[2 * number..][..2].as_flattened_mut().copy_from_slice(&indices.map(|index| index as u8));
                entries[2 * number + 1] = indices.iter().rev().fold(0, |bits, index| bits << 1 | (index >> 8) as u8);
                extra[number] = plane::<1>(&block, 3)[0];
            }
        }
    }
}

/// Packs integers of `HIGH + LOW` bits. The widths are constants so that the loops unroll.
fn pack_integers<const HIGH: usize, const LOW: usize>(plain: &[u8], codes: &mut [[u8; 4]], extra: &mut [[u8; 4]]) {
    for (number, block) in blocks(plain).enumerate() {
        let signed = block.map(|word| word ^ EACH_BYTE << (HIGH + LOW - 1));
        codes[number * HIGH..][..HIGH].copy_from_slice(&plane::<HIGH>(&signed, LOW));
        if LOW > 0 {
            extra[number * LOW..][..LOW].copy_from_slice(&plane::<LOW>(&signed, 0));
        }
    }
}

fn blocks(codes: &[u8]) -> impl Iterator<Item = Block> {
    let words = |block: &[u8; 32]| array::from_fn(|word| u32::from_le_bytes(block.as_chunks().0[word]));
    codes.as_chunks().0.iter().map(words)
}

/// Returns the bit plane of `WIDTH` bits of each code, from its bit `lowest`.
fn plane<const WIDTH: usize>(block: &Block, lowest: usize) -> [[u8; 4]; WIDTH] {
    let mut words = [0; WIDTH];
    for (index, four) in block.iter().enumerate() {
        words[index * WIDTH / 8] |= (four >> lowest & (EACH_BYTE * ((1 << WIDTH) - 1))) << (index * WIDTH % 8);
    }
    words.map(u32::to_le_bytes)
}

/// Returns the index of the grid's point that has the magnitudes of four codes.
fn grid_index(four: u32) -> u16 {
    const fn digits(four: u32) -> usize {
        (four & 7 | four >> 5 & 0o70 | four >> 10 & 0o700 | four >> 15 & 0o7000) as usize
    }
    static INDICES: [u16; 1 << 12] = {
        let (mut indices, mut index) = ([0; 1 << 12], 0);
        while index < IQ3_GRID.len() {
            indices[digits(IQ3_GRID[index] >> 1)] = index as u16;
            index += 1;
        }
        indices
    };
    INDICES[digits(four)]
}

/// Returns the codes of the grid's point `index`. Bit `j` of `signs` says that value `j` is negative.
pub fn grid_codes(index: usize, signs: u8) -> [u8; 4] {
    let magnitudes = IQ3_GRID[index].to_le_bytes();
    array::from_fn(|at| (magnitudes[at] / 2) | (signs >> at & 1) << 3)
}

/// Decodes packed rows to `[rows, columns]` in f32.
pub fn widen(format: Grouped, columns: u32, packed: &PackedRows) -> Vec<f32> {
    let code_rows = packed.codes.chunks(Format::Grouped(format).code_bytes(columns) as usize);
    let scale_rows = packed.group_scales.chunks(Format::Grouped(format).group_scale_bytes(columns) as usize);
    let mut weights = Vec::with_capacity(packed.row_scales.len() * columns as usize);
    for ((codes, scales), row_scale) in code_rows.zip(scale_rows).zip(&packed.row_scales) {
        let row = unpack(format, columns, codes, scales);
        weights.extend(row.weights(format).take(columns as usize).map(|weight| weight * row_scale));
    }
    weights
}

/// Reads one row a weight at a time, as the format's description has it.
fn unpack(format: Grouped, columns: u32, codes: &[u8], scales: &[u8]) -> Row {
    let (mut row, layout) = (Row::zeros(format, columns), format.scale_row(columns));
    let entry = |group: usize| &scales[4 * layout.first_entry as usize + group * format.entry_bytes() as usize..];
    let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
    let decode = |bytes: &[u8]| match format.scales {
        Scales::F32 => f32::from_le_bytes(bytes.as_chunks().0[0]),
        Scales::F16 => half(bytes),
        Scales::PowerOfTwo => f32::from_bits(u32::from(bytes[0]) << 23),
        Scales::Bytes => bytes[0].cast_signed().into(),
    };
    for (group, (scale, offset)) in row.scales.iter_mut().zip(&mut row.offsets).enumerate() {
        *scale = decode(entry(group));
        if format.offsets != Offsets::None {
            *offset = decode(&entry(group)[format.scales.bytes() as usize..]);
        }
    }
    let halves = scales[4 * layout.first_super_scale as usize..].chunks(2).map(half);
    row.super_scales.as_flattened_mut().iter_mut().zip(halves).for_each(|(factor, stored)| *factor = stored);

    let [high, low] = format.codes.split_bits().map(|bits| bits as usize);
    for (column, code) in row.codes.iter_mut().enumerate() {
        let (block, four, byte) = (column / 32, column % 32 / 4, column % 4);
        let field = |plane: &[u8], width: usize| {
            plane[four * width / 8 * 4 + byte] >> (four * width % 8) & ((1u32 << width) - 1) as u8
        };
        let codes = &codes[4 * block * high..];
        let extra = if low == 0 { 0 } else { field(&scales[4 * block * low..], low) };
        *code = match format.codes {
            Codes::Integer(bits) => (field(codes, high) << low | extra) ^ 1 << (bits - 1),
            Codes::Nonlinear | Codes::E2m1 => (0..4).map(|bit| field(&codes[4 * bit..], 1) << bit).sum(),
            Codes::Grid => {
                let index = usize::from(codes[four]) | usize::from(entry(block)[1] >> four & 1) << 8;
                grid_codes(index, extra << byte)[byte]
            }
        };
    }
    row
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::weights::testing::{grouped_formats, random_grouped_row, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn packing_changes_no_weight_of_any_size(
            format in prop::sample::select(grouped_formats()), seed: u64, columns in 1..600u32, exponent in -60..60,
        ) {
            let rows = [0, 1, 2].map(|row| random_grouped_row(format, columns, seed ^ row, 2f32.powi(exponent)));
            let packed = pack(format, columns, rows.len(), |number, row| row.clone_from(&rows[number])).unwrap();
            let expected = rows.iter().flat_map(|row| row.weights(format).take(columns as usize));
            let restored = widen(format, columns, &packed);
            prop_assert_eq!(&restored, &expected.collect::<Vec<_>>());
            for (row, row_scale) in restored.chunks(columns as usize).zip(packed.row_scales) {
                prop_assert!(row.iter().all(|weight| (weight / row_scale).abs() <= 2.0 * LEAST_PEAK));
            }
        }
    }

    #[test]
    fn bytes_are_laid_out_as_the_format_says() {
        let packed = pack(Grouped::Q6_K, 32, 1, |_, row| {
            row.codes.fill(32);
            (row.codes[1], row.codes[4], row.codes[31]) = (32 + 0b1_01, 32 - 1, 0b10);
            (row.scales, row.super_scales) = (vec![4.0, -1.0], vec![[0.5, 0.0]]);
        });
        let packed = packed.unwrap();
        assert_eq!(packed.codes[..], [0xf0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80]);
        assert_eq!(packed.group_scales, [0x0c, 1, 0, 0, 0, 0, 0, 0x80, 4, 0xff, 0, 0, 0, 0x3c, 0, 0]);
        assert_eq!(packed.row_scales, [0.5]);
    }

    #[test]
    fn a_row_of_zeros_packs_and_one_that_is_not_finite_does_not() {
        for format in grouped_formats() {
            let zeros = pack(format, 40, 1, |_, _| ()).unwrap();
            assert_eq!(widen(format, 40, &zeros), [0.0; 40], "{format:?}");
            for scale in [f32::NAN, f32::NEG_INFINITY, f32::MAX] {
                let damage = |_, row: &mut Row| {
                    row.scales[0] = scale;
                    row.super_scales.fill([1.0; 2]);
                };
                assert_eq!(pack(format, 40, 1, damage), None, "{format:?}");
            }
        }
    }
}
