//! Flash attention over the paged KV cache, RoPE and the KV cache write.

pub(super) mod cca_conv;
pub(super) mod flash_attention;
pub(super) mod rope_and_cache;
