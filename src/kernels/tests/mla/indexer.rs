//! The indexer's scores, and the choice of the best of them.

use pollster::block_on;

use crate::gpu::{Buffer, Caps};
use crate::kernels::mla::{INDEXER_SCORE_BYTES, ScoreBuffer, indexer_top_k};
use crate::kernels::tests::harness::*;
use crate::kernels::tests::sequences::{Batch, FEW_ROWS, MANY_ROWS, ONE_LATE_ROW, PAGES, Sequences, places};
use crate::kernels::{
    self, Bucket, Columns, IndexerInputs, IndexerShape, KvFormat, MAX_INDEX_HEAD_SIZE, PAGE_TOKENS, PlanConfig,
    Precision, Recorder, Selection, Step, Workspace,
};
use crate::testing::{Random, gpu, paths_without_products, widened};

/// RoPE rotates so many channels of a head.
const ROTARY: u32 = 8;
const KEY_EPSILON: f32 = 1e-6;

/// Returns `[MAX_ROWS, pitch]` scores, and the pitch. The context must be short enough for all rows to be one chunk.
fn score_buffer(workspace: &mut Workspace) -> (Buffer, usize) {
    let config = PlanConfig::new(gpu().caps(), Precision::Fast, Bucket::Large);
    let scores = ScoreBuffer::new(&mut Recorder::new(workspace, config)).unwrap();
    (scores.buffer, scores.pitch as usize)
}

/// `scores` has a score for each position that a row sees.
#[track_caller]
fn assert_selects(selection: &Selection, step: &Step, scores: &[Vec<f64>], case: &str) {
    let top_k = selection.top_k as usize;
    let found: Vec<u32> = block_on(gpu().read(&selection.slots, scores.len() * top_k)).unwrap();
    for (row, (found, scores)) in found.chunks(top_k).zip(scores).enumerate() {
        let mut chosen = best(scores, top_k.min(scores.len()));
        chosen.sort_unstable();
        assert_eq!(found[..chosen.len()], places(step, row, &chosen), "{case}: row {row}, of {} scores", scores.len());
    }
}

/// Each kind is hard on another byte of a radix select, or on its ties.
fn awkward_scores(random: &mut Random, count: usize) -> Vec<f32> {
    let (kind, centre) = (random.within(0..7), random.values(1, 100.0)[0]);
    let mut score = || match kind {
        0 => random.values(1, 10.0)[0],
        1 => -random.values(1, 10.0)[0].abs(),
        2 => random.pick(&[0.0, -0.0]),
        3 => random.pick(&[0.0, -0.0, 0.0, -0.0, 1.5, -1.5, f32::MIN_POSITIVE, -f32::MIN_POSITIVE]),
        4 => random.pick(&[f32::INFINITY, f32::MAX, centre, f32::MIN, f32::NEG_INFINITY]),
        5 => f32::from_bits(centre.to_bits() + random.within(0..600) as u32),
        _ => random.pick(&[1.0, -1.0]) * f32::from_bits(random.within(0..f32::MAX.to_bits() as usize) as u32),
    };
    (0..count).map(|_| score()).collect()
}

#[test]
fn the_top_k_is_that_of_a_stable_sort() {
    const LONGEST: usize = 5000;
    const PAGES: usize = LONGEST.div_ceil(PAGE_TOKENS);
    let mut random = Random::new(10);
    for (top_k, rows) in [(1, 16), (13, 100), (64, 16), (2048, 100)] {
        let mut step = Step::default();
        let mut scores = Vec::new();
        for _ in 0..rows {
            let (near, far) = (top_k + random.within(2..40), random.within(top_k..LONGEST));
            let count = random.pick(&[1, top_k.max(2) - 1, top_k, top_k + 1, top_k + 1, near, near, far, far, LONGEST]);
            add_span(&mut step, count as u32 - 1, &[0], &random.shuffled(PAGES));
            scores.push(awkward_scores(&mut random, count));
        }
        for (path, caps) in paths_without_products() {
            let mut workspace = new_workspace(step.block_tables.len());
            workspace.max_sequence_pages = PAGES;
            workspace.write_step(&step);
            let (buffer, pitch) = score_buffer(&mut workspace);
            // What an earlier step has left past a row's position would win.
            let filled =
                scores.iter().flat_map(|row| row.iter().chain([&f32::INFINITY].into_iter().cycle()).take(pitch));
            gpu().write(&buffer, 0, &filled.copied().collect::<Vec<f32>>());

            let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(rows)));
            let score_buffer = ScoreBuffer::new(&mut recorder).unwrap();
            let selection = Selection::latest(&mut recorder, top_k as u32).unwrap();
            for chunk in score_buffer.chunks(rows) {
                indexer_top_k(&mut recorder, &score_buffer, chunk, &selection).unwrap();
            }
            run(&recorder.compile().unwrap(), step.extent());
            let scores: Vec<_> = scores.iter().map(|row| widened(row)).collect();
            assert_selects(&selection, &step, &scores, &format!("{path}: the top {top_k}"));
        }
    }
}

/// An indexer whose input is `[weights | queries | key]`, and the scores that it should give.
struct Indexer {
    shape: IndexerShape,
    sequences: Sequences,
    /// The weight and the bias of the key's norm.
    table: Vec<f32>,
}

impl Indexer {
    fn new(shape: IndexerShape, batch: Batch) -> Self {
        let sequences = Sequences::new(batch, Self::columns(shape)[2], 1.0);
        Self { shape, sequences, table: Random::new(11).values(2 * shape.size as usize, 1.0) }
    }

    /// Returns where the queries start, where the key starts, and where it ends.
    fn columns(shape: IndexerShape) -> [u32; 3] {
        [0, shape.heads, shape.heads + 1].map(|heads| shape.heads.next_multiple_of(4) + heads * shape.size)
    }

    /// Returns `Σ weight · max(0, query · key)` for each added row and each position that it sees.
    fn twin(&self) -> Vec<Vec<f64>> {
        let [first_query, first_key, _] = Self::columns(self.shape).map(|column| column as usize);
        let ((gain, bias), rope) = (self.table.split_at(self.shape.size as usize), rope(ROTARY));
        let encoded = self.sequences.map(|input, position| {
            let rotate = |head: &[f64]| apply_rope(head, position, &rope, self.shape.interleaved);
            let key = widened(&input[first_key..]);
            let mean = key.iter().sum::<f64>() / key.len() as f64;
            let key = rms_norm(&key.iter().map(|channel| channel - mean).collect::<Vec<_>>(), gain, KEY_EPSILON);
            let queries = input[first_query..first_key].chunks(key.len()).map(|query| rotate(&widened(query)));
            (queries.zip(widened(input)).collect::<Vec<_>>(), rotate(&plus(&key, bias)))
        });
        let scores = self.sequences.seen(&encoded).map(|seen| {
            let (weighted_queries, _) = &seen[seen.len() - 1];
            let met = |query: &[f64], key: &[f64]| query.iter().zip(key).map(|(one, other)| one * other).sum::<f64>();
            let score = |key| weighted_queries.iter().map(|(query, weight)| weight * met(query, key).max(0.0)).sum();
            seen.iter().map(|(_, key)| score(key)).collect()
        });
        scores.collect()
    }

    fn run(&self, workspace: &mut Workspace, caps: Caps, precision: Precision) -> Selection {
        let [first_query, first_key, width] = Self::columns(self.shape);
        let (pool, table) =
            (&stale_pool(self.shape.size, PAGES, KvFormat::default_for(precision)), &vector(&self.table));
        let fused = &tensor("fused", width);
        let steps = [(&self.sequences.earlier, Bucket::Large), (&self.sequences.added, self.sequences.bucket())];
        let [_, selection] = steps.map(|(rows, bucket)| {
            workspace.write_step(&rows.step);
            write_rows(fused, &rows.inputs);
            let mut recorder = Recorder::new(workspace, PlanConfig::new(caps, precision, bucket));
            let inputs = IndexerInputs {
                queries: Columns { tensor: fused, first: first_query },
                key: Columns { tensor: fused, first: first_key },
                head_weights: fused,
                key_norm: table,
                pool,
            };
            let selection = kernels::indexer(&mut recorder, inputs, self.shape, &rope(ROTARY)).unwrap();
            run(&recorder.compile().unwrap(), rows.step.extent());
            selection
        });
        selection
    }

    fn check(&self, precision: Precision) {
        let expected = self.twin();
        for (path, caps) in paths_without_products() {
            let case = format!("{path}: {:?}, {precision:?}, {:?}", self.shape, self.sequences.bucket());
            let mut workspace = new_workspace(PAGES);
            let selection = self.run(&mut workspace, caps, precision);
            let (buffer, pitch) = score_buffer(&mut workspace);
            let all: Vec<f32> = block_on(gpu().read(&buffer, expected.len() * pitch)).unwrap();
            let found: Vec<_> =
                all.chunks(pitch).zip(&expected).map(|(row, seen)| row[..seen.len()].to_vec()).collect();

            // A row that selects all that it sees is not scored.
            let scored = found.iter().zip(&expected).filter(|(row, _)| row.len() > self.shape.top_k as usize);
            let (scored, expected): (Vec<_>, Vec<_>) = scored.map(|(row, twin)| (row.clone(), twin.clone())).unzip();
            assert!(!scored.is_empty(), "{case}");
            assert_close(&scored, &expected, cache_limit(KvFormat::default_for(precision)), &case);
            let found: Vec<_> = found.iter().map(|row| widened(row)).collect();
            assert_selects(&selection, &self.sequences.added.step, &found, &case);
        }
    }
}

/// In this shape, the last group of heads and the last stride of channels are short.
const RAGGED: IndexerShape = IndexerShape { heads: 19, size: 20, top_k: 32, interleaved: false };

#[test]
fn scores_with_ragged_sizes_and_rope_on_halves() {
    [FEW_ROWS, MANY_ROWS].into_iter().for_each(|batch| Indexer::new(RAGGED, batch).check(Precision::Exact));
}

#[test]
fn scores_with_the_sizes_of_released_models_and_interleaved_rope() {
    let shape = IndexerShape { heads: 32, size: 128, top_k: 32, interleaved: true };
    [ONE_LATE_ROW, MANY_ROWS].into_iter().for_each(|batch| Indexer::new(shape, batch).check(Precision::Fast));
}

#[test]
fn scores_of_the_largest_heads() {
    Indexer::new(IndexerShape { heads: 9, size: MAX_INDEX_HEAD_SIZE, ..RAGGED }, ONE_LATE_ROW).check(Precision::Exact);
}

#[test]
fn rows_are_scored_in_chunks_in_a_long_context() {
    const CHUNK_ROWS: usize = 24;
    let indexer = Indexer::new(RAGGED, MANY_ROWS);
    for (path, caps) in paths_without_products() {
        let mut workspace = new_workspace(PAGES);
        workspace.max_sequence_pages = INDEXER_SCORE_BYTES as usize / 4 / CHUNK_ROWS / PAGE_TOKENS;
        let selection = indexer.run(&mut workspace, caps, Precision::Exact);
        assert_selects(&selection, &indexer.sequences.added.step, &indexer.twin(), path);
    }
}

#[test]
fn folded_grids_give_the_same_results() {
    with_folded_grids(|| Indexer::new(RAGGED, FEW_ROWS).check(Precision::Exact));
}
