//! The residual connection between two norms, and what its readers make of the encodings that it leaves.

use crate::kernels::tests::harness::*;
use crate::kernels::tests::moe::top_k_ids::{mixture, routing, skewed_assignments, stale_outputs};
use crate::kernels::{
    self, Bucket, DynamicDims, EmbeddingBlend, Epilogue, ExpertBranch, Format, NormOutputs, PlanConfig,
    PostNormResidual, PostNormWeights, Precision, Recorder, ResidualChange,
};
use crate::testing::{Random, paths, paths_without_products, widened};

const WIDTH: u32 = 203;
const OUTPUTS: u32 = 40;
const EPSILON: f32 = 0.05;
const SHARE: f32 = 0.7;

/// Checks a model's first connection, and then one that adds an output. `scale` decides which side of the blend is
/// larger.
fn check(rows: usize, scale: f32) {
    let mut random = Random::new(7);
    let [update_gain, gain] = [(); 2].map(|()| random.values(WIDTH as usize, 2.0));
    let [tokens, updates] = [(); 2].map(|()| random.rows(rows, WIDTH, 1.0));
    let (matrix, weights) = random_matrix(&mut random, Format::Q4, [OUTPUTS, WIDTH], None);

    let mut expected: [Vec<Vec<f64>>; 3] = Default::default();
    for (token, update) in tokens.iter().zip(&updates) {
        let embedding: Vec<f64> = token.iter().map(|value| f64::from(value * scale)).collect();
        let added = rms_norm(&widened(update), &update_gain, EPSILON);
        let residual: Vec<f64> = embedding.iter().zip(added).map(|(kept, added)| kept + added).collect();
        let normed = rms_norm(&residual, &gain, EPSILON);
        let blend = |(normed, embedding): (&f64, f64)| dot(&[SHARE, 1.0 - SHARE], &[*normed, embedding]);
        let blended: Vec<f64> = normed.iter().zip(embedding).map(blend).collect();
        let [normed, blended] = [normed, blended].map(|input| weights.iter().map(|row| dot(row, &input)).collect());
        expected.iter_mut().zip([residual, normed, blended]).for_each(|(rows, row)| rows.push(row));
    }
    let table = vector(
        &PostNormWeights { post_norm: update_gain, next_norm: gain, blend_share: SHARE, residual_scale: 1.0 }.table(),
    );

    for (path, caps) in paths() {
        let (mut workspace, mut step) = (new_workspace(1), kernels::Step::default());
        add_span(&mut step, 0, &vec![0; rows], &[]);
        workspace.write_step(&step);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(rows as u32)));
        let [residual, update] = ["stream", "update"].map(|name| tensor(name, WIDTH));
        write_rows(&residual, &tokens);
        write_rows(&update, &updates);
        let [normed, blended, embedding] = &["normed", "blended", "embedding"].map(|name| tensor(name, WIDTH));
        let [_, NormOutputs { normed, blended }] = [ResidualChange::Scale(scale), ResidualChange::AddNormed(&update)]
            .map(|change| {
                let blend = Some(EmbeddingBlend { embedding, blended });
                let op = PostNormResidual {
                    table: &table,
                    epsilon: EPSILON,
                    change,
                    is_scaled: false,
                    has_next_norm: true,
                    residual: &residual,
                    normed,
                    blend,
                    readers: &[&matrix, &matrix],
                };
                kernels::post_norm_residual(&mut recorder, op).unwrap()
            });
        let products = [("of normed", normed), ("of blended", blended.unwrap())].map(|(name, mut input)| {
            let product = tensor(name, OUTPUTS);
            kernels::matmul(&mut recorder, &matrix, &mut input, Epilogue::Store, &product).unwrap();
            product
        });
        assert!(recorder.variants().all(|variant| variant.file != "norm/norm_quantize"), "{path}");
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(rows));

        assert_close(&read_rows(&residual, rows), &expected[0], F32_LIMIT, &format!("{path}: the stream"));
        for (product, expected) in products.iter().zip(&expected[1..]) {
            let limit = matmul_limit(caps, matrix.format, Precision::Fast);
            assert_close(&read_rows(product, rows), expected, limit, &format!("{path}: the product {}", product.label));
        }
    }
}

#[test]
fn its_readers_need_no_dispatch_to_encode_their_inputs() {
    for (rows, scale) in [(1, 3.0), (13, 1e6), (20, 1e-3)] {
        check(rows, scale);
    }
}

#[test]
fn two_branches_are_joined_and_the_residual_is_scaled() {
    const ROWS: usize = 3;
    const SCALE: f32 = 0.6;
    let mut random = Random::new(8);
    let [post_norm, next_norm, dense_norm, routed_norm] = [(); 4].map(|()| random.values(WIDTH as usize, 2.0));
    let [earlier, dense] = [(); 2].map(|()| random.rows(ROWS, WIDTH, 1.0));
    let assignments = skewed_assignments(&mut random, ROWS);
    let routed = stale_outputs(&mut random, &assignments, WIDTH);
    let twin = |row: usize| -> Vec<f64> {
        let mixed = rms_norm(&mixture(row, &assignments, &routed, &[0.0; WIDTH as usize]), &routed_norm, EPSILON);
        let own = rms_norm(&widened(&dense[row]), &dense_norm, EPSILON);
        let joined: Vec<f64> = mixed.iter().zip(own).map(|(mixed, own)| mixed + own).collect();
        plus(&rms_norm(&joined, &post_norm, EPSILON), &earlier[row]).iter().map(|sum| sum * f64::from(SCALE)).collect()
    };
    let expected: Vec<Vec<f64>> = (0..ROWS).map(twin).collect();
    let weights = PostNormWeights { post_norm, next_norm: next_norm.clone(), blend_share: 0.0, residual_scale: SCALE };
    let (table, norms) = (&vector(&weights.table()), &vector(&ExpertBranch::table([dense_norm, routed_norm])));

    for ((path, caps), has_next_norm) in paths_without_products().into_iter().zip([true, false].into_iter().cycle()) {
        let mut workspace = new_workspace(1);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(ROWS as u32)));
        let routing = &routing(&mut recorder, &assignments);
        let [residual, update, normed] = &["stream", "update", "normed"].map(|name| tensor(name, WIDTH));
        let outputs = &tensor_per_expert("outputs", WIDTH, routing);
        write_rows(residual, &earlier);
        write_rows(update, &dense);
        write_rows(outputs, &routed);
        let (routing, outputs) = (routing.clone(), outputs.clone());
        let output = &kernels::SublayerOutput::Experts { routing, outputs, skip_passes_input: false };
        let change = ResidualChange::AddBranches(update, ExpertBranch { output, norms });
        let (epsilon, is_scaled, blend, readers) = (EPSILON, true, None, &[]);
        let op =
            PostNormResidual { table, epsilon, change, is_scaled, has_next_norm, residual, normed, blend, readers };
        kernels::post_norm_residual(&mut recorder, op).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(ROWS));

        assert_close(&read_rows(residual, ROWS), &expected, F32_LIMIT, &format!("{path}: the stream"));
        let next = expected.iter().map(|row| match has_next_norm {
            true => rms_norm(row, &next_norm, EPSILON),
            false => row.iter().zip(&next_norm).map(|(value, weight)| value * f64::from(*weight)).collect(),
        });
        assert_close(
            &read_rows(normed, ROWS),
            &next.collect::<Vec<_>>(),
            F32_LIMIT,
            &format!("{path}: the next input"),
        );
    }
}
