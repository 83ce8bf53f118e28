//! Attention over caches that `place_heads` filled, in scattered pages that are otherwise NaN.

use super::harness::*;
use crate::gpu::Caps;
use crate::kernels::{Bucket, HeadEncoding, Heads, MAX_HEAD_SIZE, PAGE_TOKENS, Precision, Recorder, Step, Workspace};
use crate::testing::{Random, gpu, paths, widened};

const PAGES: usize = 24;

/// For each sequence of a step, how many positions it has cached and how many rows it adds.
type Batch = &'static [(usize, usize)];

const ONE_LATE_ROW: Batch = &[(300, 1)];
const FEW_ROWS: Batch = &[(0, 1), (31, 2), (94, 5), (200, 1)];
const MANY_ROWS: Batch = &[(0, 37), (70, 27), (128, 1)];

/// What the last of `fused`, which are rows of `[queries | keys | values]`, gets from all of them.
fn twin(heads: Heads, fused: &[Vec<f32>]) -> Vec<f64> {
    let [query_heads, kv_heads, size] = [heads.query, heads.kv, heads.size].map(|count| count as usize);
    let visible = &fused[fused.len().saturating_sub(heads.window.unwrap_or(u32::MAX) as usize)..];
    let attended = (0..query_heads).flat_map(|head| {
        let query = widened(&fused[fused.len() - 1][head * size..][..size]);
        let key = (query_heads + head / (query_heads / kv_heads)) * size;
        let scores: Vec<f64> =
            visible.iter().map(|row| dot(&row[key..][..size], &query) / (size as f64).sqrt()).collect();
        let best = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - best).exp()).collect();
        let total: f64 = weights.iter().sum();
        (0..size).map(move |channel| {
            let values: Vec<f32> = visible.iter().map(|row| row[key + kv_heads * size + channel]).collect();
            dot(&values, &weights) / total
        })
    });
    attended.collect()
}

fn found(caps: Caps, heads: Heads, precision: Precision, batch: Batch, sequences: &[Vec<Vec<f32>>]) -> Vec<Vec<f32>> {
    let pools = StalePools::new(heads, PAGES, precision);
    let mut workspace = Workspace::new(gpu(), PAGES).unwrap();
    let fused = workspace.tensor("fused", (heads.query + 2 * heads.kv) * heads.size).unwrap();
    let mut free_pages = Random::new(5).shuffled(PAGES);
    let ([mut earlier, mut step], [mut earlier_rows, mut rows]): ([Step; 2], [Vec<_>; 2]) = Default::default();
    for (&(cached, added), sequence) in batch.iter().zip(sequences) {
        let pages: Vec<u32> = free_pages.drain(..sequence.len().div_ceil(PAGE_TOKENS)).collect();
        add_span(&mut earlier, 0, &vec![0; cached], &pages);
        add_span(&mut step, cached as u32, &vec![0; added], &pages);
        earlier_rows.extend_from_slice(&sequence[..cached]);
        rows.extend_from_slice(&sequence[cached..]);
    }

    workspace.write_step(&earlier);
    write_rows(&fused, &earlier_rows);
    let mut recorder = Recorder::new(&mut workspace, caps, precision, Bucket::Many);
    recorder.place_heads(&fused, heads, HeadEncoding::default(), pools.cache()).unwrap();
    run(&recorder.compile().unwrap(), earlier.extent());

    workspace.write_step(&step);
    write_rows(&fused, &rows);
    let mut recorder = Recorder::new(&mut workspace, caps, precision, Bucket::of(rows.len() as u32));
    let queries = recorder.place_heads(&fused, heads, HeadEncoding::default(), pools.cache()).unwrap();
    let attended = recorder.attend(&queries, heads, pools.cache()).unwrap();
    run(&recorder.compile().unwrap(), step.extent());
    read_rows(&attended, rows.len())
}

/// Inputs are up to `size`, and such that f16 holds them exactly.
fn check(heads: Heads, precision: Precision, batch: Batch, size: f32) {
    let mut random = Random::new(4);
    let mut row = || -> Vec<f32> {
        let values = random.values(((heads.query + 2 * heads.kv) * heads.size) as usize, size);
        values.into_iter().map(|value| half::f16::from_f32(value).to_f32()).collect()
    };
    let sequences: Vec<Vec<_>> =
        batch.iter().map(|(cached, added)| (0..cached + added).map(|_| row()).collect()).collect();
    let expected: Vec<Vec<f64>> = (batch.iter().zip(&sequences))
        .flat_map(|((cached, _), sequence)| (*cached..sequence.len()).map(|last| twin(heads, &sequence[..=last])))
        .collect();
    for (path, caps) in paths() {
        let rounds = precision == Precision::Fast && caps.cooperative.is_some();
        // An error in a score is a relative error in its weight, and scores grow with the square of the inputs.
        let limit = if rounds { F16_LIMIT } else { F32_LIMIT * f64::from(size / 2.0).powi(2) };
        let case = format!("{path}: {heads:?}, {precision:?}, {batch:?}");
        assert_close(&found(caps, heads, precision, batch, &sequences), &expected, limit, &case);
    }
}

/// One row has its context split among workgroups, and many rows do not. The precisions take turns.
fn check_batches(heads: Heads, [one, other]: [Precision; 2]) {
    for (batch, precision) in [(ONE_LATE_ROW, one), (FEW_ROWS, other), (MANY_ROWS, one)] {
        check(heads, precision, batch, 2.0);
    }
}

#[test]
fn a_kv_head_for_each_query_head() {
    check_batches(Heads { query: 2, kv: 2, size: 20, window: None }, [Precision::Exact, Precision::Fast]);
}

#[test]
fn groups_of_three_in_a_window() {
    check_batches(Heads { query: 6, kv: 2, size: 64, window: Some(40) }, [Precision::Fast, Precision::Exact]);
}

#[test]
fn a_group_of_sixteen() {
    check_batches(Heads { query: 16, kv: 1, size: 128, window: None }, [Precision::Fast, Precision::Exact]);
}

#[test]
fn the_smallest_heads_in_the_smallest_window() {
    check(Heads { query: 3, kv: 1, size: 4, window: Some(1) }, Precision::Fast, FEW_ROWS, 2.0);
}

#[test]
fn the_largest_heads() {
    check(Heads { query: 1, kv: 1, size: MAX_HEAD_SIZE, window: None }, Precision::Fast, ONE_LATE_ROW, 2.0);
}

#[test]
fn scores_whose_exponentials_overflow() {
    for batch in [ONE_LATE_ROW, MANY_ROWS] {
        check(Heads { query: 2, kv: 2, size: 20, window: None }, Precision::Exact, batch, 16.0);
    }
}
