//! An LLM inference engine whose kernels are all WGSL on wgpu.
//!
//! Open a [`Gpu`] and a [`Checkpoint`], and load an [`Engine`] from them. The engine takes token ids and gives token
//! ids; [`chat`] turns messages into those, and those into text. [`embedding`] has embedding models and rerankers.
//!
//! ```no_run
//! use warpweft::{Checkpoint, Engine, EngineOptions, Event, Gpu, GpuOptions, Prompt, Request};
//!
//! # async fn example() -> warpweft::Result<()> {
//! let gpu = Gpu::open(&GpuOptions::default()).await?;
//! let checkpoint = Checkpoint::open("SmolLM2-135M-Instruct").await?;
//! let mut engine = Engine::load(&gpu, &checkpoint, &EngineOptions::default(), &mut |_| {}).await?;
//! engine.submit(Request::generate(Prompt::Ids(vec![1, 4093, 198]), 16))?;
//! while !engine.is_idle() {
//!     for (_, event) in engine.next_events().await? {
//!         if let Event::Token { id, .. } = event {
//!             println!("{id}");
//!         }
//!     }
//! }
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

#[cfg(not(target_arch = "wasm32"))]
mod atomic;
pub mod chat;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod config;
#[cfg(feature = "desktop")]
#[doc(hidden)]
pub mod desktop;
pub mod embedding;
mod engine;
mod error;
#[cfg(test)]
mod fuzz;
mod gpu;
mod kernels;
#[cfg(test)]
mod layering;
mod layers;
mod models;
mod parallel;
mod printable;
mod protocol;
#[cfg(any(feature = "cli", feature = "http", feature = "web"))]
mod runtime;
#[cfg(feature = "http")]
mod server;
#[cfg(test)]
mod testing;
#[cfg(all(feature = "web", target_arch = "wasm32"))]
mod web;
mod weights;

pub use engine::{
    CheckReport, CheckResult, Draft, Engine, EngineOptions, Event, FinishReason, Inspection, Logprobs, Occupancy,
    Parallelism, Precompile, Prompt, Request, RequestId, Sampling, check, inspect,
};
#[cfg(not(target_arch = "wasm32"))]
pub use engine::{calibrate, quantize, quantize_calibrated, read_imatrix};
pub use error::{Alternatives, DoesNotFit, Error, FormatSize, ModelChoice, RequestError, Result, SeveralModels};
pub use gpu::{ArithmeticRates, DeviceSummary, Gpu, GpuFeature, GpuOptions, devices};
pub use kernels::{KvFormat, Precision};
#[cfg(not(target_arch = "wasm32"))]
pub use weights::Calibration;
#[cfg(all(feature = "hub", not(target_arch = "wasm32")))]
pub use weights::HubFiles;
pub use weights::{Checkpoint, Progress, Quant};
/// The version of wgpu that [`Gpu::from_device`] takes.
pub use wgpu;
