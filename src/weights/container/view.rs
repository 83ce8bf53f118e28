//! Undoes, while a tensor is read, what llama.cpp's converter did to it.

use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::container::index::Tensor;
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::ggml::dequantise;
use crate::weights::source::{Bytes, Source};

/// How a tensor's bytes follow from those that are stored.
#[derive(Clone, Debug, Default)]
pub enum View {
    #[default]
    AsStored,
    /// Within each head of so many rows, the stored rows alternate between the head's first half and its second.
    Deinterleaved { head_rows: u64 },
    /// The stored values are `−exp(x)`, in f32.
    LogOfNegated,
    /// The rows of each head are those of a key, stored as `[heads, columns, rows]`, and then those of a value, stored
    /// as `[heads, rows, columns]`.
    KeysAndValues(Arc<[Tensor; 2]>),
    /// Each matrix of a stack is stored with its two axes swapped.
    Transposed,
    /// Along the second axis, the stored entries take turns with those of this tensor.
    Alternating(Arc<Tensor>),
}

impl Tensor {
    /// Returns the same values in another shape.
    pub fn reshaped(self, shape: Vec<u64>) -> Self {
        assert_eq!(shape.iter().product::<u64>(), self.shape.iter().product::<u64>(), "a shape keeps the values");
        Self { shape, ..self }
    }

    /// Cuts a stored tensor of the shape `[count, rows, columns]` into matrices of `rows / pieces` rows.
    pub fn matrices(&self, pieces: u64) -> Result<impl Iterator<Item = Self>> {
        let (count, shape) = match self.shape[..] {
            [count, rows, columns] if rows.is_multiple_of(pieces) => (count * pieces, [rows / pieces, columns]),
            _ => return Err(self.refuse_shape("is no stack of experts")),
        };
        let each = self.byte_count() / count;
        Ok((0..count).map(move |index| {
            let start = self.bytes.start + index * each;
            Self { shape: shape.into(), bytes: start..start + each, ..self.clone() }
        }))
    }

    /// Cuts a stored matrix or vector into parts of so many `rows`.
    pub fn cut<const PARTS: usize>(&self, rows: [u64; PARTS]) -> Result<[Self; PARTS]> {
        let all_rows = rows.iter().sum();
        if self.shape.first() != Some(&all_rows) || self.is_vector_of_blocks() {
            return Err(self.refuse_shape(&format!("does not have {all_rows} rows")));
        }
        let (row_bytes, mut end) = (self.byte_count() / all_rows, self.bytes.start);
        Ok(rows.map(|rows| {
            let start = end;
            end += rows * row_bytes;
            Self { shape: [&[rows], &self.shape[1..]].concat(), bytes: start..end, ..self.clone() }
        }))
    }

    /// RoPE rotates neighbouring channels in llama.cpp and the two halves of a head in transformers, so the converter
    /// interleaves the rows of the queries and the keys. This puts them back, in the weights or in the bias.
    pub fn deinterleaved(self, heads: u32) -> Result<Self> {
        let rows = self.shape.first().copied().unwrap_or(1);
        if !rows.is_multiple_of(2 * u64::from(heads)) || self.is_vector_of_blocks() {
            return Err(self.refuse_shape(&format!("does not make {heads} heads")));
        }
        Ok(Self { view: View::Deinterleaved { head_rows: rows / u64::from(heads) }, ..self })
    }

    /// Returns `x` for a tensor that holds `−exp(x)`.
    pub fn log_of_negated(self) -> Result<Self> {
        if self.dtype != Dtype::F32 {
            return Err(Error::Checkpoint(format!(
                "the tensor `{}` is {}, not F32",
                printable(&self.name),
                self.dtype
            )));
        }
        Ok(Self { view: View::LogOfNegated, ..self })
    }

    /// Joins the two halves that the converter makes of the `kv_b_proj` of latent attention. The keys are transposed,
    /// so their blocks run across the rows of the result. Quantised halves therefore become f32, which holds them
    /// exactly.
    pub fn of_keys_and_values(keys: Self, values: Self) -> Result<Self> {
        let shape = match (&keys.shape[..], &values.shape[..]) {
            (&[heads, columns, key_rows], &[value_heads, value_rows, value_columns])
                if (heads, columns) == (value_heads, value_columns) =>
            {
                vec![heads * (key_rows + value_rows), columns]
            }
            _ => return Err(keys.refuse_shape(&format!("does not go with the values' {:?}", values.shape))),
        };
        let dtype = keys.dtype.scalar().filter(|&dtype| values.dtype == dtype).unwrap_or(Dtype::F32).into();
        Ok(Self { shape, dtype, view: View::KeysAndValues(Arc::new([keys.clone(), values])), ..keys })
    }

    /// Reads the bytes `range`, counted from the tensor's start.
    pub(in crate::weights) async fn read(&self, source: &dyn Source, range: Range<u64>) -> Result<Bytes> {
        // A view works on whole units, which are heads or single values.
        let units = match &self.view {
            View::AsStored => return self.read_stored(source, range).await,
            View::Deinterleaved { head_rows } => self.shape[0] / head_rows,
            View::LogOfNegated => self.shape.iter().product(),
            View::KeysAndValues(halves) => halves[0].shape[0],
            View::Transposed => return self.read_transposed(source, range).await,
            View::Alternating(odd) => odd.shape[0] * odd.shape[1],
        };
        let unit_bytes = self.byte_count() / units;
        let wanted = range.start / unit_bytes..range.end.div_ceil(unit_bytes);
        let stored = |tensor: &Self| {
            let unit_bytes = (tensor.bytes.end - tensor.bytes.start) / units;
            wanted.start * unit_bytes..wanted.end * unit_bytes
        };
        let own = self.read_stored(source, stored(self)).await?;
        let mut bytes = match &self.view {
            View::AsStored | View::Transposed => own.to_vec(),
            View::Alternating(odd) => {
                let (odd, length) = (odd.read_stored(source, stored(odd)).await?, unit_bytes as usize / 2);
                own.chunks(length).zip(odd.chunks(length)).flat_map(<[&[u8]; 2]>::from).collect::<Vec<_>>().concat()
            }
            View::Deinterleaved { head_rows } => deinterleave(&own, unit_bytes as usize, *head_rows as usize),
            View::LogOfNegated => {
                // A value that has underflowed to 0 stands for no decay. A positive one gives NaN, and is refused.
                let log = |value: f32| if value == 0.0 { f32::MIN_POSITIVE.ln() } else { (-value).ln() };
                Float::F32.widen(&own).into_iter().flat_map(|value| log(value).to_le_bytes()).collect()
            }
            View::KeysAndValues(halves) => {
                let [keys, values] = &**halves;
                let value_bytes = values.read_stored(source, stored(values)).await?;
                let size = (self.byte_count() / self.shape.iter().product::<u64>()) as usize;
                join(keys, &widened(keys, &own, self.dtype), values, &widened(values, &value_bytes, self.dtype), size)
            }
        };
        let skipped = wanted.start * unit_bytes;
        bytes.truncate((range.end - skipped) as usize);
        bytes.drain(..(range.start - skipped) as usize);
        Ok(Box::new(bytes))
    }

    pub(super) async fn read_stored(&self, source: &dyn Source, range: Range<u64>) -> Result<Bytes> {
        source.read(&self.file, self.bytes.start + range.start..self.bytes.start + range.end).await
    }

    fn is_vector_of_blocks(&self) -> bool {
        self.shape.len() == 1 && self.dtype.scalar().is_none()
    }

    pub(super) fn refuse_shape(&self, problem: &str) -> Error {
        Error::Checkpoint(format!(
            "the tensor `{}` has the shape {:?}, which {problem}",
            printable(&self.name),
            self.shape
        ))
    }
}

/// Puts the even rows of each head before its odd rows.
fn deinterleave(heads: &[u8], head_bytes: usize, head_rows: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(heads.len());
    for head in heads.chunks(head_bytes) {
        for half in 0..2 {
            head.chunks(head_bytes / head_rows).skip(half).step_by(2).for_each(|row| bytes.extend_from_slice(row));
        }
    }
    bytes
}

/// Converts some `bytes` of `tensor` to `dtype`, which is its own type or f32.
fn widened(tensor: &Tensor, bytes: &[u8], dtype: TensorType) -> Vec<u8> {
    let values = match tensor.dtype {
        own if own == dtype => return bytes.to_vec(),
        TensorType::Blocks(block) => dequantise(block, bytes),
        own => Float::of(own).expect("a GGUF file's scalars are floats").widen(bytes),
    };
    bytemuck::pod_collect_to_vec(&values)
}

/// Transposes each head's keys, and follows them with its values. Both are whole heads, with `size` bytes a value.
fn join(keys: &Tensor, key_bytes: &[u8], values: &Tensor, value_bytes: &[u8], size: usize) -> Vec<u8> {
    let [columns, key_rows, value_rows] = [keys.shape[1], keys.shape[2], values.shape[1]].map(|it| it as usize);
    let mut bytes = Vec::with_capacity(key_bytes.len() + value_bytes.len());
    for (key, value) in key_bytes.chunks(columns * key_rows * size).zip(value_bytes.chunks(value_rows * columns * size))
    {
        for row in 0..key_rows {
            key.chunks(size).skip(row).step_by(key_rows).for_each(|scalar| bytes.extend_from_slice(scalar));
        }
        bytes.extend_from_slice(value);
    }
    bytes
}
