//! These tests compare each kernel with a plain twin in f64.

mod attention;
mod delta_net;
mod embedding;
mod formats;
mod grids;
mod harness;
mod input_squares;
mod matmul;
mod mla;
mod mlp;
mod moe;
mod norm;
mod pooling;
mod recording;
mod recurrent_state;
mod sampling;
mod sequences;
mod split_k;
mod ssm;
