//! The grouped formats in every matmul kernel, and matrices that mix formats.

use super::harness::*;
use super::matmul::twin;
use super::moe::top_k_ids::{EXPERTS, SKIP, TOP_K, routing, skewed_assignments};
use crate::gpu::Caps;
use crate::kernels::{
    self, Bucket, Epilogue, ExpertCounts, Format, Grouped, MatmulInput, Matrix, PlanConfig, Precision, Recorder,
    RmsNorm, Segment, Step,
};
use crate::testing::{Random, gpu, paths, widened};
use crate::weights::{dequantise, grouped_formats, quantise};

const ROWS: u32 = 70;
/// Rows are long enough for `gemv_batched`, and end within a block, a group and a super-block.
const COLUMNS: u32 = 1100;
const EPSILON: f32 = 0.05;
/// On some path, each of these gets a kernel that the others do not.
const TOKENS: [usize; 4] = [1, 3, 13, 40];
const Q4_K: Format = Format::Grouped(Grouped::Q4_K);
const Q6_K: Format = Format::Grouped(Grouped::Q6_K);

#[derive(Clone, Debug)]
struct Case {
    segments: Vec<Segment>,
    tokens: usize,
    columns: u32,
    epilogue: Epilogue,
}

impl Case {
    fn of(segments: &[Segment], tokens: usize) -> Self {
        Self { segments: segments.to_vec(), tokens, columns: COLUMNS, epilogue: Epilogue::Add }
    }

    /// Returns the matrix, and the rows that it stands for, counted through all experts.
    fn matrix(&self, random: &mut Random, experts: u32) -> (Matrix, Vec<Vec<f32>>) {
        let (counts, columns) = (ExpertCounts { total: experts, resident: experts, have_biases: false }, self.columns);
        let matrix = Matrix::allocate_segments(gpu(), "a matrix", &self.segments, counts, ROWS, columns).unwrap();
        let mut weights = vec![Vec::new(); (experts * ROWS) as usize];
        for (number, segment) in self.segments.iter().enumerate() {
            let values = random.values(segment.all_rows() as usize * columns as usize, 3.0 / (columns as f32).sqrt());
            let packed = quantise(segment.format, columns, &values);
            matrix.write_segment(gpu(), number, 0, &packed);
            for (at, row) in (0..).zip(dequantise(segment.format, columns, &packed).chunks(columns as usize)) {
                let expert = segment.experts.start + at / segment.rows;
                weights[(expert * ROWS + segment.first_row + at % segment.rows * segment.row_step) as usize] =
                    row.into();
            }
        }
        (matrix, weights)
    }

    fn check(&self, (path, caps): (&str, Caps)) {
        let (mut random, experts) = (Random::new(7), self.segments[self.segments.len() - 1].experts.end);
        let (mut matrix, weights) = self.matrix(&mut random, experts);
        let bias = random.values(ROWS as usize, f32::from(experts == 1));
        matrix.bias = (experts == 1).then(|| vector(&bias));
        // The inputs are whole numbers, and each block reaches 127, so that no rounding to int8 can hide a fault.
        let whole = |(column, value): (usize, f32)| if column % 32 == 0 { 127.0 } else { value.round() };
        let inputs = random.rows(self.tokens, self.columns, 127.0).into_iter();
        let inputs: Vec<Vec<f32>> = inputs.map(|row| row.into_iter().enumerate().map(whole).collect()).collect();
        let gain = vec![0.5; self.columns as usize];

        let mut step = Step::default();
        add_span(&mut step, 0, &vec![0; self.tokens], &[]);
        let mut workspace = new_workspace(1);
        workspace.write_step(&step);
        let config = PlanConfig::new(caps, Precision::Fast, Bucket::of(self.tokens as u32));
        let mut recorder = Recorder::new(&mut workspace, config);
        let input = tensor("input", self.columns);
        write_rows(&input, &inputs);
        // Without a norm, so small a matmul would never take int8.
        let operand = &mut MatmulInput::normed(&input, RmsNorm { weight: &vector(&gain), epsilon: EPSILON });
        let width = self.epilogue.output_width(&matrix);
        // Each row of the output has its token and its expert.
        let (output, sources): (_, Vec<_>) = if experts == 1 {
            let output = tensor("output", width);
            kernels::matmul(&mut recorder, &matrix, operand, self.epilogue, &output).unwrap();
            (output, (0..self.tokens).map(|token| (token, 0)).collect())
        } else {
            let assignments = skewed_assignments(&mut random, self.tokens);
            let routing = &routing(&mut recorder, &assignments);
            let output = tensor_per_expert("output", width, routing);
            kernels::expert_matmul(&mut recorder, &matrix, routing, operand, self.epilogue, &output).unwrap();
            (output, assignments.iter().enumerate().map(|(row, it)| (row / TOP_K, it.expert)).collect())
        };
        let earlier = random.rows(sources.len(), width, 1.0);
        write_rows(&output, &earlier);
        run(&recorder.compile().unwrap(), step.extent());

        let rows = read_rows(&output, sources.len()).into_iter().zip(&earlier).zip(sources);
        let compared = rows.filter(|(_, (_, expert))| *expert != SKIP).map(|((found, earlier), (token, expert))| {
            let own_weights = &weights[(expert * ROWS) as usize..][..ROWS as usize];
            let input = rms_norm(&widened(&inputs[token]), &gain, EPSILON);
            (found, twin(own_weights, &bias, &input, self.epilogue, earlier))
        });
        let (found, expected): (Vec<_>, Vec<_>) = compared.unzip();
        let limit = matmul_limit(Caps { packed_dot: false, ..caps }, Q4_K, Precision::Fast);
        // The int8 GEMM rounds each block's sum a little.
        assert_close(
            &found,
            &expected,
            if caps.packed_dot { limit.max(F16_LIMIT) } else { limit },
            &format!("{path}: {self:?}"),
        );
    }
}

/// Checks one in `step` of the combinations of a format, a path and a number of tokens.
fn check_formats(step: usize) {
    for (first_turn, format) in grouped_formats().into_iter().map(Format::Grouped).enumerate() {
        let combinations = paths().into_iter().flat_map(|path| TOKENS.map(|tokens| (path, tokens)));
        for (path, tokens) in combinations.skip(first_turn % step).step_by(step) {
            Case::of(&[Segment::whole(format, 1, ROWS)], tokens).check(path);
        }
    }
}

/// Each kernel meets a few formats, and each format a few kernels.
#[test]
fn a_sample_of_grouped_formats_and_kernels() {
    check_formats(7);
}

#[test]
#[ignore = "slow: scripts/test --all runs it"]
fn every_grouped_format_in_every_kernel() {
    check_formats(1);
}

fn dense(format: Format, first_row: u32, row_step: u32, rows: u32) -> Segment {
    Segment { format, experts: 0..1, first_row, row_step, rows }
}

/// Gives each path one number of tokens, in turn.
fn in_turns(first_turn: usize, case: impl Fn(usize) -> Case) {
    for (path, tokens) in paths().into_iter().zip(TOKENS.into_iter().cycle().skip(first_turn)) {
        case(tokens).check(path);
    }
}

#[test]
fn stacked_parts_keep_their_formats() {
    in_turns(0, |tokens| Case::of(&[dense(Q4_K, 0, 1, 33), dense(Format::Bf16, 33, 1, 37)], tokens));
}

#[test]
fn a_gate_may_have_another_format_than_what_it_gates() {
    let pair = [dense(Q6_K, 0, 2, ROWS / 2), dense(Format::Q8, 1, 2, ROWS / 2)];
    in_turns(1, |tokens| Case { epilogue: Epilogue::SwiGlu, ..Case::of(&pair, tokens) });
}

/// Rows this long are split along K where there are cooperative matrices.
#[test]
fn formats_share_the_partial_sums_of_split_k_or_do_without() {
    for other in [Q6_K, Format::Q8] {
        let pair = [dense(Q4_K, 0, 2, ROWS / 2), dense(other, 1, 2, ROWS / 2)];
        Case { columns: 2200, epilogue: Epilogue::SwiGlu, ..Case::of(&pair, 13) }.check(("offered", gpu().caps()));
    }
}

#[test]
fn experts_may_differ_in_format() {
    let later = |format, first_row| Segment { format, experts: 3..EXPERTS, first_row, row_step: 2, rows: ROWS / 2 };
    let segments = [Segment::whole(Q4_K, 3, ROWS), later(Format::Grouped(Grouped::IQ3_S), 0), later(Q4_K, 1)];
    in_turns(2, |tokens| Case { columns: 300, epilogue: Epilogue::SwiGlu, ..Case::of(&segments, tokens) });
}

#[test]
fn random_weights_keep_an_input_about_as_large() {
    for format in FORMATS.into_iter().chain(grouped_formats().into_iter().map(Format::Grouped)) {
        let matrix = Matrix::allocate(gpu(), "a matrix", format, ROWS, COLUMNS).unwrap();
        matrix.randomise(gpu(), 1).unwrap();
        let mut workspace = new_workspace(1);
        let config = PlanConfig::new(gpu().caps().plain(), Precision::Exact, Bucket::of(1));
        let mut recorder = Recorder::new(&mut workspace, config);
        let (input, output) = (tensor("input", COLUMNS), tensor("output", ROWS));
        write_rows(&input, &Random::new(3).rows(1, COLUMNS, 3f32.sqrt()));
        kernels::matmul(&mut recorder, &matrix, &mut MatmulInput::plain(&input), Epilogue::Store, &output).unwrap();
        run(&recorder.compile().unwrap(), kernels::DynamicDims::of_rows(1));
        let size = (read_rows(&output, 1)[0].iter().map(|sum| sum * sum).sum::<f32>() / ROWS as f32).sqrt();
        assert!((0.4..2.5).contains(&size), "{format:?}: {size}");
    }
}
