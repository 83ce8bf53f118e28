//! Gated DeltaNet between its two projections: the causal convolution, the gated delta rule and the gated RMS norm.
//!
//! Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2025). Decode spans take one dispatch for all three, in any
//! bucket. Prefill spans take the chunked form, whose solve runs for all chunks in parallel.

use serde::Deserialize;

use super::gated_norm::{gated_rms_norm, with_int8_groups};
use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::util::transposed;
use crate::kernels::{DynamicDims, MAX_ROWS, MatmulInput, PlanConfig, Recorder, RmsNorm, Scratch, Tensor};

/// `delta_step` keeps a head's state in registers, and `delta_chunk_scan` keeps a slice of it in workgroup memory.
pub const MAX_DELTA_HEAD_SIZE: u32 = 256;
/// The tokens of one chunk, as in `shaders/lib/delta_net.wgsl`.
const CHUNK: u32 = 32;
/// `delta_chunk_solve` leaves so many values for each token and value head: two rows of a chunk, and a vec4.
const SOLVED_VALUES: u32 = 2 * CHUNK + 4;

static OUTPUT: Scratch = Scratch::new("DeltaNet output");
static CONVOLVED: Scratch = Scratch::new("DeltaNet q, k and v");
static SOLVED: Scratch = Scratch::new("DeltaNet chunk matrices");

/// Says which key head a value head uses, where there are fewer of those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HeadOrder {
    /// The value heads of one key head follow each other, as in transformers.
    #[default]
    Grouped,
    /// The value heads take the key heads in turn, as in llama.cpp.
    Tiled,
}

/// The shape of one Gated DeltaNet layer.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNetShape {
    /// The heads of the queries and of the keys. Their number divides `value_heads`.
    pub key_heads: u32,
    pub value_heads: u32,
    /// The two sizes of heads are multiples of 4, up to [`MAX_DELTA_HEAD_SIZE`].
    pub key_size: u32,
    pub value_size: u32,
    /// The kernel size of the causal convolution.
    pub conv_kernel: u32,
    pub head_order: HeadOrder,
}

impl DeltaNetShape {
    /// Returns the channels of all value heads together.
    pub fn value_width(self) -> u32 {
        self.value_heads * self.value_size
    }

    /// Returns the channels that are convolved: q, k and v.
    pub fn conv_dim(self) -> u32 {
        2 * self.key_heads * self.key_size + self.value_width()
    }

    /// Returns the width of the input projection, `[z | q, k and v | b | a]`.
    pub fn projection_size(self) -> u32 {
        self.value_width() + self.conv_dim() + 2 * self.value_heads
    }

    /// Returns the f32 values of one sequence's convolution state, and of its matrices S.
    pub fn state_values(self) -> [u64; 2] {
        [(self.conv_kernel - 1).max(1) * self.conv_dim(), self.key_size * self.value_width()].map(u64::from)
    }

    /// Returns where the norm's weight starts in the table.
    fn norm_offset(self) -> u32 {
        self.conv_kernel * self.conv_dim()
    }
}

/// The small weights of one Gated DeltaNet layer.
pub struct DeltaNetWeights {
    /// The convolution's weights are `[conv_dim, kernel size]`.
    pub conv_weight: Vec<f32>,
    /// The norm's weight has a value for each channel of a value head.
    pub norm_weight: Vec<f32>,
    /// `dt_bias` and `A_log` each have a value for each value head.
    pub dt_bias: Vec<f32>,
    pub a_log: Vec<f32>,
}

impl DeltaNetWeights {
    /// Lays the weights out as the shaders' `table`.
    pub fn table(self, shape: DeltaNetShape) -> Vec<f32> {
        let rates = self.a_log.iter().map(|log| log.exp().min(f32::MAX)).collect();
        [transposed(&self.conv_weight, shape.conv_kernel as usize), self.norm_weight, self.dt_bias, rates].concat()
    }
}

/// One Gated DeltaNet layer's buffers. Each state has a row for each slot.
#[derive(Clone, Copy)]
pub struct DeltaNetBuffers<'a> {
    pub table: &'a Buffer,
    pub conv_state: &'a Buffer,
    pub delta_state: &'a Buffer,
}

/// Takes the input projection to the normalised and gated output, and writes the recurrent state.
pub fn gated_delta_net(
    recorder: &mut Recorder,
    input: &Tensor,
    shape: DeltaNetShape,
    buffers: DeltaNetBuffers,
    epsilon: f32,
) -> Result<MatmulInput> {
    let (config, layer) = (recorder.config, Bindings::new(recorder, input, shape, buffers)?);
    let (step, result) = with_int8_groups(recorder, step(config, shape, epsilon), &layer.output, shape.value_size)?;
    recorder.push(layer.bind(step))?;
    if config.is_large_batch() {
        record_chunks(recorder, &layer)?;
        let norm = RmsNorm { weight: buffers.table, epsilon };
        let mut norm = gated_rms_norm(config, norm, shape.value_heads, shape.value_size, DynamicDims::prefill_rows);
        norm.variant = norm
            .variant
            .switch("PREFILL_ONLY", true)
            .switch("NORM_BEFORE_GATE", true)
            .switch("SHARED_WEIGHT", true)
            .int("WEIGHT_OFFSET", shape.norm_offset());
        // The two kernels write their own rows of one int8 copy.
        let (norm, _) = with_int8_groups(recorder, norm, &layer.output, shape.value_size)?;
        recorder.push(layer.bind(norm))?;
    }
    Ok(result)
}

/// Does as [`gated_delta_net`], for a caller that needs only the state.
pub fn delta_net_state_update(
    recorder: &mut Recorder,
    input: &Tensor,
    shape: DeltaNetShape,
    buffers: DeltaNetBuffers,
    epsilon: f32,
) -> Result<()> {
    let (config, layer) = (recorder.config, Bindings::new(recorder, input, shape, buffers)?);
    recorder.push(layer.bind(step(config, shape, epsilon)))?;
    if config.is_large_batch() {
        record_chunks(recorder, &layer)?;
    }
    Ok(())
}

/// Returns the dispatch for the decode spans.
fn step(config: PlanConfig, shape: DeltaNetShape, epsilon: f32) -> Dispatch<DynamicDims> {
    // Each thread adds up all parts, so more than 8 would cost more in workgroup memory than they save in registers.
    let value_vec4s = shape.value_size / 4;
    let parts = match config.caps.software {
        true => 2,
        false if shape.key_size.is_multiple_of(8) && value_vec4s <= 32 => 8,
        false => 4,
    };
    let variant = Variant::new("ssm/delta_step")
        .switch("SORTED_SPANS", config.is_large_batch())
        .float("EPSILON", epsilon)
        .int("PARTS", parts)
        .int("THREADS", (parts * value_vec4s).max(config.caps.min_barrier_threads).next_multiple_of(16));
    Dispatch::new(variant, move |dims: &DynamicDims| [shape.value_heads, dims.decode_spans, 1])
}

/// Records the convolution and the chunked delta rule for the prefill spans. They leave the output before its norm.
fn record_chunks(recorder: &mut Recorder, layer: &Bindings) -> Result<()> {
    const CONV_THREADS: u32 = 128;
    let shape = layer.shape;
    // Neighbouring threads read the same channel of different rows. An odd stride puts those in different banks.
    let channel_vec4s = (shape.conv_dim() / 4) | 1;
    let mut rows_of =
        |scratch, values: u32| recorder.workspace.buffer(scratch, 0, MAX_ROWS as u64 * 4 * u64::from(values));
    let convolved = rows_of(&CONVOLVED, 4 * channel_vec4s)?;
    let solved = rows_of(&SOLVED, shape.value_heads * SOLVED_VALUES)?;

    // The state of a slice takes up to 8 KiB of workgroup memory.
    let slice = if shape.key_size <= 128 { 16 } else { 8 };
    let key_batch = 1 << (shape.key_size / 4).trailing_zeros().min(3);
    let variant_of = |file| Variant::new(file).int("CHANNEL_VEC4S", channel_vec4s);
    let conv = variant_of("ssm/causal_conv1d").switch("PREFILL_ONLY", true).int("THREADS", CONV_THREADS);
    let scan = variant_of("ssm/delta_chunk_scan").int("SLICE", slice).int("KEY_BATCH", key_batch);
    let stages = [
        Dispatch::new(conv, move |dims: &DynamicDims| {
            [shape.conv_dim().div_ceil(CONV_THREADS), dims.prefill_rows(), 1]
        }),
        Dispatch::new(variant_of("ssm/delta_chunk_solve"), move |dims: &DynamicDims| {
            [shape.value_heads, dims.prefill_spans() + dims.prefill_rows().div_ceil(CHUNK), 1]
        }),
        Dispatch::new(scan, move |dims: &DynamicDims| {
            [shape.value_size.div_ceil(slice), shape.value_heads, dims.prefill_spans()]
        }),
    ];
    for stage in stages {
        recorder.push(layer.bind(stage).bind("channels", &convolved).bind("solved", &solved))?;
    }
    Ok(())
}

/// What every kernel of the layer takes.
struct Bindings<'a> {
    input: &'a Tensor,
    output: Tensor,
    shape: DeltaNetShape,
    buffers: DeltaNetBuffers<'a>,
}

impl<'a> Bindings<'a> {
    fn new(
        recorder: &mut Recorder,
        input: &'a Tensor,
        shape: DeltaNetShape,
        buffers: DeltaNetBuffers<'a>,
    ) -> Result<Self> {
        let fits = |size: u32| size.is_multiple_of(4) && size <= MAX_DELTA_HEAD_SIZE;
        assert!(fits(shape.key_size) && fits(shape.value_size), "{shape:?}");
        assert!(shape.value_heads.is_multiple_of(shape.key_heads), "{shape:?}");
        input.assert_shape(Shape::tokens(recorder.config.bucket, shape.projection_size()));
        let table_values = shape.norm_offset() + shape.value_size + 2 * shape.value_heads;
        assert_holds(buffers.table, table_values, "a DeltaNet layer's table");
        let [conv_values, delta_values] = shape.state_values();
        assert_holds(buffers.conv_state, conv_values, "a DeltaNet layer's convolution state");
        assert_holds(buffers.delta_state, delta_values, "a DeltaNet layer's state");
        Ok(Self { input, output: recorder.tensor(&OUTPUT, shape.value_width())?, shape, buffers })
    }

    fn bind(&self, mut dispatch: Dispatch<DynamicDims>) -> Dispatch<DynamicDims> {
        let Self { input, output, shape, buffers } = self;
        dispatch.variant = dispatch
            .variant
            .int("KEY_HEADS", shape.key_heads)
            .int("VALUE_HEADS", shape.value_heads)
            .int("KEY_SIZE", shape.key_size)
            .int("VALUE_SIZE", shape.value_size)
            .switch("TILED_HEADS", shape.head_order == HeadOrder::Tiled)
            .int("CONV_KERNEL", shape.conv_kernel)
            .int("CHANNELS", shape.conv_dim())
            .int("FIRST_CHANNEL", shape.value_width())
            .int("INPUT_STRIDE", input.stride())
            .int("OUTPUT_STRIDE", output.stride());
        dispatch
            .bind("conv_state", buffers.conv_state)
            .bind("delta_state", buffers.delta_state)
            .bind("input", &input.buffer)
            .bind("table", buffers.table)
            .bind("output", &output.buffer)
    }
}
