//! What LoRAs add to a matmul. They run as experts do: each token meets only the matrices of its own LoRA.

use super::launch::{Batching, Kernels, Matmul, SUMS_BEFORE_ACTIVATION, expert_matmul, for_each_format, record_base};
use super::split_k::split_k_reduce;
use super::{Epilogue, MatmulInput, selection};
use crate::Result;
use crate::gpu::Variant;
use crate::kernels::grid::per_item;
use crate::kernels::moe::{RoutingKind, RoutingShape, route};
use crate::kernels::{Matrix, Recorder, Routing, Scratch};

static LOW_RANK: Scratch = Scratch::new("LoRA A outputs");

/// The update `B · A · x` of all loaded LoRAs to one matrix. Both are stacks: for one LoRA after the other, they have a
/// matrix for each expert of the base matrix.
#[derive(Debug)]
pub struct Lora {
    /// Each A is `[rank, columns]`.
    pub a: Matrix,
    /// Each B is `[rows, rank]`, and has been multiplied by the LoRA's scale.
    pub b: Matrix,
}

/// Records `epilogue(W · x + B · A · x)`.
pub(super) fn record_with_lora(
    recorder: &mut Recorder,
    op: Matmul,
    lora: &Lora,
    input: &mut MatmulInput,
    kernels: Kernels,
) -> Result<()> {
    let lora_shape = (lora.b.experts, lora.b.rows, lora.b.columns);
    assert_eq!(lora_shape, (lora.a.experts, op.matrix.rows, lora.a.rows), "B fits A and the base matrix");

    let routing = &route_to_loras(recorder, op, lora.a.experts, input.gathers_outputs)?;
    let low_rank = &recorder.expanded_tensor(&LOW_RANK, routing.top_k, lora.a.rows)?;
    expert_matmul(recorder, &lora.a, routing, input, Epilogue::Store, low_rank)?;

    // An activation has to wait until the update has been added.
    let (sums, base_epilogue) = if op.epilogue.is_linear() {
        (op.output.clone(), op.epilogue)
    } else if input.gathers_outputs {
        // The LM head is too wide to have a row for every token of the largest step.
        let rows = recorder.config.bucket.written_rows();
        (recorder.tensor_with_rows(&SUMS_BEFORE_ACTIVATION, rows, op.matrix.rows)?, Epilogue::Store)
    } else {
        (recorder.expanded_tensor(&SUMS_BEFORE_ACTIVATION, routing.top_k, op.matrix.rows)?, Epilogue::Store)
    };
    record_base(recorder, Matmul { epilogue: base_epilogue, output: &sums, ..op }, input, kernels)?;

    let low_rank = &mut MatmulInput::plain(low_rank);
    let update =
        Matmul { matrix: &lora.b, batching: Batching::Experts(routing), epilogue: Epilogue::Add, output: &sums };
    let kernels = for_each_format(&lora.b, |b| selection::for_experts(recorder.config, b, low_rank.state(), routing));
    record_base(recorder, update, low_rank, kernels)?;
    if !op.epilogue.is_linear() {
        split_k_reduce(recorder, &sums, 1, op.epilogue, op.output)?;
    }
    Ok(())
}

/// Routes each token to its LoRA's matrices. `stack` is the number of matrices of all LoRAs together.
fn route_to_loras(recorder: &mut Recorder, op: Matmul, stack: u32, at_outputs: bool) -> Result<Routing> {
    let matrices = op.matrix.experts;
    assert!(stack.is_multiple_of(matrices), "each LoRA has a matrix for each of the base matrix's");
    let base_routing = if let Batching::Experts(routing) = op.batching { Some(routing) } else { None };
    // Without a router, the routing is the same in every layer.
    if base_routing.is_none()
        && let Some(known) = recorder.lora_routings.get(&matrices)
    {
        return Ok(known.clone());
    }
    let (kind, top_k) = match base_routing {
        Some(routing) => (RoutingKind::LoraOfExperts, routing.top_k),
        None => (RoutingKind::Lora { matrices }, matrices),
    };
    let variant = Variant::new("matmul/lora_route")
        .switch("ROUTED", base_routing.is_some())
        .switch("OUTPUT_ROWS", at_outputs)
        .int("ADAPTERS", stack / matrices)
        .int("EXPERTS", matrices)
        .int("EXPERTS_PER_TOKEN", top_k);
    let router = per_item(variant, top_k).bind("routed", base_routing.map(|routing| &routing.top_k_ids));
    let routing = route(recorder, router, RoutingShape { kind, experts: stack, top_k, at_outputs })?;
    if base_routing.is_none() {
        recorder.lora_routings.insert(matrices, routing.clone());
    }
    Ok(routing)
}
