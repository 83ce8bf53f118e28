//! Which matrices get more than four bits in q4.
//!
//! An error costs most in the matrices that few others can make up for, or whose inputs have a few huge channels. They
//! are a small part of a large model, so that its size and its decode speed change little.

use crate::kernels::Format;
use crate::weights::schemes::quantiser::{FIVE_BITS, SIX_BITS};
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::Role;

/// One layer in so many counts as one of the last, up to [`MAX_LAST_LAYERS`].
const LAYERS_PER_LAST_LAYER: usize = 12;
const MAX_LAST_LAYERS: usize = 2;

/// Returns the format that q4 gives the manifest's matrix number `index`.
pub fn q4_format(manifest: &Manifest, index: usize) -> Format {
    let (spec, layers) = (&manifest.matrices[index], manifest.layer + 1);
    let last_layers = layers - (layers / LAYERS_PER_LAST_LAYER).min(MAX_LAST_LAYERS)..layers;
    match spec.role {
        Role::TiedHead => SIX_BITS,
        Role::Head | Role::AttentionInput => FIVE_BITS,
        // The last MLPs cancel the massive activations that the residual stream has carried since the first layers.
        Role::FeedForward if spec.experts == 1 && manifest.reads_matrix(&last_layers, index) => FIVE_BITS,
        Role::FeedForward | Role::Lookup | Role::Other => Format::Q4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::MatrixSpec;

    #[test]
    fn only_the_last_dense_mlps_of_a_deep_model_get_more_bits() {
        for (layers, expected) in [(4, &[][..]), (16, &[15]), (24, &[22, 23]), (80, &[78, 79])] {
            let mut manifest = Manifest::default();
            for layer in 0..layers {
                manifest.layer = layer;
                let dense = MatrixSpec::single("up".into(), 8, 8).with_role(Role::FeedForward);
                manifest.matrix(dense.clone());
                manifest.matrix(MatrixSpec::experts(vec![dense; 2]));
            }
            let favoured = (0..2 * layers).filter(|&index| q4_format(&manifest, index) != Format::Q4);
            assert!(favoured.eq(expected.iter().map(|layer| 2 * layer)), "{layers} layers");
        }
    }
}
