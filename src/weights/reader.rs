//! Reads a matrix in pieces, in the format that it has on the GPU.

use std::ops::Range;

use super::checkpoint::Checkpoint;
use super::float::Float;
use super::index::Tensor;
use super::manifest::MatrixSpec;
use super::quantiser::Quantiser;
use super::source::Bytes;
use super::stored::{FloatTensor, PackedTensors, Stored, StoredMatrix, StoredWeights, require_finite};
use crate::error::Result;
use crate::kernels::{Format, PackedRows};

/// A piece of this many weights takes at most 32 MiB, and still gives every core rows to quantise.
const WEIGHTS_PER_PIECE: u32 = if cfg!(test) { 1 << 10 } else { 8 << 20 };

/// Consecutive rows. Where they are stored as the GPU wants them, the codes are not copied.
pub struct Piece {
    codes: Bytes,
    group_scales: Vec<u8>,
    row_scales: Vec<f32>,
}

impl Piece {
    pub fn packed(&self) -> PackedRows<'_> {
        let (group_scales, row_scales) = (self.group_scales.clone(), self.row_scales.clone());
        PackedRows { codes: self.codes[..].into(), group_scales, row_scales }
    }

    /// Codes, group scales and row scales.
    pub fn planes(&self) -> [&[u8]; 3] {
        [&self.codes, &self.group_scales, bytemuck::cast_slice(&self.row_scales)]
    }

    fn unscaled(codes: Bytes) -> Self {
        Self { codes, group_scales: Vec::new(), row_scales: Vec::new() }
    }
}

pub struct MatrixReader<'a> {
    checkpoint: &'a Checkpoint,
    spec: &'a MatrixSpec,
    stored: &'a StoredMatrix,
    format: Format,
    quantiser: Option<Quantiser>,
}

impl<'a> MatrixReader<'a> {
    /// For the matrix number `index` of a manifest, which `spec` describes.
    pub async fn new(
        checkpoint: &'a Checkpoint,
        stored: &'a Stored,
        index: usize,
        spec: &'a MatrixSpec,
        format: Format,
    ) -> Result<Self> {
        let gain = match spec.input_gain {
            Some(id) if format == Format::Q4 => Some(stored.vectors[id.0].values(checkpoint).await?),
            _ => None,
        };
        let quantiser = format.is_quantised().then(|| Quantiser::new(format, spec.columns, gain.as_deref()));
        Ok(Self { checkpoint, spec, stored: &stored.matrices[index], format, quantiser })
    }

    /// Cuts `0..rows` into pieces that start on an even row, and on a turn of the first part.
    pub fn pieces(&self, rows: u32) -> impl Iterator<Item = Range<u32>> + use<> {
        let step = (WEIGHTS_PER_PIECE / self.spec.columns).max(1).next_multiple_of(2 * self.turns());
        (0..rows).step_by(step as usize).map(move |first| first..rows.min(first.saturating_add(step)))
    }

    /// One of the [`pieces`](Self::pieces) of the whole matrix.
    pub async fn rows(&self, rows: Range<u32>) -> Result<Piece> {
        let (mut pieces, mut first_row, turns) = (Vec::new(), 0, self.turns());
        for (index, part) in self.spec.parts.iter().enumerate() {
            let within = |row: u32| if turns > 1 { row / turns } else { row.saturating_sub(first_row).min(part.rows) };
            let part_rows = within(rows.start)..within(rows.end);
            if !part_rows.is_empty() {
                pieces.push(self.part_rows(index, part_rows).await?);
            }
            first_row += part.rows;
        }
        if pieces.len() == 1 {
            return Ok(pieces.remove(0));
        }
        let runs = self.runs(rows.len());
        let plane = |plane: usize| weave(&pieces.iter().map(|piece| piece.planes()[plane]).collect::<Vec<_>>(), runs);
        Ok(Piece { codes: Box::new(plane(0)), group_scales: plane(1), row_scales: Float::F32.widen(&plane(2)) })
    }

    /// Rows of one part, counted from its own first.
    pub async fn part_rows(&self, part: usize, rows: Range<u32>) -> Result<Piece> {
        match &self.stored.parts[part].weights {
            StoredWeights::Floats(FloatTensor { tensor, float }) => {
                let bytes = self.read(tensor, &rows).await?;
                require_finite(tensor, *float, &bytes)?;
                Ok(self.convert(*float, bytes))
            }
            StoredWeights::Packed(packed) => {
                let PackedTensors { tensors: [codes, group_scales, row_scales], .. } = &**packed;
                let row_scale_bytes = self.read(row_scales, &rows).await?;
                require_finite(row_scales, Float::F32, &row_scale_bytes)?;
                Ok(Piece {
                    codes: self.read(codes, &rows).await?,
                    group_scales: self.read(group_scales, &rows).await?.to_vec(),
                    row_scales: Float::F32.widen(&row_scale_bytes),
                })
            }
        }
    }

    /// `[rows]`, in the order of the matrix's rows.
    pub async fn bias(&self) -> Result<Option<Vec<f32>>> {
        let mut biases = Vec::new();
        for bias in self.stored.parts.iter().filter_map(|part| part.bias.as_ref()) {
            biases.push(bias.values(self.checkpoint).await?);
        }
        Ok(self.spec.bias.then(|| weave(&biases, self.runs(self.spec.rows() as usize))))
    }

    /// How many parts take turns.
    fn turns(&self) -> u32 {
        if self.spec.interleaved { self.spec.parts.len() as u32 } else { 1 }
    }

    /// In how many separate runs each part appears within `rows` rows of the matrix.
    fn runs(&self, rows: usize) -> usize {
        if self.spec.interleaved { rows / self.spec.parts.len() } else { 1 }
    }

    async fn read(&self, tensor: &Tensor, rows: &Range<u32>) -> Result<Bytes> {
        let row_bytes = tensor.byte_count() / tensor.shape[0];
        self.checkpoint.read(tensor, u64::from(rows.start) * row_bytes..u64::from(rows.end) * row_bytes).await
    }

    fn convert(&self, float: Float, bytes: Bytes) -> Piece {
        if let Some(quantiser) = &self.quantiser {
            let PackedRows { codes, group_scales, row_scales } = quantiser.pack(float, &bytes);
            return Piece { codes: Box::new(codes), group_scales, row_scales };
        }
        let bytes: Bytes = match float.format() == self.format {
            true => bytes,
            false => Box::new(bytemuck::pod_collect_to_vec::<f32, u8>(&float.widen(&bytes))),
        };
        let row_bytes = self.spec.columns as usize * self.format.code_bits() as usize / 8;
        let padded_bytes = self.format.code_bytes(self.spec.columns) as usize;
        if row_bytes == padded_bytes {
            return Piece::unscaled(bytes);
        }
        Piece::unscaled(Box::new(pad_rows(&bytes, row_bytes, padded_bytes)))
    }
}

/// Ends each row with zeros.
pub fn pad_rows(rows: &[u8], row_bytes: usize, padded_bytes: usize) -> Vec<u8> {
    let mut padded = vec![0; rows.len() / row_bytes * padded_bytes];
    for (padded, row) in padded.chunks_mut(padded_bytes).zip(rows.chunks(row_bytes)) {
        padded[..row_bytes].copy_from_slice(row);
    }
    padded
}

/// Cuts each strand into `runs` equal runs, and takes one from each strand in turn.
fn weave<T: Copy>(strands: &[impl AsRef<[T]>], runs: usize) -> Vec<T> {
    let mut woven = Vec::with_capacity(strands.iter().map(|strand| strand.as_ref().len()).sum());
    for run in 0..runs {
        for strand in strands.iter().map(AsRef::as_ref) {
            let length = strand.len() / runs;
            woven.extend_from_slice(&strand[run * length..][..length]);
        }
    }
    woven
}
