//! A weight matrix on the GPU.

use super::{BLOCK, Format, PackedRows, sources};
use crate::gpu::{Buffer, Dispatch, Gpu, Plan, Variant, folded};
use crate::{Error, Result};

#[derive(Debug)]
pub struct Matrix {
    pub format: Format,
    pub rows: u32,
    pub columns: u32,
    /// `[rows]` f32
    pub bias: Option<Buffer>,
    pub(super) shards: Vec<Shard>,
}

/// As many consecutive rows as fit one binding. `first_row` is even, so that paired rows stay together.
#[derive(Debug)]
pub(super) struct Shard {
    pub first_row: u32,
    pub rows: u32,
    codes: Buffer,
    group_scales: Option<Buffer>,
    row_scales: Option<Buffer>,
}

impl Matrix {
    pub fn allocate(gpu: &Gpu, label: &str, format: Format, rows: u32, columns: u32) -> Result<Self> {
        let shard_rows = (gpu.caps().binding_bytes / format.code_bytes(columns)).min(1 << 30) as u32 & !1;
        if shard_rows == 0 {
            return Err(Error::OutOfMemory(format!("{label} has rows of {columns} weights, too long for this device")));
        }
        let shard = |first_row: u32| {
            let rows = shard_rows.min(rows - first_row);
            let buffer = |row_bytes: u64| gpu.buffer(label, u64::from(rows) * row_bytes);
            let scales = |row_bytes: u64| format.is_quantised().then(|| buffer(row_bytes)).transpose();
            Ok(Shard {
                first_row,
                rows,
                codes: buffer(format.code_bytes(columns))?,
                group_scales: scales(format.group_scale_bytes(columns))?,
                row_scales: scales(4)?,
            })
        };
        let shards = (0..rows).step_by(shard_rows as usize).map(shard).collect::<Result<_>>()?;
        Ok(Self { format, rows, columns, bias: None, shards })
    }

    /// `first_row` must be even: buffers are written in whole words.
    pub fn write_rows(&self, gpu: &Gpu, first_row: u32, packed: &PackedRows) {
        let code_bytes = self.format.code_bytes(self.columns) as usize;
        let scale_bytes = self.format.group_scale_bytes(self.columns) as usize;
        let end_row = first_row + (packed.codes.len() / code_bytes) as u32;
        for shard in &self.shards {
            let (start, end) = (first_row.max(shard.first_row), end_row.min(shard.first_row + shard.rows));
            if start >= end {
                continue;
            }
            let write = |buffer: &Buffer, source: &[u8], row_bytes: usize| {
                let rows = &source[(start - first_row) as usize * row_bytes..(end - first_row) as usize * row_bytes];
                gpu.write(buffer, u64::from(start - shard.first_row) * row_bytes as u64, rows);
            };
            write(&shard.codes, &packed.codes, code_bytes);
            if let (Some(group_scales), Some(row_scales)) = (&shard.group_scales, &shard.row_scales) {
                write(group_scales, &packed.group_scales, scale_bytes);
                write(row_scales, bytemuck::cast_slice(&packed.row_scales), 4);
            }
        }
    }

    /// Fills the matrix with noise of about the size that keeps a product's output as large as its input.
    pub fn randomise(&self, gpu: &Gpu, seed: u32) -> Result<()> {
        let size = (self.columns as f32).powf(-0.5);
        // Random mantissas and signs under one exponent; or random codes, made symmetric by their scales' signs.
        let (random_bits, fixed_bits, typical_code) = match self.format {
            Format::F32 => (0x807f_ffff, size.to_bits() & 0x7f80_0000, 1.0),
            Format::Bf16 => (0x807f_807f, (size.to_bits() >> 16 & 0x7f80) * 0x1_0001, 1.0),
            Format::F16 => (0x83ff_83ff, u32::from(half::f16::from_f32(size).to_bits() & 0x7c00) * 0x1_0001, 1.0),
            Format::Q8 => (u32::MAX, 0, 110.0),
            Format::Q4 => (u32::MAX, 0, 7.0),
        };
        let mut dispatches = Vec::new();
        for shard in &self.shards {
            let fills = [
                (Some(&shard.codes), random_bits, fixed_bits),
                (shard.group_scales.as_ref(), 0x8f8f_8f8f, 0x7070_7070),
                (shard.row_scales.as_ref(), 0, (size / typical_code).to_bits()),
            ];
            for (buffer, random_bits, fixed_bits) in fills {
                let Some(buffer) = buffer else { continue };
                let quads = (buffer.bytes() / 16) as u32;
                let recipe = gpu.buffer_with("noise", &[seed, shard.first_row, random_bits, fixed_bits, quads])?;
                let dispatch = Dispatch::new(Variant::new("noise"), move |_: &()| folded(quads.div_ceil(256)));
                dispatches.push(dispatch.bind("recipe", &recipe).bind("words", buffer));
            }
        }
        let mut commands = gpu.commands();
        commands.run(&Plan::compile(gpu, sources::library, dispatches)?, &());
        commands.submit();
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.rows) * self.format.row_bytes(self.columns)
    }

    /// How many 16-byte packs of codes a row has.
    pub(super) fn row_packs(&self) -> u32 {
        (self.format.code_bytes(self.columns) / 16) as u32
    }

    /// Gives a kernel that imports `package::format` the decoder and the shape of one shard.
    pub(super) fn specialise(&self, variant: Variant, shard: &Shard) -> Variant {
        let decoder = match self.format {
            Format::F32 => "formats/f32",
            Format::F16 => "formats/f16",
            Format::Bf16 => "formats/bf16",
            Format::Q8 => "formats/q8",
            Format::Q4 => "formats/q4",
        };
        variant
            .alias("format", decoder)
            .switch("QUANTISED", self.format.is_quantised())
            .int("COLUMNS", self.columns.next_multiple_of(BLOCK))
            .int("FIRST_WEIGHT_ROW", shard.first_row)
            .int("WEIGHT_ROWS", shard.rows)
    }
}

impl Shard {
    pub fn bind<E>(&self, dispatch: Dispatch<E>) -> Dispatch<E> {
        dispatch
            .bind("codes", &self.codes)
            .bind("group_scales", &self.group_scales)
            .bind("row_scales", &self.row_scales)
    }
}
