//! State space models: the selective scan of Mamba-2.

mod mamba2;

pub use mamba2::{MAX_STATE_SIZE, MambaBuffers, MambaShape, MambaWeights, mamba2, selective_scan};
