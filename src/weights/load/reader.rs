//! Reads a matrix in chunks, in the format that it has on the GPU.

use std::ops::Range;

use crate::error::Result;
use crate::kernels::{Format, Segment};
use crate::weights::checkpoint::Checkpoint;
use crate::weights::load::activation_order::restore_order;
use crate::weights::load::columns::keep_columns;
use crate::weights::load::stored::{PackedTensors, Stored, StoredMatrix, StoredWeights};
use crate::weights::schemes::float::Float;
use crate::weights::schemes::quant::Quant;
use crate::weights::schemes::quantiser::Quantiser;
use crate::weights::schemes::scheme::{Chunk, FloatTensor, ModuleRows, RecentTensors, padded};
use crate::weights::schemes::{fp8_fp4, grouped};
use crate::weights::source::Bytes;
use crate::weights::spec::matrix::MatrixSpec;
use crate::weights::spec::slice::Slice;

/// A chunk of this many weights takes at most 8 MiB.
const WEIGHTS_PER_CHUNK: u32 = if cfg!(test) { 1 << 10 } else { 2 << 20 };

/// A reader of those modules of a matrix that have one format on the GPU.
pub struct MatrixReader<'a> {
    checkpoint: &'a Checkpoint,
    spec: &'a MatrixSpec,
    /// The matrix whose rows are read, which is `spec` or a shard of it, and its columns in `spec`.
    held: &'a MatrixSpec,
    held_columns: Slice,
    stored: &'a StoredMatrix,
    format: Format,
    quantiser: Option<Quantiser>,
    recent: RecentTensors,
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
            Some(id) if Quant::Q4.saved_formats().contains(&format) => Some(stored.values(checkpoint, id).await?),
            _ => None,
        };
        let quantiser =
            Quantiser::FORMATS.contains(&format).then(|| Quantiser::new(format, spec.columns, norm_weight.as_deref()));
        Ok(Self {
            checkpoint,
            spec,
            held: spec,
            held_columns: Slice::all(spec.columns),
            stored: &stored.matrices[index],
            format,
            quantiser,
            recent: RecentTensors::default(),
        })
    }

    /// Has [`rows`](Self::rows) read a shard of the matrix. Rows are quantised whole, so its weights are those that a
    /// single device would have.
    pub(super) fn of_shard(self, held: &'a MatrixSpec, held_columns: Slice) -> Self {
        Self { held, held_columns, ..self }
    }

    /// Has the errors weighed by the measured `importance` of each column.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn calibrate(&mut self, importance: Vec<f32>) {
        assert_eq!(importance.len(), self.spec.columns as usize, "each column has an importance");
        self.quantiser = Some(Quantiser::calibrated(self.format, importance));
    }

    /// Cuts `rows` into chunks that start an even number of rows after its first. As far as that allows, chunks end
    /// where experts do, which saves a copy.
    pub fn chunks(&self, rows: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let step = u64::from((WEIGHTS_PER_CHUNK / self.spec.columns).max(1));
        let expert_rows = u64::from(self.held.rows());
        let chunk = move |start: u64| {
            let length = step.min(expert_rows - start % expert_rows).next_multiple_of(2);
            (start < rows.end).then(|| start..rows.end.min(start + length))
        };
        std::iter::successors(chunk(rows.start), move |last| chunk(last.end))
    }

    /// Reads one of the [`chunks`](Self::chunks) of a segment, whose rows are counted through all its experts.
    pub async fn rows(&self, segment: &Segment, rows: Range<u64>) -> Result<Chunk> {
        let (height, first_row, mut chunks) = (u64::from(segment.rows), u64::from(segment.first_row), Vec::new());
        for number in rows.start / height..rows.end.div_ceil(height) {
            let [start, end] = [rows.start, rows.end].map(|row| row.saturating_sub(number * height).min(height));
            let expert = segment.experts.start as usize + number as usize;
            chunks.push(if segment.row_step == 1 {
                self.expert_rows(expert, first_row + start..first_row + end).await?
            } else {
                let part = &self.held.expert_parts(expert)[first_row as usize];
                self.module_rows(part.module, part.rows.start + start..part.rows.start + end).await?
            });
        }
        let (chunk, kept) = (interleave_chunks(chunks, 1), &self.held_columns);
        Ok(if kept.is_all() { chunk } else { keep_columns(chunk, self.format, self.spec.columns, kept) })
    }

    /// Reads rows of one expert, counted from its own first.
    async fn expert_rows(&self, expert: usize, rows: Range<u64>) -> Result<Chunk> {
        let (parts, mut chunks, mut first_row) = (self.held.expert_parts(expert), Vec::new(), 0);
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
        Ok(interleave_chunks(chunks, runs(self.held, (rows.end - rows.start) as usize)))
    }

    /// Reads rows of one module, counted from its own first.
    pub async fn module_rows(&self, module: usize, rows: Range<u64>) -> Result<Chunk> {
        let (checkpoint, columns, recent) = (self.checkpoint, self.spec.columns, &self.recent);
        let wanted = ModuleRows { checkpoint, module: &self.spec.modules[module], columns, rows, recent };
        match &self.stored.modules[module].weights {
            StoredWeights::Floats(FloatTensor { tensor, float }) => {
                Ok(self.convert(*float, wanted.read(tensor).await?))
            }
            StoredWeights::Packed(packed) => {
                let PackedTensors { tensors: [codes, group_scales, row_scales], .. } = &**packed;
                Ok(Chunk {
                    codes: wanted.read(codes).await?,
                    group_scales: wanted.read(group_scales).await?.to_vec(),
                    row_scales: Float::F32.widen(&wanted.read(row_scales).await?),
                })
            }
            StoredWeights::Released(scheme) => {
                let chunk = scheme.read(wanted).await?;
                let mut weights = match scheme.format() {
                    format if format == self.format => return Ok(chunk),
                    Format::Grouped(format) => grouped::widen(format, columns, &chunk.packed()),
                    format => fp8_fp4::widen(format, columns, &chunk.packed()),
                };
                if let Some(groups) = scheme.activation_order() {
                    restore_order(&mut weights, &groups.order(checkpoint).await?);
                }
                Ok(self.convert(Float::F32, Box::new(bytemuck::pod_collect_to_vec::<f32, u8>(&weights))))
            }
        }
    }

    /// Turns whole rows of stored floats into the matrix's format.
    pub fn convert(&self, float: Float, mut bytes: Bytes) -> Chunk {
        if let Some(quantiser) = &self.quantiser {
            return quantiser.pack(float, &bytes).into();
        }
        if self.format == Format::F32 && float != Float::F32 {
            bytes = Box::new(bytemuck::pod_collect_to_vec::<f32, u8>(&float.widen(&bytes)));
        }
        Chunk::unscaled(padded(bytes, self.format, self.spec.columns))
    }
}

impl StoredMatrix {
    /// Reads the bias, if there is one, in the order of the matrix's rows, for one expert after the other.
    pub async fn bias(&self, checkpoint: &Checkpoint, spec: &MatrixSpec) -> Result<Option<Vec<f32>>> {
        let mut of_modules = Vec::new();
        for module in &self.modules {
            let Some(bias) = module.bias.as_ref().filter(|_| spec.has_bias()) else { return Ok(None) };
            of_modules.push(bias.values(checkpoint).await?);
        }
        let of_expert = |expert| {
            let parts = spec.expert_parts(expert).iter();
            let parts = parts.map(|part| &of_modules[part.module][part.rows.start as usize..part.rows.end as usize]);
            interleave(&parts.collect::<Vec<_>>(), runs(spec, spec.rows() as usize))
        };
        Ok(Some((0..spec.experts as usize).flat_map(of_expert).collect()))
    }
}

/// Returns in how many separate runs each part appears within `rows` rows of an expert.
fn runs(spec: &MatrixSpec, rows: usize) -> usize {
    if spec.interleaved { rows / spec.expert_parts(0).len() } else { 1 }
}

/// Joins chunks into one by applying [`interleave`] to each of their planes.
fn interleave_chunks(mut chunks: Vec<Chunk>, runs: usize) -> Chunk {
    if chunks.len() == 1 {
        return chunks.remove(0);
    }
    let plane = |plane: usize| interleave(&chunks.iter().map(|chunk| chunk.planes()[plane]).collect::<Vec<_>>(), runs);
    Chunk { codes: Box::new(plane(0)), group_scales: plane(1), row_scales: Float::F32.widen(&plane(2)) }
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
