//! Random weights in any format, for benchmarks.

use crate::Result;
use crate::gpu::{Dispatch, Gpu, Plan, Variant, folded};
use crate::kernels::{Format, Grouped, Matrix, Offsets, Scales, sources};

/// The bits of each word of a buffer that are random, and those that are set.
type Noise = [u32; 2];

const ALL_RANDOM: Noise = [u32::MAX, 0];
const E4M3_NEAR_ONE: Noise = [0x8787_8787, 0x3838_3838];

impl Matrix {
    /// Fills the matrix with noise of about the size that keeps a matmul's output as large as its input.
    pub fn randomise(&self, gpu: &Gpu, seed: u32) -> Result<()> {
        let size = (self.columns as f32).powf(-0.5);
        let mut dispatches = Vec::new();
        for shard in &self.shards {
            let (codes, typical_code) = code_noise(shard.format, size);
            let fills = [
                (Some(shard.codes()), codes),
                (shard.group_scales.as_ref(), scale_noise(shard.format)),
                (shard.row_scales.as_ref(), [0, (size / typical_code).to_bits()]),
            ];
            for (buffer, [random_bits, fixed_bits]) in fills {
                let Some(buffer) = buffer else { continue };
                let (vec4s, stream) = ((buffer.bytes() / 16) as u32, shard.first_expert * self.rows + shard.first_row);
                let recipe = gpu.buffer_with("noise", &[seed, stream, random_bits, fixed_bits, vec4s])?;
                let dispatch =
                    Dispatch::new(Variant::new("util/random_init"), move |_: &()| folded(vec4s.div_ceil(256)));
                dispatches.push(dispatch.bind("params", &recipe).bind("words", buffer));
            }
        }
        let mut commands = gpu.commands();
        commands.run(&Plan::compile(gpu, sources::library, dispatches)?, &());
        commands.submit();
        self.shards.iter().for_each(|shard| shard.write_grid(gpu));
        Ok(())
    }
}

/// Returns the noise for the codes, and the typical size of a code times its group's scale. Floats get random mantissas
/// and signs under the exponent of `size`.
fn code_noise(format: Format, size: f32) -> (Noise, f32) {
    match format {
        Format::F32 => ([0x807f_ffff, size.to_bits() & 0x7f80_0000], 1.0),
        Format::Bf16 => ([0x807f_807f, (size.to_bits() >> 16 & 0x7f80) * 0x1_0001], 1.0),
        Format::F16 => ([0x83ff_83ff, u32::from(half::f16::from_f32(size).to_bits() & 0x7c00) * 0x1_0001], 1.0),
        Format::Q8 => (ALL_RANDOM, 110.0),
        Format::Q4 => (ALL_RANDOM, 7.0),
        Format::Fp8 | Format::BlockFp8 { .. } => (E4M3_NEAR_ONE, 1.4),
        // The codes are odd, so that none is a negative zero.
        Format::Nvfp4 => ([u32::MAX, 0x1111_1111], 5.0),
        Format::Grouped(Grouped { codes, offsets: Offsets::None, .. }) => (ALL_RANDOM, 0.45 * codes.largest()),
        Format::Grouped(Grouped { codes, .. }) => (ALL_RANDOM, 0.9 * codes.largest()),
    }
}

/// Returns the noise for the group scales, whose random signs make the weights symmetric.
fn scale_noise(format: Format) -> Noise {
    match format {
        Format::Nvfp4 => E4M3_NEAR_ONE,
        Format::BlockFp8 { .. } => [0, 1f32.to_bits()],
        // These scales are about 3/4. The extra words of codes take the same noise.
        Format::Grouped(grouped) => match grouped.scales {
            Scales::F32 => [0x807f_ffff, 0x3f00_0000],
            Scales::F16 => [0x83ff_83ff, 0x3800_3800],
            Scales::PowerOfTwo => [0x0101_0101, 0x7e7e_7e7e],
            // As an f16 super scale each half is about 1/100, and as signed bytes it is about 70.
            Scales::Bytes => [0x83ff_83ff, 0x2000_2000],
        },
        _ => [0x8f8f_8f8f, 0x7070_7070],
    }
}
