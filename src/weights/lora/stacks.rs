//! Lays out the LoRA adapters of each matrix as two stacks of f32 matrices on the GPU.
//!
//! A stack has one matrix for each adapter and expert. Where several modules are fused into one matrix, the ranks of
//! their pairs lie side by side: the A matrices are stacked, and each row of B is zero but for its own module's ranks.
//! All matrices of a stack are padded with zeros to the highest rank among them. Under tensor parallelism, B has the
//! device's rows and A its columns, and every device has the stacks of all experts.

use std::sync::Arc;

use super::adapter::{LoraAdapter, LoraPair};
use super::{BaseModel, CONFIG_FILE, WEIGHTS_FILE};
use crate::error::{Error, Result};
use crate::gpu::{Allocator, Gpu};
use crate::kernels::{BLOCK, Format, Lora, MAX_EXPERTS, Matrix, PackedRows};
use crate::weights::{Checkpoint, HeadSplit, Manifest, MatrixSpec};

/// The LoRA adapters of one engine, in the order in which requests number them.
#[derive(Debug, Default)]
pub struct LoraAdapters(Vec<LoraAdapter>);

/// The shape of one adapter's part of a stack: for each expert, B is `[rows, rank]` and A is `[rank, columns]`.
#[derive(Clone, Copy)]
struct Shape {
    experts: u32,
    rows: u32,
    rank: u32,
    columns: u32,
}

impl LoraAdapters {
    /// Opens the adapters in `folders`, and finds their places in the model.
    pub async fn find(folders: &[Checkpoint], base: BaseModel<'_>) -> Result<Self> {
        // transformers applies an adapter that lies beside the weights. A browser takes no adapters, so it does not ask.
        if folders.is_empty() && cfg!(not(target_arch = "wasm32")) && holds_adapter(base.checkpoint).await? {
            return Err(Error::Checkpoint(format!(
                "{} holds a LoRA adapter beside its weights; give the folder as an adapter too, or move {CONFIG_FILE} \
                 away to run without it",
                base.checkpoint.name()
            )));
        }
        let mut adapters = Self::default();
        for files in folders {
            adapters.0.push(LoraAdapter::open(files, base).await?);
        }
        let too_deep = adapters.all_shapes(base.manifest).find(|shape| adapters.depth(*shape) > MAX_EXPERTS.into());
        if let Some(Shape { experts, .. }) = too_deep {
            return Err(Error::request(format!(
                "{} adapters are too many for a projection with {experts} experts or heads; the limit is {}",
                folders.len(),
                MAX_EXPERTS / experts
            )));
        }
        Ok(adapters)
    }

    /// Returns the bytes that the adapters take on the GPU.
    pub fn bytes(&self, manifest: &Manifest) -> u64 {
        let bytes = |rows: u32, columns: u32| u64::from(rows) * Format::F32.row_bytes(columns);
        let pair_bytes = |shape: Shape| bytes(shape.rank, shape.columns) + bytes(shape.rows, shape.rank);
        self.all_shapes(manifest).map(|shape| self.depth(shape) * pair_bytes(shape)).sum()
    }

    /// Allocates the stacks of the manifest's matrix number `index`, and leaves them zero.
    pub(in crate::weights) fn allocate(
        &self,
        allocator: &Allocator,
        index: usize,
        spec: &MatrixSpec,
    ) -> Result<Vec<Arc<Lora>>> {
        let allocate = |shape: Shape| {
            let depth = self.depth(shape) as u32;
            let stack =
                |rows, columns| Matrix::allocate_experts(allocator, "an adapter", Format::F32, depth, rows, columns);
            Ok(Arc::new(Lora { a: stack(shape.rank, shape.columns)?, b: stack(shape.rows, shape.rank)? }))
        };
        self.shapes(index, spec).into_iter().map(allocate).collect()
    }

    /// Allocates and fills the stacks of the manifest's matrix number `index`.
    pub(in crate::weights) async fn upload(
        &self,
        gpu: &Gpu,
        index: usize,
        spec: &MatrixSpec,
    ) -> Result<Vec<Arc<Lora>>> {
        let stacks = self.allocate(&gpu.into(), index, spec)?;
        for (number, adapter) in (0..).zip(&self.0) {
            let mut pairs = Vec::new();
            for pair in adapter.pairs(index) {
                pairs.push(LoadedPair::read(adapter, pair).await?);
            }
            match (&stacks[..], spec.shard(spec.columns).head_split, &pairs[..]) {
                (_, _, []) => continue,
                ([keys, values], Some(split), [pair]) => {
                    write_heads(gpu, [keys, values], number, split, spec.own_rows().runs()[0].start, pair);
                }
                _ => write_experts(gpu, &stacks[0], number, spec, &pairs),
            }
            gpu.flush().await?;
        }
        Ok(stacks)
    }

    /// Returns the number of matrices in a stack.
    fn depth(&self, shape: Shape) -> u64 {
        self.0.len() as u64 * u64::from(shape.experts)
    }

    /// Returns the highest sum of ranks that any adapter gives to one expert of a matrix.
    fn rank(&self, index: usize, spec: &MatrixSpec) -> u32 {
        let mut highest = 0;
        for adapter in &self.0 {
            let mut ranks = vec![0; spec.experts as usize];
            for pair in adapter.pairs(index) {
                for expert in pair.target.experts.clone() {
                    ranks[expert as usize] += pair.rank;
                }
            }
            highest = ranks.into_iter().fold(highest, u32::max);
        }
        highest
    }

    /// A matrix has no stack, or one. Latent attention's `kv_b_proj` has one for its keys and one for its values.
    fn shapes(&self, index: usize, spec: &MatrixSpec) -> Vec<Shape> {
        let (rank, columns) = (self.rank(index, spec), spec.own_columns().count());
        if rank == 0 {
            return Vec::new();
        }
        let spec = spec.shard(columns);
        match spec.head_split {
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

#[cfg(test)]
impl LoraAdapters {
    /// Returns what the first adapter adds to each matrix that it changes, as `[experts, unfused rows, columns]`.
    pub fn weight_deltas(&self, manifest: &Manifest) -> Vec<Vec<f32>> {
        let mut deltas = Vec::new();
        for (index, spec) in
            manifest.matrices.iter().enumerate().filter(|(index, _)| !self.0[0].pairs(*index).is_empty())
        {
            let (rows, columns) = (spec.rows() as usize, spec.columns as usize);
            let mut delta = vec![0.0; spec.all_rows() as usize * columns];
            for pair in self.0[0].pairs(index) {
                let loaded = pollster::block_on(LoadedPair::read(&self.0[0], pair)).unwrap();
                for (at, sum) in delta.iter_mut().enumerate() {
                    let (expert, row, column) =
                        ((at / columns / rows) as u32, (at / columns % rows) as u32, at % columns);
                    if pair.target.experts.contains(&expert) {
                        let term = |inner| loaded.scaled_b(expert, row, inner) * loaded.a(expert, inner, column);
                        *sum += (0..pair.rank as usize).map(term).sum::<f32>();
                    }
                }
            }
            deltas.push(delta);
        }
        deltas
    }
}

async fn holds_adapter(checkpoint: &Checkpoint) -> Result<bool> {
    Ok(checkpoint.has_file(CONFIG_FILE).await? && checkpoint.has_file(WEIGHTS_FILE).await?)
}

/// A pair with its values in host memory.
struct LoadedPair<'a> {
    pair: &'a LoraPair,
    lora_a: Vec<f32>,
    lora_b: Vec<f32>,
}

impl<'a> LoadedPair<'a> {
    async fn read(adapter: &LoraAdapter, pair: &'a LoraPair) -> Result<Self> {
        let (lora_a, lora_b) = (pair.lora_a.values(&adapter.files).await?, pair.lora_b.values(&adapter.files).await?);
        Ok(Self { pair, lora_a, lora_b })
    }

    /// Returns an element of one expert's A, which is zero past the pair's own rank.
    fn a(&self, expert: u32, inner: usize, column: usize) -> f32 {
        let (rank, experts) = (self.pair.rank as usize, &self.pair.target.experts);
        if inner >= rank {
            return 0.0;
        }
        let columns = self.lora_a.len() / (rank * experts.len());
        self.lora_a[((expert - experts.start) as usize * rank + inner) * columns + column]
    }

    /// Returns an element of one expert's B times the scale. It is zero outside the pair's own rank and rows.
    fn scaled_b(&self, expert: u32, row: u32, inner: usize) -> f32 {
        let (rank, target) = (self.pair.rank as usize, &self.pair.target);
        if inner >= rank || !target.rows.contains(&row) {
            return 0.0;
        }
        let (row, expert) = ((row - target.rows.start) as usize, (expert - target.experts.start) as usize);
        self.pair.scale * self.lora_b[(row * rank + inner) * target.experts.len() + expert]
    }
}

/// Writes the matrices of the adapter `number` for every expert.
fn write_experts(gpu: &Gpu, stacks: &Lora, number: u32, spec: &MatrixSpec, pairs: &[LoadedPair]) {
    let [own_rows, own_columns] = [spec.own_rows(), spec.own_columns()].map(|own| Vec::from_iter(own.indices()));
    let unfused_rows = spec.shard(spec.columns).unfused_rows();
    for expert in 0..spec.experts {
        // Each inner channel of the stack is one rank of one pair.
        let mut channels = Vec::new();
        for loaded in pairs.iter().filter(|loaded| loaded.pair.target.experts.contains(&expert)) {
            channels.extend((0..loaded.pair.rank as usize).map(|inner| (loaded, inner)));
        }
        let place = number * spec.experts + expert;
        write(gpu, &stacks.a, place, |channel, column| {
            let column = spec.gguf_order.released_column(own_columns[column]) as usize;
            channels.get(channel).map_or(0.0, |(pair, inner)| pair.a(expert, *inner, column))
        });
        write(gpu, &stacks.b, place, |row, channel| {
            let row = spec.gguf_order.released_row(own_rows[unfused_rows[row] as usize]);
            channels.get(channel).map_or(0.0, |(pair, inner)| pair.scaled_b(expert, row, *inner))
        });
    }
}

/// Writes the matrices of `kv_b_proj` for every head from `first_row` on. The queries are multiplied by the keys' half
/// transposed, so there A and B change places.
fn write_heads(
    gpu: &Gpu,
    [keys, values]: [&Lora; 2],
    number: u32,
    split: HeadSplit,
    first_row: u32,
    pair: &LoadedPair,
) {
    for head in 0..split.heads {
        let place = number * split.heads + head;
        let first_key = first_row + head * (split.key_rows + split.value_rows);
        let first_value = first_key + split.key_rows;
        write(gpu, &keys.a, place, |inner, row| pair.scaled_b(0, first_key + row as u32, inner));
        write(gpu, &keys.b, place, |column, inner| pair.a(0, inner, column));
        write(gpu, &values.a, place, |inner, column| pair.a(0, inner, column));
        write(gpu, &values.b, place, |row, inner| pair.scaled_b(0, first_value + row as u32, inner));
    }
}

/// Fills one matrix of a stack with the value at each row and column.
fn write(gpu: &Gpu, stack: &Matrix, place: u32, value: impl Fn(usize, usize) -> f32) {
    let pitch = stack.columns.next_multiple_of(BLOCK) as usize;
    let mut values = vec![0.0; stack.rows as usize * pitch];
    for (row, values) in values.chunks_mut(pitch).enumerate() {
        for (column, element) in values[..stack.columns as usize].iter_mut().enumerate() {
            *element = value(row, column);
        }
    }
    let packed = PackedRows { codes: bytemuck::cast_slice(&values).into(), ..PackedRows::default() };
    stack.write_rows(gpu, place * stack.rows, &packed);
}
