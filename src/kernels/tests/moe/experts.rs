//! MoE dispatch, the experts' matmuls and the combine.

use crate::gpu::Caps;
use crate::kernels::tests::harness::*;
use crate::kernels::tests::matmul::twin;
use crate::kernels::tests::moe::top_k_ids::{
    EXPERTS, SKIP, TOP_K, mixture, routing_among, skewed_assignments, stale_outputs,
};
use crate::kernels::{
    self, Bucket, Epilogue, Format, MAX_ROWS, MatmulInput, PlanConfig, Precision, Recorder, RmsNorm, Step,
};
use crate::testing::{Random, paths, widened};

const OUTPUTS: u32 = 71;
const EPSILON: f32 = 0.05;

#[derive(Clone, Copy, Debug)]
struct Case {
    format: Format,
    tokens: usize,
    experts: u32,
    columns: u32,
    activation: Epilogue,
    /// Whether each of a token's experts has an input of its own, or shares its row's.
    own_inputs: bool,
    shard_experts: Option<u32>,
    combine_epilogue: Epilogue,
    has_shared: bool,
    /// Whether the experts have biases, and the shared expert a gate.
    has_extras: bool,
}

const UP: Case = Case {
    format: Format::Q4,
    tokens: 1,
    experts: EXPERTS,
    columns: 75,
    activation: Epilogue::SwiGlu,
    own_inputs: false,
    shard_experts: None,
    combine_epilogue: Epilogue::Add,
    has_shared: true,
    has_extras: false,
};
const DOWN: Case = Case {
    format: Format::Q8,
    activation: Epilogue::Store,
    own_inputs: true,
    combine_epilogue: Epilogue::Store,
    has_shared: false,
    ..UP
};

impl Case {
    fn check(self) {
        paths().into_iter().for_each(|(path, caps)| self.check_with(caps, &format!("{path}: {self:?}")));
    }

    fn check_with(self, caps: Caps, case: &str) {
        let mut random = Random::new(4);
        let rows = if self.activation.is_gated() { 2 * OUTPUTS } else { OUTPUTS };
        let shard_rows = self.shard_experts.map(|experts| experts * rows);
        let biases = Random::new(5).values((self.experts * rows) as usize, f32::from(self.has_extras));
        let (shape, own_biases) = ([self.experts, rows, self.columns], self.has_extras.then_some(&biases[..]));
        let (matrix, weights) = random_biased_experts(&mut random, self.format, shape, shard_rows, own_biases);
        let assignments = skewed_assignments(&mut random, self.tokens);
        let assignments_per_input = if self.own_inputs { 1 } else { TOP_K };
        let inputs = random.rows(assignments.len() / assignments_per_input, self.columns, 1.0);
        let gain = random.values(self.columns as usize, 2.0);
        let earlier = random.rows(self.tokens, OUTPUTS, 1.0);

        let mut step = Step::default();
        add_span(&mut step, 0, &vec![0; self.tokens], &[]);
        let mut workspace = new_workspace(1);
        workspace.write_step(&step);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(self.tokens as u32)));
        let routing = &routing_among(&mut recorder, &assignments, self.experts);
        let input = if self.own_inputs {
            tensor_per_expert("input", self.columns, routing)
        } else {
            tensor("input", self.columns)
        };
        let outputs = tensor_per_expert("outputs", OUTPUTS, routing);
        let mixed = tensor("mixed", OUTPUTS);
        write_rows(&input, &inputs);
        write_rows(&outputs, &stale_outputs(&mut random, &assignments, OUTPUTS));
        write_rows(&mixed, &earlier);
        let shared = tensor("shared", OUTPUTS);
        write_rows(&shared, &earlier);
        // Without a norm, so small a matmul would never take int8.
        let norm = RmsNorm { weight: &vector(&gain), epsilon: EPSILON };
        kernels::expert_matmul(
            &mut recorder,
            &matrix,
            routing,
            &mut MatmulInput::normed(&input, norm),
            self.activation,
            &outputs,
        )
        .unwrap();
        kernels::moe_combine(
            &mut recorder,
            routing,
            &outputs,
            None,
            self.has_shared
                .then_some(kernels::SharedOutput { output: &shared, gate: self.has_extras.then_some(&shared) }),
            self.combine_epilogue,
            &mixed,
        )
        .unwrap();
        run(&recorder.compile().unwrap(), step.extent());

        let outputs = read_rows(&outputs, assignments.len());
        let zeros = vec![0.0; rows as usize];
        // Among a thousand rows, the rounding to int8 alone is now and then large enough to hide a fault. So the twin of
        // a sorted int8 kernel rounds its input too, and is held to half the limit.
        let is_sorted_int8 =
            caps.packed_dot && caps.cooperative.is_none() && !Bucket::of(self.tokens as u32).is_small();
        let limit = if is_sorted_int8 { INT8_LIMIT / 2.0 } else { matmul_limit(caps, self.format, Precision::Fast) };
        let computed = assignments.iter().enumerate().filter(|(_, assignment)| assignment.expert != SKIP).map(
            |(index, assignment)| {
                let own_weights = &weights[(assignment.expert * rows) as usize..][..rows as usize];
                let input = rms_norm(&widened(&inputs[index / assignments_per_input]), &gain, EPSILON);
                let input = if is_sorted_int8 { rounded_to_int8(&input) } else { input };
                (
                    outputs[index].clone(),
                    twin(own_weights, &biases[(assignment.expert * rows) as usize..], &input, self.activation, &[]),
                )
            },
        );
        let (found, expected): (Vec<_>, Vec<_>) = computed.unzip();
        assert_close(&found, &expected, limit, case);

        let expected = earlier.iter().enumerate().map(|(row, earlier)| {
            let gate = if self.has_extras { sigmoid(earlier[OUTPUTS as usize - 1].into()) } else { 1.0 };
            let kept = f64::from(self.combine_epilogue == Epilogue::Add) + gate * f64::from(self.has_shared);
            let sums = mixture(row, &assignments, &outputs, &zeros[..OUTPUTS as usize]);
            sums.iter().zip(earlier).map(|(sum, earlier)| sum + kept * f64::from(*earlier)).collect()
        });
        assert_close(
            &read_rows(&mixed, self.tokens),
            &expected.collect::<Vec<_>>(),
            F32_LIMIT,
            &format!("mixed, {case}"),
        );
    }
}

/// Rounds each block of 32 values to 255 steps between minus and plus its largest magnitude.
fn rounded_to_int8(values: &[f64]) -> Vec<f64> {
    let mut rounded = Vec::new();
    for block in values.chunks(32) {
        let step = block.iter().fold(0.0, |peak: f64, value| peak.max(value.abs())) / 127.0;
        rounded.extend(block.iter().map(|value| (value / step).round() * step));
    }
    rounded
}

#[test]
fn a_small_batch_meets_its_experts() {
    for tokens in [1, 3, 16] {
        Case { tokens, ..UP }.check();
        Case { tokens, ..DOWN }.check();
    }
}

#[test]
fn a_large_batch_is_sorted_into_expert_tiles_of_any_length() {
    for tokens in [17, 131, MAX_ROWS] {
        Case { tokens, ..UP }.check();
        Case { tokens, ..DOWN }.check();
    }
}

/// The more experts there are, the fewer tokens a tile has: these get batched GEMVs of 8 and of 4.
#[test]
fn a_medium_batch_among_many_experts_has_short_tiles() {
    Case { tokens: 29, experts: 9, columns: 300, ..UP }.check();
    Case { tokens: 40, experts: 32, columns: 150, ..DOWN }.check();
}

/// Floats have no row scales for the biases to follow.
#[test]
fn each_expert_has_its_own_biases_and_the_shared_one_a_gate() {
    let biased = Case { has_extras: true, shard_experts: Some(2), ..UP };
    Case { tokens: 3, format: Format::Bf16, ..biased }.check();
    Case { tokens: 29, experts: 9, columns: 300, shard_experts: None, ..biased }.check();
    let activation = Epilogue::ShiftedSwiGlu { limit: 2.0, alpha: 1.7 };
    Case { tokens: 131, format: Format::Grouped(kernels::Grouped::MXFP4), columns: 96, activation, ..biased }.check();
}

#[test]
fn experts_come_from_any_shard() {
    for tokens in [13, 131] {
        Case { tokens, activation: Epilogue::ReluSquared, shard_experts: Some(2), ..UP }.check();
    }
}
