//! Puts a model's weights on the GPU, a piece at a time.

use std::ops::Index;

use super::adapter_stacks::Adapters;
use super::checkpoint::{Checkpoint, Progress};
use super::layout::{Layout, vector_bytes};
use super::manifest::{Manifest, MatrixId, TensorId, Typical, VectorId};
use super::matrix_spec::MatrixSpec;
use super::noise;
use super::reader::MatrixReader;
use crate::error::Result;
use crate::gpu::{Buffer, Gpu};
use crate::kernels::{BLOCK, Format, Matrix};

/// Written bytes wait in staging memory until their flush has passed. At most two flushes' worth do.
const BYTES_PER_FLUSH: u64 = 32 << 20;

const TYPICAL_BIAS: [f32; 2] = [-0.1, 0.1];

/// What a [`Manifest`] lists, on the GPU.
#[derive(Debug)]
pub struct Weights {
    matrices: Vec<Matrix>,
    vectors: Vec<Buffer>,
}

impl Weights {
    /// `layout` must have been made from `manifest` and `checkpoint`.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        manifest: &Manifest,
        layout: &Layout,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let stored = if checkpoint.is_random() { None } else { Some(layout.stored()?) };
        let mut upload = Upload { gpu, progress, done: 0, flushed: 0, total: layout.bytes() };
        upload.report();

        let mut matrices = Vec::new();
        for (index, (spec, &format)) in manifest.matrices.iter().zip(&layout.formats).enumerate() {
            matrices.push(match stored {
                Some(stored) => {
                    let reader = MatrixReader::new(checkpoint, stored, index, spec, format).await?;
                    upload.stored_matrix(spec, format, &reader).await?
                }
                None => upload.random_matrix(spec, format, index as u32).await?,
            });
        }
        let mut vectors = Vec::new();
        for spec in &manifest.vectors {
            let mut sources = Vec::new();
            for &id in &spec.sources {
                sources.push(match stored {
                    Some(stored) => stored.tensors[id.0].values(checkpoint).await?,
                    None => typical_values(manifest, id),
                });
            }
            let label = spec.sources.first().map_or("a vector", |id| &manifest.tensors[id.0].name);
            vectors.push(upload.vector(label, (spec.build)(sources), manifest.source_length(spec)).await?);
        }
        gpu.finish().await?;
        gpu.check()?;
        Ok(Self { matrices, vectors })
    }

    pub async fn adapt(&mut self, gpu: &Gpu, manifest: &Manifest, adapters: &Adapters) -> Result<()> {
        for (index, (matrix, spec)) in self.matrices.iter_mut().zip(&manifest.matrices).enumerate() {
            matrix.updates = adapters.upload(gpu, index, spec).await?;
        }
        Ok(())
    }
}

impl Index<MatrixId> for Weights {
    type Output = Matrix;

    fn index(&self, id: MatrixId) -> &Matrix {
        &self.matrices[id.0]
    }
}

impl Index<VectorId> for Weights {
    type Output = Buffer;

    fn index(&self, id: VectorId) -> &Buffer {
        &self.vectors[id.0]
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
    fn allocate(&self, spec: &MatrixSpec, format: Format) -> Result<Matrix> {
        let gpu = self.gpu;
        #[cfg(test)]
        let gpu = &super::testing::narrowed_if_asked(gpu);
        Matrix::allocate_experts(gpu, label(spec), format, spec.experts, spec.rows(), spec.columns)
    }

    async fn stored_matrix(&mut self, spec: &MatrixSpec, format: Format, reader: &MatrixReader<'_>) -> Result<Matrix> {
        let mut matrix = self.allocate(spec, format)?;
        for rows in matrix.shard_rows().flat_map(|shard| reader.pieces(shard.start.into()..shard.end.into())) {
            matrix.write_rows(self.gpu, rows.start as u32, &reader.rows(rows.clone()).await?.packed());
            self.advance((rows.end - rows.start) * format.row_bytes(spec.columns)).await?;
        }
        #[cfg(test)]
        super::testing::dequantise_if_asked(self.gpu, &mut matrix, reader).await?;
        if let Some(bias) = reader.bias().await? {
            matrix.bias = Some(self.vector(label(spec), bias, spec.all_rows()).await?);
        }
        Ok(matrix)
    }

    async fn random_matrix(&mut self, spec: &MatrixSpec, format: Format, seed: u32) -> Result<Matrix> {
        let mut matrix = self.allocate(spec, format)?;
        matrix.randomise(self.gpu, seed)?;
        self.advance(spec.all_rows() * format.row_bytes(spec.columns)).await?;
        if spec.has_bias() {
            let bias = noise::uniform(seed.into(), TYPICAL_BIAS).take(spec.rows() as usize).collect();
            matrix.bias = Some(self.vector(label(spec), bias, spec.all_rows()).await?);
        }
        Ok(matrix)
    }

    /// `counted` is the length that the layout took it to have.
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

fn label(spec: &MatrixSpec) -> &str {
    &spec.modules[0].name
}

fn typical_values(manifest: &Manifest, id: TensorId) -> Vec<f32> {
    let spec = &manifest.tensors[id.0];
    match &spec.typical {
        Typical::Uniform(range) => noise::uniform(id.0 as u64, *range).take(spec.length() as usize).collect(),
        Typical::Exactly(values) => values.clone(),
    }
}
