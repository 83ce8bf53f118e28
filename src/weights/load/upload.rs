//! Puts a model's weights on the GPU, a chunk at a time.

use std::ops::{Index, Range};

use crate::error::Result;
use crate::gpu::{Allocator, Buffer, Gpu};
use crate::kernels::{BLOCK, ExpertCounts, Matrix, NO_INPUT, Segment};
use crate::parallel;
use crate::weights::checkpoint::{Checkpoint, Progress};
use crate::weights::load::layout::{Layout, vector_bytes};
use crate::weights::load::partition::Partition;
use crate::weights::load::random_init;
use crate::weights::load::reader::MatrixReader;
use crate::weights::lora::LoraAdapters;
use crate::weights::spec::manifest::{Manifest, MatrixId, RandomInit, TensorId, VectorId};
use crate::weights::spec::matrix::MatrixSpec;

/// Written bytes wait in staging memory until the GPU has passed their flush, so twice this is the most that wait.
const BYTES_PER_FLUSH: u64 = 32 << 20;

/// Reading, checking and copying each take longer than the bus does, so they are spread over the cores.
const CHUNKS_AT_ONCE: usize = if cfg!(target_arch = "wasm32") { 1 } else { 16 };

const RANDOM_BIAS_RANGE: [f32; 2] = [-0.1, 0.1];

/// The weights on one device, which are its partition of a [`Manifest`]. Indexing with the id of a weight outside the
/// partition panics.
#[derive(Debug)]
pub struct Weights {
    matrices: Vec<Option<Matrix>>,
    vectors: Vec<Option<Buffer>>,
}

impl Weights {
    /// Reads, converts and uploads the partition's weights. `layout` must have been made from `manifest` and
    /// `checkpoint`.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        manifest: &Manifest,
        layout: &Layout,
        partition: &Partition,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let stored = if checkpoint.is_random() { None } else { Some(layout.stored()?) };
        let mut upload =
            Upload { gpu, progress, done: 0, flushed: 0, total: layout.bytes_of(manifest, &partition.layers) };
        upload.report();

        let mut matrices = Vec::new();
        for (index, resident_experts) in layout.resident_experts(manifest, partition).into_iter().enumerate() {
            let Some(resident_experts) = resident_experts else {
                matrices.push(None);
                continue;
            };
            let (whole, spec) = (&manifest.matrices[index], &*layout.held(manifest, index));
            let (segments, columns) = (layout.segments(manifest, index), layout.held_columns(manifest, index));
            let mut matrix = allocate(&matrix_allocator(gpu), manifest, layout, index, resident_experts)?;
            if let Some(buffer) = &matrix.column_order {
                let order = match stored.filter(|_| layout.is_reordered[index]) {
                    Some(stored) => stored.matrices[index].column_order(checkpoint).await?,
                    None => columns.indices().collect(),
                };
                let own = whole.own_columns();
                let inputs = order.into_iter().map(|column| own.position(column).unwrap_or(NO_INPUT));
                gpu.write(buffer, 0, &inputs.collect::<Vec<_>>());
            }
            let bias = if let Some(stored) = stored {
                for (number, segment) in segments.iter().enumerate() {
                    let reader = MatrixReader::new(checkpoint, stored, index, whole, segment.format).await?;
                    upload.stored_segment(&matrix, number, segment, &reader.of_shard(spec, columns.clone())).await?;
                }
                stored.matrices[index].bias(checkpoint, spec).await?
            } else {
                matrix.randomise(gpu, index as u32)?;
                let sizes = segments.iter().map(|it| it.all_rows() * it.format.row_bytes(spec.columns));
                upload.advance(sizes.sum()).await?;
                let values = random_init::uniform(index as u64, RANDOM_BIAS_RANGE);
                spec.has_bias().then(|| values.take(spec.all_rows() as usize).collect())
            };
            match bias {
                Some(biases) if spec.has_expert_biases() => {
                    matrix.write_expert_biases(gpu, &biases);
                    upload.advance(vector_bytes(spec.own_experts().len() as u64 * u64::from(spec.rows()))).await?;
                }
                Some(bias) => matrix.bias = Some(upload.vector(label(spec), bias, spec.all_rows()).await?),
                None => {}
            }
            matrices.push(Some(matrix));
        }
        let mut vectors = vec![None; manifest.vectors.len()];
        for (spec, vector) in
            manifest.vectors.iter().zip(&mut vectors).filter(|(it, _)| partition.layers.contains(&it.layer))
        {
            let mut sources = Vec::new();
            for &id in &spec.sources {
                sources.push(match stored {
                    Some(stored) => stored.values(checkpoint, id).await?,
                    None => random_values(manifest, id),
                });
            }
            let label = spec.sources.first().map_or("a vector", |id| &manifest.tensors[id.0].name);
            *vector = Some(upload.vector(label, (spec.build)(sources), manifest.source_length(spec)).await?);
        }
        gpu.finish().await?;
        gpu.check()?;
        Ok(Self { matrices, vectors })
    }

    /// Makes the buffers that [`load`](Self::load) and [`load_lora`](Self::load_lora) would, but reads no weights. With a
    /// counting allocator, plans can then be recorded without a GPU.
    pub fn placeholders(
        allocator: &Allocator,
        manifest: &Manifest,
        layout: &Layout,
        partition: &Partition,
        adapters: &LoraAdapters,
    ) -> Result<Self> {
        let mut matrices = Vec::new();
        for (index, resident_experts) in layout.resident_experts(manifest, partition).into_iter().enumerate() {
            let Some(resident_experts) = resident_experts else {
                matrices.push(None);
                continue;
            };
            let spec = &*layout.held(manifest, index);
            let mut matrix = allocate(allocator, manifest, layout, index, resident_experts)?;
            if spec.has_bias() && !spec.has_expert_biases() {
                matrix.bias = Some(allocator.buffer(label(spec), vector_bytes(spec.all_rows()))?);
            }
            matrix.loras = adapters.allocate(allocator, index, &manifest.matrices[index])?;
            matrices.push(Some(matrix));
        }
        let mut vectors = vec![None; manifest.vectors.len()];
        for (spec, vector) in manifest.vectors.iter().zip(&mut vectors) {
            if partition.layers.contains(&spec.layer) {
                let label = spec.sources.first().map_or("a vector", |id| &manifest.tensors[id.0].name);
                *vector = Some(allocator.buffer(label, vector_bytes(manifest.source_length(spec)))?);
            }
        }
        Ok(Self { matrices, vectors })
    }

    /// Uploads the LoRA adapters of the matrices that this device holds.
    pub async fn load_lora(&mut self, gpu: &Gpu, manifest: &Manifest, adapters: &LoraAdapters) -> Result<()> {
        for (index, (matrix, spec)) in self.matrices.iter_mut().zip(&manifest.matrices).enumerate() {
            if let Some(matrix) = matrix {
                matrix.loras = adapters.upload(gpu, index, spec).await?;
            }
        }
        Ok(())
    }

    pub fn matrix(&self, id: MatrixId) -> Option<&Matrix> {
        self.matrices[id.0].as_ref()
    }

    #[cfg(not(target_arch = "wasm32"))]
    pub(in crate::weights) fn matrix_mut(&mut self, id: MatrixId) -> Option<&mut Matrix> {
        self.matrices[id.0].as_mut()
    }

    pub fn vector(&self, id: VectorId) -> Option<&Buffer> {
        self.vectors[id.0].as_ref()
    }
}

impl Index<MatrixId> for Weights {
    type Output = Matrix;

    fn index(&self, id: MatrixId) -> &Matrix {
        self.matrix(id).expect("a matrix is loaded with the layer that reads it")
    }
}

impl Index<VectorId> for Weights {
    type Output = Buffer;

    fn index(&self, id: VectorId) -> &Buffer {
        self.vector(id).expect("a vector is loaded with the layer that reads it")
    }
}

/// A load under way. Its counts are bytes on the GPU.
struct Upload<'a> {
    gpu: &'a Gpu,
    progress: &'a mut dyn FnMut(Progress),
    done: u64,
    flushed: u64,
    total: u64,
}

impl Upload<'_> {
    /// Uploads `segment`, which has that `number` in the matrix.
    async fn stored_segment(
        &mut self,
        matrix: &Matrix,
        number: usize,
        segment: &Segment,
        reader: &MatrixReader<'_>,
    ) -> Result<()> {
        let chunks = matrix.shard_rows(number).flat_map(|shard| reader.chunks(shard.start.into()..shard.end.into()));
        // Packed chunks take less staging memory, and with more at once fewer cores wait for the last.
        let at_once = CHUNKS_AT_ONCE * segment.format.pack_weights().div_ceil(8) as usize;
        for batch in chunks.collect::<Vec<_>>().chunks(at_once) {
            let gpu = self.gpu;
            let write = |rows: Range<u64>| async move {
                let chunk = reader.rows(segment, rows.clone()).await?;
                matrix.write_segment(gpu, number, rows.start as u32, &chunk.packed());
                Ok(())
            };
            parallel::try_each(batch.to_vec(), write).await?;
            let rows: u64 = batch.iter().map(|rows| rows.end - rows.start).sum();
            self.advance(rows * segment.format.row_bytes(matrix.columns)).await?;
        }
        Ok(())
    }

    /// Uploads a vector. Progress advances by `counted`, the length that the layout took it to have.
    async fn vector(&mut self, label: &str, mut values: Vec<f32>, counted: u64) -> Result<Buffer> {
        values.resize(values.len().next_multiple_of(BLOCK as usize), 0.0);
        let buffer = self.gpu.buffer_with(label, &values)?;
        self.advance(vector_bytes(counted)).await?;
        Ok(buffer)
    }

    async fn advance(&mut self, bytes: u64) -> Result<()> {
        self.done += bytes;
        if self.done - self.flushed >= BYTES_PER_FLUSH {
            self.flushed = self.done;
            self.gpu.flush().await?;
        }
        self.report();
        Ok(())
    }

    fn report(&mut self) {
        (self.progress)(Progress { what: "loading weights", done: self.done, total: self.total });
    }
}

/// Allocates what the device holds of the manifest's matrix number `index`, without its bias and its LoRAs.
fn allocate(
    allocator: &Allocator,
    manifest: &Manifest,
    layout: &Layout,
    index: usize,
    resident: u32,
) -> Result<Matrix> {
    let (spec, segments) = (&*layout.held(manifest, index), layout.segments(manifest, index));
    let resident = spec.own_experts().start + resident;
    let experts = ExpertCounts { total: spec.experts, resident, have_biases: spec.has_expert_biases() };
    let mut matrix = Matrix::allocate_segments(allocator, label(spec), &segments, experts, spec.rows(), spec.columns)?;
    matrix.input_width = manifest.matrices[index].own_columns().count();
    if layout.is_reordered[index] || matrix.input_width != spec.columns {
        matrix.column_order = Some(allocator.buffer(label(spec), 4 * u64::from(spec.columns))?);
    }
    Ok(matrix)
}

fn matrix_allocator(gpu: &Gpu) -> Allocator {
    #[cfg(test)]
    let gpu = &crate::weights::testing::narrowed_if_asked(gpu);
    gpu.into()
}

fn label(spec: &MatrixSpec) -> &str {
    &spec.modules[0].name
}

fn random_values(manifest: &Manifest, id: TensorId) -> Vec<f32> {
    let spec = &manifest.tensors[id.0];
    let values: Vec<f32> = match &spec.random_init {
        RandomInit::Uniform(range) => random_init::uniform(id.0 as u64, *range).take(spec.length() as usize).collect(),
        RandomInit::Exactly(values) => values.clone(),
    };
    values.into_iter().map(|value| value + spec.offset).collect()
}
