mod error;
mod gpu;
mod kernels;

pub use error::{Error, Result};
pub use gpu::{DeviceSummary, Gpu, GpuOptions, devices};
pub use wgpu;
