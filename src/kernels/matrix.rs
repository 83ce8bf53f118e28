//! A weight matrix on the GPU.

use std::ops::Range;
use std::sync::Arc;

use super::{BLOCK, Format, Lora, PackedRows, sources};
use crate::gpu::{Allocator, Buffer, Dispatch, Gpu, Plan, Variant, folded};
use crate::{Error, Result};

/// A matrix, or a stack of matrices of one shape, whose weights stay packed in their format.
#[derive(Debug)]
pub struct Matrix {
    pub format: Format,
    /// The number of matrices in the stack, which is 1 for a dense matrix.
    pub experts: u32,
    /// The rows of one expert.
    pub rows: u32,
    pub columns: u32,
    /// The bias is an f32 for each row.
    pub bias: Option<Buffer>,
    /// The LoRA updates: none or one, or for a `kv_b_proj` one for its keys' half and one for its values' half.
    pub loras: Vec<Arc<Lora>>,
    pub(super) shards: Vec<Shard>,
}

/// A shard is as much of a matrix as fits one binding: whole experts, or consecutive rows of a dense matrix.
#[derive(Debug)]
pub(super) struct Shard {
    pub first_expert: u32,
    pub experts: u32,
    /// The first row within an expert. It is even, so that the rows of a gate and of what it gates stay together.
    pub first_row: u32,
    /// The number of rows that the shard has of each of its experts.
    pub rows: u32,
    codes: Buffer,
    group_scales: Option<Buffer>,
    row_scales: Option<Buffer>,
}

/// How many experts a stack has, and how many of them are in device memory.
#[derive(Clone, Copy, Debug)]
pub struct ExpertCounts {
    pub total: u32,
    pub resident: u32,
}

impl Matrix {
    pub fn allocate(gpu: &Gpu, label: &str, format: Format, rows: u32, columns: u32) -> Result<Self> {
        Self::allocate_experts(gpu, label, format, 1, rows, columns)
    }

    pub fn allocate_experts(
        allocator: impl Into<Allocator>,
        label: &str,
        format: Format,
        experts: u32,
        rows: u32,
        columns: u32,
    ) -> Result<Self> {
        Self::allocate_partly(
            allocator,
            label,
            format,
            ExpertCounts { total: experts, resident: experts },
            rows,
            columns,
        )
    }

    /// Allocates a stack in which only the resident experts, which are the first ones, are in device memory. The others
    /// are in host memory.
    pub fn allocate_partly(
        allocator: impl Into<Allocator>,
        label: &str,
        format: Format,
        counts: ExpertCounts,
        rows: u32,
        columns: u32,
    ) -> Result<Self> {
        let (allocator, experts) = (&allocator.into(), counts.total);
        let too_large = |problem: String| Error::OutOfMemory(format!("{label} has {problem} for this device"));
        let all_rows = experts.checked_mul(rows).ok_or_else(|| too_large(format!("{experts} experts, too many")))?;
        let fitting_rows = (allocator.caps().binding_bytes / format.code_bytes(columns)).min(1 << 30) as u32;
        let shard_rows = fitting_rows - fitting_rows % if experts > 1 { rows } else { 2 };
        if shard_rows == 0 {
            return Err(too_large(match experts {
                1 => format!("rows of {columns} weights, too long"),
                _ => format!("experts of {rows} × {columns} weights, each too large"),
            }));
        }
        let resident_rows = counts.resident * rows;
        let shard = |first: u32| {
            let is_resident = first < resident_rows;
            let end = if is_resident { resident_rows } else { all_rows };
            let held = shard_rows.min(end - first);
            let buffer = |row_bytes: u64| {
                let bytes = u64::from(held) * row_bytes;
                if is_resident { allocator.buffer(label, bytes) } else { allocator.host_buffer(label, bytes) }
            };
            let scales =
                |row_bytes: u64| (format.is_quantised() && row_bytes > 0).then(|| buffer(row_bytes)).transpose();
            Ok(Shard {
                first_expert: first / rows,
                experts: held.div_ceil(rows),
                first_row: first % rows,
                rows: held.min(rows),
                codes: buffer(format.code_bytes(columns))?,
                group_scales: scales(format.group_scale_bytes(columns))?,
                row_scales: scales(4)?,
            })
        };
        let starts =
            [0..resident_rows, resident_rows..all_rows].into_iter().flat_map(|it| it.step_by(shard_rows as usize));
        let shards = starts.map(shard).collect::<Result<_>>()?;
        Ok(Self { format, experts, rows, columns, bias: None, loras: Vec::new(), shards })
    }

    /// Returns the rows of each shard, counted through all experts.
    pub fn shard_rows(&self) -> impl Iterator<Item = Range<u32>> {
        self.shards.iter().map(Shard::span)
    }

    /// Uploads consecutive rows. `first_row` counts through all experts, and must be an even row of its shard, because
    /// buffers are written in whole words.
    pub fn write_rows(&self, gpu: &Gpu, first_row: u32, packed: &PackedRows) {
        let code_bytes = self.format.code_bytes(self.columns) as usize;
        let scale_bytes = self.format.group_scale_bytes(self.columns) as usize;
        let end_row = first_row + (packed.codes.len() / code_bytes) as u32;
        for shard in &self.shards {
            let span = shard.span();
            let (start, end) = (first_row.max(span.start), end_row.min(span.end));
            if start >= end {
                continue;
            }
            let write = |buffer: &Buffer, source: &[u8], row_bytes: usize| {
                let rows = &source[(start - first_row) as usize * row_bytes..(end - first_row) as usize * row_bytes];
                gpu.write(buffer, u64::from(start - span.start) * row_bytes as u64, rows);
            };
            write(&shard.codes, &packed.codes, code_bytes);
            if let Some(group_scales) = &shard.group_scales {
                write(group_scales, &packed.group_scales, scale_bytes);
            }
            if let Some(row_scales) = &shard.row_scales {
                write(row_scales, bytemuck::cast_slice(&packed.row_scales), 4);
            }
        }
    }

    /// Fills the matrix with noise of about the size that keeps a matmul's output as large as its input.
    pub fn randomise(&self, gpu: &Gpu, seed: u32) -> Result<()> {
        const E4M3_ONES: u32 = 0x3838_3838;
        let size = (self.columns as f32).powf(-0.5);
        // Floats get random mantissas and signs under one exponent. Random codes are made symmetric by their scales'
        // signs.
        let (random_bits, fixed_bits, typical_code) = match self.format {
            Format::F32 => (0x807f_ffff, size.to_bits() & 0x7f80_0000, 1.0),
            Format::Bf16 => (0x807f_807f, (size.to_bits() >> 16 & 0x7f80) * 0x1_0001, 1.0),
            Format::F16 => (0x83ff_83ff, u32::from(half::f16::from_f32(size).to_bits() & 0x7c00) * 0x1_0001, 1.0),
            Format::Q8 => (u32::MAX, 0, 110.0),
            Format::Q4 => (u32::MAX, 0, 7.0),
            Format::Fp8 | Format::BlockFp8 { .. } => (0x8787_8787, E4M3_ONES, 1.4),
            // The codes are odd, so that none is a negative zero.
            Format::Nvfp4 => (u32::MAX, 0x1111_1111, 5.0),
        };
        let (random_scale_bits, scales_of_one) = match self.format {
            Format::Nvfp4 => (0x8787_8787, E4M3_ONES),
            Format::BlockFp8 { .. } => (0, 1f32.to_bits()),
            _ => (0x8f8f_8f8f, 0x7070_7070),
        };
        let mut dispatches = Vec::new();
        for shard in &self.shards {
            let fills = [
                (Some(&shard.codes), random_bits, fixed_bits),
                (shard.group_scales.as_ref(), random_scale_bits, scales_of_one),
                (shard.row_scales.as_ref(), 0, (size / typical_code).to_bits()),
            ];
            for (buffer, random_bits, fixed_bits) in fills {
                let Some(buffer) = buffer else { continue };
                let vec4s = (buffer.bytes() / 16) as u32;
                let recipe = gpu.buffer_with("noise", &[seed, shard.span().start, random_bits, fixed_bits, vec4s])?;
                let dispatch =
                    Dispatch::new(Variant::new("util/random_init"), move |_: &()| folded(vec4s.div_ceil(256)));
                dispatches.push(dispatch.bind("params", &recipe).bind("words", buffer));
            }
        }
        let mut commands = gpu.commands();
        commands.run(&Plan::compile(gpu, sources::library, dispatches)?, &());
        commands.submit();
        Ok(())
    }

    /// Returns the bytes that one matrix of the stack takes.
    pub fn bytes(&self) -> u64 {
        u64::from(self.rows) * self.format.row_bytes(self.columns)
    }

    /// Returns how many 16-byte packs of codes a row has.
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
            Format::Fp8 | Format::BlockFp8 { .. } => "formats/fp8",
            Format::Nvfp4 => "formats/nvfp4",
        };
        let variant = match self.format {
            Format::BlockFp8 { block_columns } => {
                variant.switch("BLOCK_SCALES", true).int("BLOCK_COLUMNS", block_columns)
            }
            _ => variant,
        };
        variant
            .alias("format", decoder)
            .switch("QUANTISED", self.format.is_quantised())
            .switch("PLAIN_CODES", matches!(self.format, Format::Q8 | Format::Q4))
            .int("COLUMNS", self.columns.next_multiple_of(BLOCK))
            .int("FIRST_EXPERT", shard.first_expert)
            .int("SHARD_EXPERTS", shard.experts)
            .int("FIRST_WEIGHT_ROW", shard.first_row)
            .int("WEIGHT_ROWS", shard.rows)
    }
}

impl Shard {
    /// Returns the shard's rows, counted through all experts.
    fn span(&self) -> Range<u32> {
        let start = self.first_expert * self.rows + self.first_row;
        start..start + self.experts * self.rows
    }

    pub fn codes(&self) -> &Buffer {
        &self.codes
    }

    pub fn bind<E>(&self, dispatch: Dispatch<E>) -> Dispatch<E> {
        dispatch
            .bind("codes", &self.codes)
            .bind("group_scales", &self.group_scales)
            .bind("row_scales", &self.row_scales)
    }
}
