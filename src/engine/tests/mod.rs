//! The engine on the device. A family joins these tests by adding its folders to `tests/fixtures`.
//!
//! Compiling shader variants takes most of the time, and each shape, format, bucket and path has its own. So a test
//! that runs every fixture keeps to exact steps of 1, 7 or many rows, and the others take only some of each family.

mod adapters;
mod batching;
mod calibration;
mod costs;
mod devices;
mod drafts;
mod fixture;
mod generation;
mod gguf;
mod growth;
mod host_memory;
mod memory_plan;
mod precompile;
mod quantised;
mod random_models;
mod reference;
mod refusals;
mod releases;
mod shader_variants;
mod sliding_window_cache;
mod spills;
mod split;
mod tensor_parallel;
mod windows;
