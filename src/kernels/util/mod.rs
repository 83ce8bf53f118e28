//! The embedding look-up, copies and other small operations.

#[cfg(feature = "cli")]
pub(super) mod bandwidth;
pub(super) mod copy_blocks;
pub(super) mod copy_rows;
pub(super) mod embedding;
pub(super) mod tables;
