//! Modules of integer codes in groups, as AWQ, GPTQ, MLX and compressed-tensors store them.

use std::ops::Range;

use crate::error::Result;
use crate::kernels::{BLOCK, Codes, Format, GROUP, Grouped, Offsets, Scales};
use crate::weights::container::index::Tensor;
use crate::weights::schemes::bit_fields::{transposed_words, unpack_fields};
use crate::weights::schemes::column_groups::ColumnGroups;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::grouped::{self, Row};
use crate::weights::schemes::scheme::{Chunk, FloatTensor, ModuleRows, Scheme, not_finite, refuse};
use crate::weights::source::{Bytes, Pending};

/// In a word of AWQ, the nibble at which each of eight neighbouring rows lies.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// The width of the codes, and the number of them that share a scale.
#[derive(Clone, Copy, Debug)]
pub struct Grouping {
    pub bits: u32,
    /// This is `None` if a whole row is one group.
    pub size: Option<u32>,
}

impl Grouping {
    pub const BITS: [u32; 6] = [2, 3, 4, 5, 6, 8];

    /// Whether the GPU has a format with groups of so many weights.
    pub fn allows_size(size: u32) -> bool {
        size == GROUP || (size > 0 && size.is_multiple_of(BLOCK))
    }

    /// Returns the weights of a group, in rows of so many `columns`.
    pub fn size_in(self, columns: u32) -> u32 {
        self.size.filter(|size| *size < columns).unwrap_or(columns.next_multiple_of(BLOCK))
    }

    pub fn groups(self, columns: u32) -> u64 {
        columns.div_ceil(self.size_in(columns)).into()
    }

    /// Returns the 32-bit words that hold so many codes.
    pub fn words(self, codes: impl Into<u64>) -> u64 {
        (codes.into() * u64::from(self.bits)).div_ceil(32)
    }

    /// Returns the GPU's format for scales of the type `float`. A row's scale makes up for the range that bf16 has and
    /// f16 lacks.
    pub fn format(self, columns: u32, float: Float, offsets: Offsets) -> Grouped {
        let scales = if float.bytes() == 2 { Scales::F16 } else { Scales::F32 };
        Grouped { codes: Codes::Integer(self.bits), scales, group: self.size_in(columns), offsets }
    }
}

/// How the codes lie in their tensor. Packed codes are unsigned, and the first is in a word's lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// `[rows, words]`
    Words,
    /// `[rows, columns]` in I8.
    SignedBytes,
    /// `[words, rows]`, with scales of the shape `[groups, rows]`.
    Gptq,
    /// `[columns, rows / 8]`, in the order of [`AWQ_NIBBLES`], with scales of the shape `[groups, rows]`.
    Awq,
}

/// What gives each group its offset.
#[derive(Debug)]
pub enum Zeros {
    /// The middle code stands for zero.
    Symmetric,
    /// These floats have the shape of the scales, and are added to the weights.
    Minimums(FloatTensor),
    /// These I8 zero points have the shape of the scales, and count from the middle code.
    Signed(Tensor),
    /// These zero points are `[words, groups]`: each group's are packed along the rows.
    PackedDown(Tensor),
    /// These zero points are `[groups, words]`, packed along the rows as the codes' [`Packing`] orders those.
    PackedAcross(Tensor),
    /// These are packed likewise, but each is one less than its value, as in GPTQ's first format.
    PackedLessOne(Tensor),
}

#[derive(Debug)]
pub struct Integers {
    pub grouping: Grouping,
    pub columns: u32,
    pub codes: Tensor,
    pub packing: Packing,
    /// This is `[rows, groups]`, its transpose if the packing says so, or one scale for the whole module.
    pub scales: FloatTensor,
    pub zeros: Zeros,
    pub column_groups: Option<ColumnGroups>,
    /// A bias that the model does not have, and which must therefore be zero.
    pub spare_bias: Option<FloatTensor>,
}

impl Scheme for Integers {
    fn format(&self) -> Format {
        Format::Grouped(self.grouped())
    }

    fn tensors(&self) -> Vec<&Tensor> {
        let zeros = match &self.zeros {
            Zeros::Symmetric => None,
            Zeros::Minimums(floats) => Some(&floats.tensor),
            Zeros::Signed(it) | Zeros::PackedDown(it) | Zeros::PackedAcross(it) | Zeros::PackedLessOne(it) => Some(it),
        };
        let others = [self.column_groups.as_ref().map(|it| &it.tensor), self.spare_bias.as_ref().map(|it| &it.tensor)];
        [&self.codes, &self.scales.tensor].into_iter().chain(zeros).chain(others.into_iter().flatten()).collect()
    }

    fn activation_order(&self) -> Option<&ColumnGroups> {
        self.column_groups.as_ref().filter(|groups| groups.has_activation_order)
    }

    fn read<'a>(&'a self, wanted: ModuleRows<'a>) -> Pending<'a, Chunk> {
        Box::pin(async move {
            if let Some(bias) = &self.spare_bias
                && bias.float.widen(&wanted.read(&bias.tensor).await?).iter().any(|value| *value != 0.0)
            {
                return Err(refuse(&bias.tensor.name, "is not zero, but config.json implies no such bias".into()));
            }
            let order = match &self.column_groups {
                Some(groups) => Some(groups.order(wanted.checkpoint).await?).filter(|_| groups.has_activation_order),
                None => None,
            };
            let (stream, bits) = self.code_rows(&wanted).await?;
            let (scales, offsets) = (self.group_floats(&self.scales, &wanted).await?, self.offsets(&wanted).await?);
            let (row_bytes, groups) = (stream.len() / wanted.count(), self.groups());
            let mut unsorted = Vec::new();
            let fill = |number: usize, row: &mut Row| {
                let codes = &mut row.codes[..self.columns as usize];
                unpack_fields(&stream[number * row_bytes..][..row_bytes], bits, codes);
                if let Some(order) = &order {
                    codes.clone_into(&mut unsorted);
                    codes.iter_mut().zip(order).for_each(|(code, column)| *code = unsorted[*column as usize]);
                }
                row.scales[..groups].copy_from_slice(&scales[number * groups..][..groups]);
                row.offsets[..groups].copy_from_slice(&offsets[number * groups..][..groups]);
            };
            let packed = grouped::pack(self.grouped(), self.columns, wanted.count(), fill);
            packed.map(Chunk::from).ok_or_else(|| not_finite(&self.scales.tensor))
        })
    }
}

impl Integers {
    fn grouped(&self) -> Grouped {
        let (float, offsets) = match &self.zeros {
            Zeros::Symmetric => (self.scales.float, Offsets::None),
            Zeros::Minimums(minimums) if minimums.float.bytes() > 2 => (minimums.float, Offsets::Minimum),
            Zeros::Minimums(_) => (self.scales.float, Offsets::Minimum),
            _ => (self.scales.float, Offsets::ZeroPoint),
        };
        self.grouping.format(self.columns, float, offsets)
    }

    fn groups(&self) -> usize {
        self.grouping.groups(self.columns) as usize
    }

    /// Returns the unsigned codes as a stream of fields for each row, and the width of those fields.
    async fn code_rows(&self, wanted: &ModuleRows<'_>) -> Result<(Bytes, u32)> {
        let (rows, lines) = (row_range(wanted), self.codes.shape[0] as usize);
        let (stream, bits): (Vec<u8>, _) = match self.packing {
            Packing::Words => return Ok((wanted.read(&self.codes).await?, self.grouping.bits)),
            Packing::SignedBytes => (wanted.read(&self.codes).await?.iter().map(|code| code ^ 0x80).collect(), 8),
            Packing::Gptq => (transposed_words(&wanted.whole(&self.codes).await?, lines, rows), self.grouping.bits),
            Packing::Awq => {
                let first = rows.start / 8;
                let words = transposed_words(&wanted.whole(&self.codes).await?, lines, first..rows.end.div_ceil(8));
                let mut codes = Vec::with_capacity(rows.len() * lines);
                for row in rows {
                    let (own, shift) = (&words.as_chunks().0[(row / 8 - first) * lines..], 4 * AWQ_NIBBLES[row % 8]);
                    codes.extend(own[..lines].iter().map(|word| (u32::from_le_bytes(*word) >> shift & 15) as u8));
                }
                (codes, 8)
            }
        };
        Ok((Box::new(stream), bits))
    }

    /// Returns `[wanted rows, groups]` values of a tensor that has the shape of the scales. `decode` widens its bytes.
    async fn group_values(
        &self,
        tensor: &Tensor,
        wanted: &ModuleRows<'_>,
        decode: impl Fn(&[u8]) -> Vec<f32>,
    ) -> Result<Vec<f32>> {
        if tensor.shape.len() < 2 {
            return Ok(decode(&wanted.whole(tensor).await?).repeat(wanted.count()));
        }
        if matches!(self.packing, Packing::Words | Packing::SignedBytes) {
            return Ok(decode(&wanted.read(tensor).await?));
        }
        let (bytes, rows) = (wanted.whole(tensor).await?, row_range(wanted));
        let size = bytes.len() / self.groups() / wanted.module.rows() as usize;
        let lines = bytes.chunks(bytes.len() / self.groups());
        Ok(by_row(&lines.map(|line| decode(&line[rows.start * size..rows.end * size])).collect::<Vec<_>>()))
    }

    async fn group_floats(&self, floats: &FloatTensor, wanted: &ModuleRows<'_>) -> Result<Vec<f32>> {
        self.group_values(&floats.tensor, wanted, |bytes| floats.float.widen(bytes)).await
    }

    /// Returns the minimums or the zero points, `[wanted rows, groups]`.
    async fn offsets(&self, wanted: &ModuleRows<'_>) -> Result<Vec<f32>> {
        let (bits, groups) = (self.grouping.bits, self.groups());
        let mut lines = match &self.zeros {
            Zeros::Symmetric => return Ok(vec![0.0; wanted.count() * groups]),
            Zeros::Minimums(floats) => return self.group_floats(floats, wanted).await,
            Zeros::Signed(tensor) => {
                let unsigned = |byte: &u8| f32::from(byte.cast_signed()) + (1 << (bits - 1)) as f32;
                return self.group_values(tensor, wanted, |bytes| bytes.iter().map(unsigned).collect()).await;
            }
            Zeros::PackedDown(it) => transposed_words(&wanted.whole(it).await?, it.shape[0] as usize, 0..groups),
            Zeros::PackedAcross(it) | Zeros::PackedLessOne(it) => wanted.whole(it).await?.to_vec(),
        };
        let (line_bytes, rows) = (lines.len() / groups, row_range(wanted));
        // Every 32 rows start at a word.
        let (first, mut fields) = (rows.start / 32 * 32, vec![0; rows.end.next_multiple_of(8) - rows.start / 32 * 32]);
        let place = |row: usize| if self.packing == Packing::Awq { row / 8 * 8 + AWQ_NIBBLES[row % 8] } else { row };
        let of_group = |line: &mut [u8]| {
            let stream = &mut line[first * bits as usize / 8..];
            let length = (fields.len() * bits as usize / 8).next_multiple_of(4).min(stream.len());
            let added =
                if let Zeros::PackedLessOne(_) = self.zeros { add_ones(&mut stream[..length], bits) } else { 0 };
            let count = fields.len().min(stream.len() * 8 / bits as usize);
            unpack_fields(stream, bits, &mut fields[..count]);
            rows.clone().map(|row| f32::from((fields[place(row) - first] + added) & u8::MAX >> (8 - bits))).collect()
        };
        Ok(by_row(&lines.chunks_mut(line_bytes).map(of_group).collect::<Vec<_>>()))
    }
}

/// Adds one to each field, and returns what is still to be added. GPTQModel subtracts from whole words, so a zero point
/// of 0 has borrowed from its neighbour, and the carry gives that back. Fields of 3 bits cross words, and are left.
fn add_ones(words: &mut [u8], bits: u32) -> u8 {
    if bits == 3 {
        return 1;
    }
    let ones = u32::MAX / ((1 << bits) - 1);
    words
        .as_chunks_mut()
        .0
        .iter_mut()
        .for_each(|word| *word = u32::from_le_bytes(*word).wrapping_add(ones).to_le_bytes());
    0
}

fn row_range(wanted: &ModuleRows) -> Range<usize> {
    wanted.rows.start as usize..wanted.rows.end as usize
}

/// Turns `[groups, rows]` into `[rows, groups]`.
fn by_row(groups: &[Vec<f32>]) -> Vec<f32> {
    (0..groups[0].len()).flat_map(|row| groups.iter().map(move |group| group[row])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zero_point_of_zero_gives_back_what_it_borrowed() {
        let zeros: u32 = 0x0f80_3007;
        let mut stored = zeros.wrapping_sub(0x1111_1111).to_le_bytes();
        assert_eq!(add_ones(&mut stored, 4), 0);
        assert_eq!(stored, zeros.to_le_bytes());
    }
}
