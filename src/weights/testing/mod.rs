//! What the tests of weights, and of the kernels that read them, share.

mod edited_files;
mod grouped;

use std::cell::Cell;

pub use edited_files::{EditedFiles, FloatValues, loaded_bytes};
pub use grouped::{grouped_formats, random_grouped_row};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

use crate::error::Result;
use crate::gpu::{Caps, Gpu};
use crate::kernels::{BLOCK, Format, GROUP, PackedRows};
use crate::weights::Checkpoint;
use crate::weights::load::random_init;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::fp8_fp4::{E2M1, LARGEST_E4M3, e4m3, repack_nvfp4, widen};
use crate::weights::schemes::quantiser::{Quantiser, scale_value};
use crate::weights::schemes::scheme::pad_rows;

thread_local! {
    /// Makes this thread's loads cut matrices into shards of so many bytes. All other buffers keep the device's limit.
    pub static MATRIX_BINDING_BYTES: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Property tests try the same cases on every run.
pub fn seeded() -> Config {
    Config { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Returns what a call that must fail says.
#[track_caller]
pub fn message<T>(result: Result<T>) -> String {
    result.err().expect("the call should fail").to_string()
}

/// Makes a checkpoint of `files`, which lasts as long as the folder.
pub fn folder_with(files: &[(&str, &[u8])]) -> (TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let checkpoint = pollster::block_on(Checkpoint::open(folder.path())).unwrap();
    (folder, checkpoint)
}

/// Returns values that are distributed much as trained weights are, with a variance of 1.
pub fn bell_curve(seed: u64, count: usize) -> Vec<f32> {
    let mut uniform = random_init::uniform(seed, [-0.5, 0.5]);
    (0..count).map(|_| uniform.by_ref().take(12).sum()).collect()
}

/// Packs `values`, `[rows, columns]`, in any format. A grouped format takes only their size.
pub fn quantise(format: Format, columns: u32, values: &[f32]) -> PackedRows<'static> {
    if let Format::Grouped(format) = format {
        return grouped::random_like(format, columns, values);
    }
    if matches!(format, Format::Fp8 | Format::BlockFp8 { .. } | Format::Nvfp4) {
        return nearest_fp8_or_fp4(format, columns, values);
    }
    let Some(float) = float_of(format) else {
        return Quantiser::new(format, columns, None).pack(Float::F32, bytemuck::cast_slice(values));
    };
    let codes = pad_rows(&float.narrow(values), columns as usize * float.bytes(), format.code_bytes(columns) as usize);
    PackedRows { codes: codes.into(), ..PackedRows::default() }
}

/// Returns the weights that `packed` stands for, `[rows, columns]`, without the padding.
pub fn dequantise(format: Format, columns: u32, packed: &PackedRows) -> Vec<f32> {
    if let Format::Grouped(format) = format {
        return crate::weights::schemes::grouped::widen(format, columns, packed);
    }
    if matches!(format, Format::Fp8 | Format::BlockFp8 { .. } | Format::Nvfp4) {
        return widen(format, columns, packed);
    }
    let groups = format.group_scale_bytes(columns) as usize;
    let weight = |row: usize, codes: &[u8], column: usize| {
        if let Some(float) = float_of(format) {
            return float.widen(&codes[column * float.bytes()..][..float.bytes()])[0];
        }
        let code = match format {
            Format::Q4 if column % 8 < 4 => (codes[column / 8 * 4 + column % 4] << 4) as i8 >> 4,
            Format::Q4 => codes[column / 8 * 4 + column % 4] as i8 >> 4,
            _ => codes[column] as i8,
        };
        let group_scale = scale_value(packed.group_scales[row * groups + column / GROUP as usize]);
        f32::from(code) * group_scale * packed.row_scales[row]
    };
    let rows = packed.codes.chunks(format.code_bytes(columns) as usize).enumerate();
    rows.flat_map(|(row, codes)| (0..columns as usize).map(move |column| weight(row, codes, column))).collect()
}

pub fn narrowed_if_asked(gpu: &Gpu) -> Gpu {
    let narrowed = |binding_bytes| gpu.with_caps(Caps { binding_bytes, ..gpu.caps() });
    MATRIX_BINDING_BYTES.get().map_or_else(|| gpu.clone(), narrowed)
}

/// Each row, and each group that has a scale, is scaled so that its largest weight takes the largest code.
fn nearest_fp8_or_fp4(format: Format, columns: u32, values: &[f32]) -> PackedRows<'static> {
    let e4m3_magnitudes: Vec<f32> = (0..0x7f).map(e4m3).collect();
    let largest = |values: &[f32]| values.iter().fold(1e-20, |largest, value| value.abs().max(largest));
    let nearest = |magnitudes: &[f32], sign_bit: u8, value: f32| {
        let below = magnitudes.windows(2).take_while(|pair| pair[0] + pair[1] < 2.0 * value.abs()).count();
        below as u8 | if value < 0.0 { sign_bit } else { 0 }
    };
    let (mut codes, mut packed) = (Vec::new(), PackedRows::default());
    for row in values.chunks(columns as usize) {
        let mut row = row.to_vec();
        row.resize(columns.next_multiple_of(BLOCK) as usize, 0.0);
        let row_scale = largest(&row) / LARGEST_E4M3 / if format == Format::Nvfp4 { E2M1[7] } else { 1.0 };
        packed.row_scales.push(row_scale);
        if format == Format::Fp8 {
            codes.extend(row.iter().map(|weight| nearest(&e4m3_magnitudes, 0x80, weight / row_scale)));
            continue;
        }
        if let Format::BlockFp8 { block_columns } = format {
            for block in row.chunks(block_columns as usize) {
                let scale = largest(block) / row_scale / LARGEST_E4M3;
                packed.group_scales.extend(scale.to_le_bytes());
                codes.extend(block.iter().map(|weight| nearest(&e4m3_magnitudes, 0x80, weight / row_scale / scale)));
            }
            continue;
        }
        for group in row.chunks(GROUP as usize) {
            let scale = nearest(&e4m3_magnitudes, 0x80, largest(group) / row_scale / E2M1[7]).max(1);
            let code = |weight: f32| nearest(&E2M1, 8, weight / row_scale / e4m3(scale));
            packed.group_scales.push(scale);
            codes.extend(group.chunks(2).map(|pair| code(pair[0]) | code(pair[1]) << 4));
        }
    }
    if format == Format::Nvfp4 {
        repack_nvfp4(&mut codes);
    }
    PackedRows { codes: codes.into(), ..packed }
}

fn float_of(format: Format) -> Option<Float> {
    [Float::F32, Float::F16, Float::Bf16].into_iter().find(|float| float.format() == format)
}
