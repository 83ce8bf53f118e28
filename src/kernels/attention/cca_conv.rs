//! The front half of compressed convolutional attention (CCA): from the projections to the queries and the KV cache.

use super::rope::fixed_point;
use super::{Heads, KvCache, QUERIES};
use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::split_sum::SplitSum;
use crate::kernels::util::transposed;
use crate::kernels::{DynamicDims, Recorder, Tensor};

/// The most positions that a causal convolution may span.
pub const MAX_CONV_KERNEL: u32 = 8;

/// The shape of one CCA layer.
#[derive(Clone, Copy, Debug)]
pub struct CcaShape {
    pub heads: Heads,
    /// So many of the values' last channels come from the token before. It is a multiple of 4.
    pub delayed_values: u32,
    /// The kernel sizes of the depthwise convolution, and of the convolution within each head.
    pub conv_kernels: [u32; 2],
}

impl CcaShape {
    /// Returns the shape of a whole layer, which delays half of its values.
    pub fn new(heads: Heads, conv_kernels: [u32; 2]) -> Self {
        Self { heads, delayed_values: heads.kv_width() / 2, conv_kernels }
    }

    /// Returns the channels that are convolved: those of all queries and keys.
    pub fn channels(self) -> u32 {
        self.heads.query_width() + self.heads.kv_width()
    }

    /// Returns the f32 values of one sequence's recurrent state: the convolutions' history and the delayed values.
    pub fn state_values(self) -> u64 {
        u64::from((self.conv_kernels[0] + self.conv_kernels[1] - 2) * self.channels() + self.delayed_values.max(4))
    }

    fn table_values(self, rotary_pairs: u32) -> u32 {
        let per_channel = 3 + self.conv_kernels[0] + self.heads.size * self.conv_kernels[1];
        self.channels() * per_channel + self.heads.kv_width() + 4 * rotary_pairs + self.heads.kv
    }
}

/// The small weights of one CCA layer.
pub struct CcaWeights {
    /// The bias of the fused projection. This kernel adds it, since it is also the first token's delayed value.
    pub projection_bias: Vec<f32>,
    /// The convolutions' weights are `[channels, kernel size]` and `[channels, head size, kernel size]`.
    pub weights: [Vec<f32>; 2],
    pub biases: [Vec<f32>; 2],
    /// Each KV head's key is multiplied by its temperature.
    pub temperatures: Vec<f32>,
}

impl CcaWeights {
    /// Lays the weights out as the shader's `table`. RoPE's inverse frequencies are in it too, since the kernel has no
    /// binding left for them.
    pub fn table(self, frequencies: &[f64]) -> Vec<f32> {
        let channels = self.biases[0].len();
        let weights = self.weights.map(|weights| transposed(&weights, weights.len() / channels));
        let as_floats = |(whole, fraction): (u32, f32)| [(whole >> 16) as f32, (whole & 0xffff) as f32, fraction, 0.0];
        let frequencies = frequencies.iter().copied().map(fixed_point).flat_map(as_floats).collect();
        [self.projection_bias, self.biases.concat(), weights.concat(), frequencies, self.temperatures].concat()
    }
}

/// One CCA layer's buffers.
pub struct CcaBuffers<'a> {
    pub table: &'a Buffer,
    /// The recurrent state is `[slots, state_values]`.
    pub state: &'a Buffer,
    pub cache: KvCache<'a>,
}

/// Takes rows of `[queries | keys | current values | delayed values]`, writes the recurrent state and the KV cache, and
/// returns the queries.
pub fn cca_conv(
    recorder: &mut Recorder,
    qkv: &Tensor,
    shape: CcaShape,
    rotary_pairs: u32,
    buffers: CcaBuffers,
) -> Result<Tensor> {
    let (config, heads) = (recorder.config, shape.heads);
    assert!(shape.conv_kernels.iter().all(|size| (1..=MAX_CONV_KERNEL).contains(size)), "{shape:?}");
    assert!(heads.query.is_multiple_of(heads.kv), "{shape:?}");
    assert!(shape.delayed_values.is_multiple_of(4) && 2 * rotary_pairs <= heads.size, "{shape:?}");
    qkv.assert_shape(Shape::tokens(config.bucket, shape.channels() + heads.kv_width()));
    assert_holds(buffers.table, shape.table_values(rotary_pairs), "a CCA layer's table");
    assert_holds(buffers.state, shape.state_values(), "a CCA layer's state");

    let queries = recorder.tensor(&QUERIES, heads.query_width())?;
    let head_vec4s = heads.size / 4;
    let slices = (1..=config.widest_workgroup() / head_vec4s).rfind(|slices| head_vec4s.is_multiple_of(*slices));
    let slices = slices.unwrap_or(1).max(config.caps.min_barrier_threads.div_ceil(head_vec4s));
    // With few rows, the heads alone are too few workgroups to read the weights quickly.
    let is_split = config.bucket.capacity() <= 4 && !config.caps.software && (64..=256).contains(&heads.size);
    let (slices, parts) = if is_split { (4, (head_vec4s / 4).min(8)) } else { (slices, 1) };
    // The rows of a tile share each load of the weights. They get the workgroup memory that the threads' own leaves.
    let tile_bytes = config.caps.workgroup_bytes.min(20 << 10).saturating_sub(20 * slices * head_vec4s + 16);
    let row_bytes = 4 * heads.size * (shape.conv_kernels[1] + 1);
    let tile = if config.is_large_batch() { (tile_bytes / row_bytes).clamp(1, 8) } else { 1 };
    let variant = heads
        .specialise(config, Variant::new("attention/cca_conv"), &queries)
        .switch("ONE_ROW", config.bucket.capacity() == 1)
        .switch("ROTARY", rotary_pairs > 0)
        .int("ROTARY_PAIRS", rotary_pairs)
        .int("INPUT_VEC4S", qkv.vec4s())
        .int("SHIFTED_VEC4S", shape.delayed_values / 4)
        .int("FIRST_KERNEL", shape.conv_kernels[0])
        .int("SECOND_KERNEL", shape.conv_kernels[1])
        .switch("SPLIT", is_split)
        .int("PARTS", parts)
        .int("TILE", tile)
        .int("SLICES", slices)
        .int("THREADS", slices * head_vec4s);
    // Each query head and key head has a workgroup, and one more writes the values.
    let grid = move |dims: &DynamicDims| [heads.query + heads.kv + 1, dims.rows.div_ceil(tile), parts];
    let mut dispatch = Dispatch::new(variant, grid);
    if is_split {
        let sum = SplitSum { sums_per_row: heads.query + heads.kv, parts, threads: slices * head_vec4s };
        dispatch = sum.bind(recorder, dispatch)?;
    }
    let dispatch = dispatch
        .bind("input", &qkv.buffer)
        .bind("table", buffers.table)
        .bind("state", buffers.state)
        .bind("queries", &queries.buffer)
        .bind("keys", buffers.cache.keys)
        .bind("values", buffers.cache.values);
    recorder.push(dispatch)?;
    Ok(queries)
}
