//! A router that is a small MLP, with a state that passes from layer to layer.

use super::{Routing, RoutingShape, route};
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::grid::per_row;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::split_sum::SplitSum;
use crate::kernels::{DynamicDims, Matrix, Recorder, Tensor};
use crate::{Error, Result};

/// The kernel has a thread for each class.
pub const MAX_MLP_ROUTER_CLASSES: u32 = 256;
/// The kernel keeps two vectors of the router's width in workgroup memory.
pub const MAX_MLP_ROUTER_WIDTH: u32 = 1024;
/// A workgroup of `router_mlp_split` has so many hidden units, and the square of that in threads.
const SLICE: u32 = 16;

/// The shape of an MLP router.
#[derive(Clone, Copy, Debug)]
pub struct MlpRouterSpec {
    pub experts: u32,
    /// The number of logits. It is one more than `experts` if a token may skip them.
    pub logits: u32,
    /// The number of experts that each token goes through.
    pub top_k: u32,
    /// The width of the hidden layers, a multiple of 4.
    pub width: u32,
    pub epsilon: f32,
    /// Whether the state of the previous layer's router is added to the input.
    pub adds_previous_state: bool,
}

/// The small weights of an MLP router.
pub struct MlpRouterWeights {
    pub norm_weight: Vec<f32>,
    /// The previous layer's state is multiplied by this.
    pub state_scale: Vec<f32>,
    pub hidden_biases: [Vec<f32>; 2],
    /// This is added to the probabilities for choosing, but not for weighting.
    pub balancing_bias: Vec<f32>,
}

impl MlpRouterWeights {
    /// Lays the weights out as the shader's `table`.
    pub fn table(self) -> Vec<f32> {
        [self.norm_weight, self.state_scale, self.hidden_biases.concat(), self.balancing_bias].concat()
    }
}

/// What one layer's router reads and writes, besides its input.
pub struct MlpRouterBuffers<'a> {
    /// Both hidden layers and the output layer, one below the other, in a float format.
    pub layers: &'a Matrix,
    pub table: &'a Buffer,
    /// The state that the previous layer's router left, which this one replaces.
    pub state: &'a Tensor,
}

/// Runs the router's MLP on `input`, and chooses each token's experts.
pub fn router_mlp(
    recorder: &mut Recorder,
    input: &Tensor,
    router: MlpRouterSpec,
    buffers: MlpRouterBuffers,
) -> Result<Routing> {
    let MlpRouterBuffers { layers, table, state } = buffers;
    let config = recorder.config;
    assert!(router.width.is_multiple_of(4) && router.width <= MAX_MLP_ROUTER_WIDTH, "{router:?}");
    assert!(router.top_k <= router.logits && router.logits <= MAX_MLP_ROUTER_CLASSES, "{router:?}");
    assert_eq!((layers.rows, layers.columns), (2 * router.width + router.logits, router.width), "{router:?}");
    input.assert_shape(Shape::tokens(config.bucket, router.width));
    state.assert_shape(Shape::tokens(config.bucket, router.width));
    assert_holds(table, 4 * router.width + router.logits, "a router's table");
    let [shard] = &layers.shards[..] else {
        return Err(Error::OutOfMemory("a router's matrices are too large for this device".into()));
    };

    let variant_of = |file| {
        layers
            .specialise(Variant::new(file), shard)
            .switch("HAS_ROUTER_STATE", router.adds_previous_state)
            .float("EPSILON", router.epsilon)
            .int("ROUTER_LOGITS", router.logits)
            .int("EXPERTS_PER_TOKEN", router.top_k)
            .int("VEC4S", router.width / 4)
    };
    let may_split = router.width <= SLICE * SLICE && router.logits <= 2 * SLICE;
    let dispatch = if may_split && !config.is_large_batch() && !config.caps.software {
        let sum = SplitSum { sums_per_row: 1, parts: router.width.div_ceil(SLICE), threads: SLICE * SLICE };
        let grid = move |dims: &DynamicDims| [sum.parts, dims.rows, 1];
        sum.bind(recorder, Dispatch::new(variant_of("moe/router_mlp_split"), grid))?
    } else {
        // A thread keeps up to eight packs in registers.
        let lanes = layers.row_packs().div_ceil(8).next_power_of_two();
        let threads = (1 << config.widest_workgroup().ilog2()).max(router.logits.next_power_of_two()).max(lanes);
        per_row(variant_of("moe/router_mlp").int("THREADS", threads).int("LANES", lanes))
    };
    let dispatch =
        shard.bind(dispatch).bind("input", &input.buffer).bind("table", table).bind("router_state", &state.buffer);
    route(recorder, dispatch, RoutingShape::of_experts(router.experts, router.top_k))
}
