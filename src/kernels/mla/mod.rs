//! Multi-head latent attention (MLA), and the indexer of sparse attention.

mod absorb;
mod indexer;
mod latent_attention;

pub(super) use absorb::AbsorbedWeights;
pub use indexer::{Columns, IndexerInputs, IndexerShape, MAX_INDEX_HEAD_SIZE, MAX_INDEX_TOP_K, Selection, indexer};
#[cfg(test)]
pub(super) use indexer::{INDEXER_SCORE_BYTES, ScoreBuffer, indexer_top_k};
pub use latent_attention::{MAX_KV_LORA_RANK, MAX_ROPE_HEAD_DIM, MlaLayer, MlaShape, mla_attention, mla_cache_write};
