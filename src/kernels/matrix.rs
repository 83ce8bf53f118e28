//! A weight matrix on the GPU.

use std::ops::Range;
use std::sync::Arc;

use super::{BLOCK, Format, InputSquares, Lora, PackedRows};
use crate::gpu::{Allocator, Buffer, Dispatch, Gpu, Variant};
use crate::{Error, Result};

/// A column with this in place of a column of the input is multiplied with zero.
pub const NO_INPUT: u32 = u32::MAX;

/// A matrix, or a stack of matrices of one shape, whose weights stay packed in their format.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The format of the first rows. A fused matrix may have others too: see [`by_format`](Self::by_format).
    pub format: Format,
    /// The number of matrices in the stack, which is 1 for a dense matrix.
    pub experts: u32,
    /// The rows of one expert.
    pub rows: u32,
    pub columns: u32,
    /// The width of the input, which differs from `columns` only with a [`column_order`](Self::column_order).
    pub input_width: u32,
    /// The bias of a dense matrix is an f32 for each row.
    pub bias: Option<Buffer>,
    /// Whether each row of each expert has a bias. Those are in the shards, after their row scales.
    pub has_expert_biases: bool,
    /// If the columns are not the input's, this has a u32 for each: the column of the input that it is multiplied with, or
    /// [`NO_INPUT`].
    pub column_order: Option<Buffer>,
    /// The LoRA updates: none or one, or for a `kv_b_proj` one for its keys' half and one for its values' half.
    pub loras: Vec<Arc<Lora>>,
    /// During calibration, each matmul with this matrix adds the squares of its inputs here.
    pub input_squares: Option<InputSquares>,
    pub(super) shards: Vec<Shard>,
}

/// Rows that have one format: the same rows of some consecutive experts.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub format: Format,
    pub experts: Range<u32>,
    /// The first row within an expert.
    pub first_row: u32,
    /// The distance between the segment's rows. It is 2 for a gate whose format is not that of what it gates.
    pub row_step: u32,
    /// The number of rows that the segment has of each of its experts.
    pub rows: u32,
}

impl Segment {
    /// Describes all of a matrix.
    pub fn whole(format: Format, experts: u32, rows: u32) -> Self {
        Self { format, experts: 0..experts, first_row: 0, row_step: 1, rows }
    }

    /// Returns the number of rows in all the segment's experts.
    pub fn all_rows(&self) -> u64 {
        u64::from(self.experts.end - self.experts.start) * u64::from(self.rows)
    }
}

/// A shard is as much of a segment as fits one binding: whole experts, or consecutive rows of a single one.
#[derive(Clone, Debug)]
pub(super) struct Shard {
    pub format: Format,
    pub first_expert: u32,
    pub experts: u32,
    /// The first row within an expert. It is an even row of the segment, so that the rows of a gate and of what it
    /// gates stay together.
    pub first_row: u32,
    pub row_step: u32,
    /// The number of rows that the shard has of each of its experts.
    pub rows: u32,
    /// The number of the segment, and the shard's rows counted through all experts of that segment.
    segment: usize,
    span: Range<u32>,
    codes: Buffer,
    pub group_scales: Option<Buffer>,
    pub row_scales: Option<Buffer>,
}

/// How many experts a stack has, and how many of them are in device memory.
#[derive(Clone, Copy, Debug)]
pub struct ExpertCounts {
    pub total: u32,
    pub resident: u32,
    /// Whether all of them have biases.
    pub have_biases: bool,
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
        let counts = ExpertCounts { total: experts, resident: experts, have_biases: false };
        Self::allocate_segments(allocator, label, &[Segment::whole(format, experts, rows)], counts, rows, columns)
    }

    /// Allocates those rows of a stack that `segments` have. Only the resident experts, which are the first ones, are in
    /// device memory. The others are in host memory.
    pub fn allocate_segments(
        allocator: impl Into<Allocator>,
        label: &str,
        segments: &[Segment],
        counts: ExpertCounts,
        rows: u32,
        columns: u32,
    ) -> Result<Self> {
        let (allocator, experts) = (&allocator.into(), counts.total);
        let too_large = |problem: String| Error::OutOfMemory(format!("{label} has {problem} for this device"));
        experts.checked_mul(rows).ok_or_else(|| too_large(format!("{experts} experts, too many")))?;
        let mut shards = Vec::new();
        for (number, segment) in segments.iter().enumerate() {
            let fitting_rows = fitting_rows(segment.format, columns, allocator.caps().binding_bytes);
            let shard_rows = fitting_rows - fitting_rows % if experts > 1 { segment.rows } else { 2 };
            if shard_rows == 0 {
                return Err(too_large(match experts {
                    1 => format!("rows of {columns} weights, too long"),
                    _ => format!("experts of {rows} × {columns} weights, each too large"),
                }));
            }
            let Range { start, end } = segment.experts;
            let resident_rows = (counts.resident.clamp(start, end) - start) * segment.rows;
            for (span, is_resident) in [(0..resident_rows, true), (resident_rows..segment.all_rows() as u32, false)] {
                let buffer = |bytes| {
                    if is_resident { allocator.buffer(label, bytes) } else { allocator.host_buffer(label, bytes) }
                };
                for first in span.clone().step_by(shard_rows as usize) {
                    let held = shard_rows.min(span.end - first);
                    shards.push(Shard::allocate(
                        number,
                        segment,
                        first..first + held,
                        columns,
                        counts.have_biases,
                        buffer,
                    )?);
                }
            }
        }
        Ok(Self {
            format: segments[0].format,
            experts,
            rows,
            columns,
            input_width: columns,
            bias: None,
            has_expert_biases: counts.have_biases,
            column_order: None,
            loras: Vec::new(),
            input_squares: None,
            shards,
        })
    }

    /// Returns the rows of each shard of a segment, counted through all experts of that segment.
    pub fn shard_rows(&self, segment: usize) -> impl Iterator<Item = Range<u32>> {
        self.shards.iter().filter(move |shard| shard.segment == segment).map(|shard| shard.span.clone())
    }

    /// Uploads consecutive rows of a matrix that is one segment.
    pub fn write_rows(&self, gpu: &Gpu, first_row: u32, packed: &PackedRows) {
        self.write_segment(gpu, 0, first_row, packed);
    }

    /// Uploads consecutive rows of a segment. `first_row` counts through all experts of the segment, and must be an
    /// even row of its shard, because buffers are written in whole words.
    pub fn write_segment(&self, gpu: &Gpu, segment: usize, first_row: u32, packed: &PackedRows) {
        for shard in self.shards.iter().filter(|shard| shard.segment == segment) {
            let Shard { format, span, .. } = shard;
            let code_bytes = format.code_bytes(self.columns) as usize;
            let end_row = first_row + (packed.codes.len() / code_bytes) as u32;
            let (start, end) = (first_row.max(span.start), end_row.min(span.end));
            if start >= end {
                continue;
            }
            let write = |buffer: &Buffer, skipped: usize, source: &[u8], row_bytes: usize| {
                let rows = &source[(start - first_row) as usize * row_bytes..(end - first_row) as usize * row_bytes];
                gpu.write(buffer, skipped as u64 + u64::from(start - span.start) * row_bytes as u64, rows);
            };
            write(&shard.codes, 0, &packed.codes, code_bytes);
            if let Some(group_scales) = &shard.group_scales {
                let row_bytes = format.group_scale_bytes(self.columns) as usize;
                write(group_scales, size_of_val(format.grid()), &packed.group_scales, row_bytes);
            }
            if let Some(row_scales) = shard.row_scales.as_ref().filter(|_| format.is_quantised()) {
                write(row_scales, 0, bytemuck::cast_slice(&packed.row_scales), 4);
            }
            if start == span.start {
                shard.write_grid(gpu);
            }
        }
    }

    /// Uploads the `[experts, rows]` biases of a stack that has room for them.
    pub fn write_expert_biases(&self, gpu: &Gpu, biases: &[f32]) {
        assert!(self.has_expert_biases && biases.len() == (self.experts * self.rows) as usize, "each row has a bias");
        for shard in &self.shards {
            let bias = |held: u32| {
                let (expert, row) = (shard.first_expert + held / shard.rows, held % shard.rows);
                biases[(expert * self.rows + shard.first_row + row * shard.row_step) as usize]
            };
            let own: Vec<f32> = (0..shard.experts * shard.rows).map(bias).collect();
            let buffer = shard.row_scales.as_ref().expect("a shard with biases has a buffer for them");
            gpu.write(buffer, 4 * u64::from(shard.row_scale_count()), &own);
        }
    }

    /// Returns a view for each format of the matrix. It has the whole matrix's shape, but only that format's shards.
    pub(super) fn by_format(&self) -> Vec<Self> {
        let mut views: Vec<Self> = Vec::new();
        for &Shard { format, .. } in &self.shards {
            if views.iter().all(|view| view.format != format) {
                let mut view = Self { format, ..self.clone() };
                view.shards.retain(|shard| shard.format == format);
                views.push(view);
            }
        }
        views
    }

    /// Whether each row lies in the same shard as the other row of its pair, as a gated epilogue needs.
    pub(super) fn keeps_pairs_together(&self) -> bool {
        self.shards.iter().all(|shard| shard.row_step == 1)
    }

    /// Returns the bytes that one matrix of the stack takes in [`format`](Self::format).
    pub fn bytes(&self) -> u64 {
        u64::from(self.rows) * self.format.row_bytes(self.columns)
    }

    /// Returns how many packs of codes a row has.
    pub(super) fn row_packs(&self) -> u32 {
        self.columns.next_multiple_of(BLOCK) / self.format.pack_weights()
    }

    /// Gives a kernel that imports `package::format` the decoder and the shape of one shard.
    pub(super) fn specialise(&self, variant: Variant, shard: &Shard) -> Variant {
        assert_eq!(shard.format, self.format, "a kernel reads one format");
        let variant = if self.has_expert_biases { variant.int("FIRST_BIAS", shard.row_scale_count()) } else { variant };
        self.format
            .specialise(variant, self.columns)
            .int("COLUMNS", self.columns.next_multiple_of(BLOCK))
            .int("FIRST_EXPERT", shard.first_expert)
            .int("SHARD_EXPERTS", shard.experts)
            .int("FIRST_WEIGHT_ROW", shard.first_row)
            .int("ROW_STEP", shard.row_step)
            .int("WEIGHT_ROWS", shard.rows)
    }
}

/// Returns how many rows have buffers that each fit a binding.
fn fitting_rows(format: Format, columns: u32, binding_bytes: u64) -> u32 {
    let of_codes = binding_bytes / format.code_bytes(columns);
    let free_bytes = binding_bytes.saturating_sub(size_of_val(format.grid()) as u64);
    let of_scales = free_bytes.checked_div(format.group_scale_bytes(columns)).unwrap_or(u64::MAX);
    of_codes.min(of_scales).min(1 << 30) as u32
}

impl Shard {
    /// Allocates the rows `span` of the segment with that `number`. `buffer` makes a buffer of so many bytes.
    fn allocate(
        number: usize,
        segment: &Segment,
        span: Range<u32>,
        columns: u32,
        has_biases: bool,
        buffer: impl Fn(u64) -> Result<Buffer>,
    ) -> Result<Self> {
        let (format, held) = (segment.format, span.end - span.start);
        let scale_bytes = size_of_val(format.grid()) as u64 + u64::from(held) * format.group_scale_bytes(columns);
        let row_floats = u64::from(format.is_quantised()) + u64::from(has_biases);
        Ok(Self {
            format,
            first_expert: segment.experts.start + span.start / segment.rows,
            experts: held.div_ceil(segment.rows),
            first_row: segment.first_row + span.start % segment.rows * segment.row_step,
            row_step: segment.row_step,
            rows: held.min(segment.rows),
            segment: number,
            span,
            codes: buffer(u64::from(held) * format.code_bytes(columns))?,
            group_scales: (scale_bytes > 0).then(|| buffer(scale_bytes)).transpose()?,
            row_scales: (row_floats > 0).then(|| buffer(u64::from(held) * row_floats * 4)).transpose()?,
        })
    }

    fn row_scale_count(&self) -> u32 {
        if self.format.is_quantised() { self.span.end - self.span.start } else { 0 }
    }

    /// Uploads the grid that the shard's codes index, if they do.
    pub fn write_grid(&self, gpu: &Gpu) {
        if let (Some(group_scales), grid @ [_, ..]) = (&self.group_scales, self.format.grid()) {
            gpu.write(group_scales, 0, grid);
        }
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
