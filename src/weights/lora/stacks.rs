//! Lays out all adapters of a matrix as two stacks of f32 matrices, for `kernels/low_rank.rs`.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::gpu::{Allocator, Gpu};
use crate::kernels::{BLOCK, Format, LowRank, MAX_EXPERTS, Matrix, PackedRows};
use crate::weights::checkpoint::Checkpoint;
use crate::weights::lora::adapter::{Adapter, Pair};
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::{HeadSplit, MatrixSpec};

/// The model that LoRA adapters are applied to.
#[derive(Clone, Copy)]
#[allow(dead_code)]
pub struct BaseModel<'a> {
    pub checkpoint: &'a Checkpoint,
    pub config: &'a crate::config::Config,
    /// It is `None` for a checkpoint that was opened without its weights.
    pub tensors: Option<&'a crate::weights::TensorIndex>,
    pub manifest: &'a Manifest,
}

#[derive(Debug, Default)]
pub struct Adapters(Vec<Adapter>);

/// Of one adapter's update to one expert.
#[derive(Clone, Copy)]
struct Shape {
    experts: u32,
    rows: u32,
    rank: u32,
    columns: u32,
}

impl Adapters {
    pub async fn find(folders: &[Checkpoint], base: BaseModel<'_>) -> Result<Self> {
        let manifest = base.manifest;
        let mut adapters = Self::default();
        for files in folders {
            adapters.0.push(Adapter::find(files, manifest).await?);
        }
        let too_many = adapters.all_shapes(manifest).find(|shape| adapters.stack(*shape) > MAX_EXPERTS.into());
        match too_many {
            Some(Shape { experts, .. }) => Err(Error::request(format!(
                "{} adapters are too many for a projection with {experts} experts or heads; the limit is {}",
                folders.len(),
                MAX_EXPERTS / experts
            ))),
            None => Ok(adapters),
        }
    }

    /// What they take on the GPU.
    pub fn bytes(&self, manifest: &Manifest) -> u64 {
        let bytes = |rows: u32, columns: u32| u64::from(rows) * Format::F32.row_bytes(columns);
        let pair_bytes = |shape: Shape| bytes(shape.rank, shape.columns) + bytes(shape.rows, shape.rank);
        self.all_shapes(manifest).map(|shape| self.stack(shape) * pair_bytes(shape)).sum()
    }

    /// Allocates the updates of the manifest's matrix number `index`, and leaves them zero.
    pub(in crate::weights) fn allocate(
        &self,
        allocator: &Allocator,
        index: usize,
        spec: &MatrixSpec,
    ) -> Result<Vec<Arc<LowRank>>> {
        let allocate = |shape: Shape| {
            let stack = self.stack(shape) as u32;
            let matrix =
                |rows, columns| Matrix::allocate_experts(allocator, "an adapter", Format::F32, stack, rows, columns);
            Ok(Arc::new(LowRank { down: matrix(shape.rank, shape.columns)?, up: matrix(shape.rows, shape.rank)? }))
        };
        self.shapes(index, spec).into_iter().map(allocate).collect()
    }

    /// The updates of the manifest's matrix number `index`, as [`Matrix::updates`] holds them.
    pub(in crate::weights) async fn upload(
        &self,
        gpu: &Gpu,
        index: usize,
        spec: &MatrixSpec,
    ) -> Result<Vec<Arc<LowRank>>> {
        let updates = self.allocate(&gpu.into(), index, spec)?;
        let ranks = self.ranks(index, spec);
        for (number, adapter) in (0..).zip(&self.0) {
            match (&updates[..], spec.head_split, adapter.pairs.get(&[index, 0])) {
                ([keys, values], Some(split), Some(pair)) => {
                    write_heads(gpu, [keys, values], number, split, &Values::read(adapter, pair).await?);
                }
                ([update], ..) => write_experts(gpu, update, (number, adapter), (index, spec), &ranks).await?,
                _ => continue,
            }
            gpu.flush().await?;
        }
        Ok(updates)
    }

    fn stack(&self, shape: Shape) -> u64 {
        self.0.len() as u64 * u64::from(shape.experts)
    }

    /// For each part of an expert, the highest rank that any adapter gives it.
    fn ranks(&self, index: usize, spec: &MatrixSpec) -> Vec<u32> {
        let rank = |part: usize| {
            let modules = (0..spec.experts as usize).map(|expert| spec.expert_parts(expert)[part].module);
            let pairs = modules.flat_map(|module| self.0.iter().filter_map(move |it| it.pairs.get(&[index, module])));
            pairs.map(|pair| pair.rank).max().unwrap_or(0)
        };
        (0..spec.expert_parts(0).len()).map(rank).collect()
    }

    fn shapes(&self, index: usize, spec: &MatrixSpec) -> Vec<Shape> {
        let (rank, columns) = (self.ranks(index, spec).into_iter().sum(), spec.columns);
        match spec.head_split {
            _ if rank == 0 => Vec::new(),
            None => vec![Shape { experts: spec.experts, rows: spec.rows(), rank, columns }],
            Some(HeadSplit { heads, key_rows, value_rows }) => vec![
                Shape { experts: heads, rows: columns, rank, columns: key_rows },
                Shape { experts: heads, rows: value_rows, rank, columns },
            ],
        }
    }

    fn all_shapes(&self, manifest: &Manifest) -> impl Iterator<Item = Shape> {
        manifest.matrices.iter().enumerate().flat_map(|(index, spec)| self.shapes(index, spec))
    }
}

/// A pair in memory.
struct Values {
    down: Vec<f32>,
    /// Scaled.
    up: Vec<f32>,
    rank: usize,
}

impl Values {
    async fn read(adapter: &Adapter, pair: &Pair) -> Result<Self> {
        let up = pair.up.values(&adapter.files).await?.into_iter().map(|value| value * pair.scale).collect();
        Ok(Self { down: pair.down.values(&adapter.files).await?, up, rank: pair.rank as usize })
    }

    /// Both are zero past the pair's own rank.
    fn down(&self, inner: usize, column: usize) -> f32 {
        if inner < self.rank { self.down[inner * (self.down.len() / self.rank) + column] } else { 0.0 }
    }

    fn up(&self, row: usize, inner: usize) -> f32 {
        if inner < self.rank { self.up[row * self.rank + inner] } else { 0.0 }
    }
}

/// The parts' ranks lie side by side, and a row of `up` is zero but for those of its own part.
async fn write_experts(
    gpu: &Gpu,
    update: &LowRank,
    (number, adapter): (u32, &Adapter),
    (index, spec): (usize, &MatrixSpec),
    ranks: &[u32],
) -> Result<()> {
    // The part of each inner channel, and its place there.
    let inners: Vec<(usize, usize)> =
        ranks.iter().enumerate().flat_map(|(part, rank)| (0..*rank as usize).map(move |inner| (part, inner))).collect();
    for expert in 0..spec.experts {
        let mut parts = Vec::new();
        for part in spec.expert_parts(expert as usize) {
            parts.push(match adapter.pairs.get(&[index, part.module]) {
                Some(pair) => Some(Values::read(adapter, pair).await?),
                None => None,
            });
        }
        let (place, sources) = (number * spec.experts + expert, spec.row_sources(expert as usize));
        write(gpu, &update.down, place, |inner, column| {
            let (part, inner) = inners[inner];
            parts[part].as_ref().map_or(0.0, |values| values.down(inner, column))
        });
        write(gpu, &update.up, place, |row, inner| {
            let ((part, inner), (row_part, row)) = (inners[inner], sources[row]);
            parts[part].as_ref().filter(|_| part == row_part).map_or(0.0, |values| values.up(row as usize, inner))
        });
    }
    Ok(())
}

/// Queries meet the keys' half transposed, so there the two matrices change places.
fn write_heads(gpu: &Gpu, [keys, values]: [&LowRank; 2], number: u32, split: HeadSplit, pair: &Values) {
    for head in 0..split.heads {
        let (place, first_key) = (number * split.heads + head, (head * (split.key_rows + split.value_rows)) as usize);
        write(gpu, &keys.down, place, |inner, row| pair.up(first_key + row, inner));
        write(gpu, &keys.up, place, |column, inner| pair.down(inner, column));
        write(gpu, &values.down, place, |inner, column| pair.down(inner, column));
        write(gpu, &values.up, place, |row, inner| pair.up(first_key + split.key_rows as usize + row, inner));
    }
}

/// Fills one matrix of a stack with the value at each row and column.
fn write(gpu: &Gpu, stack: &Matrix, place: u32, value: impl Fn(usize, usize) -> f32) {
    let pitch = stack.columns.next_multiple_of(BLOCK) as usize;
    let mut values = vec![0.0; stack.rows as usize * pitch];
    for (row, values) in values.chunks_mut(pitch).enumerate() {
        (0..stack.columns as usize).for_each(|column| values[column] = value(row, column));
    }
    let packed = PackedRows { codes: bytemuck::cast_slice(&values).into(), ..PackedRows::default() };
    stack.write_rows(gpu, place * stack.rows, &packed);
}
