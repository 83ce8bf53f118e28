//! The residual connection between two norms, and what its readers make of the encodings that it leaves.

use crate::kernels::tests::harness::*;
use crate::kernels::{
    self, Bucket, DynamicDims, EmbeddingBlend, Epilogue, Format, NormOutputs, PlanConfig, PostNormResidual,
    PostNormWeights, Precision, Recorder, ResidualChange,
};
use crate::testing::{Random, paths, widened};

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
    let table = vector(&PostNormWeights { post_norm: update_gain, next_norm: gain, blend_share: SHARE }.table());

    for (path, caps) in paths() {
        let mut workspace = new_workspace(1);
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
