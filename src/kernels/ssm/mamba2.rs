//! Mamba-2 between its two projections: the causal convolution, the selective scan and the gated RMS norm.
//!
//! Dao and Gu, "Transformers are SSMs" (2024). Prefill spans take the chunked scan, and decode spans update the state
//! token by token. In a small bucket the convolution is in the same dispatch as that update.

use super::gated_norm::{gated_rms_norm, with_int8_groups};
use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::grid::per_item;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::util::transposed;
use crate::kernels::{DynamicDims, MAX_ROWS, MatmulInput, Recorder, RmsNorm, Scratch, Tensor};

/// `selective_scan` keeps a slice of the state in workgroup memory, and `selective_state_update` keeps one in
/// registers.
pub const MAX_STATE_SIZE: u32 = 256;
/// The tokens of one chunk of the scan, as in `shaders/lib/mamba.wgsl`.
const CHUNK: u32 = 32;

static OUTPUT: Scratch = Scratch::new("Mamba output");
static CONVOLVED: Scratch = Scratch::new("Mamba x, B and C");
static CHUNK_CB: Scratch = Scratch::new("Mamba C·Bᵀ");

/// The shape of one Mamba-2 layer.
#[derive(Clone, Copy, Debug)]
pub struct MambaShape {
    pub heads: u32,
    /// The channels of a head, a multiple of 4.
    pub head_size: u32,
    /// The state of one channel: a multiple of 4, up to [`MAX_STATE_SIZE`].
    pub state_size: u32,
    /// The number of groups that have a B and a C of their own. It divides `heads`.
    pub groups: u32,
    /// The kernel size of the causal convolution.
    pub conv_kernel: u32,
}

impl MambaShape {
    /// Returns the channels of all heads together.
    pub fn intermediate_size(self) -> u32 {
        self.heads * self.head_size
    }

    /// Returns the channels that are convolved: x, B and C.
    pub fn conv_dim(self) -> u32 {
        self.intermediate_size() + 2 * self.groups * self.state_size
    }

    /// Returns the width of the input projection, `[gate | x, B and C | dt]`.
    pub fn projection_size(self) -> u32 {
        self.intermediate_size() + self.conv_dim() + self.heads
    }

    /// Returns the f32 values of one sequence's convolution state, and of its SSM state.
    pub fn state_values(self) -> [u64; 2] {
        [(self.conv_kernel - 1).max(1) * self.conv_dim(), self.intermediate_size() * self.state_size].map(u64::from)
    }
}

/// The small weights of one Mamba-2 layer.
pub struct MambaWeights {
    /// The convolution's weights are `[conv_dim, kernel size]`.
    pub conv_weight: Vec<f32>,
    pub conv_bias: Vec<f32>,
    /// `dt_bias`, `A_log` and `D` each have a value for each head.
    pub dt_bias: Vec<f32>,
    pub a_log: Vec<f32>,
    pub d: Vec<f32>,
}

impl MambaWeights {
    /// Lays the weights out as the shaders' `table`.
    pub fn table(self) -> Vec<f32> {
        let conv_weight = transposed(&self.conv_weight, self.conv_weight.len() / self.conv_bias.len());
        let minus_a = self.a_log.iter().map(|log| log.exp().min(f32::MAX)).collect();
        [conv_weight, self.conv_bias, self.dt_bias, minus_a, self.d].concat()
    }
}

/// One Mamba-2 layer's buffers. Each state has a row for each slot.
#[derive(Clone, Copy)]
pub struct MambaBuffers<'a> {
    pub table: &'a Buffer,
    pub conv_state: &'a Buffer,
    pub ssm_state: &'a Buffer,
}

/// Takes the input projection to the gated and normalised output, and writes the recurrent state.
pub fn mamba2(
    recorder: &mut Recorder,
    input: &Tensor,
    shape: MambaShape,
    buffers: MambaBuffers,
    norm: RmsNorm,
) -> Result<MatmulInput> {
    assert_holds(norm.weight, shape.intermediate_size(), "a Mamba layer's norm");
    let output = &selective_scan(recorder, input, shape, buffers)?;

    let group_size = shape.intermediate_size() / shape.groups;
    let dispatch = gated_rms_norm(recorder.config, norm, shape.groups, group_size, |dims| dims.rows);
    let (dispatch, result) = with_int8_groups(recorder, dispatch, output, group_size)?;
    recorder.push(Bindings { input, output, shape, buffers }.bind(dispatch))?;
    Ok(result)
}

/// Records the convolution and the recurrence, which are all that changes the state. It returns the ungated output.
pub fn selective_scan(
    recorder: &mut Recorder,
    input: &Tensor,
    shape: MambaShape,
    buffers: MambaBuffers,
) -> Result<Tensor> {
    let config = recorder.config;
    assert!(shape.head_size.is_multiple_of(4) && shape.heads.is_multiple_of(shape.groups), "{shape:?}");
    assert!(shape.state_size.is_multiple_of(4) && shape.state_size <= MAX_STATE_SIZE, "{shape:?}");
    input.assert_shape(Shape::tokens(config.bucket, shape.projection_size()));
    assert_holds(buffers.table, (shape.conv_kernel + 1) * shape.conv_dim() + 3 * shape.heads, "a Mamba layer's table");
    let [conv_values, ssm_values] = shape.state_values();
    assert_holds(buffers.conv_state, conv_values, "a Mamba layer's convolution state");
    assert_holds(buffers.ssm_state, ssm_values, "a Mamba layer's SSM state");

    let output = recorder.tensor(&OUTPUT, shape.intermediate_size())?;
    let bindings = Bindings { input, output: &output, shape, buffers };
    // A workgroup has `slice` channels of one head of one span.
    let per_slice = |variant: Variant, slice: u32, spans: fn(&DynamicDims) -> u32| {
        let grid = move |dims: &DynamicDims| [shape.head_size.div_ceil(slice), shape.heads, spans(dims)];
        Dispatch::new(variant.int("SLICE", slice), grid)
    };
    const UPDATE_SLICE: u32 = 16;
    if config.is_large_batch() {
        let convolved = recorder.tensor(&CONVOLVED, shape.conv_dim())?;
        let chunk_cb =
            recorder.workspace.buffer(&CHUNK_CB, 0, MAX_ROWS as u64 * u64::from(4 * shape.groups * CHUNK))?;
        let variant_of = |file| Variant::new(file).int("CHANNEL_VEC4S", convolved.vec4s());
        // With many spans the memory's bandwidth sets the speed, so each thread has several loads in flight.
        let lanes = if config.caps.software { 2 } else { 8 };
        let update = variant_of("ssm/selective_state_update")
            .switch("CONVOLVED", true)
            .int("LANES", lanes)
            .int("THREADS", UPDATE_SLICE * lanes);
        let chunk_cb_grid = move |dims: &DynamicDims| [shape.groups.div_ceil(2), dims.prefill_rows(), 1];
        // The state of a slice takes up to 8 KiB of workgroup memory.
        let scan_slice = if shape.state_size <= 128 { 16 } else { 8 };
        let stages = [
            per_item(variant_of("ssm/causal_conv1d"), shape.conv_dim()),
            per_slice(update, UPDATE_SLICE, |dims| dims.decode_spans),
            Dispatch::new(variant_of("ssm/chunk_cb").int("THREADS", 2 * CHUNK), chunk_cb_grid),
            per_slice(variant_of("ssm/selective_scan"), scan_slice, DynamicDims::prefill_spans),
        ];
        for stage in stages {
            recorder.push(bindings.bind(stage).bind("channels", &convolved.buffer).bind("chunk_cb", &chunk_cb))?;
        }
    } else {
        let lanes = if config.caps.software { 4 } else { 16 };
        // If the device allows, each channel that a workgroup convolves has a thread too.
        let threads = (2 * shape.state_size + UPDATE_SLICE).min(config.widest_workgroup()).max(UPDATE_SLICE * lanes);
        let variant = Variant::new("ssm/selective_state_update").int("LANES", lanes).int("THREADS", threads);
        recorder.push(bindings.bind(per_slice(variant, UPDATE_SLICE, |dims| dims.spans)))?;
    }
    Ok(output)
}

/// What every kernel that imports `lib/mamba` takes.
struct Bindings<'a> {
    input: &'a Tensor,
    output: &'a Tensor,
    shape: MambaShape,
    buffers: MambaBuffers<'a>,
}

impl Bindings<'_> {
    fn bind(&self, mut dispatch: Dispatch<DynamicDims>) -> Dispatch<DynamicDims> {
        let Self { input, output, shape, buffers } = *self;
        dispatch.variant = dispatch
            .variant
            .int("HEADS", shape.heads)
            .int("HEAD_SIZE", shape.head_size)
            .int("STATE_SIZE", shape.state_size)
            .int("GROUPS", shape.groups)
            .int("CONV_KERNEL", shape.conv_kernel)
            .int("CHANNELS", shape.conv_dim())
            .int("FIRST_CHANNEL", shape.intermediate_size())
            .switch("CONV_BIAS", true)
            .int("INPUT_STRIDE", input.stride())
            .int("OUTPUT_STRIDE", output.stride());
        dispatch
            .bind("conv_state", buffers.conv_state)
            .bind("ssm_state", buffers.ssm_state)
            .bind("ssm_state_vec4s", buffers.ssm_state)
            .bind("input", &input.buffer)
            .bind("table", buffers.table)
            .bind("output", &output.buffer)
    }
}
