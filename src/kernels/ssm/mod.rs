//! Recurrent layers with a matrix of state for each head: Mamba-2 and Gated DeltaNet.

mod delta_net;
mod gated_norm;
mod mamba2;

pub use delta_net::{
    DeltaNetBuffers, DeltaNetShape, DeltaNetWeights, HeadOrder, MAX_DELTA_HEAD_SIZE, delta_net_state_update,
    gated_delta_net,
};
pub use mamba2::{MAX_STATE_SIZE, MambaBuffers, MambaShape, MambaWeights, mamba2, selective_scan};
