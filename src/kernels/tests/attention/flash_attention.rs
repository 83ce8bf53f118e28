//! Attention over caches that `rope_and_cache` filled, in scattered pages that are otherwise NaN.

use crate::gpu::Caps;
use crate::kernels::tests::harness::*;
use crate::kernels::tests::sequences::{
    Batch, FEW_ROWS, MANY_DECODES, MANY_ROWS, MIXED_ROWS, ONE_LATE_ROW, PAGES, Sequences,
};
use crate::kernels::{
    self, Bucket, Causality, Epilogue, Format, Heads, KvFormat, MAX_HEAD_SIZE, Matrix, Precision, QkTransform,
    Recorder, Softmax,
};
use crate::testing::{Random, paths, widened};

/// What a softmax has besides the usual.
#[derive(Clone, Copy, Debug, Default)]
struct Options {
    scale: Option<f32>,
    has_sinks: bool,
}

/// The sinks run from one that takes none of the weight to one that takes all of it.
fn sink(head: usize) -> f32 {
    [3.0, -1.0, 6.0, -300.0, 0.5, 300.0][head % 6]
}

/// Returns what the last of `fused`, which are rows of `[queries | keys | values]`, gets from all of them.
fn twin(heads: Heads, options: Options, fused: &[Vec<f32>]) -> Vec<f64> {
    let [query_heads, kv_heads, size] = [heads.query, heads.kv, heads.size].map(|count| count as usize);
    let visible = &fused[fused.len().saturating_sub(heads.window.unwrap_or(u32::MAX) as usize)..];
    let attended = (0..query_heads).flat_map(|head| {
        let query = widened(&fused[fused.len() - 1][head * size..][..size]);
        let key = (query_heads + head / (query_heads / kv_heads)) * size;
        let score =
            |row: &[f32]| dot(&row[key..][..size], &query) * options.scale.map_or((size as f64).powf(-0.5), f64::from);
        let scored = visible.iter().map(|row| (score(row), widened(&row[key + kv_heads * size..][..size])));
        attention(scored.chain(options.has_sinks.then(|| (sink(head).into(), vec![0.0; size]))))
    });
    attended.collect()
}

/// Returns the output, or what the matrix `reader` makes of it.
fn found(
    caps: Caps,
    heads: Heads,
    options: Options,
    kv_format: KvFormat,
    sequences: &Sequences,
    reader: Option<&Matrix>,
) -> Vec<Vec<f32>> {
    let Sequences { earlier, added, .. } = sequences;
    let pools = StalePools::new(heads, PAGES, kv_format);
    let mut workspace = new_workspace(PAGES);
    let fused = tensor("fused", (heads.query + 2 * heads.kv) * heads.size);

    workspace.write_step(&earlier.step);
    write_rows(&fused, &earlier.inputs);
    let mut recorder = Recorder::new(&mut workspace, cache_config(caps, kv_format, Bucket::Large));
    kernels::rope_and_cache(&mut recorder, (&fused).into(), heads, QkTransform::default(), pools.cache()).unwrap();
    run(&recorder.compile().unwrap(), earlier.step.extent());

    workspace.write_step(&added.step);
    write_rows(&fused, &added.inputs);
    let mut recorder = Recorder::new(&mut workspace, cache_config(caps, kv_format, sequences.bucket()));
    let queries =
        kernels::rope_and_cache(&mut recorder, (&fused).into(), heads, QkTransform::default(), pools.cache()).unwrap();
    let sinks = vector(&(0..heads.query as usize).map(sink).collect::<Vec<_>>());
    let softmax =
        Softmax { causality: Causality::Causal, scale: options.scale, sinks: options.has_sinks.then_some(&sinks) };
    let mut attended =
        kernels::flash_attention(&mut recorder, &queries, heads, pools.cache(), softmax, reader).unwrap();
    let mut output = attended.tensor.clone();
    if let Some(matrix) = reader {
        output = tensor("projected", matrix.rows);
        kernels::matmul(&mut recorder, matrix, &mut attended, Epilogue::Store, &output).unwrap();
        let is_encoded_apart = recorder.variants().any(|variant| variant.file == "norm/norm_quantize");
        assert!(
            caps.cooperative.is_none() || !is_encoded_apart,
            "attention writes what a GEMM on cooperative matrices reads"
        );
    }
    run(&recorder.compile().unwrap(), added.step.extent());
    read_rows(&output, added.inputs.len())
}

/// Inputs are up to `size`.
fn check(heads: Heads, kv_format: KvFormat, batch: Batch, size: f32) {
    check_with(heads, Options::default(), kv_format, batch, size);
}

fn check_with(heads: Heads, options: Options, kv_format: KvFormat, batch: Batch, size: f32) {
    let mut sequences = Sequences::new(batch, (heads.query + 2 * heads.kv) * heads.size, size);
    if kv_format == KvFormat::Q8 {
        sequences.round_to_q8(heads.size);
    }
    let inputs = sequences.map(|input, _| input.to_vec());
    let expected: Vec<Vec<f64>> = sequences.seen(&inputs).map(|seen| twin(heads, options, seen)).collect();
    for (path, caps) in paths() {
        let rounds = kv_format != KvFormat::F32 && caps.cooperative.is_some();
        // An error in a score is a relative error in its weight, and scores grow with the square of the inputs.
        let limit = if rounds { F16_LIMIT } else { F32_LIMIT * f64::from(size / 2.0).powi(2) };
        let case = format!("{path}: {heads:?}, {kv_format:?}, {batch:?}");
        assert_close(&found(caps, heads, options, kv_format, &sequences, None), &expected, limit, &case);
    }
}

/// One row has its context split among workgroups, and many rows do not. The formats take turns.
fn check_batches(heads: Heads, [one, other]: [KvFormat; 2]) {
    for (batch, kv_format) in [(ONE_LATE_ROW, one), (FEW_ROWS, other), (MANY_ROWS, one)] {
        check(heads, kv_format, batch, 2.0);
    }
}

#[test]
fn a_kv_head_for_each_query_head() {
    check_batches(Heads { query: 2, kv: 2, size: 20, window: None }, [KvFormat::F32, KvFormat::F16]);
}

#[test]
fn groups_of_three_in_a_window() {
    check_batches(Heads { query: 6, kv: 2, size: 64, window: Some(40) }, [KvFormat::F16, KvFormat::F32]);
}

#[test]
fn a_group_of_sixteen() {
    check_batches(Heads { query: 16, kv: 1, size: 128, window: None }, [KvFormat::F16, KvFormat::F32]);
}

/// Subgroups of 8 hold such heads, so `single_pass_decode` takes them: for ten rows, up to 160 positions.
#[test]
fn short_contexts_and_the_first_that_is_not() {
    let heads = Heads { query: 32, kv: 4, size: 32, window: None };
    for batch in [&[(27, 9), (159, 1)], &[(27, 9), (160, 1)]] {
        check(heads, KvFormat::F16, batch, 2.0);
    }
    check(Heads { query: 8, window: Some(13), ..heads }, KvFormat::F32, FEW_ROWS, 16.0);
}

/// `flash_decode` takes these: with one vec4 of a head or several in each lane, and with a group in one tile or in two.
#[test]
fn heads_that_a_subgroup_holds() {
    const LATE_ROWS: Batch = &[(333, 1), (0, 1), (37, 3)];
    for (query, size, kv_format) in
        [(2, 256, KvFormat::F16), (4, 128, KvFormat::Q8), (10, 32, KvFormat::F32), (16, 64, KvFormat::F16)]
    {
        check(Heads { query, kv: 2, size, window: None }, kv_format, LATE_ROWS, 2.0);
    }
    check(Heads { query: 4, kv: 1, size: 16, window: Some(45) }, KvFormat::F32, MANY_DECODES, 2.0);
}

/// The batches reach each kernel that writes a result, and both layouts of f16. The second heads end within a block.
#[test]
fn a_matmul_reads_the_output_in_its_own_encoding() {
    const NINE_SHORT_ROWS: Batch = &[(27, 8), (3, 1)];
    let [whole, padded] = [32, 20].map(|size| Heads { query: 6, kv: 2, size, window: None });
    let cases = [
        (whole, NINE_SHORT_ROWS),
        (whole, MANY_DECODES),
        (whole, MIXED_ROWS),
        (padded, FEW_ROWS),
        (padded, MIXED_ROWS),
    ];
    for (heads, batch) in cases {
        let sequences = Sequences::new(batch, (heads.query + 2 * heads.kv) * heads.size, 2.0);
        let (matrix, weights) = random_matrix(&mut Random::new(3), Format::Q4, [40, heads.query_width()], None);
        let inputs = sequences.map(|input, _| input.to_vec());
        let attended = sequences.seen(&inputs).map(|seen| twin(heads, Options::default(), seen));
        let expected: Vec<Vec<f64>> = attended.map(|row| weights.iter().map(|it| dot(it, &row)).collect()).collect();
        for (path, caps) in paths() {
            let found = found(caps, heads, Options::default(), KvFormat::F16, &sequences, Some(&matrix));
            let limit = matmul_limit(caps, Format::Q4, Precision::Fast);
            assert_close(&found, &expected, limit, &format!("{path}: {heads:?}, {batch:?}"));
        }
    }
}

#[test]
fn decode_spans_and_prefill_spans_share_a_step() {
    check(Heads { query: 4, kv: 1, size: 32, window: None }, KvFormat::F16, MIXED_ROWS, 2.0);
    check(Heads { query: 6, kv: 2, size: 20, window: Some(270) }, KvFormat::F32, MIXED_ROWS, 2.0);
}

#[test]
fn more_decode_rows_than_a_small_bucket_holds() {
    check(Heads { query: 16, kv: 1, size: 32, window: None }, KvFormat::F16, MANY_DECODES, 2.0);
}

/// The second heads end within a block, and have an odd number of scales.
#[test]
fn a_cache_in_8_bits() {
    for batch in [FEW_ROWS, MIXED_ROWS] {
        check(Heads { query: 4, kv: 2, size: 32, window: None }, KvFormat::Q8, batch, 2.0);
        check(Heads { query: 5, kv: 1, size: 80, window: Some(40) }, KvFormat::Q8, batch, 2.0);
    }
}

#[test]
fn the_smallest_heads_in_the_smallest_window() {
    check(Heads { query: 3, kv: 1, size: 4, window: Some(1) }, KvFormat::F16, FEW_ROWS, 2.0);
}

#[test]
fn the_largest_heads() {
    for batch in [ONE_LATE_ROW, &[(20, 17)]] {
        check(Heads { query: 1, kv: 1, size: MAX_HEAD_SIZE, window: None }, KvFormat::F16, batch, 2.0);
    }
}

/// The second heads have queries enough for cooperative matrices in decoding too.
#[test]
fn wide_heads_with_a_scale_of_their_own() {
    let options = Options { scale: Some(0.03), has_sinks: false };
    check_with(Heads { query: 2, kv: 1, size: 256, window: Some(24) }, options, KvFormat::Q8, &[(20, 17)], 2.0);
    check_with(Heads { query: 8, kv: 1, size: 512, window: None }, options, KvFormat::F16, &[(70, 1)], 2.0);
}

/// The batches reach the single pass, the reduction of splits, and each flash kernel's own division.
#[test]
fn a_sink_counts_once_on_every_path() {
    let options = Options { scale: None, has_sinks: true };
    let heads = Heads { query: 6, kv: 1, size: 32, window: None };
    check_with(heads, options, KvFormat::F16, FEW_ROWS, 2.0);
    check_with(heads, options, KvFormat::F16, MIXED_ROWS, 2.0);
    check_with(Heads { kv: 2, size: 20, window: Some(70), ..heads }, options, KvFormat::F32, ONE_LATE_ROW, 2.0);
}

#[test]
fn scores_whose_exponentials_overflow() {
    for batch in [ONE_LATE_ROW, MANY_ROWS] {
        check(Heads { query: 2, kv: 2, size: 20, window: None }, KvFormat::F32, batch, 16.0);
    }
}

#[test]
fn folded_grids_give_the_same_results() {
    with_folded_grids(|| check(Heads { query: 6, kv: 2, size: 16, window: None }, KvFormat::F16, MANY_ROWS, 2.0));
}
