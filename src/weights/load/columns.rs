//! Cuts packed rows by columns, for tensor parallelism. Codes and scales are copied, so no weight is rounded again.

use crate::kernels::{BLOCK, Format, GROUP, SUPER_BLOCK, Scales};
use crate::weights::schemes::scheme::Chunk;
use crate::weights::spec::slice::Slice;

/// Returns the size of the blocks between which rows of so many `columns` can be cut.
pub fn column_alignment(format: Format, columns: u32) -> u32 {
    match format {
        Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8 => 1,
        Format::Q8 | Format::Q4 | Format::Nvfp4 => BLOCK,
        Format::BlockFp8 { block_columns } => block_columns,
        Format::Grouped(grouped) if grouped.scales == Scales::Bytes => SUPER_BLOCK,
        // Any part of a row that is one group can have that group's entry.
        Format::Grouped(grouped) if grouped.groups(columns) == 1 => BLOCK,
        Format::Grouped(grouped) => grouped.group.max(BLOCK),
    }
}

/// A part of a packed row that has `bytes` for every so many `columns`, from the byte `start` on.
#[derive(Clone, Copy)]
struct Section {
    start: usize,
    columns: u32,
    bytes: usize,
}

/// Lists the sections of a row's codes and of its group scales.
fn sections(format: Format, columns: u32) -> [Vec<Section>; 2] {
    let section = |word: u64, columns, bytes: u32| Section { start: 4 * word as usize, columns, bytes: bytes as usize };
    let block_bytes = format.code_bytes(BLOCK) as u32;
    let codes = match format {
        Format::Q4 | Format::Nvfp4 | Format::Grouped(_) => section(0, BLOCK, block_bytes),
        _ => section(0, 1, block_bytes / BLOCK),
    };
    let scales = match format {
        Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8 => Vec::new(),
        Format::Q8 | Format::Q4 | Format::Nvfp4 => vec![section(0, GROUP, 1)],
        Format::BlockFp8 { block_columns } => vec![section(0, block_columns, 4)],
        Format::Grouped(grouped) => {
            let row = grouped.scale_row(columns);
            vec![
                section(0, BLOCK, 4 * grouped.codes.split_bits()[1]),
                section(row.first_entry, grouped.group, grouped.entry_bytes()),
                section(row.first_super_scale, SUPER_BLOCK, if grouped.scales == Scales::Bytes { 4 } else { 0 }),
            ]
        }
    };
    [vec![codes], scales]
}

/// Keeps only the `kept` of the `columns` of each row. Those must be [aligned](column_alignment).
pub fn keep_columns(chunk: Chunk, format: Format, columns: u32, kept: &Slice) -> Chunk {
    let widths = [columns, kept.count()];
    let [[old_codes, old_scales], [new_codes, new_scales]] = widths.map(|columns| sections(format, columns));
    let cut = |rows: &[u8], old: &[Section], new: &[Section], row_bytes: [u64; 2]| {
        let [old_bytes, new_bytes] = row_bytes.map(|bytes| (bytes as usize).max(1));
        let mut cut = vec![0; rows.len() / old_bytes * new_bytes];
        for (source, target) in rows.chunks(old_bytes).zip(cut.chunks_mut(new_bytes)) {
            old.iter().zip(new).for_each(|(old, new)| copy_section(source, *old, kept, &mut target[new.start..]));
        }
        cut
    };
    Chunk {
        codes: Box::new(cut(&chunk.codes, &old_codes, &new_codes, widths.map(|it| format.code_bytes(it)))),
        group_scales: cut(&chunk.group_scales, &old_scales, &new_scales, widths.map(|it| format.group_scale_bytes(it))),
        row_scales: chunk.row_scales,
    }
}

fn copy_section(row: &[u8], section: Section, kept: &Slice, mut target: &mut [u8]) {
    // Several runs can lie within a row's only group, whose entry is copied once.
    let mut next_item = 0;
    for run in kept.runs() {
        let items = (run.start / section.columns).max(next_item)..run.end.div_ceil(section.columns);
        let bytes = &row[section.start + items.start as usize * section.bytes..][..items.len() * section.bytes];
        let (filled, rest) = target.split_at_mut(bytes.len());
        filled.copy_from_slice(bytes);
        (target, next_item) = (rest, items.end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;
    use crate::weights::{dequantise, grouped_formats, quantise};

    #[test]
    fn the_columns_that_are_kept_have_the_weights_that_they_had() {
        const ROWS: usize = 3;
        let mut random = Random::new(1);
        let plain = [Format::F32, Format::Bf16, Format::Q8, Format::Q4, Format::Fp8, Format::Nvfp4];
        let blocks = [48, 128].map(|block_columns| Format::BlockFp8 { block_columns });
        for format in plain.into_iter().chain(blocks).chain(grouped_formats().into_iter().map(Format::Grouped)) {
            for columns in [96, 1000, 1536] {
                let packed = quantise(format, columns, &random.values(ROWS * columns as usize, 1.0));
                let weights = dequantise(format, columns, &packed);
                for _ in 0..8 {
                    let (length, start) = (columns / 4, random.within(0..columns as usize / 4) as u32);
                    let run = Slice::of(start..start + random.within(1..200) as u32, length);
                    let none = Slice::of(0..0, length);
                    let quarters = [&run, &none, random.pick(&[&none, &run]), &run];
                    let kept = Slice::concat(quarters).aligned(column_alignment(format, columns));
                    let cut = keep_columns(packed.clone().into(), format, columns, &kept);
                    let expected: Vec<f32> =
                        weights.chunks(columns as usize).flat_map(|row| kept.pick(row.into())).collect();
                    assert!(dequantise(format, kept.count(), &cut.packed()) == expected, "{format:?}, {kept:?}");
                }
            }
        }
    }
}
