//! Mamba-2's step and scan, against the recurrence taken token by token.

use super::harness::*;
use super::recurrent_state::{convolved, schedule, stale_slots};
use crate::kernels::{self, Bucket, MambaBuffers, MambaShape, MambaWeights, PlanConfig, Precision, Recorder, RmsNorm};
use crate::testing::{Random, paths_without_products};

/// This is about the mean square of the last group's outputs, so that it shows there.
const EPSILON: f32 = 1e-10;

/// The first head forgets at once, and the second hardly at all. Those of the last group take tiny steps, and have no
/// skip connection to hide them.
fn random_weights(random: &mut Random, shape: MambaShape) -> MambaWeights {
    let (heads, channels) = (shape.heads as usize, shape.conv_dim() as usize);
    let mut weights = MambaWeights {
        conv_weight: random.values(channels * shape.conv_kernel as usize, 1.0),
        conv_bias: random.values(channels, 0.5),
        dt_bias: random.values(heads, 2.0),
        a_log: random.values(heads, 2.0),
        d: random.values(heads, 1.5),
    };
    weights.a_log[..2].copy_from_slice(&[5000f32.ln(), 0.003f32.ln()]);
    let last_group = heads - heads / shape.groups as usize;
    weights.dt_bias[last_group..].fill(-10.0);
    weights.d[last_group..].fill(0.0);
    weights
}

fn twin(shape: MambaShape, weights: &MambaWeights, gain: &[f32], inputs: &[Vec<f32>]) -> Vec<Vec<f64>> {
    let [heads, head_size, state_size, groups, taps, inner, channels] = [
        shape.heads,
        shape.head_size,
        shape.state_size,
        shape.groups,
        shape.conv_kernel,
        shape.intermediate_size(),
        shape.conv_dim(),
    ]
    .map(|size| size as usize);
    let mut states = vec![vec![0.0; state_size]; inner];
    let output = |(position, input): (isize, &Vec<f32>)| {
        let activated = |(channel, taps): (usize, &[f32])| {
            let at = |position| usize::try_from(position).map_or(0.0, |row| inputs[row][inner + channel].into());
            silu(convolved(taps, position, at) + f64::from(weights.conv_bias[channel]))
        };
        let mixed: Vec<f64> = weights.conv_weight.chunks(taps).enumerate().map(activated).collect();
        let gated = states.iter_mut().enumerate().map(|(channel, state)| {
            let (x, head) = (mixed[channel], channel / head_size);
            let group = head / (heads / groups);
            let [b, c] = [group, groups + group].map(|run| &mixed[inner + run * state_size..][..state_size]);
            let step = (f64::from(input[inner + channels + head]) + f64::from(weights.dt_bias[head])).exp().ln_1p();
            let decay = (-step * f64::from(weights.a_log[head]).exp()).exp();
            state.iter_mut().zip(b).for_each(|(state, b)| *state = decay * *state + step * x * b);
            let read: f64 = state.iter().zip(c).map(|(state, c)| state * c).sum();
            (read + f64::from(weights.d[head]) * x) * silu(input[channel].into())
        });
        let gated: Vec<f64> = gated.collect();
        let runs = gated.chunks(inner / groups).zip(gain.chunks(inner / groups));
        runs.flat_map(|(run, gain)| rms_norm(run, gain, EPSILON)).collect()
    };
    (0..).zip(inputs).map(output).collect()
}

fn check(shape: MambaShape) {
    let mut random = Random::new(9);
    let width = shape.intermediate_size() + shape.conv_dim() + shape.heads;
    let (weights, gain) = (random_weights(&mut random, shape), random.values(shape.intermediate_size() as usize, 2.0));
    let stages = schedule(&mut random, width);
    let expected: Vec<_> =
        stages.iter().map(|stage| stage.rows_of(|inputs| twin(shape, &weights, &gain, inputs))).collect();
    let (table, norm) = (&vector(&weights.table()), RmsNorm { weight: &vector(&gain), epsilon: EPSILON });

    for (path, caps) in paths_without_products() {
        let [conv_state, ssm_state] = &shape.state_values().map(stale_slots);
        for (number, (stage, expected)) in stages.iter().zip(&expected).enumerate() {
            let step = &stage.step;
            let mut workspace = new_workspace(step.block_tables.len());
            workspace.write_step(step);
            let mut recorder = Recorder::new(
                &mut workspace,
                PlanConfig::new(caps, Precision::Fast, Bucket::of(step.rows.len() as u32)),
            );
            let input = tensor("input", width);
            write_rows(&input, &stage.inputs());
            let output =
                kernels::mamba2(&mut recorder, &input, shape, MambaBuffers { table, conv_state, ssm_state }, norm)
                    .unwrap()
                    .tensor;
            run(&recorder.compile().unwrap(), step.extent());
            assert_close(&read_rows(&output, step.rows.len()), expected, F32_LIMIT, &format!("{path}: step {number}"));
        }
    }
}

#[test]
fn heads_and_states_that_fill_no_workgroup() {
    check(MambaShape { heads: 6, head_size: 20, state_size: 12, groups: 3, conv_kernel: 4 });
}

#[test]
fn heads_of_80_channels_with_the_largest_state() {
    check(MambaShape { heads: 4, head_size: 80, state_size: 256, groups: 2, conv_kernel: 4 });
}

#[test]
fn a_convolution_with_no_history() {
    check(MambaShape { heads: 4, head_size: 8, state_size: 36, groups: 2, conv_kernel: 1 });
}
