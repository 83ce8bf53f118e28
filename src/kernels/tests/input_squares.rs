//! The sums that calibration takes of a matmul's inputs.

use pollster::block_on;

use crate::kernels::tests::harness::*;
use crate::kernels::tests::moe::top_k_ids::{EXPERTS, SKIP, TOP_K, routing, skewed_assignments};
use crate::kernels::{
    self, Bucket, Epilogue, Format, InputSquares, MatmulInput, Matrix, PlanConfig, Precision, Recorder, RmsNorm, Step,
};
use crate::testing::{Random, gpu, widened};

const ROWS: u32 = 8;
const COLUMNS: u32 = 275;
const EPSILON: f32 = 0.05;
/// Each step runs so often, since the sums must carry on.
const RUNS: u32 = 2;

fn measured_matrix(random: &mut Random, experts: u32) -> Matrix {
    let (mut matrix, _) = random_experts(random, Format::F32, [experts, ROWS, COLUMNS], None);
    matrix.input_squares = Some(InputSquares::new(gpu(), experts, COLUMNS).unwrap());
    matrix
}

fn config(rows: usize) -> PlanConfig {
    PlanConfig::new(gpu().caps().plain(), Precision::Exact, Bucket::of(rows as u32))
}

/// `inputs` has each row that the matrix has met in one run, with the expert that it went to.
#[track_caller]
fn assert_measured(matrix: &Matrix, inputs: impl Iterator<Item = (u32, Vec<f64>)>, case: &str) {
    let experts = matrix.experts as usize;
    let (mut sums, mut counts) = (vec![0.0; experts * COLUMNS as usize], vec![0; experts]);
    for (expert, input) in inputs {
        counts[expert as usize] += RUNS;
        let own = &mut sums[(expert * COLUMNS) as usize..];
        own.iter_mut().zip(input).for_each(|(sum, value)| *sum += f64::from(RUNS) * value * value);
    }
    let (found_sums, found_counts) = block_on(matrix.input_squares.as_ref().unwrap().read(gpu())).unwrap();
    assert_eq!(found_counts, counts, "{case}");
    assert_close(&[found_sums], &[sums], F32_LIMIT, case);
}

#[test]
fn a_dense_matrix_is_measured_after_its_norm_and_on_the_rows_that_it_meets() {
    for (tokens, outputs) in [(1, None), (40, None), (9, Some(vec![7, 2, 3]))] {
        let mut random = Random::new(1);
        let matrix = measured_matrix(&mut random, 1);
        let (inputs, gain) = (random.rows(tokens + 3, COLUMNS, 2.0), random.values(COLUMNS as usize, 2.0));
        let met: Vec<u32> = outputs.clone().unwrap_or_else(|| (0..tokens as u32).collect());
        let mut step = Step { outputs: outputs.clone().unwrap_or_default(), ..Step::default() };
        add_span(&mut step, 0, &vec![0; tokens], &[]);
        let mut workspace = new_workspace(1);
        workspace.write_step(&step);

        let mut recorder = Recorder::new(&mut workspace, config(met.len()));
        let source = tensor("input", COLUMNS);
        write_rows(&source, &inputs);
        let input = MatmulInput::normed(&source, RmsNorm { weight: &vector(&gain), epsilon: EPSILON });
        let input = &mut if outputs.is_some() { input.at_outputs() } else { input };
        kernels::matmul(&mut recorder, &matrix, input, Epilogue::Store, &tensor("output", ROWS)).unwrap();
        let plan = recorder.compile().unwrap();
        (0..RUNS).for_each(|_| run(&plan, kernels::DynamicDims::of_rows(met.len())));

        let normed = met.iter().map(|&row| (0, rms_norm(&widened(&inputs[row as usize]), &gain, EPSILON)));
        assert_measured(&matrix, normed, &format!("{tokens} tokens"));
    }
}

#[test]
fn each_expert_is_measured_on_its_own_rows() {
    for (tokens, own_inputs) in [(3, true), (40, false), (40, true)] {
        let mut random = Random::new(2);
        let matrix = measured_matrix(&mut random, EXPERTS);
        let assignments = skewed_assignments(&mut random, tokens);
        let assignments_per_input = if own_inputs { 1 } else { TOP_K };
        let inputs = random.rows(assignments.len() / assignments_per_input, COLUMNS, 2.0);
        let mut step = Step::default();
        add_span(&mut step, 0, &vec![0; tokens], &[]);
        let mut workspace = new_workspace(1);
        workspace.write_step(&step);

        let mut recorder = Recorder::new(&mut workspace, config(tokens));
        let routing = &routing(&mut recorder, &assignments);
        let source = if own_inputs { tensor_per_expert("input", COLUMNS, routing) } else { tensor("input", COLUMNS) };
        write_rows(&source, &inputs);
        let (input, output) = (&mut MatmulInput::plain(&source), tensor_per_expert("output", ROWS, routing));
        kernels::expert_matmul(&mut recorder, &matrix, routing, input, Epilogue::Store, &output).unwrap();
        let plan = recorder.compile().unwrap();
        (0..RUNS).for_each(|_| run(&plan, step.extent()));

        let routed = assignments.iter().enumerate().filter(|(_, assignment)| assignment.expert != SKIP);
        let routed = routed.map(|(at, assignment)| (assignment.expert, widened(&inputs[at / assignments_per_input])));
        assert_measured(&matrix, routed, &format!("{tokens} tokens, own inputs {own_inputs}"));
    }
}
