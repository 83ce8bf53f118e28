//! Atomic writes: a file or a folder appears whole, or whatever was at its path stays as it was.
//!
//! Everything is first written as a hidden draft on the destination's file system, and then renamed. A draft is removed
//! when it is dropped, and a program's signal handler can remove all of them with [`remove_open_drafts`]. A draft that
//! survives a crash is no longer locked, which is how [`clear_abandoned_drafts`] tells it from one that is in use.

mod draft;
mod file;
mod folder;

#[cfg(feature = "cli")]
pub use draft::{clear_abandoned_drafts, remove_open_drafts};
#[cfg(feature = "hub")]
pub use file::AtomicFile;
#[cfg(feature = "cli")]
pub use file::follow_links;
pub use file::write;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub use file::write_private;
pub use folder::AtomicFolder;
