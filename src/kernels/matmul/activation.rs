//! The first matmul of an MLP, whose activated result only the second one reads.

use super::launch::{Batching, Matmul, assert_shapes, expert_matmul, matmul, record_shards};
use super::{Encoded, Encoding, Epilogue, MatmulInput, gemv, selection};
use crate::Result;
use crate::kernels::{Bucket, Matrix, Recorder, Routing, Tensor};

/// The two matrices of an MLP, or the two stacks of a layer's experts.
#[derive(Clone, Copy)]
pub struct MlpMatrices<'a> {
    pub up: &'a Matrix,
    pub activation: Epilogue,
    pub down: &'a Matrix,
}

/// Computes `activation(up · input)`, with each token's experts if there is a `routing`, and returns it as the input of
/// `down`. For a single token in int8, the same dispatch quantises it, and `output` itself is not written.
pub fn mlp_activations(
    recorder: &mut Recorder,
    mlp: MlpMatrices,
    routing: Option<&Routing>,
    input: &mut MatmulInput,
    output: &Tensor,
) -> Result<MatmulInput> {
    let (config, MlpMatrices { up, activation, down }) = (recorder.config, mlp);
    let takes_int8 = |matrix| selection::preferred_encoding(config, matrix) == Encoding::Int8;
    // A block of outputs must not reach over two shards.
    let has_whole_rows = up.shards.iter().all(|shard| shard.rows == up.rows && shard.format == up.format);
    if config.bucket != Bucket::of(1) || !has_whole_rows || !takes_int8(up) || !takes_int8(down) {
        match routing {
            Some(routing) => expert_matmul(recorder, up, routing, input, activation, output)?,
            None => matmul(recorder, up, input, activation, output)?,
        }
        return Ok(MatmulInput::plain(output));
    }
    let op = Matmul {
        matrix: up,
        batching: routing.map_or(Batching::Dense, Batching::Experts),
        epilogue: activation,
        output,
    };
    assert_shapes(config.bucket, op, input);
    let kernel = gemv::quantizing(config, up, activation, routing.map_or(1, |routing| routing.top_k));
    let quantized = Encoded::allocate(recorder, output, Encoding::Int8)?;
    record_shards(recorder, op, input, kernel, Some(&quantized))?;
    Ok(MatmulInput::encoded_only(output, quantized))
}
