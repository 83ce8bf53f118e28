//! Any rows of a quantised release read as they do among all rows. The engine's tests compare those with the libraries'.

use super::*;
use crate::testing::{Random, entries};

#[test]
fn a_chunk_may_start_and_end_at_any_row() {
    let mut manifest = Manifest::default();
    let widths = [("self_attn.q_proj", 64, 64), ("self_attn.k_proj", 32, 64), ("self_attn.o_proj", 64, 64)];
    for (name, rows, columns) in widths.into_iter().chain([("mlp.up_proj", 128, 64), ("mlp.down_proj", 64, 128)]) {
        for layer in 0..2 {
            manifest.matrix(MatrixSpec::single(format!("model.layers.{layer}.{name}"), rows, columns));
        }
    }
    manifest.skip(|_| true);
    let mut random = Random::new(1);
    for folder in entries("tests/formats").iter().filter(|it| it.is_dir() && !it.ends_with("mlx-experts")) {
        let checkpoint = block_on(Checkpoint::open(folder)).unwrap();
        let layout = layout_of(&manifest, &checkpoint, Quant::None).unwrap();
        for (index, spec) in manifest.matrices.iter().enumerate() {
            let (format, columns, all_rows) = (layout.formats[index][0], spec.columns as usize, spec.rows() as usize);
            let reader =
                block_on(MatrixReader::new(&checkpoint, layout.stored().unwrap(), index, spec, format)).unwrap();
            let weights = |start: usize, end: usize| {
                let chunk = block_on(reader.module_rows(0, start as u64..end as u64)).unwrap();
                dequantise(format, spec.columns, &chunk.packed())
            };
            let whole = weights(0, all_rows);
            for _ in 0..8 {
                let start = random.within(0..all_rows);
                let end = random.within(start + 1..all_rows + 1);
                let case = format!("{}, {}, rows {start}..{end}", folder.display(), spec.modules[0].name);
                assert!(weights(start, end) == whole[start * columns..end * columns], "{case}");
            }
        }
    }
}
