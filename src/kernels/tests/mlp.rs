//! The two matmuls of an MLP, between which a single token's activations exist only in int8.

use super::harness::*;
use super::matmul::twin;
use super::moe::top_k_ids::{EXPERTS, SKIP, routing_among, skewed_assignments};
use crate::kernels::{
    self, Bucket, Epilogue, Format, Grouped, MatmulInput, MlpMatrices, PlanConfig, Precision, Recorder, Step,
};
use crate::testing::{Random, paths, widened};

const OUTPUTS: u32 = 40;

/// With several `experts`, they have biases and lie in shards of two.
fn check(format: Format, activation: Epilogue, experts: u32, [inner, columns]: [u32; 2]) {
    for (path, caps) in paths().into_iter().filter(|(_, caps)| caps.packed_dot) {
        let mut random = Random::new(2);
        let rows = if activation.is_gated() { 2 * inner } else { inner };
        let biases = random.values((experts * rows) as usize, 1.0);
        let (up, up_weights) = if experts > 1 {
            random_biased_experts(&mut random, format, [experts, rows, columns], Some(2 * rows), Some(&biases))
        } else {
            let (matrix, weights) = random_matrix(&mut random, format, [rows, columns], None);
            (kernels::Matrix { bias: Some(vector(&biases)), ..matrix }, weights)
        };
        let (down, down_weights) =
            random_biased_experts(&mut random, Format::Q8, [experts, OUTPUTS, inner], None, None);
        let (values, assignments) = (random.values(columns as usize, 1.0), skewed_assignments(&mut random, 1));

        let (mut workspace, mut step) = (new_workspace(1), Step::default());
        add_span(&mut step, 0, &[0], &[]);
        workspace.write_step(&step);
        let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(1)));
        let routing = (experts > 1).then(|| routing_among(&mut recorder, &assignments, experts));
        let [activations, output] = [inner, OUTPUTS].map(|width| match &routing {
            Some(routing) => tensor_per_expert("a result", width, routing),
            None => tensor("a result", width),
        });
        let input = tensor("input", columns);
        write_rows(&input, std::slice::from_ref(&values));
        let (mlp, input) = (MlpMatrices { up: &up, activation, down: &down }, &mut MatmulInput::plain(&input));
        let activations =
            &mut kernels::mlp_activations(&mut recorder, mlp, routing.as_ref(), input, &activations).unwrap();
        match &routing {
            Some(routing) => {
                kernels::expert_matmul(&mut recorder, &down, routing, activations, Epilogue::Store, &output)
            }
            None => kernels::matmul(&mut recorder, &down, activations, Epilogue::Store, &output),
        }
        .unwrap();
        let quantisations = recorder.variants().filter(|variant| variant.file == "norm/norm_quantize");
        assert_eq!(quantisations.count(), 1, "only the input needs a dispatch to be quantised");
        run(&recorder.compile().unwrap(), step.extent());

        let chosen = if experts > 1 { assignments.iter().map(|it| it.expert).collect() } else { vec![0] };
        let expected = |expert: u32| {
            let of_expert = |rows: u32| (expert * rows) as usize..((expert + 1) * rows) as usize;
            let activations =
                twin(&up_weights[of_expert(rows)], &biases[of_expert(rows)], &widened(&values), activation, &[]);
            twin(&down_weights[of_expert(OUTPUTS)], &[0.0; OUTPUTS as usize], &activations, Epilogue::Store, &[])
        };
        let computed = read_rows(&output, chosen.len()).into_iter().zip(chosen).filter(|(_, expert)| *expert != SKIP);
        let (found, expected): (Vec<_>, Vec<_>) = computed.map(|(row, expert)| (row, expected(expert))).unzip();
        assert!(!found.is_empty());
        assert_close(&found, &expected, INT8_LIMIT, &format!("{path}: {format:?}, {activation:?}, {experts}"));
    }
}

#[test]
fn one_token_through_a_dense_mlp() {
    check(Format::Q4, Epilogue::SwiGlu, 1, [71, 2300]);
    check(Format::Q8, Epilogue::ReluSquared, 1, [71, 75]);
    check(Format::Grouped(Grouped::Q5_K), Epilogue::GeGlu, 1, [64, 512]);
}

#[test]
fn one_token_through_experts() {
    check(Format::Grouped(Grouped::MXFP4), Epilogue::ShiftedSwiGlu { limit: 2.0, alpha: 1.7 }, EXPERTS, [40, 96]);
    check(Format::Q4, Epilogue::ReluSquared, EXPERTS, [100, 300]);
}
