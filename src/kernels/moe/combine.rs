//! The weighted sum of the outputs of a token's experts.

use super::Routing;
use crate::Result;
use crate::gpu::{Dispatch, Variant};
use crate::kernels::grid::per_item;
use crate::kernels::shapes::Shape;
use crate::kernels::{DynamicDims, Epilogue, Recorder, Tensor};

/// The output of the expert that every token goes through.
#[derive(Clone, Copy)]
pub struct SharedOutput<'a> {
    pub output: &'a Tensor,
    /// The output is multiplied by the sigmoid of the last column of this tensor.
    pub gate: Option<&'a Tensor>,
}

/// Computes `Σ weight · expert output + shared output` for each token, and stores it in `output` or adds it. A token that
/// skips the experts has its row of `skipped` as their output, or else zeros.
pub fn moe_combine(
    recorder: &mut Recorder,
    routing: &Routing,
    expert_outputs: &Tensor,
    skipped: Option<&Tensor>,
    shared: Option<SharedOutput>,
    epilogue: Epilogue,
    output: &Tensor,
) -> Result<()> {
    assert!(epilogue.is_linear(), "the combine applies no activation");
    let shape = Shape::tokens(recorder.config.bucket, output.width);
    output.assert_shape(shape);
    expert_outputs.assert_shape(shape.rows_per_token(routing.top_k));
    let (shared_output, gate) = (shared.map(|shared| shared.output), shared.and_then(|shared| shared.gate));
    for tensor in shared_output.into_iter().chain(skipped) {
        tensor.assert_shape(shape);
    }
    if let Some(gate) = gate {
        gate.assert_shape(Shape::tokens(recorder.config.bucket, gate.width));
    }

    let variant = Variant::new("moe/moe_combine")
        .switch("ADD", epilogue == Epilogue::Add)
        .switch("SKIPPED", skipped.is_some())
        .switch("SHARED", shared_output.is_some())
        .switch("SHARED_GATE", gate.is_some())
        .int("GATE_COLUMN", gate.map_or(0, |gate| gate.width - 1))
        .int("GATE_STRIDE", gate.map_or(0, Tensor::stride))
        .int("VEC4S", output.vec4s());
    let dispatch = bind_expert_outputs(per_item(variant, output.vec4s()), routing, expert_outputs)
        .bind("skipped", skipped.map(|skipped| &skipped.buffer))
        .bind("shared_output", shared_output.map(|shared| &shared.buffer))
        .bind("gate_logits", gate.map(|gate| &gate.buffer))
        .bind("output", &output.buffer);
    recorder.push(dispatch)
}

/// Completes the dispatch of a kernel that imports `lib/moe_sum`.
pub(in crate::kernels) fn bind_expert_outputs(
    mut dispatch: Dispatch<DynamicDims>,
    routing: &Routing,
    expert_outputs: &Tensor,
) -> Dispatch<DynamicDims> {
    dispatch.variant = dispatch
        .variant
        .switch("SOME_EXPERTS", routing.combined_experts != (0..routing.experts))
        .int("FIRST_COMBINED", routing.combined_experts.start)
        .int("COMBINED_EXPERTS", routing.combined_experts.len() as u32)
        .int("EXPERTS_PER_TOKEN", routing.top_k)
        .int("EXPERTS", routing.experts);
    routing.bind(dispatch).bind("expert_outputs", &expert_outputs.buffer)
}
