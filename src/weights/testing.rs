//! What the tests of weights, and of the kernels that read them, share.

use std::cell::Cell;

use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

use super::float::Float;
use super::quantiser::{Quantiser, scale_value};
use super::reader::{MatrixReader, pad_rows};
use super::{Checkpoint, noise};
use crate::error::Result;
use crate::gpu::Gpu;
use crate::kernels::{Format, GROUP, Matrix, PackedRows};

thread_local! {
    /// Makes this thread's loads store in f32 the weights that they quantise, whatever the family.
    pub static DEQUANTISING: Cell<bool> = const { Cell::new(false) };
}

/// Property tests try the same cases on every run.
pub fn seeded() -> Config {
    Config { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// What a call that must fail says.
#[track_caller]
pub fn message<T>(result: Result<T>) -> String {
    result.err().expect("the call should fail").to_string()
}

/// A checkpoint of `files`, which lasts as long as the folder.
pub fn folder_with(files: &[(&str, &[u8])]) -> (TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let checkpoint = pollster::block_on(Checkpoint::open(folder.path())).unwrap();
    (folder, checkpoint)
}

/// Values that are distributed much as trained weights are, with a variance of 1.
pub fn bell_curve(seed: u64, count: usize) -> Vec<f32> {
    let mut uniform = noise::uniform(seed, [-0.5, 0.5]);
    (0..count).map(|_| uniform.by_ref().take(12).sum()).collect()
}

/// Packs `values`, `[rows, columns]`, in any format.
pub fn quantise(format: Format, columns: u32, values: &[f32]) -> PackedRows<'static> {
    let Some(float) = float_of(format) else {
        return Quantiser::new(format, columns, None).pack(Float::F32, bytemuck::cast_slice(values));
    };
    let codes = pad_rows(&float.narrow(values), columns as usize * float.bytes(), format.code_bytes(columns) as usize);
    PackedRows { codes: codes.into(), ..PackedRows::default() }
}

/// The weights that `packed` stands for, `[rows, columns]`, without the padding.
pub fn dequantise(format: Format, columns: u32, packed: &PackedRows) -> Vec<f32> {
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

pub async fn dequantise_if_asked(gpu: &Gpu, matrix: &mut Matrix, reader: &MatrixReader<'_>) -> Result<()> {
    let Matrix { format, rows, columns, .. } = *matrix;
    if DEQUANTISING.get() {
        *matrix = Matrix::allocate(gpu, "a dequantised matrix", Format::F32, rows, columns)?;
        for piece in reader.pieces(rows) {
            let values = dequantise(format, columns, &reader.rows(piece.clone()).await?.packed());
            matrix.write_rows(gpu, piece.start, &quantise(Format::F32, columns, &values));
        }
    }
    Ok(())
}

fn float_of(format: Format) -> Option<Float> {
    [Float::F32, Float::F16, Float::Bf16].into_iter().find(|float| float.format() == format)
}
