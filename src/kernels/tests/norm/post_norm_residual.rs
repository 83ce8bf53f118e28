//! The residual connection between two norms, and what its readers make of the encodings that it leaves.

use crate::kernels::tests::harness::*;
use crate::kernels::{Bucket, Epilogue, Extent, Format, Precision, Recorder, SandwichWeights, StreamChange, Workspace};
use crate::testing::{Random, gpu, paths, widened};

const WIDTH: u32 = 203;
const OUTPUTS: u32 = 40;
const EPSILON: f32 = 0.05;
const SHARE: f32 = 0.7;

/// A model's first sandwich, and then one with an update. `scale` decides which side of the blend is the larger.
fn check(rows: usize, scale: f32) {
    let mut random = Random::new(7);
    let [update_gain, gain] = [(); 2].map(|()| random.values(WIDTH as usize, 2.0));
    let [tokens, updates] = [(); 2].map(|()| random.rows(rows, WIDTH, 1.0));
    let (matrix, weights) = random_matrix(&mut random, Format::Q4, [OUTPUTS, WIDTH], None);

    let mut expected: [Vec<Vec<f64>>; 3] = Default::default();
    for (token, update) in tokens.iter().zip(&updates) {
        let embedding: Vec<f64> = token.iter().map(|value| f64::from(value * scale)).collect();
        let added = rms_norm(&widened(update), &update_gain, EPSILON);
        let stream: Vec<f64> = embedding.iter().zip(added).map(|(kept, added)| kept + added).collect();
        let normed = rms_norm(&stream, &gain, EPSILON);
        let blend = |(normed, embedding): (&f64, f64)| dot(&[SHARE, 1.0 - SHARE], &[*normed, embedding]);
        let blended: Vec<f64> = normed.iter().zip(embedding).map(blend).collect();
        let [normed, blended] = [normed, blended].map(|input| weights.iter().map(|row| dot(row, &input)).collect());
        expected.iter_mut().zip([stream, normed, blended]).for_each(|(rows, row)| rows.push(row));
    }
    let table = vector(&SandwichWeights { update_gain, gain, share: SHARE }.table());

    for (path, caps) in paths() {
        let mut workspace = Workspace::new(gpu(), 1).unwrap();
        let mut recorder = Recorder::new(&mut workspace, caps, Precision::Fast, Bucket::of(rows as u32));
        let [stream, update] = ["stream", "update"].map(|name| recorder.tensor(name, WIDTH).unwrap());
        write_rows(&stream, &tokens);
        write_rows(&update, &updates);
        let outputs = recorder.sandwich_outputs(WIDTH, true, &[&matrix, &matrix]).unwrap();
        for change in [StreamChange::Scale(scale), StreamChange::Update(&update)] {
            recorder.sandwich(&table, EPSILON, change, &stream, &outputs).unwrap();
        }
        let (normed, blended) = outputs.operands();
        let products = [("of normed", normed), ("of blended", blended.unwrap())].map(|(name, mut input)| {
            let product = recorder.tensor(name, OUTPUTS).unwrap();
            recorder.product(&matrix, &mut input, Epilogue::Store, &product).unwrap();
            product
        });
        assert!(recorder.variants().all(|variant| variant.file != "norm/norm_quantize"), "{path}");
        run(&recorder.compile().unwrap(), Extent::of_rows(rows));

        assert_close(&read_rows(&stream, rows), &expected[0], F32_LIMIT, &format!("{path}: the stream"));
        for (product, expected) in products.iter().zip(&expected[1..]) {
            let limit = product_limit(caps, matrix.format, Precision::Fast);
            assert_close(&read_rows(product, rows), expected, limit, &format!("{path}: the product {}", product.name));
        }
    }
}

#[test]
fn its_readers_need_no_dispatch_to_encode_their_inputs() {
    for (rows, scale) in [(1, 3.0), (13, 1e6), (20, 1e-3)] {
        check(rows, scale);
    }
}
