//! The operations. Each has a module here, which picks a variant from the device's `Caps` and the shapes, and its WGSL
//! in `shaders/`.

mod attention;
mod format;
mod matmul;
mod matrix;
mod mla;
mod moe;
mod norm;
mod recorder;
mod sampling;
mod self_check;
mod sources;
mod speculation;
mod ssm;
mod step;
#[cfg(test)]
mod tests;
mod util;
mod workspace;

pub use attention::cca_conv::{ConvolutionBuffers, ConvolutionWeights, ConvolvedHeads, MAX_TAPS};
pub use attention::rope_and_cache::{HeadEncoding, Heads, KvCache, MAX_HEAD_SIZE};
pub use format::{BLOCK, Format, GROUP, PackedRows};
pub use matmul::launch::Epilogue;
pub use matmul::lora::LowRank;
pub use matrix::Matrix;
pub use mla::indexer::{INDEX_SCORE_BYTES, IndexInputs, IndexShape, MAX_INDEX_SIZE, MAX_TOP_K, Selection};
pub use mla::latent_attention::{HeadMatrices, LatentShape, Latents, MAX_LATENT_SIZE, MAX_ROTARY_SIZE, Rope};
pub use moe::routing::{
    LinearRule, MAX_CHOSEN, MAX_EXPERTS, MAX_MLP_ROUTER_CLASSES, MAX_MLP_ROUTER_WIDTH, MlpRouterWeights, MlpRule,
    Routing, Scores,
};
pub use norm::norm_quantize::{Operand, RmsNorm};
pub use norm::post_norm_residual::{SandwichOutputs, SandwichWeights, StreamChange};
pub use norm::residual_scale_norm::{MergeWeights, NormKind, Update};
pub use recorder::{Bucket, Precision, Recorder};
pub use sampling::sampler::{Answer, Inquiry, MAX_ALTERNATIVES, Sampler};
pub use self_check::working_caps;
#[cfg(test)]
pub use sources::library;
pub use speculation::block_draft::{BlockConvolution, MAX_CANDIDATES, Selector};
pub use ssm::mamba2::{MAX_STATE_SIZE, MambaBuffers, MambaShape, MambaWeights};
pub use step::{
    Draw, Extent, MAX_ROUND_ROWS, MAX_ROWS, MAX_SPANS, PAGE_TOKENS, Row, Span, Step, TOKEN_FED, TOKEN_NONE, ring_pages,
};
#[cfg(feature = "cli")]
pub use util::bandwidth::copy_bytes_per_second;
pub use util::copy_blocks::CopyList;
pub use util::copy_rows::{Splice, SplicedRows};
pub use workspace::{Crossing, Tensor, Workspace};
