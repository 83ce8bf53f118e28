//! LayerNorm, after the position embeddings that precede the first.

use crate::kernels::tests::harness::*;
use crate::kernels::{self, Bucket, DynamicDims, Epilogue, Format, PlanConfig, Precision, Recorder, Step};
use crate::testing::{Random, gpu, paths, paths_without_products};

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
        let norm = &vector(&kernels::layer_norm_table(weight_and_bias.clone().try_into().unwrap()));
        kernels::layer_norm(&mut recorder, values, norm, EPSILON, None).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(rows.len()));
        assert_close(&read_rows(values, rows.len()), &expected, F32_LIMIT, path);
    }
}

#[test]
fn a_gemm_in_f16_reads_the_norm_without_another_dispatch() {
    const WIDTH: u32 = 75;
    const OUTPUTS: u32 = 40;
    let mut random = Random::new(5);
    let (rows, weight_and_bias) = (random.rows(70, WIDTH, 1.0), [0; 2].map(|_| random.values(WIDTH as usize, 2.0)));
    let (matrix, weights) = random_matrix(&mut random, Format::Q8, [OUTPUTS, WIDTH], None);
    let twin = |row: &Vec<f32>| {
        let mean = crate::testing::widened(row).iter().sum::<f64>() / f64::from(WIDTH);
        let centred: Vec<f64> = row.iter().map(|value| f64::from(*value) - mean).collect();
        let normed = plus(&rms_norm(&centred, &weight_and_bias[0], 0.01), &weight_and_bias[1]);
        crate::kernels::tests::matmul::twin(&weights, &[0.0; OUTPUTS as usize], &normed, Epilogue::Store, &[])
    };
    let (expected, mut fused_paths) = (rows.iter().map(twin).collect::<Vec<_>>(), 0);
    for (path, caps) in paths() {
        let (values, output) = (&tensor("values", WIDTH), &tensor("output", OUTPUTS));
        write_rows(values, &rows);
        let (mut workspace, mut step) = (new_workspace(4), Step::default());
        add_span(&mut step, 0, &[0; 70], &[]);
        workspace.write_step(&step);
        let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::Large));
        let table = &vector(&kernels::layer_norm_table(weight_and_bias.clone()));
        let normed = &mut kernels::layer_norm(&mut recorder, values, table, 0.01, Some(&matrix)).unwrap();
        kernels::matmul(&mut recorder, &matrix, normed, Epilogue::Store, output).unwrap();
        if recorder.variants().any(|variant| variant.file == "norm/norm_quantize") {
            continue;
        }
        fused_paths += usize::from(recorder.variants().any(|variant| variant.file == "matmul/gemm_coopmat"));
        run(&recorder.compile().unwrap(), step.extent());
        assert_close(&read_rows(output, rows.len()), &expected, F16_LIMIT, path);
    }
    assert!(fused_paths > 0);
}
