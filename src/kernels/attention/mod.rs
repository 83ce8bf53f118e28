//! Flash attention over the paged KV cache, RoPE and the KV cache write.

mod cca_conv;
mod flash_attention;
mod heads;
mod rope;
mod rope_and_cache;

pub use cca_conv::{CcaBuffers, CcaShape, CcaWeights, MAX_CONV_KERNEL, cca_conv};
pub(super) use flash_attention::{Attention, record_attention};
pub use flash_attention::{Causality, flash_attention};
pub use heads::{Heads, KvCache, MAX_HEAD_SIZE, QUERIES};
pub use rope::Rope;
pub use rope_and_cache::{QkTransform, rope_and_cache};
