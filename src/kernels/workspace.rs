//! The memory that plans work in: the step's data, scratch tensors and small constant tables.
//!
//! Steps run one after the other, and so do layers, so all layers of all plans share their scratch memory. Each use of
//! it, such as the queries or the MLP's activations, is declared as a static [`Scratch`]. The workspace allocates one
//! buffer for each declaration and shape, the first time that a plan asks for it.
//!
//! With a counting [`Allocator`] the same code runs without a GPU, and the count is then the exact scratch memory of
//! the plans that have been recorded.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::matmul::{Encoded, Encoding};
use super::mla::AbsorbedWeights;
use super::{Step, Tensor};
use crate::Result;
use crate::gpu::{Allocator, Buffer, Gpu};

/// Declares one use of scratch memory. Only code that can name the static can reach the memory: two declarations never
/// share a buffer, whatever their labels are.
pub struct Scratch {
    label: &'static str,
    id: OnceLock<usize>,
}

impl Scratch {
    /// The label appears in error messages and in GPU debuggers.
    pub const fn new(label: &'static str) -> Self {
        Self { label, id: OnceLock::new() }
    }

    fn id(&'static self) -> usize {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        *self.id.get_or_init(|| NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(PartialEq, Eq, Hash)]
struct TensorKey {
    scratch: usize,
    instance: usize,
    rows: usize,
    width: u32,
}

#[derive(PartialEq, Eq, Hash)]
struct BufferKey {
    scratch: usize,
    instance: usize,
    bytes: u64,
}

/// Owns the scratch memory of all plans of one model on one device.
pub struct Workspace {
    pub(super) allocator: Allocator,
    /// The most pages that one sequence may have.
    pub(super) max_sequence_pages: usize,
    /// The serialised [`Step`], which every kernel may read.
    pub(super) step: Buffer,
    /// The byte of the step's buffer at which the block tables start.
    block_tables_offset: u64,
    tensors: HashMap<TensorKey, Tensor>,
    buffers: HashMap<BufferKey, Buffer>,
    tables: HashMap<Vec<u32>, Buffer>,
    /// The buffers for quantised copies of tensors, by the tensor's id. They say nothing of whether a copy is current.
    pub(super) encodings: HashMap<(usize, Encoding), Encoded>,
    /// The per-head matrices of each latent attention layer, beside the buffer of the `kv_b_proj` that they came from.
    pub(super) absorbed_weights: Vec<(Buffer, AbsorbedWeights)>,
    /// Tests fold grids that would fit, since grids that do not are slow to run.
    #[cfg(test)]
    pub(super) least_grid_folds: u32,
}

impl Workspace {
    /// `pages` is the most entries of all block tables together, which must be at least one.
    pub fn new(allocator: impl Into<Allocator>, pages: usize) -> Result<Self> {
        let allocator = allocator.into();
        Ok(Self {
            step: allocator.buffer("the step", Step::bytes(pages))?,
            block_tables_offset: Step::bytes(0),
            allocator,
            max_sequence_pages: pages,
            tensors: HashMap::new(),
            buffers: HashMap::new(),
            tables: HashMap::new(),
            encodings: HashMap::new(),
            absorbed_weights: Vec::new(),
            #[cfg(test)]
            least_grid_folds: 1,
        })
    }

    /// Sets the most pages that one sequence may have. By default one sequence may have all of a step's.
    pub fn with_max_sequence_pages(self, max_sequence_pages: usize) -> Self {
        Self { max_sequence_pages, ..self }
    }

    /// Returns the device. A counting workspace has none, so its plans can be recorded but not compiled or run.
    pub fn gpu(&self) -> &Gpu {
        self.allocator.gpu().expect("a counting workspace only records plans")
    }

    /// Uploads a step's data, which takes effect with the next submission.
    pub fn write_step(&self, step: &Step) {
        self.gpu().write(&self.step, 0, &step.words());
    }

    /// Sets the entries of the block tables from `start` on, for the next submission and all later ones.
    pub fn write_block_table(&self, start: u32, entries: &[u32]) {
        self.gpu().write(&self.step, self.block_tables_offset + 4 * u64::from(start), entries);
    }

    /// Sets all entries of the block tables to 0, so that none names a page that no longer exists.
    pub fn clear_block_tables(&self) {
        self.write_block_table(0, &vec![0; (self.step.bytes() - self.block_tables_offset) as usize / 4]);
    }

    /// Returns a scratch tensor. Callers that must not share one pass different values of `instance`.
    pub(super) fn tensor(
        &mut self,
        scratch: &'static Scratch,
        instance: usize,
        rows: usize,
        width: u32,
    ) -> Result<Tensor> {
        let tensor = match self.tensors.entry(TensorKey { scratch: scratch.id(), instance, rows, width }) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Tensor::new(&self.allocator, scratch.label, rows, width)?),
        };
        Ok(tensor.clone())
    }

    /// Returns a scratch buffer for data other than rows of activations.
    pub(super) fn buffer(&mut self, scratch: &'static Scratch, instance: usize, bytes: u64) -> Result<Buffer> {
        let buffer = match self.buffers.entry(BufferKey { scratch: scratch.id(), instance, bytes }) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.allocator.buffer(scratch.label, bytes)?),
        };
        Ok(buffer.clone())
    }

    /// Returns a constant buffer that holds `words`.
    pub(super) fn table(&mut self, words: Vec<u32>) -> Result<Buffer> {
        let table = match self.tables.entry(words) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let table = self.allocator.buffer_with("a table", entry.key())?;
                entry.insert(table)
            }
        };
        Ok(table.clone())
    }
}
