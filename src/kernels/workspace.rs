//! The memory that plans work in: the step's data, activations and small tables.

use std::collections::HashMap;

use super::{BLOCK, MAX_ROWS, Step};
use crate::Result;
use crate::gpu::{Buffer, Gpu};

/// `[rows, stride]` f32 activations. The values between `width` and `stride` stay zero.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: &'static str,
    pub width: u32,
    /// Its rows for each row of the step: 1, or one for each chosen expert or for each head.
    pub copies: u32,
    /// Tells it from others of its name. Most are shared by all layers, and have 0.
    pub owner: usize,
    /// Whether it is made while other kernels run.
    pub is_aside: bool,
    pub buffer: Buffer,
}

impl Tensor {
    pub fn new(gpu: &Gpu, name: &'static str, rows: usize, width: u32) -> Result<Self> {
        let bytes = rows as u64 * u64::from(width.next_multiple_of(BLOCK)) * 4;
        Ok(Self { name, width, copies: 1, owner: 0, is_aside: false, buffer: gpu.buffer(name, bytes)? })
    }

    pub fn stride(&self) -> u32 {
        self.width.next_multiple_of(BLOCK)
    }

    pub fn quads(&self) -> u32 {
        self.stride() / 4
    }

    /// How many it has room for, counting each copy.
    pub fn rows(&self) -> u64 {
        self.buffer.bytes() / (4 * u64::from(self.stride()))
    }

    /// Of all copies of one row of the step.
    pub fn row_quads(&self) -> u32 {
        self.copies * self.quads()
    }
}

/// Something with a row for each of the step's, which one layer leaves for a later one, maybe on another device.
#[derive(Clone, Debug)]
pub struct Crossing {
    pub buffer: Buffer,
    pub row_bytes: usize,
}

impl From<Tensor> for Crossing {
    fn from(tensor: Tensor) -> Self {
        Self { row_bytes: 16 * tensor.row_quads() as usize, buffer: tensor.buffer }
    }
}

/// Buffers are shared by name, among layers and among plans: steps run one after the other, and so do layers.
pub struct Workspace {
    pub gpu: Gpu,
    /// The most pages of one sequence.
    pub longest_pages: usize,
    pub(super) step: Buffer,
    /// By name, owner, rows and width.
    tensors: HashMap<(&'static str, usize, usize, u32), Tensor>,
    scratch: HashMap<(String, u64), Buffer>,
    tables: HashMap<Vec<u32>, Buffer>,
}

impl Workspace {
    /// `pages` is the most that one step may list.
    pub fn new(gpu: &Gpu, pages: usize) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            longest_pages: pages,
            step: gpu.buffer("the step", Step::bytes(pages))?,
            tensors: HashMap::new(),
            scratch: HashMap::new(),
            tables: HashMap::new(),
        })
    }

    /// Takes effect with the next submission.
    pub fn write_step(&self, step: &Step) {
        self.gpu.write(&self.step, 0, &step.words());
    }

    /// Room for the activations of a whole step.
    pub fn tensor(&mut self, name: &'static str, width: u32) -> Result<Tensor> {
        self.copied_tensor(name, width, 1)
    }

    pub(super) fn copied_tensor(&mut self, name: &'static str, width: u32, copies: u32) -> Result<Tensor> {
        Ok(Tensor { copies, ..self.sized_tensor(name, 0, MAX_ROWS * copies as usize, width)? })
    }

    /// Tensors of different owners are never shared.
    pub(super) fn sized_tensor(&mut self, name: &'static str, owner: usize, rows: usize, width: u32) -> Result<Tensor> {
        let key = (name, owner, rows, width);
        if !self.tensors.contains_key(&key) {
            self.tensors.insert(key, Tensor { owner, ..Tensor::new(&self.gpu, name, rows, width)? });
        }
        Ok(self.tensors[&key].clone())
    }

    pub(super) fn scratch(&mut self, name: &str, bytes: u64) -> Result<Buffer> {
        let key = (name.to_owned(), bytes);
        if !self.scratch.contains_key(&key) {
            self.scratch.insert(key.clone(), self.gpu.buffer(name, bytes)?);
        }
        Ok(self.scratch[&key].clone())
    }

    /// A buffer that holds `words` for good.
    pub(super) fn table(&mut self, words: Vec<u32>) -> Result<Buffer> {
        if !self.tables.contains_key(&words) {
            self.tables.insert(words.clone(), self.gpu.buffer_with("a table", &words)?);
        }
        Ok(self.tables[&words].clone())
    }
}
