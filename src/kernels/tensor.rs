//! Activations on the GPU.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::BLOCK;
use crate::Result;
use crate::gpu::{Allocator, Buffer};

/// A handle to `[rows, stride]` f32 activations. Clones share the buffer. The values between `width` and `stride` stay
/// zero, because matmuls read whole blocks.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The name that messages give it. Nothing is looked up by this name.
    pub label: &'static str,
    pub width: u32,
    pub buffer: Buffer,
    /// A tensor has one row for each token, or one for each of a token's experts or heads.
    pub(super) rows_per_token: u32,
    /// Whether the tensor belongs to a branch that runs concurrently with the main one.
    pub(super) is_concurrent: bool,
    /// Clones have the same id, and no other tensor has it.
    pub(super) id: usize,
}

impl Tensor {
    /// Allocates a tensor that shares its memory with no other.
    pub fn new(allocator: impl Into<Allocator>, label: &'static str, rows: usize, width: u32) -> Result<Self> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let bytes = rows as u64 * u64::from(width.next_multiple_of(BLOCK)) * 4;
        let buffer = allocator.into().buffer(label, bytes)?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Self { label, width, buffer, rows_per_token: 1, is_concurrent: false, id })
    }

    /// Returns the distance between two rows, in values.
    pub fn stride(&self) -> u32 {
        self.width.next_multiple_of(BLOCK)
    }

    /// Returns the distance between two rows, in vec4s.
    pub(super) fn vec4s(&self) -> u32 {
        self.stride() / 4
    }

    /// Returns the distance between the first rows of two tokens, in vec4s.
    pub(super) fn token_vec4s(&self) -> u32 {
        self.rows_per_token * self.vec4s()
    }

    /// Returns the number of rows that the buffer has room for.
    pub fn rows(&self) -> u64 {
        self.buffer.bytes() / (4 * u64::from(self.stride()))
    }
}

/// A buffer with a row for each token that one layer leaves for a later one. When the layers are on different devices,
/// the engine sends it from one pipeline stage to the next.
#[derive(Clone, Debug)]
pub struct IntermediateTensor {
    pub buffer: Buffer,
    pub row_bytes: usize,
}

impl From<Tensor> for IntermediateTensor {
    fn from(tensor: Tensor) -> Self {
        Self { row_bytes: 16 * tensor.token_vec4s() as usize, buffer: tensor.buffer }
    }
}
