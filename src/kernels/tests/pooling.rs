//! Every pooling mode, over texts in one step and over a text in two.

use super::harness::*;
use crate::kernels::PoolingMode::{self, *};
use crate::kernels::{self, Bucket, MAX_SPANS, PlanConfig, PoolingParams, Precision, Recorder, Step};
use crate::testing::{Random, gpu};

const WIDTH: u32 = 76;

/// Pools `rows` from the position `first` on.
fn twin(mode: PoolingMode, rows: &[Vec<f32>], first: usize) -> Vec<f64> {
    let column = |column: usize| {
        let values: Vec<f64> = rows[first..].iter().map(|row| row[column].into()).collect();
        let (sum, count) = (values.iter().sum::<f64>(), values.len() as f64);
        let weights = (first + 1..=rows.len()).map(|weight| weight as f64);
        match mode {
            Cls => values[0],
            LastToken => values[values.len() - 1],
            Mean => sum / count,
            MeanSqrtLength => sum / count.sqrt(),
            WeightedMean => weights.clone().zip(values).map(|(a, b)| a * b).sum::<f64>() / weights.sum::<f64>(),
            Max => values.into_iter().fold(f64::MIN, f64::max),
        }
    };
    (0..WIDTH as usize).map(column).collect()
}

#[test]
fn a_text_is_pooled_alike_in_one_step_and_in_two() {
    let rows = Random::new(6).rows(9, WIDTH, 1.0);
    let [input, output] = &["input", "output"].map(|name| tensor(name, WIDTH));
    let params = &gpu().buffer("params", (MAX_SPANS * size_of::<PoolingParams>()) as u64).unwrap();
    for mode in [Cls, LastToken, Mean, MeanSqrtLength, WeightedMean, Max] {
        let mut workspace = new_workspace(1);
        let config = PlanConfig::new(gpu().caps(), Precision::Exact, Bucket::Large);
        let mut recorder = Recorder::new(&mut workspace, config);
        kernels::pool(&mut recorder, mode, params, input, output).unwrap();
        let plan = recorder.compile().unwrap();
        let run_spans = |spans: &[std::ops::Range<usize>]| {
            let mut step = Step::default();
            spans.iter().for_each(|span| _ = step.add_span(0, 0, span.start, span.clone().map(|_| 0)));
            workspace.write_step(&step);
            write_rows(input, &spans.iter().flat_map(|span| rows[span.clone()].to_vec()).collect::<Vec<_>>());
            run(&plan, step.extent());
        };
        gpu().write(params, 0, &[2..9, 0..3].map(|positions| PoolingParams::new(mode, positions, 0)));
        let expected = [twin(mode, &rows, 2), twin(mode, &rows[..3], 0)];

        run_spans(&[0..9, 0..3]);
        assert_close(&read_rows(output, 2), &expected, F32_LIMIT, &format!("{mode:?}"));
        [0..4, 4..9].chunks(1).for_each(run_spans);
        assert_close(&read_rows(output, 1), &expected[..1], F32_LIMIT, &format!("{mode:?} in two steps"));
    }
}
