//! The matmul operations, and the dispatches that they become.

use super::gather_columns::gather_columns;
use super::selection::{self, GridOrder, Kernel};
use super::split_k::{partial_sums, split_k_reduce};
use super::{Encoded, Encoding, Epilogue, MatmulInput, gemv, lora};
use crate::Result;
use crate::gpu::{Dispatch, folded};
use crate::kernels::grid::Axis;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{Bucket, DynamicDims, Matrix, Recorder, Routing, Scratch, Tensor};

pub(super) static SUMS_BEFORE_ACTIVATION: Scratch = Scratch::new("sums before the activation");

/// Which matrix of a stack each input row meets. `shaders/lib/matmul_tile.wgsl` has the same three cases.
#[derive(Clone, Copy)]
pub(super) enum Batching<'a> {
    Dense,
    Experts(&'a Routing),
    /// The input has a row for each head, and the stack has a matrix for each.
    Heads,
}

/// A matmul, apart from its input and its kernel.
#[derive(Clone, Copy)]
pub(super) struct Matmul<'a> {
    pub matrix: &'a Matrix,
    pub batching: Batching<'a>,
    pub epilogue: Epilogue,
    pub output: &'a Tensor,
}

/// Computes `epilogue(matrix · input + bias)` for each token, with the token's LoRA if the plan has any.
pub fn matmul(
    recorder: &mut Recorder,
    matrix: &Matrix,
    input: &mut MatmulInput,
    epilogue: Epilogue,
    output: &Tensor,
) -> Result<()> {
    let op = Matmul { matrix, batching: Batching::Dense, epilogue, output };
    let kernels = for_each_format(matrix, |view| selection::for_dense(recorder.config, view, input.state()));
    record(recorder, op, input, kernels)
}

/// Records a router's logits in a scratch tensor, and returns that. For a single token the router applies its input's
/// norm itself. If the experts read the same input, it so runs beside the dispatch that normalises that for them.
pub fn router_logits(
    recorder: &mut Recorder,
    matrix: &Matrix,
    input: &mut MatmulInput,
    experts_read_input: bool,
    scratch: &'static Scratch,
) -> Result<Tensor> {
    let config = recorder.config;
    let with_norm =
        gemv::with_norm(config, matrix, input.state()).filter(|_| !config.with_lora && matrix.input_squares.is_none());
    let Some(kernel) = with_norm else {
        let logits = recorder.tensor(scratch, matrix.rows)?;
        return router_matmul(recorder, matrix, input, &logits).map(|()| logits);
    };
    let logits = recorder.concurrent_tensor(scratch, matrix.rows)?;
    let op = Matmul { matrix, batching: Batching::Dense, epilogue: Epilogue::Store, output: &logits };
    let mut before_norm = input.clone();
    if experts_read_input {
        input.encode(recorder, Encoding::F32)?;
    }
    record(recorder, op, &mut before_norm, vec![(matrix.clone(), kernel)])?;
    Ok(logits)
}

/// Multiplies by a small matrix in f32 at any precision, because a router's choice can hang on the last digits.
pub fn router_matmul(recorder: &mut Recorder, matrix: &Matrix, input: &mut MatmulInput, output: &Tensor) -> Result<()> {
    let op = Matmul { matrix, batching: Batching::Dense, epilogue: Epilogue::Store, output };
    let kernels = for_each_format(matrix, |view| selection::for_router(recorder.config, view));
    record(recorder, op, input, kernels)
}

/// Multiplies each token by each of its top-k experts (a grouped GEMM). `output` has a row for each of a token's
/// experts. `input` has such rows too, or one row that the token's experts share.
pub fn expert_matmul(
    recorder: &mut Recorder,
    experts: &Matrix,
    routing: &Routing,
    input: &mut MatmulInput,
    epilogue: Epilogue,
    output: &Tensor,
) -> Result<()> {
    let op = Matmul { matrix: experts, batching: Batching::Experts(routing), epilogue, output };
    let kernels =
        for_each_format(experts, |view| selection::for_experts(recorder.config, view, input.state(), routing));
    record(recorder, op, input, kernels)
}

/// Multiplies each head by its own matrix. `output` has a row for each head, or else the heads side by side.
pub(in crate::kernels) fn head_matmul(
    recorder: &mut Recorder,
    matrices: &Matrix,
    input: &mut MatmulInput,
    output: &Tensor,
) -> Result<()> {
    let op = Matmul { matrix: matrices, batching: Batching::Heads, epilogue: Epilogue::Store, output };
    let kernels = for_each_format(matrices, |view| selection::for_dense(recorder.config, view, input.state()));
    record(recorder, op, input, kernels)
}

/// A view of each format of a matrix, with the kernel that it gets.
pub(super) type Kernels = Vec<(Matrix, Kernel)>;

pub(super) fn for_each_format(matrix: &Matrix, select: impl Fn(&Matrix) -> Kernel) -> Kernels {
    let with_kernel = |view| {
        let kernel = select(&view);
        (view, kernel)
    };
    matrix.by_format().into_iter().map(with_kernel).collect()
}

fn record(recorder: &mut Recorder, op: Matmul, input: &mut MatmulInput, kernels: Kernels) -> Result<()> {
    assert_shapes(recorder.config.bucket, op, input);
    if let Some(squares) = &op.matrix.input_squares {
        squares.record(recorder, op, input)?;
    }
    match op.matrix.loras.first() {
        Some(lora) if recorder.config.with_lora => lora::record_with_lora(recorder, op, lora, input, kernels),
        _ => record_base(recorder, op, input, kernels),
    }
}

pub(super) fn assert_shapes(bucket: Bucket, op: Matmul, input: &MatmulInput) {
    let Matmul { matrix, batching, epilogue, output } = op;
    assert!(!epilogue.is_gated() || matrix.rows.is_multiple_of(2), "a gated matrix has pairs of rows");
    if let Some(bias) = &matrix.bias {
        assert_holds(bias, matrix.rows, "a matrix's bias");
    }
    output.assert_distinct(&input.tensor);

    let input_shape = Shape::tokens(bucket, matrix.input_width);
    let width = epilogue.output_width(matrix);
    let output_shape =
        |width| if input.gathers_outputs { Shape::outputs(bucket, width) } else { Shape::tokens(bucket, width) };
    match batching {
        Batching::Dense => {
            assert_eq!(matrix.experts, 1, "a dense matmul takes one matrix");
            input.tensor.assert_shape(input_shape);
            output.assert_shape(output_shape(width));
        }
        Batching::Experts(routing) => {
            assert_eq!(matrix.experts, routing.experts, "the router chooses among the experts of the stack");
            let is_shared = input.tensor.rows_per_token == 1;
            input.tensor.assert_shape(input_shape.rows_per_token(if is_shared { 1 } else { routing.top_k }));
            output.assert_shape(output_shape(width).rows_per_token(routing.top_k));
        }
        Batching::Heads => {
            input.tensor.assert_shape(input_shape.rows_per_token(matrix.experts));
            if output.rows_per_token == matrix.experts {
                output.assert_shape(output_shape(width).rows_per_token(matrix.experts).or_wider());
            } else {
                output.assert_shape(output_shape(matrix.experts * width));
            }
        }
    }
}

/// Records a matmul without any LoRA.
pub(super) fn record_base(
    recorder: &mut Recorder,
    op: Matmul,
    input: &mut MatmulInput,
    kernels: Kernels,
) -> Result<()> {
    let mut gathered = gather_columns(recorder, input, op.matrix)?;
    let input = gathered.as_mut().unwrap_or(input);
    let k_splits = kernels[0].1.k_splits;
    // All formats write into the same partial sums, so they must agree on their number. A matmul on a concurrent branch
    // needs no split-K, since other kernels fill the device beside it.
    let may_split = !op.output.is_concurrent && kernels.iter().all(|(_, kernel)| kernel.k_splits == k_splits);
    let k_splits = if may_split { k_splits } else { 1 };
    let sums = if k_splits > 1 {
        Some(partial_sums(recorder, k_splits, op.matrix.rows)?)
    } else if op.epilogue.is_gated() && !op.matrix.keeps_pairs_together() {
        Some(recorder.expanded_tensor(&SUMS_BEFORE_ACTIVATION, op.output.rows_per_token, op.matrix.rows)?)
    } else {
        None
    };
    let first = sums.as_ref().map_or(op, |sums| Matmul { epilogue: Epilogue::Store, output: sums, ..op });
    for (view, kernel) in kernels {
        record_shards(recorder, Matmul { matrix: &view, ..first }, input, Kernel { k_splits, ..kernel }, None)?;
    }
    sums.as_ref().map_or(Ok(()), |sums| split_k_reduce(recorder, sums, k_splits, op.epilogue, op.output))
}

/// Records one dispatch for each shard of the matrix. A kernel that quantises its result writes `int8_output`.
pub(super) fn record_shards(
    recorder: &mut Recorder,
    op: Matmul,
    input: &mut MatmulInput,
    kernel: Kernel,
    int8_output: Option<&Encoded>,
) -> Result<()> {
    let Matmul { matrix, batching, epilogue, output } = op;
    let Kernel { variant, encoding, tile_tokens, tile_rows, k_splits, grid_order, skips_unused_tokens } = kernel;
    let routing = if let Batching::Experts(routing) = batching { Some(routing) } else { None };
    // A LoRA of per-head matrices runs as experts whose results may lie side by side in a row, as heads do.
    let heads = match batching {
        Batching::Dense => 1,
        Batching::Experts(routing) => routing.top_k / output.rows_per_token,
        Batching::Heads => matrix.experts,
    };
    let experts_per_input_row = routing.map_or(1, |routing| routing.top_k / input.tensor.rows_per_token);
    let has_partial_tiles = skips_unused_tokens && matches!(batching, Batching::Dense);
    let variant = epilogue
        .specialise(variant)
        .switch("BIAS", matrix.bias.is_some() || matrix.has_expert_biases)
        .switch("EXPERT_BIAS", matrix.has_expert_biases)
        .switch("EXPERTS", routing.is_some())
        .switch("SORTED", routing.is_some_and(Routing::is_sorted))
        .switch("PARTIAL_TILES", has_partial_tiles)
        .switch("OUTPUT_ROWS", has_partial_tiles && input.gathers_outputs)
        .int("K_SPLITS", k_splits)
        .int("PART_ROWS", if k_splits > 1 { recorder.config.bucket.capacity() } else { 0 })
        .switch("BY_HEAD", matches!(batching, Batching::Heads))
        .int("ASSIGNMENTS_PER_INPUT", experts_per_input_row)
        .int("TILE_TOKENS", tile_tokens)
        .int("HEADS", heads)
        .int("OUTPUT_HEAD_STRIDE", if output.rows_per_token > 1 { output.stride() } else { matrix.rows })
        .int("OUTPUT_STRIDE", output.stride() * if routing.is_some() { 1 } else { output.rows_per_token });
    let encoded = input.encode(recorder, encoding)?;
    let expert_tiles = routing.map(Routing::tiles);

    for shard in &matrix.shards {
        let row_tiles = shard.rows.div_ceil(tile_rows);
        let grid = move |dims: &DynamicDims| {
            let token_tiles = match expert_tiles {
                Some(tiles) => tiles.count(dims.rows),
                None => heads * dims.rows.div_ceil(tile_tokens),
            };
            match grid_order {
                GridOrder::WeightRowsFirst => {
                    let [x, y, _] = folded(row_tiles);
                    [x, y, token_tiles * k_splits]
                }
                GridOrder::TokensFirst => [token_tiles, row_tiles, k_splits],
            }
        };
        let dispatch = Dispatch::new(matrix.specialise(variant.clone(), shard), grid);
        let mut dispatch = shard.bind(encoded.bind(dispatch)).bind("bias", &matrix.bias).bind("output", &output.buffer);
        if let Some(Encoded { values, scales, .. }) = int8_output {
            dispatch = dispatch.bind("int8_output", values).bind("output_scales", scales);
        }
        let mut weight_bytes = u64::from(shard.experts * shard.rows) * matrix.format.row_bytes(matrix.columns);
        if let Some(routing) = routing {
            dispatch = routing.bind(dispatch);
            // The profile assumes that the tokens spread evenly over the experts.
            let experts_read = (recorder.config.bucket.capacity() * routing.top_k).min(matrix.experts);
            weight_bytes = weight_bytes * u64::from(experts_read) / u64::from(matrix.experts);
        }
        let stack = if matrix.experts > 1 { format!("{}x", shard.experts) } else { String::new() };
        let dispatch = dispatch.reading(&format!("{stack}{}x{}", shard.rows, matrix.columns), weight_bytes);
        match grid_order {
            GridOrder::WeightRowsFirst => recorder.push(dispatch)?,
            GridOrder::TokensFirst => recorder.push_foldable(dispatch, Axis::Y)?,
        }
    }
    Ok(())
}
