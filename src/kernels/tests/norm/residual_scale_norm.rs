//! The scaled residual connection and its norm.

use crate::kernels::tests::harness::*;
use crate::kernels::tests::moe::top_k_ids::{mixture, routing, skewed_assignments, stale_outputs};
use crate::kernels::{
    self, Bucket, DynamicDims, Format, NormKind, PlanConfig, Precision, Recorder, ResidualScaleWeights, ScaledSum,
    Scratch, SublayerOutput,
};
use crate::testing::{Random, paths_without_products, widened};

static PROJECTED: Scratch = Scratch::new("projected");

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
    let [kept, added, shift, gain] = [(); 4].map(|()| random.values(width as usize, 2.0));
    let bias = if is_layer_norm { random.values(width as usize, 2.0) } else { vec![0.0; width as usize] };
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
    let (expected_residual, expected_normed): (Vec<_>, Vec<Vec<f64>>) = (0..ROWS).map(twin).unzip();
    let table = vector(
        &ResidualScaleWeights { residual_scale: kept, output_scale: added, shift, norm_weight: gain, norm_bias: bias }
            .table(),
    );

    for (path, caps) in paths_without_products() {
        let mut workspace = new_workspace(1);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(ROWS as u32)));
        let routing = routing(&mut recorder, &assignments);
        let [residual, rows, normed] = ["stream", "update", "normed"].map(|name| tensor(name, width));
        let of_experts = tensor_per_expert("outputs", width, &routing);
        for (tensor, values) in
            [(&residual, &residuals), (&rows, &updates), (&normed, &inputs), (&of_experts, &outputs)]
        {
            write_rows(tensor, values);
        }
        let (output, new_residual) = match source {
            Source::Nothing => (SublayerOutput::None, residual.clone()),
            Source::Rows => (SublayerOutput::Rows(rows), tensor("new stream", width)),
            Source::Mixture { skip_passes_input } => (
                SublayerOutput::Experts { routing, outputs: of_experts, skip_passes_input },
                tensor("new stream", width),
            ),
        };
        let norm = NormKind { is_layer_norm, epsilon: EPSILON };
        let sum = ScaledSum { table: table.clone(), norm, residual, output };
        kernels::residual_scale_norm(&mut recorder, &sum, &new_residual, &normed).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(ROWS));

        let case = |part| format!("{path}: {part} after {source:?}");
        assert_close(&read_rows(&new_residual, ROWS), &expected_residual, F32_LIMIT, &case("the stream"));
        assert_close(&read_rows(&normed, ROWS), &expected_normed, F32_LIMIT, &case("its norm"));

        if is_layer_norm || matches!(source, Source::Nothing | Source::Mixture { skip_passes_input: true }) {
            continue;
        }
        for format in [Format::Bf16, Format::Q4, Format::Grouped(kernels::Grouped::Q5_K)] {
            let (mut matrix, weights) = random_matrix(&mut random, format, [37, width], None);
            let bias = random.values(weights.len(), 1.0);
            matrix.bias = matches!(source, Source::Rows).then(|| vector(&bias));
            let products: Vec<f64> = weights.iter().map(|row| dot(row, &expected_normed[0])).collect();
            let expected = if matrix.bias.is_some() { plus(&products, &bias) } else { products };
            let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(1)));
            let projected = kernels::residual_scale_gemv(&mut recorder, &sum, &matrix, &PROJECTED).unwrap().unwrap();
            run(&recorder.compile().unwrap(), DynamicDims::of_rows(1));
            assert_close(&read_rows(&projected, 1), &[expected], F32_LIMIT, &case("a fused GEMV"));
        }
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

#[test]
fn a_gemv_may_compute_the_sum_and_its_norm_for_itself() {
    check(1101, false, Source::Rows);
    check(256, false, Source::Mixture { skip_passes_input: false });
}
