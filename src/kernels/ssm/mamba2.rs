//! Mamba-2, between its two projections.

use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::util::tables::transposed;
use crate::kernels::{BLOCK, Bucket, Extent, MAX_ROWS, Recorder, RmsNorm, Tensor};

/// `selective_scan` keeps a slice of the state in workgroup memory, and `selective_state_update` in registers.
pub const MAX_STATE_SIZE: u32 = 256;
/// As in `shaders/lib/mamba.wgsl`.
const CHUNK: u32 = 32;

#[derive(Clone, Copy, Debug)]
pub struct MambaShape {
    pub heads: u32,
    /// A multiple of 4.
    pub head_size: u32,
    /// A multiple of 4, up to [`MAX_STATE_SIZE`].
    pub state_size: u32,
    /// Divides `heads`.
    pub groups: u32,
    pub taps: u32,
}

impl MambaShape {
    pub fn inner(self) -> u32 {
        self.heads * self.head_size
    }

    /// Those that are convolved: x, B and C.
    pub fn channels(self) -> u32 {
        self.inner() + 2 * self.groups * self.state_size
    }

    /// The channels of a workgroup of the scan, whose state takes up to 8 KiB of its memory.
    fn slice(self) -> u32 {
        if self.state_size <= 128 { 16 } else { 8 }
    }

    /// Of the convolution's history, and of the recurrence.
    pub fn state_values(self) -> [u64; 2] {
        [(self.taps - 1).max(1) * self.channels(), self.inner() * self.state_size].map(u64::from)
    }
}

pub struct MambaWeights {
    /// `[channels, taps]`
    pub taps: Vec<f32>,
    pub convolution_bias: Vec<f32>,
    /// `[heads]` each: `dt_bias`, `A_log` and `D`.
    pub step_bias: Vec<f32>,
    pub log_rate: Vec<f32>,
    pub skip_gain: Vec<f32>,
}

impl MambaWeights {
    pub fn table(self) -> Vec<f32> {
        let taps = transposed(&self.taps, self.taps.len() / self.convolution_bias.len());
        let rate = self.log_rate.iter().map(|log| log.exp().min(f32::MAX)).collect();
        [taps, self.convolution_bias, self.step_bias, rate, self.skip_gain].concat()
    }
}

/// One layer's buffers.
pub struct MambaBuffers<'a> {
    pub table: &'a Buffer,
    /// `[slots, state_values]` each.
    pub state: [&'a Buffer; 2],
    pub norm: RmsNorm<'a>,
}

impl Recorder<'_> {
    /// From `[gate | channels | step sizes]` to the gated and normalised output.
    pub fn mamba(&mut self, input: &Tensor, shape: MambaShape, buffers: MambaBuffers) -> Result<Tensor> {
        let output = self.mamba_scan(input, shape, &buffers)?;
        let group_quads = shape.inner() / shape.groups / 4;
        let (gate, _) = self.reducing("ssm/gated_rms_norm", group_quads.next_multiple_of(32).min(256));
        let gate = gate.float("EPSILON", buffers.norm.epsilon).int("GROUP_QUADS", group_quads);
        let per_group = move |extent: &Extent| [shape.groups, extent.rows, 1];
        let mut gate = Dispatch::new(gate, per_group).bind("gain", buffers.norm.gain);
        if (4 * group_quads).is_multiple_of(BLOCK) {
            gate = self.also_as_bytes(gate, &output)?;
        } else {
            self.forget_bytes(&output);
        }
        self.push_mamba(gate, [input, &output], shape, &buffers);
        Ok(output)
    }

    /// The convolution and the recurrence, which are all that changes the state.
    pub fn mamba_scan(&mut self, input: &Tensor, shape: MambaShape, buffers: &MambaBuffers) -> Result<Tensor> {
        let output = self.tensor("mamba output", shape.inner())?;
        let per_slice = |variant: Variant, slice: u32| {
            let grid = move |extent: &Extent| [shape.head_size.div_ceil(slice), shape.heads, extent.spans];
            Dispatch::new(variant.int("SLICE", slice), grid)
        };
        let dispatches = if self.bucket == Bucket::Many {
            let channels = self.tensor("mamba channels", shape.channels())?;
            let overlaps =
                self.workspace.scratch("mamba overlaps", MAX_ROWS as u64 * u64::from(4 * shape.groups * CHUNK))?;
            let variant = |file| Variant::new(file).int("CHANNEL_QUADS", channels.quads());
            let stages = [
                Self::per_item(variant("ssm/causal_conv1d"), shape.channels()),
                Self::per_item(variant("ssm/chunk_cb"), shape.groups * CHUNK),
                per_slice(variant("ssm/selective_scan"), shape.slice()),
            ];
            stages.map(|stage| stage.bind("channels", &channels.buffer).bind("overlaps", &overlaps)).into()
        } else {
            let (slice, lanes) = (16, if self.caps.software { 4 } else { 16 });
            // If the device allows, each channel that a workgroup convolves has a thread too.
            let threads = (2 * shape.state_size + slice).min(self.widest_workgroup()).max(slice * lanes);
            vec![per_slice(
                Variant::new("ssm/selective_state_update").int("LANES", lanes).int("THREADS", threads),
                slice,
            )]
        };
        dispatches.into_iter().for_each(|dispatch| self.push_mamba(dispatch, [input, &output], shape, buffers));
        Ok(output)
    }

    /// For a kernel that imports `lib/mamba`.
    fn push_mamba(
        &mut self,
        mut dispatch: Dispatch<Extent>,
        [input, output]: [&Tensor; 2],
        shape: MambaShape,
        buffers: &MambaBuffers,
    ) {
        dispatch.variant = (dispatch.variant)
            .int("HEADS", shape.heads)
            .int("HEAD_SIZE", shape.head_size)
            .int("STATE_SIZE", shape.state_size)
            .int("GROUPS", shape.groups)
            .int("TAPS", shape.taps)
            .int("INPUT_STRIDE", input.stride())
            .int("OUTPUT_STRIDE", output.stride());
        let [history, states] = buffers.state;
        let dispatch = dispatch.bind("history", history).bind("states", states).bind("state_quads", states);
        self.push(dispatch.bind("input", &input.buffer).bind("table", buffers.table).bind("output", &output.buffer));
    }
}
