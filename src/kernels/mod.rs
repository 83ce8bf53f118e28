//! The GPU operations. The folders here mirror those of `shaders/`.
//!
//! An operation is a function that takes a [`Recorder`], asserts the shapes of its arguments, chooses a kernel from the
//! plan's [`PlanConfig`], and appends the dispatches. Nothing runs until the recorded plan is compiled and replayed.
//! Activations pass between operations as [`Tensor`] and [`MatmulInput`] handles, and their memory belongs to the
//! [`Workspace`]. `matmul/selection.rs` explains how kernels are chosen.

mod attention;
mod format;
mod grid;
mod grouped;
mod iq3_grid;
mod matmul;
mod matrix;
mod mla;
mod moe;
mod norm;
mod plan_config;
mod pooling;
mod recorder;
mod sampling;
mod self_check;
mod shapes;
mod sources;
mod speculation;
mod split_sum;
mod ssm;
mod step;
mod tensor;
#[cfg(test)]
mod tests;
mod util;
mod workspace;

pub use attention::{
    Causality, CcaBuffers, CcaShape, CcaWeights, Heads, KvCache, KvFormat, KvSource, MAX_CONV_KERNEL, MAX_HEAD_SIZE,
    QUERIES, QkTransform, Qkv, Rope, Softmax, TemperatureTuning, cca_conv, flash_attention, rope_and_cache,
};
pub use format::{BLOCK, Format, GROUP, PackedRows};
pub use grouped::{Codes, Grouped, Offsets, SUPER_BLOCK, Scales};
pub use iq3_grid::IQ3_GRID;
pub use matmul::{
    Epilogue, Gating, InputSquares, Lora, MatmulInput, MlpMatrices, expert_matmul, matmul, mlp_activations,
    router_logits, router_matmul,
};
pub use matrix::{ExpertCounts, Matrix, NO_INPUT, Segment};
pub use mla::{
    Columns, IndexerInputs, IndexerShape, MAX_INDEX_HEAD_SIZE, MAX_INDEX_TOP_K, MAX_KV_LORA_RANK, MAX_ROPE_HEAD_DIM,
    MlaLayer, MlaShape, Selection, indexer, mla_attention, mla_cache_write,
};
pub use moe::{
    MAX_EXPERTS, MAX_EXPERTS_PER_TOKEN, MAX_MLP_ROUTER_CLASSES, MAX_MLP_ROUTER_WIDTH, MlpRouterBuffers, MlpRouterSpec,
    MlpRouterWeights, RouterSpec, Routing, ScoringFunc, SharedOutput, moe_combine, router_linear, router_mlp,
};
pub use norm::{
    EmbeddingBlend, ExpertBranch, NormKind, NormOutputs, PostNormResidual, PostNormWeights, ResidualChange,
    ResidualScaleWeights, RmsNorm, ScaledSum, SublayerOutput, add_normed_slices, layer_norm, layer_norm_table,
    post_norm_residual, residual_scale_gemv, residual_scale_norm,
};
pub use plan_config::{Bucket, PlanConfig, Precision};
pub use pooling::{PoolerActivation, PoolingMode, PoolingParams, pool, pooler_activation};
pub use recorder::Recorder;
pub use sampling::{LogprobRequest, LogprobResult, MAX_TOP_LOGPROBS, Sampler, SamplerRows, logprobs, sample};
pub use self_check::{CHECKED_FORMATS, check_format, check_sampling, format_variants};
pub use sources::{library, library_hash};
pub use speculation::{
    BlockConv, BlockConvSide, CandidateSelector, MAX_CANDIDATES, block_conv, block_draft_sampling, rejection_sampling,
    scatter_logits,
};
pub use ssm::{
    DeltaNetBuffers, DeltaNetShape, DeltaNetWeights, HeadOrder, MAX_DELTA_HEAD_SIZE, MAX_STATE_SIZE, MambaBuffers,
    MambaShape, MambaWeights, delta_net_state_update, gated_delta_net, mamba2, selective_scan,
};
#[cfg(test)]
pub use step::Row;
pub use step::{
    DynamicDims, MAX_ROWS, MAX_SPANS, MAX_VERIFY_ROWS, PAGE_TOKENS, SampleParams, Span, Step, TOKEN_NONE,
    TOKEN_PLACEHOLDER, ring_pages,
};
pub use tensor::{IntermediateTensor, Tensor};
#[cfg(feature = "cli")]
pub use util::all_reduce_seconds;
pub use util::{
    CopyList, EmbeddedToken, RowCopy, RowMapping, TableShard, add_table_rows, all_reduce, copy_blocks,
    copy_bytes_per_second, copy_rows, embedding, gather, sharded_embedding,
};
pub use workspace::{Scratch, Workspace};
