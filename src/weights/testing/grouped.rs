//! Weights in the grouped formats.

use half::f16;

use crate::kernels::{Codes, Grouped, IQ3_GRID, Offsets, PackedRows, Scales};
use crate::weights::container::tensor_type::BlockType;
use crate::weights::load::random_init::uniform;
use crate::weights::schemes::ggml::format_of;
use crate::weights::schemes::grouped::{Row, grid_codes, pack};

/// Lists the formats of ggml's types, and then others in which each kind of entry meets each width of a pack.
pub fn grouped_formats() -> Vec<Grouped> {
    let integers = [
        (4, Scales::F16, 128, Offsets::ZeroPoint),
        (2, Scales::F32, 16, Offsets::Minimum),
        (8, Scales::F32, 96, Offsets::ZeroPoint),
        (3, Scales::F16, 16, Offsets::ZeroPoint),
        (8, Scales::F16, 16, Offsets::Minimum),
        (6, Scales::F32, 64, Offsets::None),
    ];
    let integers =
        integers.map(|(bits, scales, group, offsets)| Grouped { codes: Codes::Integer(bits), scales, group, offsets });
    BlockType::ALL.map(format_of).into_iter().chain(integers).collect()
}

/// Returns a row whose codes and scales are anything that the format can hold. Its weights are about `size`, a power of
/// two, or less.
pub fn random_grouped_row(format: Grouped, columns: u32, seed: u64, size: f32) -> Row {
    let (mut row, mut fractions) = (Row::zeros(format, columns), uniform(seed, [0.0, 1.0]));
    let mut between = |low: f32, high: f32| low + (high - low) * fractions.next().unwrap();
    let code_count = if let Codes::Integer(bits) = format.codes { (1 << bits) as f32 } else { 16.0 };
    for four in row.codes.as_chunks_mut().0 {
        *four = match format.codes {
            Codes::Grid => grid_codes(between(0.0, IQ3_GRID.len() as f32) as usize, between(0.0, 16.0) as u8),
            _ => [(); 4].map(|()| between(0.0, code_count) as u8),
        };
    }
    let step = size / (format.codes.largest() as u32).next_power_of_two() as f32;
    // The unit is a power of two, so the value keeps the digits of an f16.
    let half = |value: f32, unit: f32| f16::from_f32(value + 0.25f32.copysign(value)).to_f32() * unit;
    for (scale, offset) in row.scales.iter_mut().zip(&mut row.offsets) {
        [*scale, *offset] = match format.scales {
            Scales::F32 => [between(-1.0, 1.0) * step, between(-1.0, 1.0) * size],
            Scales::F16 => [half(between(-1.0, 1.0), step), half(between(-1.0, 1.0), size)],
            Scales::PowerOfTwo => [step / (1 << between(0.0, 3.0) as u32) as f32, 0.0],
            Scales::Bytes => [(); 2].map(|()| between(-128.0, 128.0).floor()),
        };
        if format.offsets == Offsets::ZeroPoint {
            *offset = between(0.0, code_count + 1.0).floor();
        }
    }
    row.super_scales.fill_with(|| [step, size].map(|unit| half(between(-1.0, 1.0), unit / 128.0)));
    row
}

/// Returns random rows of about the size of `values`, `[rows, columns]`. They do not resemble those values, since no
/// test needs a quantiser for these formats.
pub fn random_like(format: Grouped, columns: u32, values: &[f32]) -> PackedRows<'static> {
    let largest = values.iter().fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest));
    let size = largest.log2().floor().exp2();
    let fill = |number: usize, row: &mut Row| {
        *row = random_grouped_row(format, columns, values[number * columns as usize].to_bits().into(), size);
    };
    pack(format, columns, values.len() / columns as usize, fill).unwrap()
}
