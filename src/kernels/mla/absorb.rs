//! Takes `kv_b_proj` apart into the matrices that the absorbed form of latent attention multiplies by.

use std::sync::Arc;

use super::MlaShape;
use crate::Result;
use crate::gpu::{Dispatch, Gpu, Plan, Variant, folded};
use crate::kernels::{BLOCK, Format, Matrix, Recorder, sources};

/// The two halves of `kv_b_proj`, each a stack with a matrix for each head. They are f32 if exact, and else f16.
#[derive(Clone)]
pub(in crate::kernels) struct AbsorbedWeights {
    /// The keys' half, transposed to `[latent, nope]`, takes a query into the latent space.
    pub(super) w_uk: Arc<Matrix>,
    /// The values' half, `[value, latent]`, takes a head's result out of it.
    pub(super) w_uv: Arc<Matrix>,
}

/// Returns the absorbed weights of a layer. The first plan that needs them allocates and computes them, and the
/// workspace keeps them for the others.
pub(super) fn absorbed_weights(
    recorder: &mut Recorder,
    kv_b_proj: &Matrix,
    shape: MlaShape,
) -> Result<AbsorbedWeights> {
    let expected = (1, shape.heads * (shape.qk_nope_head_dim + shape.v_head_dim), shape.kv_lora_rank);
    assert_eq!((kv_b_proj.experts, kv_b_proj.rows, kv_b_proj.columns), expected, "`kv_b_proj` fits {shape:?}");
    let (workspace, source) = (&mut *recorder.workspace, kv_b_proj.shards[0].codes());
    if let Some((_, weights)) = workspace.absorbed_weights.iter().find(|(known, _)| known.is_same(source)) {
        return Ok(weights.clone());
    }

    let format = if recorder.config.is_exact() { Format::F32 } else { Format::F16 };
    // Each half of the matrix has its own half of any LoRA.
    let allocate = |half: usize, rows, columns| -> Result<Arc<Matrix>> {
        let label = "the absorbed kv_b_proj";
        let mut stack = Matrix::allocate_experts(&workspace.allocator, label, format, shape.heads, rows, columns)?;
        stack.loras.extend(kv_b_proj.loras.get(half).cloned());
        Ok(Arc::new(stack))
    };
    let weights = AbsorbedWeights {
        w_uk: allocate(0, shape.kv_lora_rank, shape.qk_nope_head_dim)?,
        w_uv: allocate(1, shape.v_head_dim, shape.kv_lora_rank)?,
    };
    if let Some(gpu) = workspace.allocator.gpu() {
        fill(gpu, kv_b_proj, shape, &weights)?;
    }
    workspace.absorbed_weights.push((source.clone(), weights.clone()));
    Ok(weights)
}

/// Submits the dispatches that dequantise `kv_b_proj` into `weights`. For one head after the other, it has the rows of
/// the key and then those of the value.
fn fill(gpu: &Gpu, kv_b_proj: &Matrix, shape: MlaShape, weights: &AbsorbedWeights) -> Result<()> {
    let mut dispatches = Vec::new();
    for (target, first_row) in [(&weights.w_uk, 0), (&weights.w_uv, shape.qk_nope_head_dim)] {
        let pitch = target.columns.next_multiple_of(BLOCK);
        for source_shard in &kv_b_proj.shards {
            for target_shard in &target.shards {
                let variant = kv_b_proj
                    .specialise(Variant::new("mla/absorb_kv_b_proj"), source_shard)
                    .switch("EXACT", target.format == Format::F32)
                    .switch("TRANSPOSED", first_row == 0)
                    .int("HEAD_ROWS", shape.qk_nope_head_dim + shape.v_head_dim)
                    .int("FIRST_ROW", first_row)
                    .int("FIRST_HEAD", target_shard.first_expert)
                    .int("HEADS", target_shard.experts)
                    .int("TARGET_ROWS", target.rows)
                    .int("TARGET_COLUMNS", target.columns)
                    .int("TARGET_PITCH", pitch);
                // A thread writes two values.
                let grid = folded((target_shard.experts * target.rows * pitch / 2).div_ceil(256));
                let dispatch = source_shard.bind(Dispatch::new(variant, move |_: &()| grid));
                dispatches.push(dispatch.bind("words", target_shard.codes()));
            }
        }
    }
    let mut commands = gpu.commands();
    commands.run(&Plan::compile(gpu, sources::library, dispatches)?, &());
    commands.submit();
    Ok(())
}
