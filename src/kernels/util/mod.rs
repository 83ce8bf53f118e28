//! The embedding look-up, copies and other small operations.

mod add_table_rows;
mod bandwidth;
mod collectives;
mod copy_blocks;
mod copy_rows;
mod embedding;
mod random_init;
#[cfg(feature = "cli")]
mod round_trip;
mod tables;

pub use add_table_rows::add_table_rows;
pub use bandwidth::copy_bytes_per_second;
pub use collectives::{all_reduce, gather};
pub use copy_blocks::{CopyList, copy_blocks};
pub use copy_rows::{RowCopy, RowMapping, copy_rows};
pub use embedding::{EmbeddedToken, TableShard, embedding, sharded_embedding};
#[cfg(feature = "cli")]
pub use round_trip::all_reduce_seconds;
pub(super) use tables::{padded, transposed};
