//! The norm of each slice of a row, added to another tensor.

use crate::kernels::tests::harness::*;
use crate::kernels::{self, Bucket, DynamicDims, PlanConfig, Precision, Recorder, RmsNorm};
use crate::testing::{Random, paths_without_products, widened};

#[test]
fn each_slice_has_a_norm_of_its_own() {
    const ROWS: usize = 3;
    const SLICE: u32 = 76;
    const EPSILON: f32 = 0.05;
    let mut random = Random::new(9);
    let ([inputs, earlier], gain) =
        ([(); 2].map(|()| random.rows(ROWS, 3 * SLICE, 1.0)), random.values(SLICE as usize, 2.0));
    let twin = |(input, earlier): (&Vec<f32>, &Vec<f32>)| {
        let normed = input.chunks(SLICE as usize).flat_map(|slice| rms_norm(&widened(slice), &gain, EPSILON));
        normed.zip(earlier).map(|(normed, earlier)| 0.5 * normed + 3.0 * f64::from(*earlier)).collect()
    };
    let expected: Vec<Vec<f64>> = inputs.iter().zip(&earlier).map(twin).collect();
    for (path, caps) in paths_without_products() {
        let [input, output] = &["input", "output"].map(|name| tensor(name, 3 * SLICE));
        write_rows(input, &inputs);
        write_rows(output, &earlier);
        let mut workspace = new_workspace(1);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(ROWS as u32)));
        let norm = RmsNorm { weight: &vector(&gain), epsilon: EPSILON };
        kernels::add_normed_slices(&mut recorder, input, norm, SLICE, [0.5, 3.0], output).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(ROWS));
        assert_close(&read_rows(output, ROWS), &expected, F32_LIMIT, path);
    }
}
