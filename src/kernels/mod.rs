//! The operations. Each has a module here, which picks a variant from the device's `Caps` and the shapes, and its WGSL
//! in `shaders/`.

mod accept;
mod attend;
mod attention;
#[cfg(feature = "cli")]
mod bandwidth;
mod block_draft;
mod convolve_heads;
mod copy_within;
mod embed;
mod experts;
mod format;
mod index;
mod latent;
mod low_rank;
mod mamba;
mod matrix;
mod merge;
mod prepare;
mod product;
mod recorder;
mod sample;
mod sandwich;
mod self_check;
mod sources;
mod splice;
mod step;
mod tables;
#[cfg(test)]
mod tests;
mod tiling;
mod workspace;

pub use attention::{HeadEncoding, Heads, KvCache, MAX_HEAD_SIZE};
#[cfg(feature = "cli")]
pub use bandwidth::copy_bytes_per_second;
pub use block_draft::{BlockConvolution, MAX_CANDIDATES, Selector};
pub use convolve_heads::{ConvolutionBuffers, ConvolutionWeights, ConvolvedHeads, MAX_TAPS};
pub use copy_within::CopyList;
pub use experts::{
    LinearRule, MAX_CHOSEN, MAX_EXPERTS, MAX_MLP_ROUTER_CLASSES, MAX_MLP_ROUTER_WIDTH, MlpRouterWeights, MlpRule,
    Routing, Scores,
};
pub use format::{BLOCK, Format, GROUP, PackedRows};
pub use index::{INDEX_SCORE_BYTES, IndexInputs, IndexShape, MAX_INDEX_SIZE, MAX_TOP_K, Selection};
pub use latent::{HeadMatrices, LatentShape, Latents, MAX_LATENT_SIZE, MAX_ROTARY_SIZE, Rope};
pub use low_rank::LowRank;
pub use mamba::{MAX_STATE_SIZE, MambaBuffers, MambaShape, MambaWeights};
pub use matrix::Matrix;
pub use merge::{MergeWeights, NormKind, Update};
pub use prepare::{Operand, RmsNorm};
pub use product::Epilogue;
pub use recorder::{Bucket, Precision, Recorder};
pub use sample::{Answer, Inquiry, MAX_ALTERNATIVES, Sampler};
pub use sandwich::{SandwichOutputs, SandwichWeights, StreamChange};
pub use self_check::working_caps;
#[cfg(test)]
pub use sources::library;
pub use splice::{Splice, SplicedRows};
pub use step::{
    Draw, Extent, MAX_ROUND_ROWS, MAX_ROWS, MAX_SPANS, PAGE_TOKENS, Row, Span, Step, TOKEN_FED, TOKEN_NONE, ring_pages,
};
pub use workspace::{Crossing, Tensor, Workspace};
