//! LayerNorm, after the position embeddings that precede the first.

use crate::kernels::tests::harness::*;
use crate::kernels::{self, Bucket, DynamicDims, PlanConfig, Precision, Recorder};
use crate::testing::{Random, gpu, paths_without_products};

#[test]
fn a_row_with_a_large_mean_gets_its_table_rows_and_its_norm() {
    const WIDTH: u32 = 76;
    const EPSILON: f32 = 0.05;
    let indices = [[0_u32, 4], [3, 4], [1, 2], [0, 0]];
    let mut random = Random::new(4);
    let (mut rows, table) = (random.rows(indices.len(), WIDTH, 1.0), random.rows(5, WIDTH, 1.0));
    rows[1].iter_mut().for_each(|value| *value += 30.0);
    let weight_and_bias = random.rows(2, WIDTH, 2.0);
    let twin = |(row, pair): (&Vec<f32>, [u32; 2])| {
        let sums = pair.iter().fold(crate::testing::widened(row), |sums, index| plus(&sums, &table[*index as usize]));
        let mean = sums.iter().sum::<f64>() / f64::from(WIDTH);
        let centred: Vec<f64> = sums.iter().map(|sum| sum - mean).collect();
        plus(&rms_norm(&centred, &weight_and_bias[0], EPSILON), &weight_and_bias[1])
    };
    let expected: Vec<Vec<f64>> = rows.iter().zip(indices).map(twin).collect();
    for (path, caps) in paths_without_products() {
        let values = &tensor("values", WIDTH);
        write_rows(values, &rows);
        let mut workspace = new_workspace(1);
        let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(4)));
        let indices = &gpu().buffer_with("indices", &indices).unwrap();
        kernels::add_table_rows(&mut recorder, &vector(&table.concat()), indices, values).unwrap();
        kernels::layer_norm(&mut recorder, values, &vector(&weight_and_bias.concat()), EPSILON).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(rows.len()));
        assert_close(&read_rows(values, rows.len()), &expected, F32_LIMIT, path);
    }
}
