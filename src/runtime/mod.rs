//! What the front ends share: naming and finding models, the catalogue, what fits a GPU, and the wording of figures.
//!
//! The command line, the server, the desktop app and the web package are siblings on top of this module. Nothing in it
//! knows about HTTP, flags or widgets.

#[cfg(any(feature = "desktop", feature = "web"))]
pub mod catalogue;
#[cfg(any(feature = "desktop", feature = "web"))]
pub mod fit;
#[cfg(any(feature = "cli", feature = "desktop", feature = "web"))]
pub mod gguf_choice;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod size;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod source;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod speed;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod terminal;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod text_file;
#[cfg(feature = "http")]
pub mod worker;
