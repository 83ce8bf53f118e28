//! Each kernel against a plain twin in f64.

mod attention;
mod choices;
mod convolve_heads;
mod embed;
mod experts;
mod harness;
mod index;
mod latent;
mod mamba;
mod merge;
mod place_heads;
mod product;
mod routers;
mod sample;
mod sandwich;
mod self_check;
mod sequences;
mod slots;
