//! The tensors that one layer or plan writes and another reads, besides the residual stream.
//!
//! Each is a type of its own, and that type is the only way to its memory. A layer that holds a handle therefore reads
//! what the holder of an equal handle wrote, and no other code can write there by accident.

use super::Pass;
use crate::Result;
use crate::kernels::{MAX_ROWS, MAX_SPANS, Scratch, Tensor};

macro_rules! shared_tensor {
    ($(#[$doc:meta])* $name:ident, $label:literal, $rows:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name {
            pub width: u32,
        }

        impl $name {
            pub fn tensor(self, pass: &mut Pass) -> Result<Tensor> {
                static SCRATCH: Scratch = Scratch::new($label);
                pass.recorder.tensor_with_rows(&SCRATCH, $rows, self.width)
            }
        }
    };
}

shared_tensor! {
    /// The normalised residual stream, in a model whose layers end with the next layer's input norm.
    NormedHidden, "normalised hidden states", MAX_ROWS
}

shared_tensor! {
    /// The blend of [`NormedHidden`] and [`TokenEmbedding`], from which the next layer makes its values.
    BlendedHidden, "blended hidden states", MAX_ROWS
}

shared_tensor! {
    /// The tokens' scaled embeddings, which the first layer keeps for all later ones.
    TokenEmbedding, "token embeddings", MAX_ROWS
}

shared_tensor! {
    /// The tokens' per-layer embeddings, with a slice for each layer.
    PerLayerInputs, "per-layer inputs", MAX_ROWS
}

shared_tensor! {
    /// The state that each layer's MLP router leaves for the next layer's.
    RouterState, "router state", MAX_ROWS
}

shared_tensor! {
    /// The inputs of some of the target's layers, side by side, which a draft reads (as in EAGLE-3).
    AuxHiddenStates, "aux hidden states", MAX_ROWS
}

shared_tensor! {
    /// A draft's residual stream, which its forward pass leaves for the plan that samples its tokens.
    DraftResidual, "the draft's residual stream", MAX_ROWS
}

shared_tensor! {
    /// The hidden state that each sequence slot keeps from one draft step to the next.
    SavedHiddenState, "saved hidden states", MAX_SPANS
}

impl AuxHiddenStates {
    /// Returns the handle for these layers of a target with this hidden size.
    pub fn of(layers: &[usize], hidden_size: u32) -> Self {
        Self { width: layers.len() as u32 * hidden_size }
    }
}
