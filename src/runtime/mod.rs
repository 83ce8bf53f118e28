//! What the front ends share: naming and finding models, the catalogue, what fits a GPU, and the wording of figures.
//!
//! The command line, the server, the desktop app and the web package are siblings on top of this module. Nothing in it
//! knows about HTTP, flags or widgets.

#[cfg(any(feature = "desktop", feature = "web"))]
#[allow(dead_code, reason = "each window uses part of it")]
pub mod catalogue;
#[cfg(feature = "server")]
pub mod worker;
