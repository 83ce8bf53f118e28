//! What the front ends share: naming and finding models, the catalogue, what fits a GPU, and the wording of figures.
//!
//! The command line, the server, the desktop app and the web package are siblings on top of this module. Nothing in it
//! knows about HTTP, flags or widgets.

#[cfg(any(feature = "cli", feature = "desktop", feature = "web"))]
pub mod catalogue;
// Each front end uses only a part of this module.
#[cfg(any(feature = "cli", feature = "desktop", feature = "web"))]
#[allow(dead_code)]
pub mod conversation;
#[cfg(any(feature = "desktop", feature = "web"))]
pub mod fit;
#[cfg(any(feature = "cli", feature = "desktop", feature = "web"))]
pub mod gguf_choice;
#[cfg(feature = "markdown")]
pub mod markdown;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "pdf")]
pub mod pdf;
#[cfg(feature = "http")]
#[cfg_attr(not(feature = "server"), allow(dead_code, reason = "the desktop app serves one model"))]
pub mod pool;
#[cfg(any(feature = "desktop", feature = "web"))]
pub mod search;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod size;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod source;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod speed;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod store;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod terminal;
#[cfg(any(feature = "cli", feature = "desktop", feature = "web"))]
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub mod text_file;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub mod versioned;
#[cfg(feature = "http")]
pub mod worker;
