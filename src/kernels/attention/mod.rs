//! Flash attention over the paged KV cache, RoPE and the KV cache write.

mod cca_conv;
mod flash_attention;
mod flash_kernel;
mod heads;
mod kv_format;
mod rope;
mod rope_and_cache;
mod work;

pub use cca_conv::{CcaBuffers, CcaShape, CcaWeights, MAX_CONV_KERNEL, cca_conv};
pub(super) use flash_attention::{Attention, record_attention};
pub use flash_attention::{Causality, Softmax, flash_attention};
pub use heads::{Heads, KvCache, MAX_HEAD_SIZE, QUERIES};
pub use kv_format::KvFormat;
pub use rope::Rope;
pub use rope_and_cache::{KvSource, QkTransform, Qkv, TemperatureTuning, rope_and_cache};
