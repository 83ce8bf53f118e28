//! MoE dispatch: the top-k experts of each token, and in a large batch their order by expert.

use std::ops::Range;

use crate::Result;
use crate::gpu::{Buffer, Dispatch};
use crate::kernels::matmul::expert_tile_tokens;
use crate::kernels::{DynamicDims, MAX_ROWS, Recorder, Scratch};

/// The routers keep a score for each expert in workgroup memory.
pub const MAX_EXPERTS: u32 = 1024;
/// The routers keep a token's top-k in workgroup memory.
pub const MAX_EXPERTS_PER_TOKEN: u32 = 64;

static TOP_K_IDS: Scratch = Scratch::new("top-k ids");
static EXPERT_TILES: Scratch = Scratch::new("expert tiles");
static SORTED_IDS: Scratch = Scratch::new("tokens sorted by expert");

/// The experts that each token of a step goes through.
#[derive(Clone)]
pub struct Routing {
    pub top_k: u32,
    pub(in crate::kernels) experts: u32,
    /// The combine takes only these experts. Under tensor parallelism, the other ranks add the others.
    pub combined_experts: Range<u32>,
    /// `[tokens, top_k]` pairs of an expert and its weight, as in `shaders/lib/moe_routing.wgsl`.
    pub(in crate::kernels) top_k_ids: Buffer,
    /// Only a large batch is sorted.
    sorted: Option<Sorted>,
}

/// The pairs of a token and an expert, grouped into tiles of one expert each.
#[derive(Clone)]
struct Sorted {
    tiles: Buffer,
    ids: Buffer,
    tile_tokens: u32,
}

/// What a routing is for. Routings of different kinds are in use at the same time, so each kind has its own buffers.
#[derive(Clone, Copy)]
pub(in crate::kernels) enum RoutingKind {
    Experts,
    /// The routing leads to the LoRA matrices of the experts that a router chose.
    LoraOfExperts,
    /// The routing leads to all of a LoRA's matrices: one for a dense matrix, or one for each head.
    Lora {
        matrices: u32,
    },
}

impl RoutingKind {
    fn scratch_instance(self) -> usize {
        match self {
            Self::Experts => 0,
            Self::LoraOfExperts => 1,
            Self::Lora { matrices } => 2 + matrices as usize,
        }
    }
}

/// What a router writes.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct RoutingShape {
    pub kind: RoutingKind,
    pub experts: u32,
    pub top_k: u32,
    /// Whether it routes the step's outputs, and not all of its tokens.
    pub at_outputs: bool,
}

impl RoutingShape {
    /// Returns the shape for the router of a MoE layer.
    pub fn of_experts(experts: u32, top_k: u32) -> Self {
        Self { kind: RoutingKind::Experts, experts, top_k, at_outputs: false }
    }
}

/// Tells how many tiles of tokens a grouped matmul has to launch.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct ExpertTiles {
    top_k: u32,
    experts: u32,
    tile_tokens: u32,
}

impl ExpertTiles {
    /// Returns an upper bound, since the last tile of each expert may be partly filled.
    pub fn count(self, tokens: u32) -> u32 {
        let pairs = tokens * self.top_k;
        pairs.min(pairs / self.tile_tokens + self.experts)
    }
}

impl Routing {
    pub(in crate::kernels) fn is_sorted(&self) -> bool {
        self.sorted.is_some()
    }

    /// Returns the most tokens that a tile has. Where the tokens are not sorted, each is a tile of its own.
    pub(in crate::kernels) fn tile_tokens(&self) -> u32 {
        self.sorted.as_ref().map_or(1, |sorted| sorted.tile_tokens)
    }

    pub(in crate::kernels) fn tiles(&self) -> ExpertTiles {
        ExpertTiles { top_k: self.top_k, experts: self.experts, tile_tokens: self.tile_tokens() }
    }

    pub(in crate::kernels) fn bind(&self, dispatch: Dispatch<DynamicDims>) -> Dispatch<DynamicDims> {
        let dispatch = dispatch.bind("assignments", &self.top_k_ids);
        match &self.sorted {
            Some(sorted) => dispatch.bind("expert_tiles", &sorted.tiles).bind("sorted_assignments", &sorted.ids),
            None => dispatch,
        }
    }
}

/// Records a kernel that writes the top-k ids, and then [`moe_align`].
pub(in crate::kernels) fn route(
    recorder: &mut Recorder,
    router: Dispatch<DynamicDims>,
    shape: RoutingShape,
) -> Result<Routing> {
    let bytes = 8 * MAX_ROWS as u64 * u64::from(shape.top_k);
    let top_k_ids = recorder.workspace.buffer(&TOP_K_IDS, shape.kind.scratch_instance(), bytes)?;
    recorder.push(router.bind("assignments", &top_k_ids))?;
    moe_align(recorder, top_k_ids, shape)
}

/// Sorts the top-k ids of a large batch by expert, so that a GEMM tile reads one expert's weights.
pub(in crate::kernels) fn moe_align(
    recorder: &mut Recorder,
    top_k_ids: Buffer,
    shape: RoutingShape,
) -> Result<Routing> {
    let RoutingShape { kind, experts, top_k, at_outputs } = shape;
    assert!(experts <= MAX_EXPERTS, "{experts} experts are too many to sort");
    let config = recorder.config;
    let mut routing = Routing { top_k, experts, combined_experts: 0..experts, top_k_ids, sorted: None };
    if !config.is_large_batch() {
        return Ok(routing);
    }
    let tile_tokens = expert_tile_tokens(config, experts, top_k, !matches!(kind, RoutingKind::Experts));
    let pairs = MAX_ROWS as u64 * u64::from(top_k);
    let tile_count = pairs / u64::from(tile_tokens) + u64::from(experts);
    routing.sorted = Some(Sorted {
        tiles: recorder.workspace.buffer(&EXPERT_TILES, kind.scratch_instance(), 12 * tile_count)?,
        ids: recorder.workspace.buffer(&SORTED_IDS, kind.scratch_instance(), 4 * pairs)?,
        tile_tokens,
    });
    let variant = config
        .reduction("moe/moe_align", 256)
        .switch("OUTPUT_ROWS", at_outputs)
        .int("EXPERTS_PER_TOKEN", top_k)
        .int("EXPERTS", experts)
        .int("TILE_TOKENS", tile_tokens);
    recorder.push(routing.bind(Dispatch::new(variant, |_| [1; 3])))?;
    Ok(routing)
}
