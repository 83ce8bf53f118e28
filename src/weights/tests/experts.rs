//! Matrices of experts, in each way that checkpoints store them.

use super::*;
use crate::gpu::Caps;

const EXPERTS: u32 = 3;
/// Odd, and more than one chunk.
const ROWS: u32 = 17;

fn manifest() -> Manifest {
    let each = |spec: fn(u32) -> MatrixSpec| MatrixSpec::experts((0..EXPERTS).map(spec).collect());
    let mut manifest = Manifest::default();
    manifest.matrix(each(|expert| MatrixSpec::single(format!("down{expert}"), ROWS, COLUMNS)));
    manifest.matrix(each(|expert| MatrixSpec::paired([format!("gate{expert}"), format!("up{expert}")], ROWS, COLUMNS)));
    manifest.matrix(each(|expert| MatrixSpec::halves(format!("both{expert}"), ROWS, COLUMNS)));
    manifest.matrix(MatrixSpec::stacked_experts("downs".into(), EXPERTS, ROWS, COLUMNS, false));
    manifest.matrix(MatrixSpec::stacked_experts("boths".into(), EXPERTS, ROWS, COLUMNS, true));
    manifest.matrix(MatrixSpec::experts(vec![MatrixSpec::single("router".into(), ROWS, COLUMNS)]).unquantised());
    manifest
}

/// The values of each matrix, put together by hand.
fn assembled(model: &Model) -> [Vec<f32>; 6] {
    let (row, half) = (COLUMNS as usize, (ROWS * COLUMNS) as usize);
    let values = |name: &str| model.0[name].2.clone();
    let each = |modules: &[&str]| -> Vec<f32> {
        let names = (0..EXPERTS).flat_map(|expert| modules.iter().map(move |name| format!("{name}{expert}.weight")));
        names.flat_map(|name| values(&name)).collect()
    };
    let interleave = |values: Vec<f32>| -> Vec<f32> {
        let pairs = values.chunks(2 * half).flat_map(|both| both[..half].chunks(row).zip(both[half..].chunks(row)));
        pairs.flat_map(|(gate, up)| [gate, up].concat()).collect()
    };
    let [paired, halves, stacked] = [each(&["gate", "up"]), each(&["both"]), values("boths")].map(interleave);
    [each(&["down"]), paired, halves, values("downs"), stacked, values("router.weight")]
}

#[test]
fn experts_follow_each_other_and_survive_an_export() {
    let (manifest, model) = (manifest(), Model::of(&manifest(), Dtype::BF16));
    let (_folder, checkpoint) = model.save();
    assert_eq!(manifest.shapes().map(|[rows, _]| rows / ROWS).collect::<Vec<_>>(), [1, 2, 2, 1, 2, 1]);
    for quant in Quant::ALL {
        let loaded = matrix_bytes_of(&manifest, &checkpoint, quant).unwrap();
        for (index, values) in assembled(&model).iter().enumerate() {
            let packed = quantise(
                quant.saved_formats().first().copied().filter(|_| index < 5).unwrap_or(Format::Bf16),
                COLUMNS,
                values,
            );
            let expected = [packed.codes.to_vec(), packed.group_scales, Float::F32.narrow(&packed.row_scales)];
            assert!(loaded[index] == expected, "matrix {index} in {quant}");
        }
        if quant != Quant::None {
            let (_folder, saved) = exported(&manifest, &checkpoint, quant);
            assert!(matrix_bytes_of(&manifest, &saved, Quant::None).unwrap() == loaded, "{quant}");
        }
    }
}

#[test]
fn experts_of_different_types_keep_them() {
    use Format::{Bf16, F32};
    let (manifest, mut model) = (manifest(), Model::of(&manifest(), Dtype::BF16));
    model.tensor("up2.weight").0 = Dtype::F32;
    let (_folder, checkpoint) = model.save();
    let layout = layout_of(&manifest, &checkpoint, Quant::None).unwrap();
    let odd = |format, first_row| Segment { format, experts: 2..3, first_row, row_step: 2, rows: ROWS };
    assert_eq!(layout.segments(&manifest, 1), [Segment::whole(Bf16, 2, 2 * ROWS), odd(Bf16, 0), odd(F32, 1)]);
    let codes = |format, values| quantise(format, COLUMNS, values).codes.to_vec();
    let (paired, loaded) = (&assembled(&model)[1], matrix_bytes_of(&manifest, &checkpoint, Quant::None).unwrap());
    let (gate, up) = (&model.0["gate2.weight"].2[..], &model.0["up2.weight"].2[..]);
    assert!(loaded[1][0] == [codes(Bf16, &paired[..4 * up.len()]), codes(Bf16, gate), codes(F32, up)].concat());

    // The first matrix and two experts of the second fit. So do the smaller experts of later ones.
    let module = u64::from(ROWS) * Bf16.row_bytes(COLUMNS);
    let partition = crate::weights::Partition { layers: 0..1, expert_bytes: 9 * module };
    assert_eq!(layout.expert_bytes(&manifest, &partition), [9 * module, 16 * module]);
}

#[test]
fn a_shard_holds_whole_experts() {
    let (gpu, mut manifest) = (block_on(Gpu::open(&GpuOptions::default())).unwrap(), Manifest::default());
    let id = manifest.matrix(MatrixSpec::stacked_experts("downs".into(), EXPERTS, ROWS, COLUMNS, false));
    let (_folder, checkpoint) = Model::of(&manifest, Dtype::BF16).save();
    let layout = layout_of(&manifest, &checkpoint, Quant::Q4).unwrap();
    let load = |binding_bytes| {
        let gpu = gpu.with_caps(Caps { binding_bytes, ..gpu.caps() });
        block_on(Weights::load(&gpu, &checkpoint, &manifest, &layout, &crate::weights::Partition::ALL, &mut |_| ()))
    };
    // An expert has 816 bytes of codes.
    for (binding_bytes, shards) in [(1024, vec![0..17, 17..34, 34..51]), (2048, vec![0..34, 34..51])] {
        let matrix = &load(binding_bytes).unwrap()[id];
        assert_eq!((matrix.experts, matrix.rows, matrix.bytes()), (EXPERTS, ROWS, 17 * (48 + 6 + 4)));
        assert_eq!(matrix.shard_rows(0).collect::<Vec<_>>(), shards);
    }
    assert!(message(load(768)).contains("downs has experts of 17 × 72 weights, each too large"));
}
