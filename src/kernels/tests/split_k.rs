//! Kernels that take over the reduction of the split-K matmul before them.

use super::harness::*;
use crate::gpu::Caps;
use crate::kernels::{
    self, Bucket, Epilogue, Format, Heads, MatmulInput, PlanConfig, Precision, QkTransform, Recorder, RmsNorm, Step,
    Tensor,
};
use crate::testing::{Random, paths, widened};

/// Every GEMM splits so many columns.
const COLUMNS: u32 = 2100;
const EPSILON: f32 = 0.05;
const PAGES: usize = 2;

/// A matmul, and a kernel after it.
struct Case<'a> {
    tokens: usize,
    width: u32,
    epilogue: Epilogue,
    /// This records the kernel that reads the matmul's result, and returns its output.
    reader: &'a dyn Fn(&mut Recorder, &Tensor) -> Tensor,
}

/// The matmul's result and the reader's output, and the reductions that had a dispatch of their own.
struct Outcome {
    rows: [Vec<Vec<f32>>; 2],
    reductions: usize,
}

impl Case<'_> {
    /// With `is_apart`, another dispatch comes between the two, so that they cannot be fused.
    fn run(&self, caps: Caps, is_apart: bool) -> Outcome {
        let mut random = Random::new(6);
        let mut workspace = new_workspace(PAGES);
        let mut step = Step::default();
        add_span(&mut step, 0, &vec![0; self.tokens], &[1, 0]);
        workspace.write_step(&step);
        let mut recorder =
            Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(self.tokens as u32)));
        let mut project = |recorder: &mut Recorder, columns, width, epilogue| {
            let (matrix, _) = random_matrix(&mut random, Format::Q4, [width, columns], None);
            let [input, result] = [tensor("input", columns), tensor("result", width)];
            write_rows(&input, &random.rows(self.tokens, columns, 1.0));
            write_rows(&result, &random.rows(self.tokens, width, 1.0));
            kernels::matmul(recorder, &matrix, &mut MatmulInput::plain(&input), epilogue, &result).unwrap();
            result
        };
        // A wider matmul leaves its partial sums where those of the next one have their padding.
        project(&mut recorder, COLUMNS, self.width.next_multiple_of(32), Epilogue::Store);
        let result = project(&mut recorder, COLUMNS, self.width, self.epilogue);
        if is_apart {
            project(&mut recorder, 32, 32, Epilogue::Store);
        }
        let output = (self.reader)(&mut recorder, &result);
        let reductions = recorder.variants().filter(|variant| variant.file == "matmul/split_k_reduce").count();
        run(&recorder.compile().unwrap(), step.extent());
        Outcome { rows: [result, output].map(|tensor| read_rows(&tensor, self.tokens)), reductions }
    }

    /// Returns how many paths split the matmul. The unfused kernels have twins of their own.
    fn check(&self, limit: fn(Caps) -> f64) -> usize {
        let mut splitting_paths = 0;
        for (path, caps) in paths() {
            let [fused, apart] = [false, true].map(|is_apart| self.run(caps, is_apart));
            let case = format!("{path}: {} tokens of width {}, {:?}", self.tokens, self.width, self.epilogue);
            assert_eq!(fused.reductions, apart.reductions.saturating_sub(1), "{case}");
            for ((found, expected), limit) in fused.rows.iter().zip(apart.rows).zip([F32_LIMIT, limit(caps)]) {
                assert_close(found, &expected.iter().map(|row| widened(row)).collect::<Vec<_>>(), limit, &case);
            }
            splitting_paths += usize::from(apart.reductions > 0);
        }
        splitting_paths
    }
}

#[test]
fn a_norm_adds_up_the_partial_sums_and_the_residual() {
    const WIDTH: u32 = 150;
    let gain = vector(&Random::new(7).values(WIDTH as usize, 2.0));
    let (next, _) = random_matrix(&mut Random::new(8), Format::Q4, [24, WIDTH], None);
    let reader = |recorder: &mut Recorder, result: &Tensor| {
        let output = tensor("output", next.rows);
        let normed = &mut MatmulInput::normed(result, RmsNorm { weight: &gain, epsilon: EPSILON });
        kernels::matmul(recorder, &next, normed, Epilogue::Store, &output).unwrap();
        output
    };
    let limit = |caps| matmul_limit(caps, Format::Q4, Precision::Fast);
    let cases = [(13, Epilogue::Store), (41, Epilogue::Add)];
    let [_, splitting_paths] =
        cases.map(|(tokens, epilogue)| Case { tokens, width: WIDTH, epilogue, reader: &reader }.check(limit));
    assert_eq!(splitting_paths, paths().len());
}

/// The wide heads sum their squares in workgroup memory, and the narrow ones do not fill their last workgroup.
#[test]
fn rope_adds_up_the_partial_sums() {
    for heads in [Heads { query: 6, kv: 2, size: 20, window: None }, Heads { query: 1, kv: 1, size: 132, window: None }]
    {
        let gains = vector(&Random::new(7).values(2 * heads.size as usize, 2.0));
        let frequencies = rope(heads.size).frequencies;
        // Attention shows that the keys and the values have reached the cache.
        let reader = |recorder: &mut Recorder, qkv: &Tensor| {
            let pools = StalePools::new(heads, PAGES, recorder.config.kv_format);
            let norm = Some(RmsNorm { weight: &gains, epsilon: EPSILON });
            let transform = QkTransform { norm, frequencies: &frequencies, ..QkTransform::default() };
            let queries = kernels::rope_and_cache(recorder, qkv.into(), heads, transform, pools.cache()).unwrap();
            let attended =
                kernels::flash_attention(recorder, &queries, heads, pools.cache(), kernels::Causality::Causal, None);
            attended.unwrap().tensor
        };
        let width = heads.query_width() + 2 * heads.kv_width();
        let splitting_paths =
            Case { tokens: 41, width, epilogue: Epilogue::Store, reader: &reader }.check(|_| F16_LIMIT);
        assert_eq!(splitting_paths, paths().len());
    }
}
