//! Gated DeltaNet's step and its chunked form, against the recurrence taken token by token.

use super::harness::*;
use super::recurrent_state::{convolved, schedule, stale_slots};
use crate::gpu::Caps;
use crate::kernels::{
    self, Bucket, DeltaNetBuffers, DeltaNetShape, DeltaNetWeights, HeadOrder, MAX_ROWS, MAX_SPANS, PlanConfig,
    Precision, Recorder, Span, Step,
};
use crate::testing::{Random, gpu, paths_without_products};

/// This is near the mean square of a head's outputs, so that a wrong scale shows although they are normalised.
const EPSILON: f32 = 1e-4;

const SMALL: DeltaNetShape = DeltaNetShape {
    key_heads: 2,
    value_heads: 6,
    key_size: 12,
    value_size: 20,
    conv_kernel: 4,
    head_order: HeadOrder::Grouped,
};

/// The first head forgets at once, so that the inverse of its decay would overflow within a chunk. The second hardly
/// forgets, and the third has inputs to softplus whose exponential overflows.
fn random_weights(random: &mut Random, shape: DeltaNetShape) -> DeltaNetWeights {
    let heads = shape.value_heads as usize;
    let mut weights = DeltaNetWeights {
        conv_weight: random.values((shape.conv_dim() * shape.conv_kernel) as usize, 1.0),
        norm_weight: random.values(shape.value_size as usize, 2.0),
        dt_bias: random.values(heads, 2.0),
        a_log: random.values(heads, 2.0),
    };
    weights.a_log[..3].copy_from_slice(&[5000f32.ln(), 0.003f32.ln(), 0.001f32.ln()]);
    weights.dt_bias[2] = 100.0;
    weights
}

fn twin(shape: DeltaNetShape, weights: &DeltaNetWeights, inputs: &[Vec<f32>]) -> Vec<Vec<f64>> {
    let [key_heads, heads, key_size, value_size, taps, width, channels] = [
        shape.key_heads,
        shape.value_heads,
        shape.key_size,
        shape.value_size,
        shape.conv_kernel,
        shape.value_width(),
        shape.conv_dim(),
    ]
    .map(|size| size as usize);
    let product = |one: &[f64], other: &[f64]| one.iter().zip(other).map(|(one, other)| one * other).sum::<f64>();
    let unit = |values: &[f64]| -> Vec<f64> {
        let length = (product(values, values) + 1e-6).sqrt();
        values.iter().map(|value| value / length).collect()
    };
    // Each value channel has its own column of S.
    let mut states = vec![vec![vec![0.0; key_size]; value_size]; heads];
    let output = |(position, input): (isize, &Vec<f32>)| {
        let activated = |(channel, taps): (usize, &[f32])| {
            let at = |position| usize::try_from(position).map_or(0.0, |row| inputs[row][width + channel].into());
            silu(convolved(taps, position, at))
        };
        let mixed: Vec<f64> = weights.conv_weight.chunks(taps).enumerate().map(activated).collect();
        let mut row = Vec::new();
        for (head, state) in states.iter_mut().enumerate() {
            let key_head = match shape.head_order {
                HeadOrder::Grouped => head / (heads / key_heads),
                HeadOrder::Tiled => head % key_heads,
            };
            let [q, k] = [key_head, key_heads + key_head].map(|run| unit(&mixed[run * key_size..][..key_size]));
            let v = &mixed[2 * key_heads * key_size + head * value_size..][..value_size];
            let [b, a] = [head, heads + head].map(|at| f64::from(input[width + channels + at]));
            let step = (a + f64::from(weights.dt_bias[head])).exp().ln_1p();
            let decay = (-step * f64::from(weights.a_log[head]).exp()).exp();
            let mut read = Vec::new();
            for (column, v) in state.iter_mut().zip(v) {
                let d = sigmoid(b) * (v - decay * product(column, &k));
                column.iter_mut().zip(&k).for_each(|(state, k)| *state = decay * *state + k * d);
                read.push(product(column, &q) / (key_size as f64).sqrt());
            }
            let normed = rms_norm(&read, &weights.norm_weight, EPSILON);
            row.extend(normed.iter().zip(&input[head * value_size..]).map(|(value, z)| value * silu((*z).into())));
        }
        row
    };
    (0..).zip(inputs).map(output).collect()
}

fn run_step(
    caps: Caps,
    shape: DeltaNetShape,
    buffers: DeltaNetBuffers,
    step: &Step,
    inputs: &[Vec<f32>],
) -> Vec<Vec<f32>> {
    let mut workspace = new_workspace(step.block_tables.len());
    workspace.write_step(step);
    let config = PlanConfig::new(caps, Precision::Fast, Bucket::of(step.rows.len() as u32));
    let mut recorder = Recorder::new(&mut workspace, config);
    let input = tensor("input", shape.projection_size());
    write_rows(&input, inputs);
    let output = kernels::gated_delta_net(&mut recorder, &input, shape, buffers, EPSILON).unwrap().tensor;
    run(&recorder.compile().unwrap(), step.extent());
    read_rows(&output, step.rows.len())
}

fn check(shape: DeltaNetShape) {
    let mut random = Random::new(9);
    let weights = random_weights(&mut random, shape);
    let stages = schedule(&mut random, shape.projection_size());
    let expected: Vec<_> = stages.iter().map(|stage| stage.rows_of(|inputs| twin(shape, &weights, inputs))).collect();
    let table = &vector(&weights.table(shape));

    for (path, caps) in paths_without_products() {
        let [conv_state, delta_state] = &shape.state_values().map(stale_slots);
        let buffers = DeltaNetBuffers { table, conv_state, delta_state };
        for (number, (stage, expected)) in stages.iter().zip(&expected).enumerate() {
            let found = run_step(caps, shape, buffers, &stage.step, &stage.inputs());
            assert_close(&found, expected, F32_LIMIT, &format!("{path}: step {number}"));
        }
    }
}

/// Runs sequences in steps that give each of them so many rows.
fn check_steps(steps: &[Vec<usize>], mut inputs: impl FnMut(&mut Random, usize) -> Vec<Vec<f32>>) {
    let (mut random, count) = (Random::new(3), steps[0].len());
    let weights = random_weights(&mut random, SMALL);
    let sequences: Vec<_> = (0..count).map(|at| inputs(&mut random, steps.iter().map(|rows| rows[at]).sum())).collect();
    let outputs: Vec<_> = sequences.iter().map(|inputs| twin(SMALL, &weights, inputs)).collect();
    let table = &vector(&weights.table(SMALL));
    let [conv_state, delta_state] =
        &SMALL.state_values().map(|values| vector(&vec![f32::NAN; 2 * count * values as usize]));

    let mut positions = vec![0; count];
    for (number, lengths) in steps.iter().enumerate() {
        let (mut step, mut inputs, mut expected) = (Step::default(), Vec::new(), Vec::new());
        for (at, (position, &rows)) in positions.iter_mut().zip(lengths).enumerate() {
            add_span(&mut step, *position as u32, &vec![0; rows], &[0]);
            let [state_in, state_out] = [number, number + 1].map(|turn| (2 * at + turn % 2) as u32);
            step.spans[at] = Span { state_in, state_out, ..step.spans[at] };
            inputs.extend_from_slice(&sequences[at][*position..][..rows]);
            expected.extend_from_slice(&outputs[at][*position..][..rows]);
            *position += rows;
        }
        let found = run_step(gpu().caps(), SMALL, DeltaNetBuffers { table, conv_state, delta_state }, &step, &inputs);
        assert_close(&found, &expected, F32_LIMIT, &format!("step {number}"));
    }
}

fn random_inputs(random: &mut Random, rows: usize) -> Vec<Vec<f32>> {
    random.rows(rows, SMALL.projection_size(), 1.0)
}

#[test]
fn heads_that_fill_no_workgroup() {
    check(SMALL);
}

#[test]
fn heads_of_the_released_size_in_llama_cpps_order() {
    check(DeltaNetShape { value_heads: 4, key_size: 128, value_size: 128, head_order: HeadOrder::Tiled, ..SMALL });
}

#[test]
fn the_largest_heads_and_a_convolution_with_no_history() {
    let size = kernels::MAX_DELTA_HEAD_SIZE;
    check(DeltaNetShape { key_heads: 1, value_heads: 3, key_size: size, value_size: size, conv_kernel: 1, ..SMALL });
}

#[test]
fn the_most_sequences_that_a_step_holds() {
    check_steps(&[vec![2; MAX_SPANS], vec![1; MAX_SPANS]], random_inputs);
}

#[test]
fn spans_of_several_chunks_wherever_they_start() {
    let steps = [vec![5, 97, 1, 64, 33, 70, 3, 200], vec![32, 1, 96, 31, 65, 2, 129, 6], vec![64; 8]];
    check_steps(&steps, random_inputs);
}

/// A run of one token gives a chunk equal keys, for which the triangular system is furthest from the identity.
#[test]
fn a_full_step_of_repeated_tokens() {
    check_steps(&[vec![MAX_ROWS], vec![1]], |random, rows| {
        let tokens = random_inputs(random, rows.div_ceil(50));
        (0..rows).map(|row| tokens[row / 50].clone()).collect()
    });
}
