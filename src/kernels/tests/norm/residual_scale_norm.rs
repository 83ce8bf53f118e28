//! The scaled residual connection and its norm.

use crate::kernels::tests::harness::*;
use crate::kernels::tests::moe::top_k_ids::{mixture, routing, skewed_assignments, stale_outputs};
use crate::kernels::{
    self, Bucket, DynamicDims, NormKind, PlanConfig, Precision, Recorder, ResidualScaleWeights, SublayerOutput,
};
use crate::testing::{Random, paths_without_products, widened};

const ROWS: usize = 5;
const EPSILON: f32 = 0.05;

#[derive(Clone, Copy, Debug)]
enum Source {
    Nothing,
    Rows,
    Mixture { skip_passes_input: bool },
}

fn check(width: u32, is_layer_norm: bool, source: Source) {
    let mut random = Random::new(5);
    let [kept, added, shift, gain, bias] = [(); 5].map(|()| random.values(width as usize, 2.0));
    let [residuals, updates, inputs] = [(); 3].map(|()| random.rows(ROWS, width, 1.0));
    let assignments = skewed_assignments(&mut random, ROWS);
    let outputs = stale_outputs(&mut random, &assignments, width);

    let twin = |row: usize| {
        let zeros = vec![0.0; width as usize];
        let update = match source {
            Source::Nothing => widened(&zeros),
            Source::Rows => widened(&updates[row]),
            Source::Mixture { skip_passes_input: true } => mixture(row, &assignments, &outputs, &inputs[row]),
            Source::Mixture { skip_passes_input: false } => mixture(row, &assignments, &outputs, &zeros),
        };
        let merged = |at: usize| dot(&[kept[at], added[at], shift[at]], &[residuals[row][at].into(), update[at], 1.0]);
        let residual: Vec<f64> = (0..width as usize).map(merged).collect();
        let mean = if is_layer_norm { residual.iter().sum::<f64>() / f64::from(width) } else { 0.0 };
        let normed = rms_norm(&residual.iter().map(|value| value - mean).collect::<Vec<_>>(), &gain, EPSILON);
        (residual, normed.iter().zip(&bias).map(|(value, bias)| value + f64::from(*bias)).collect())
    };
    let (expected_residual, expected_normed): (Vec<_>, Vec<_>) = (0..ROWS).map(twin).unzip();
    let table = vector(
        &ResidualScaleWeights { residual_scale: kept, output_scale: added, shift, norm_weight: gain, norm_bias: bias }
            .table(),
    );

    for (path, caps) in paths_without_products() {
        let mut workspace = new_workspace(1);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(ROWS as u32)));
        let routing = &routing(&mut recorder, &assignments);
        let [residual, rows, normed] = ["stream", "update", "normed"].map(|name| tensor(name, width));
        let of_experts = tensor_per_expert("outputs", width, routing);
        for (tensor, values) in
            [(&residual, &residuals), (&rows, &updates), (&normed, &inputs), (&of_experts, &outputs)]
        {
            write_rows(tensor, values);
        }
        let update = match source {
            Source::Nothing => SublayerOutput::None,
            Source::Rows => SublayerOutput::Rows(&rows),
            Source::Mixture { skip_passes_input } => {
                SublayerOutput::Experts { routing, outputs: &of_experts, skip_passes_input }
            }
        };
        kernels::residual_scale_norm(
            &mut recorder,
            &table,
            NormKind { is_layer_norm, epsilon: EPSILON },
            update,
            &residual,
            &normed,
        )
        .unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(ROWS));

        let case = |part| format!("{path}: {part} after {source:?}");
        assert_close(&read_rows(&residual, ROWS), &expected_residual, F32_LIMIT, &case("the stream"));
        assert_close(&read_rows(&normed, ROWS), &expected_normed, F32_LIMIT, &case("its norm"));
    }
}

#[test]
fn rows_are_scaled_shifted_and_normalised() {
    check(75, false, Source::Nothing);
    check(1101, true, Source::Rows);
}

#[test]
fn a_row_that_skips_the_experts_gets_zero_or_its_own_input() {
    check(75, true, Source::Mixture { skip_passes_input: false });
    check(75, false, Source::Mixture { skip_passes_input: true });
}
