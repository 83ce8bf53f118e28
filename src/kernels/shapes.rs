//! Assertions on the shapes of an operation's arguments.
//!
//! Shaders are compiled without bounds checks, so a wrong shape would read or write other memory without any error.
//! Every operation therefore states what it expects while it is recorded. Configs have been validated by then, so a
//! failed assertion is a bug in a layer.

use super::{Bucket, Tensor};
use crate::gpu::Buffer;

/// What an operation expects of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    tokens: u32,
    rows_per_token: u32,
    width: u32,
    may_be_wider: bool,
}

impl Shape {
    /// Expects a row of `width` values for each token that the bucket may have.
    pub fn tokens(bucket: Bucket, width: u32) -> Self {
        Self::rows(bucket.capacity(), width)
    }

    /// Expects a row for each token that gets logits. In the large bucket the engine limits those to the rows that it
    /// has allocated, so only the least that it ever allocates can be checked.
    pub fn outputs(bucket: Bucket, width: u32) -> Self {
        Self::rows(bucket.capacity().min(Bucket::MAX_SMALL), width)
    }

    /// Expects at least so many rows.
    pub fn rows(rows: u32, width: u32) -> Self {
        Self { tokens: rows, rows_per_token: 1, width, may_be_wider: false }
    }

    /// Expects a row for each of a token's experts or heads.
    pub fn rows_per_token(self, rows_per_token: u32) -> Self {
        Self { rows_per_token, ..self }
    }

    /// Allows further columns, which the operation leaves alone.
    pub fn or_wider(self) -> Self {
        Self { may_be_wider: true, ..self }
    }
}

impl Tensor {
    #[track_caller]
    pub(super) fn assert_shape(&self, shape: Shape) {
        let Self { label, width, rows_per_token, .. } = *self;
        let width_fits = width == shape.width || (shape.may_be_wider && width > shape.width);
        assert!(width_fits, "`{label}` is {width} wide, and the operation needs {}", shape.width);
        assert_eq!(rows_per_token, shape.rows_per_token, "`{label}` has the wrong number of rows for each token");
        let needed = u64::from(shape.tokens * shape.rows_per_token);
        assert!(self.rows() >= needed, "`{label}` has {} rows, and the operation needs {needed}", self.rows());
    }

    /// One buffer cannot be bound both for reading and for writing.
    #[track_caller]
    pub(super) fn assert_distinct(&self, other: &Self) {
        assert_ne!(self.id, other.id, "`{}` is both an input and an output of the operation", self.label);
    }
}

/// Asserts that a buffer of weights or state has at least so many 32-bit values. A placeholder passes, because the
/// length of a table is not known until its values have been computed.
#[track_caller]
pub(super) fn assert_holds(buffer: &Buffer, values: impl Into<u64>, what: &str) {
    let (found, needed) = (buffer.bytes() / 4, values.into());
    assert!(found >= needed || buffer.is_placeholder(), "{what} has {found} values, and the operation needs {needed}");
}
