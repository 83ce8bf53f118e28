//! Matmuls, with the norm and the gathering of rows that prepare their inputs.

use super::harness::*;
use crate::gpu::Caps;
use crate::kernels::{
    self, Bucket, DynamicDims, Epilogue, Format, Gating, MatmulInput, PlanConfig, Precision, Recorder, RmsNorm, Step,
};
use crate::testing::{Random, buckets, gpu, paths, widened};

const EPILOGUES: [Epilogue; 5] =
    [Epilogue::Store, Epilogue::Add, Epilogue::SwiGlu, Epilogue::ClampedSwiGlu(1.0), Epilogue::ReluSquared];
/// The epsilon is large enough to show when it is left out.
const EPSILON: f32 = 0.05;

#[derive(Clone, Copy, Debug)]
struct Case {
    format: Format,
    tokens: usize,
    outputs: u32,
    columns: u32,
    epilogue: Epilogue,
    bias: bool,
    norm: bool,
    gathered: bool,
    shard_rows: Option<u32>,
    /// The sizes of the input rows, in turn.
    sizes: &'static [f32],
    precision: Precision,
}

/// The usual case gathers its rows, since a small matmul takes int8 only where its input needs a dispatch anyway.
const USUAL: Case = Case {
    format: Format::Q8,
    tokens: 1,
    outputs: 71,
    columns: 75,
    epilogue: Epilogue::Store,
    bias: false,
    norm: false,
    gathered: true,
    shard_rows: None,
    sizes: &[1.0],
    precision: Precision::Fast,
};

impl Case {
    fn check(self) {
        for (path, caps) in paths() {
            let (found, expected) = self.found_and_expected(caps);
            assert_close(
                &found,
                &expected,
                matmul_limit(caps, self.format, self.precision),
                &format!("{path}: {self:?}"),
            );
        }
    }

    fn found_and_expected(self, caps: Caps) -> (Vec<Vec<f32>>, Vec<Vec<f64>>) {
        let mut random = Random::new(1);
        let rows = if self.epilogue.is_gated() { 2 * self.outputs } else { self.outputs };
        let (mut matrix, weights) = random_matrix(&mut random, self.format, [rows, self.columns], self.shard_rows);
        let bias = random.values(rows as usize, f32::from(self.bias));
        matrix.bias = self.bias.then(|| vector(&bias));
        let gain = random.values(self.columns as usize, 2.0);
        let sizes = self.sizes.iter().cycle().take(self.tokens + if self.gathered { 3 } else { 0 });
        let inputs: Vec<Vec<f32>> = sizes.map(|size| random.values(self.columns as usize, *size)).collect();
        let earlier = random.rows(self.tokens, self.outputs, 1.0);
        let mut sources = if self.gathered { random.shuffled(inputs.len()) } else { (0..self.tokens as u32).collect() };
        sources.truncate(self.tokens);

        let mut workspace = new_workspace(1);
        let mut step = Step { outputs: sources.clone(), ..Step::default() };
        add_span(&mut step, 0, &vec![0; inputs.len()], &[]);
        workspace.write_step(&step);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(caps, self.precision, Bucket::of(self.tokens as u32)));
        let input = tensor("input", self.columns);
        let output = tensor("output", self.outputs);
        write_rows(&input, &inputs);
        write_rows(&output, &earlier);
        let norm = RmsNorm { weight: &vector(&gain), epsilon: EPSILON };
        let operand = if self.norm { MatmulInput::normed(&input, norm) } else { MatmulInput::plain(&input) };
        let mut operand = if self.gathered { operand.at_outputs() } else { operand };
        kernels::matmul(&mut recorder, &matrix, &mut operand, self.epilogue, &output).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(self.tokens));

        let expected = sources.iter().zip(&earlier).map(|(source, earlier)| {
            let input = widened(&inputs[*source as usize]);
            let input = if self.norm { rms_norm(&input, &gain, EPSILON) } else { input };
            twin(&weights, &bias, &input, self.epilogue, earlier)
        });
        (read_rows(&output, self.tokens), expected.collect())
    }
}

pub fn twin(weights: &[Vec<f32>], bias: &[f32], input: &[f64], epilogue: Epilogue, earlier: &[f32]) -> Vec<f64> {
    let sums: Vec<f64> = weights.iter().zip(bias).map(|(row, bias)| dot(row, input) + f64::from(*bias)).collect();
    match epilogue {
        Epilogue::Store => sums,
        Epilogue::Add => sums.iter().zip(earlier).map(|(sum, earlier)| sum + f64::from(*earlier)).collect(),
        Epilogue::SwiGlu => sums.chunks(2).map(|pair| silu(pair[0]) * pair[1]).collect(),
        Epilogue::ClampedSwiGlu(limit) => {
            let limit = f64::from(limit);
            sums.chunks(2).map(|pair| silu(pair[0].min(limit)) * pair[1].clamp(-limit, limit)).collect()
        }
        Epilogue::ShiftedSwiGlu { limit, alpha } => {
            let [limit, alpha] = [limit, alpha].map(f64::from);
            let unit = |gate: f64, up: f64| gate * sigmoid(alpha * gate) * (up + 1.0);
            sums.chunks(2).map(|pair| unit(pair[0].min(limit), pair[1].clamp(-limit, limit))).collect()
        }
        Epilogue::GeGlu => sums.chunks(2).map(|pair| gelu(pair[0]) * pair[1]).collect(),
        Epilogue::Gelu => sums.into_iter().map(exact_gelu).collect(),
        Epilogue::SoftCap(cap) => sums.iter().map(|sum| f64::from(cap) * (sum / f64::from(cap)).tanh()).collect(),
        Epilogue::ReluSquared => sums.iter().map(|sum| sum.max(0.0).powi(2)).collect(),
    }
}

/// Epilogues and biases take turns, so that each meets every format and every bucket without all being compiled.
/// So do the buckets above 32 rows, whose kernels differ only in their tiles.
#[test]
fn every_format_in_every_bucket() {
    for (first_turn, format) in FORMATS.into_iter().enumerate() {
        for (turn, bucket) in (first_turn..).zip(buckets()) {
            if bucket.capacity() > 32 && turn % 4 != 0 {
                continue;
            }
            let tokens = (bucket.capacity() as usize * 3).div_ceil(4).min(bucket.capacity() as usize / 2 + 5);
            Case { format, tokens, epilogue: EPILOGUES[turn % EPILOGUES.len()], bias: turn % 3 == 0, ..USUAL }.check();
        }
    }
}

#[test]
fn rows_longer_than_a_workgroup_reads_at_once() {
    for (format, tokens, columns) in [(Format::Q4, 1, 8300), (Format::Bf16, 2, 2100), (Format::Q4, 20, 1088)] {
        Case { format, tokens, columns, norm: true, ..USUAL }.check();
    }
}

/// Such rows get `gemv_batched`, or `gemm_skinny`. Their last round is a partial one, and as floats the larger
/// numbers of tokens take more than one tile.
#[test]
fn several_tokens_meet_long_rows() {
    let cases = [
        (Format::Q4, 2, 1100),
        (Format::Q8, 3, 2300),
        (Format::Bf16, 7, 300),
        (Format::Nvfp4, 11, 1200),
        (Format::Q4, 16, 2200),
        (Format::Q4, 27, 1100),
    ];
    for ((format, tokens, columns), epilogue) in cases.into_iter().zip(EPILOGUES.into_iter().cycle()) {
        Case { format, tokens, columns, epilogue, bias: tokens % 2 == 1, ..USUAL }.check();
    }
}

#[test]
fn several_tokens_meet_a_tall_matrix() {
    Case { format: Format::Bf16, tokens: 3, outputs: 16_387, columns: 260, ..USUAL }.check();
}

/// `gemm_skinny` cuts these nine rounds into four unequal parts, and the other GEMMs split them too.
#[test]
fn split_k_sums_get_their_bias_and_epilogue_once() {
    let split = Case { format: Format::Q4, tokens: 13, columns: 4200, bias: true, ..USUAL };
    Case { epilogue: Epilogue::Add, ..split }.check();
    Case { epilogue: Epilogue::SwiGlu, shard_rows: Some(101), ..split }.check();
    Case { epilogue: Epilogue::Add, tokens: 41, columns: 1700, ..split }.check();
    Case { epilogue: Epilogue::SwiGlu, format: Format::Q8, tokens: 70, columns: 1100, gathered: false, ..split }
        .check();
}

#[test]
fn a_full_step_read_straight_from_its_tensor() {
    Case { tokens: Bucket::Large.capacity() as usize, gathered: false, ..USUAL }.check();
}

#[test]
fn shards_join_up() {
    let sharded = Case { shard_rows: Some(51), bias: true, ..USUAL };
    Case { format: Format::Q4, epilogue: Epilogue::SwiGlu, ..sharded }.check();
    Case { format: Format::Q8, epilogue: Epilogue::Add, tokens: 20, ..sharded }.check();
}

#[test]
fn huge_tiny_and_zero_rows_keep_their_digits() {
    for tokens in [8, 20] {
        Case { tokens, sizes: &[1e7, 1e-7, 0.0, 7e4], ..USUAL }.check();
    }
}

#[test]
fn the_other_activations_in_a_gemv_a_gemm_and_after_split_k() {
    let shifted = Epilogue::ShiftedSwiGlu { limit: 1.0, alpha: 1.7 };
    for (epilogue, tokens, columns) in [(Epilogue::GeGlu, 1, 75), (shifted, 20, 75), (Epilogue::SoftCap(2.0), 41, 1700)]
    {
        Case { epilogue, tokens, columns, bias: true, ..USUAL }.check();
    }
    Case { epilogue: Epilogue::Gelu, tokens: 20, bias: true, precision: Precision::Exact, ..USUAL }.check();
    Case { epilogue: Epilogue::GeGlu, sizes: &[1e5], ..USUAL }.check();
    Case { epilogue: Epilogue::SoftCap(2.0), sizes: &[1e5], precision: Precision::Exact, ..USUAL }.check();
}

#[test]
fn an_input_is_gated_by_the_right_columns() {
    const WIDTH: u32 = 60;
    let mut random = Random::new(2);
    let (matrix, weights) = random_matrix(&mut random, Format::F32, [9, WIDTH], None);
    let (inputs, gates) = (random.rows(3, WIDTH, 3.0), random.rows(3, 2 * WIDTH, 3.0));
    for gating in [Gating::Sigmoid, Gating::SigmoidByHead { head_size: 20 }, Gating::Gelu { first_column: WIDTH }] {
        let gated = |input: f32, gates: &[f32], column: usize| match gating {
            Gating::Sigmoid => f64::from(input) * sigmoid(gates[column].into()),
            Gating::SigmoidByHead { .. } => {
                f64::from(input) * sigmoid(gates[column / 20 * 40 + 20 + column % 20].into())
            }
            Gating::Gelu { .. } => gelu(input.into()) * f64::from(gates[WIDTH as usize + column]),
        };
        let expected = inputs.iter().zip(&gates).map(|(input, gates)| {
            let input: Vec<f64> =
                input.iter().enumerate().map(|(column, input)| gated(*input, gates, column)).collect();
            weights.iter().map(|row| dot(row, &input)).collect()
        });
        let [input, gate, output] = [WIDTH, 2 * WIDTH, 9].map(|width| tensor("a tensor", width));
        write_rows(&input, &inputs);
        write_rows(&gate, &gates);
        let mut workspace = new_workspace(1);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(gpu().caps(), Precision::Exact, Bucket::of(3)));
        let input = &mut MatmulInput::plain(&input).gated(&gate, gating);
        kernels::matmul(&mut recorder, &matrix, input, Epilogue::Store, &output).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(3));
        assert_close(&read_rows(&output, 3), &expected.collect::<Vec<_>>(), F32_LIMIT, &format!("{gating:?}"));
    }
}

#[test]
fn huge_gates_stay_finite() {
    let gated = Case { epilogue: Epilogue::SwiGlu, sizes: &[1e5], ..USUAL };
    for tokens in [1, 20] {
        Case { tokens, ..gated }.check();
    }
}

#[test]
fn norms_apply_to_rows_of_any_size_whether_gathered_or_not() {
    for (tokens, gathered) in [(8, false), (8, true), (20, false), (20, true)] {
        Case { tokens, gathered, norm: true, sizes: &[1.0, 1e6, 0.01, 0.0], ..USUAL }.check();
    }
}

/// Those matmuls apply the norm themselves.
#[test]
fn one_normed_row_of_any_size_meets_float_weights() {
    let lone = Case { format: Format::Bf16, gathered: false, norm: true, ..USUAL };
    for sizes in [&[1.0], &[1e6], &[0.01], &[0.0]] {
        Case { sizes, ..lone }.check();
    }
    Case { format: Format::F16, columns: 2100, epilogue: Epilogue::SwiGlu, shard_rows: Some(51), ..lone }.check();
    Case { format: Format::F32, epilogue: Epilogue::ReluSquared, ..lone }.check();
    Case { bias: true, ..lone }.check();
}

#[test]
fn exact_precision_rounds_no_input_on_any_path() {
    for tokens in [8, 20] {
        Case { tokens, norm: true, precision: Precision::Exact, ..USUAL }.check();
    }
}

#[test]
fn folded_grids_give_the_same_results() {
    with_folded_grids(|| Case { tokens: 21, outputs: 301, norm: true, ..USUAL }.check());
}
