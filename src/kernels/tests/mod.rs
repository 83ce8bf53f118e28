//! Each kernel against a plain twin in f64.

mod attention;
mod embed;
mod harness;
mod place_heads;
mod product;
mod sample;
mod self_check;
