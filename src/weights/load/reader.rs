//! Reads a matrix in chunks, in the format that it has on the GPU.

use std::ops::Range;

use crate::error::Result;
use crate::kernels::{Format, GROUP, PackedRows};
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::Tensor;
use crate::weights::load::stored::{FloatTensor, PackedTensors, Stored, StoredMatrix, StoredWeights, require_finite};
use crate::weights::schemes::float::Float;
use crate::weights::schemes::fp8_fp4::{repack_nvfp4, widen};
use crate::weights::schemes::quantiser::Quantiser;
use crate::weights::source::Bytes;
use crate::weights::spec::matrix::MatrixSpec;

/// A chunk of this many weights takes at most 8 MiB.
const WEIGHTS_PER_CHUNK: u32 = if cfg!(test) { 1 << 10 } else { 2 << 20 };

/// A run of consecutive rows in their GPU format. Codes that are stored in that format are not copied.
pub struct Chunk {
    codes: Bytes,
    group_scales: Vec<u8>,
    row_scales: Vec<f32>,
}

impl Chunk {
    pub fn packed(&self) -> PackedRows<'_> {
        let (group_scales, row_scales) = (self.group_scales.clone(), self.row_scales.clone());
        PackedRows { codes: self.codes[..].into(), group_scales, row_scales }
    }

    /// Returns the bytes of the codes, of the group scales and of the row scales.
    pub fn planes(&self) -> [&[u8]; 3] {
        [&self.codes, &self.group_scales, bytemuck::cast_slice(&self.row_scales)]
    }

    fn unscaled(codes: Bytes) -> Self {
        Self { codes, group_scales: Vec::new(), row_scales: Vec::new() }
    }

    /// Joins chunks into one by applying [`interleave`] to each of their planes.
    fn interleave(mut chunks: Vec<Self>, runs: usize) -> Self {
        if chunks.len() == 1 {
            return chunks.remove(0);
        }
        let plane =
            |plane: usize| interleave(&chunks.iter().map(|chunk| chunk.planes()[plane]).collect::<Vec<_>>(), runs);
        Self { codes: Box::new(plane(0)), group_scales: plane(1), row_scales: Float::F32.widen(&plane(2)) }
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
    /// Makes a reader of the manifest's matrix number `index`, which `spec` describes.
    pub async fn new(
        checkpoint: &'a Checkpoint,
        stored: &'a Stored,
        index: usize,
        spec: &'a MatrixSpec,
        format: Format,
    ) -> Result<Self> {
        let norm_weight = match spec.input_norm_weight {
            Some(id) if format == Format::Q4 => Some(stored.tensors[id.0].values(checkpoint).await?),
            _ => None,
        };
        let quantiser = matches!(format, Format::Q8 | Format::Q4)
            .then(|| Quantiser::new(format, spec.columns, norm_weight.as_deref()));
        Ok(Self { checkpoint, spec, stored: &stored.matrices[index], format, quantiser })
    }

    /// Cuts `rows` into chunks that start an even number of rows after its first. As far as that allows, chunks end
    /// where experts do, which saves a copy.
    pub fn chunks(&self, rows: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let step = u64::from((WEIGHTS_PER_CHUNK / self.spec.columns).max(1));
        let expert_rows = u64::from(self.spec.rows());
        let chunk = move |start: u64| {
            let length = step.min(expert_rows - start % expert_rows).next_multiple_of(2);
            (start < rows.end).then(|| start..rows.end.min(start + length))
        };
        std::iter::successors(chunk(rows.start), move |last| chunk(last.end))
    }

    /// Reads one of the [`chunks`](Self::chunks) of the whole matrix, whose rows are counted through all experts.
    pub async fn rows(&self, rows: Range<u64>) -> Result<Chunk> {
        let (expert_rows, mut chunks) = (u64::from(self.spec.rows()), Vec::new());
        for expert in rows.start / expert_rows..rows.end.div_ceil(expert_rows) {
            let within = |row: u64| row.saturating_sub(expert * expert_rows).min(expert_rows);
            chunks.push(self.expert_rows(expert as usize, within(rows.start)..within(rows.end)).await?);
        }
        Ok(Chunk::interleave(chunks, 1))
    }

    /// Reads rows of one expert, counted from its own first.
    async fn expert_rows(&self, expert: usize, rows: Range<u64>) -> Result<Chunk> {
        let (parts, mut chunks, mut first_row) = (self.spec.expert_parts(expert), Vec::new(), 0);
        for part in parts {
            let height = part.rows.end - part.rows.start;
            let within = |row: u64| {
                if self.spec.interleaved { row / parts.len() as u64 } else { row.saturating_sub(first_row).min(height) }
            };
            let module_rows = part.rows.start + within(rows.start)..part.rows.start + within(rows.end);
            if !module_rows.is_empty() {
                chunks.push(self.module_rows(part.module, module_rows).await?);
            }
            first_row += height;
        }
        Ok(Chunk::interleave(chunks, self.runs((rows.end - rows.start) as usize)))
    }

    /// Reads rows of one module, counted from its own first.
    pub async fn module_rows(&self, module: usize, rows: Range<u64>) -> Result<Chunk> {
        let all_rows = self.spec.modules[module].rows();
        let read = |tensor| self.read(tensor, all_rows, &rows);
        match &self.stored.modules[module].weights {
            StoredWeights::Floats(FloatTensor { tensor, float }) => Ok(self.convert(*float, read(tensor).await?)),
            StoredWeights::Packed(packed) => {
                let PackedTensors { tensors: [codes, group_scales, row_scales], .. } = &**packed;
                Ok(Chunk {
                    codes: read(codes).await?,
                    group_scales: read(group_scales).await?.to_vec(),
                    row_scales: Float::F32.widen(&read(row_scales).await?),
                })
            }
            StoredWeights::Fp8OrFp4(stored) => {
                let (columns, format) = (self.spec.columns, stored.format);
                let mut chunk = Chunk::unscaled(self.padded(read(&stored.codes).await?, format));
                let scales = stored.scales(self.checkpoint).await?;
                (chunk.group_scales, chunk.row_scales) = match stored.block {
                    Some(block) => block.expand(&scales, &self.spec.modules[module], columns, rows.clone()),
                    None => (Vec::new(), vec![scales[0]; (rows.end - rows.start) as usize]),
                };
                if let Some(group_scales) = &stored.group_scales {
                    let (groups, padded) = ((columns / GROUP) as usize, format.group_scale_bytes(columns) as usize);
                    chunk.group_scales = pad_rows(&read(group_scales).await?, groups, padded);
                    let mut codes = chunk.codes.to_vec();
                    repack_nvfp4(&mut codes);
                    chunk.codes = Box::new(codes);
                }
                if format == self.format {
                    return Ok(chunk);
                }
                let weights = widen(format, columns, &chunk.packed());
                Ok(self.convert(Float::F32, Box::new(bytemuck::pod_collect_to_vec::<f32, u8>(&weights))))
            }
        }
    }

    /// Reads the bias, if there is one, in the order of the matrix's rows.
    pub async fn bias(&self) -> Result<Option<Vec<f32>>> {
        let mut biases = Vec::new();
        for part in self.spec.expert_parts(0) {
            let Some(bias) = &self.stored.modules[part.module].bias else { return Ok(None) };
            biases.push(bias.values(self.checkpoint).await?[part.rows.start as usize..part.rows.end as usize].to_vec());
        }
        Ok(Some(interleave(&biases, self.runs(self.spec.rows() as usize))))
    }

    /// Returns in how many separate runs each part appears within `rows` rows of an expert.
    fn runs(&self, rows: usize) -> usize {
        if self.spec.interleaved { rows / self.spec.expert_parts(0).len() } else { 1 }
    }

    /// Reads `rows` of a tensor that has `all_rows`, and refuses NaN and infinity.
    async fn read(&self, tensor: &Tensor, all_rows: u64, rows: &Range<u64>) -> Result<Bytes> {
        let bytes = self.checkpoint.read_rows(tensor, all_rows, rows).await?;
        require_finite(tensor, &bytes)?;
        Ok(bytes)
    }

    /// Turns whole rows of stored floats into the matrix's format.
    pub fn convert(&self, float: Float, mut bytes: Bytes) -> Chunk {
        if let Some(quantiser) = &self.quantiser {
            let PackedRows { codes, group_scales, row_scales } = quantiser.pack(float, &bytes);
            return Chunk { codes: Box::new(codes), group_scales, row_scales };
        }
        if self.format == Format::F32 && float != Float::F32 {
            bytes = Box::new(bytemuck::pod_collect_to_vec::<f32, u8>(&float.widen(&bytes)));
        }
        Chunk::unscaled(self.padded(bytes, self.format))
    }

    fn padded(&self, codes: Bytes, format: Format) -> Bytes {
        let row_bytes = self.spec.columns as usize * format.code_bits() as usize / 8;
        let padded_bytes = format.code_bytes(self.spec.columns) as usize;
        if row_bytes == padded_bytes { codes } else { Box::new(pad_rows(&codes, row_bytes, padded_bytes)) }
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

/// Cuts each part into `runs` equal runs, and takes one from each part in turn.
fn interleave<T: Copy>(parts: &[impl AsRef<[T]>], runs: usize) -> Vec<T> {
    let mut interleaved = Vec::with_capacity(parts.iter().map(|part| part.as_ref().len()).sum());
    for run in 0..runs {
        for part in parts.iter().map(AsRef::as_ref) {
            let length = part.len() / runs;
            interleaved.extend_from_slice(&part[run * length..][..length]);
        }
    }
    interleaved
}
