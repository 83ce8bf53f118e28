//! Where a checkpoint's bytes come from.

#[cfg(any(feature = "cli", feature = "desktop", feature = "web"))]
pub mod embedded;
#[cfg(not(target_arch = "wasm32"))]
pub mod folder;
#[cfg(all(feature = "hub", not(target_arch = "wasm32")))]
pub mod hub;
mod seeded;

use std::ops::{Deref, Range};
use std::pin::Pin;

use crate::error::Result;

/// A range of a file, mapped or in memory.
pub type Bytes = Box<dyn Deref<Target = [u8]> + Send + Sync>;

/// An answer that a [`Source`] is working on.
#[cfg(not(target_arch = "wasm32"))]
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;
/// An answer that a [`Source`] is working on. A browser's promises stay on their thread.
#[cfg(target_arch = "wasm32")]
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;

/// Named files that can be read in ranges.
pub trait Source: Send + Sync {
    /// Returns the length of `file` in bytes, or `None` if there is no such file.
    fn length<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>>;

    /// Reads exactly the bytes `range` of `file`.
    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Bytes>;

    /// Returns the names of the files, as far as the source can list them.
    fn names(&self) -> Pending<'_, Vec<String>>;
}
