//! The seam between loading and the ways in which releases store quantised weights.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use safetensors::Dtype;

use crate::error::{Error, Result};
use crate::kernels::{Format, PackedRows};
use crate::printable::printable;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::Tensor;
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::column_groups::ColumnGroups;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::fp8_fp4::has_e4m3_nan;
use crate::weights::source::{Bytes, Pending};
use crate::weights::spec::matrix::Module;

/// The tensors in which a release stores one quantised module, and the way to read them.
pub trait Scheme: Debug + Send + Sync {
    /// Returns the GPU format that holds the module's weights without rounding them.
    fn format(&self) -> Format;

    #[cfg_attr(not(feature = "web"), allow(dead_code, reason = "only conversions ask, and a bare wasm build has none"))]
    fn tensors(&self) -> Vec<&Tensor>;

    /// Returns the groups by which the columns are sorted in that format, if they are.
    fn activation_order(&self) -> Option<&ColumnGroups> {
        None
    }

    /// Reads some rows, in that format.
    fn read<'a>(&'a self, wanted: ModuleRows<'a>) -> Pending<'a, Chunk>;
}

/// Consecutive rows of one module of a checkpoint.
pub struct ModuleRows<'a> {
    pub checkpoint: &'a Checkpoint,
    pub module: &'a Module,
    pub columns: u32,
    pub rows: Range<u64>,
    pub recent: &'a RecentTensors,
}

/// The tensors that were last read whole, by name. Each chunk of a transposed module has a share of all its bytes.
#[derive(Default)]
pub struct RecentTensors(Mutex<VecDeque<(String, Arc<Bytes>)>>);

impl RecentTensors {
    /// This many hold the codes, the scales and the zero points of two modules whose rows take turns.
    const CAPACITY: usize = 6;

    fn get(&self, name: &str) -> Option<Arc<Bytes>> {
        let recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        recent.iter().find(|(known, _)| known == name).map(|(_, bytes)| bytes.clone())
    }

    fn insert(&self, name: &str, bytes: Arc<Bytes>) {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        recent.truncate(Self::CAPACITY - 1);
        recent.push_front((name.into(), bytes));
    }
}

impl ModuleRows<'_> {
    pub fn count(&self) -> usize {
        (self.rows.end - self.rows.start) as usize
    }

    /// Reads these rows of a tensor that has one for each of the module's, and refuses NaN and infinity.
    pub async fn read(&self, tensor: &Tensor) -> Result<Bytes> {
        let bytes = self.checkpoint.read_rows(tensor, self.module.rows(), &self.rows).await?;
        require_finite(tensor, &bytes)?;
        Ok(bytes)
    }

    /// Reads all of a tensor, unless that was done lately.
    pub async fn whole(&self, tensor: &Tensor) -> Result<Arc<Bytes>> {
        if let Some(bytes) = self.recent.get(&tensor.name) {
            return Ok(bytes);
        }
        let bytes = Arc::new(self.checkpoint.read(tensor, 0..tensor.byte_count()).await?);
        self.recent.insert(&tensor.name, bytes.clone());
        Ok(bytes)
    }
}

/// A run of consecutive rows in a GPU format. Codes that are stored in that format are not copied.
pub struct Chunk {
    pub codes: Bytes,
    pub group_scales: Vec<u8>,
    pub row_scales: Vec<f32>,
}

impl Chunk {
    pub fn unscaled(codes: Bytes) -> Self {
        Self { codes, group_scales: Vec::new(), row_scales: Vec::new() }
    }

    pub fn packed(&self) -> PackedRows<'_> {
        let (group_scales, row_scales) = (self.group_scales.clone(), self.row_scales.clone());
        PackedRows { codes: self.codes[..].into(), group_scales, row_scales }
    }

    /// Returns the bytes of the codes, of the group scales and of the row scales.
    pub fn planes(&self) -> [&[u8]; 3] {
        [&self.codes, &self.group_scales, bytemuck::cast_slice(&self.row_scales)]
    }
}

impl From<PackedRows<'static>> for Chunk {
    fn from(PackedRows { codes, group_scales, row_scales }: PackedRows<'static>) -> Self {
        Self { codes: Box::new(codes), group_scales, row_scales }
    }
}

/// A stored tensor of plain floats.
#[derive(Debug)]
pub struct FloatTensor {
    pub tensor: Tensor,
    pub float: Float,
}

impl FloatTensor {
    /// Reads the whole tensor as f32, and refuses NaN and infinity.
    pub async fn values(&self, checkpoint: &Checkpoint) -> Result<Vec<f32>> {
        let bytes = checkpoint.read(&self.tensor, 0..self.tensor.byte_count()).await?;
        require_finite(&self.tensor, &bytes)?;
        Ok(self.float.widen(&bytes))
    }
}

/// Ends each row of codes, of `columns` weights in `format`, with the zeros that the GPU's rows have.
pub fn padded(codes: Bytes, format: Format, columns: u32) -> Bytes {
    let row_bytes = columns as usize * 16 / format.pack_weights() as usize;
    let padded_bytes = format.code_bytes(columns) as usize;
    if row_bytes == padded_bytes { codes } else { Box::new(pad_rows(&codes, row_bytes, padded_bytes)) }
}

/// Ends each row with zeros.
pub fn pad_rows(rows: &[u8], row_bytes: usize, padded_bytes: usize) -> Vec<u8> {
    let mut padded = vec![0; rows.len() / row_bytes * padded_bytes];
    for (padded, row) in padded.chunks_mut(padded_bytes).zip(rows.chunks(row_bytes)) {
        padded[..row_bytes].copy_from_slice(row);
    }
    padded
}

/// Refuses NaN and infinity in `bytes`, which are some or all of `tensor`.
pub fn require_finite(tensor: &Tensor, bytes: &[u8]) -> Result<()> {
    let is_finite = match Float::of(tensor.dtype) {
        Some(float) => float.all_finite(bytes),
        None if tensor.dtype == TensorType::E4m3Fnuz => !bytes.contains(&0x80),
        None => tensor.dtype != Dtype::F8_E4M3 || !has_e4m3_nan(bytes),
    };
    if is_finite { Ok(()) } else { Err(not_finite(tensor)) }
}

pub fn not_finite(tensor: &Tensor) -> Error {
    refuse(&tensor.name, format!("holds NaN or infinity; {} is damaged", tensor.file))
}

/// Makes an error about a tensor. `problem` continues a sentence about it.
pub fn refuse(name: &str, problem: String) -> Error {
    Error::Checkpoint(format!("the tensor `{}` {}", printable(name), printable(problem)))
}
