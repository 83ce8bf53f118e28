//! Latent attention in its absorbed form, against the expanded form: a key and a value for each head and position.

use crate::gpu::Caps;
use crate::kernels::tests::harness::*;
use crate::kernels::tests::sequences::{
    Batch, FEW_ROWS, MANY_ROWS, MIXED_ROWS, ONE_LATE_ROW, PAGES, Sequences, places,
};
use crate::kernels::{
    self, Bucket, Causality, Format, KvFormat, MAX_KV_LORA_RANK, MAX_ROPE_HEAD_DIM, MlaLayer, MlaShape, PAGE_TOKENS,
    Recorder, RmsNorm, Selection,
};
use crate::testing::{Random, gpu, paths, widened};

const EPSILON: f32 = 0.05;

/// No size is a whole block, or a whole fragment.
const RAGGED: MlaShape =
    MlaShape { heads: 3, q_lora_rank: 0, kv_lora_rank: 20, qk_nope_head_dim: 12, qk_rope_head_dim: 8, v_head_dim: 28 };
/// This shape has heads enough for cooperative matrices even in a step of one row.
const ROUND: MlaShape = MlaShape {
    heads: 10,
    q_lora_rank: 484,
    kv_lora_rank: 64,
    qk_nope_head_dim: 32,
    qk_rope_head_dim: 16,
    v_head_dim: 16,
};

#[derive(Clone, Copy, Debug)]
struct Case {
    shape: MlaShape,
    top_k: Option<u32>,
    format: Format,
    shard_rows: Option<u32>,
}

const DENSE: Case = Case { shape: RAGGED, top_k: None, format: Format::Bf16, shard_rows: None };

/// One head at one position. The query and the key are `[nope | rope]`.
struct Head {
    query: Vec<f64>,
    key: Vec<f64>,
    value: Vec<f64>,
}

/// `input` is `[queries | … | latent | rotary key]`. Its start stands for the queries' latent as well.
fn expanded(shape: MlaShape, expansion: &[Vec<f32>], gain: &[f32], input: &[f32], position: u32) -> Vec<Head> {
    let (plain, rope) = (shape.qk_nope_head_dim as usize, rope(shape.qk_rope_head_dim));
    let rotate = |channels: &[f32]| apply_rope(&widened(channels), position, &rope, true);
    let (latent, rotary_key) = input[shape.latent_start() as usize..].split_at(shape.kv_lora_rank as usize);
    let latent = rms_norm(&widened(latent), gain, EPSILON);
    let head = |(rows, query): (&[Vec<f32>], &[f32])| {
        let made: Vec<f64> = rows.iter().map(|row| dot(row, &latent)).collect();
        Head {
            query: [widened(&query[..plain]), rotate(&query[plain..])].concat(),
            key: [&made[..plain], &rotate(rotary_key)].concat(),
            value: made[plain..].to_vec(),
        }
    };
    expansion
        .chunks(plain + shape.v_head_dim as usize)
        .zip(input.chunks(plain + shape.qk_rope_head_dim as usize))
        .map(head)
        .collect()
}

/// Returns what the last of `seen` gets from the `chosen` positions.
fn twin(seen: &[Vec<Head>], chosen: &[usize], softmax_factor: f32) -> Vec<f64> {
    let attended = seen[seen.len() - 1].iter().enumerate().flat_map(|(head, Head { query, .. })| {
        let scale = f64::from(softmax_factor) / (query.len() as f64).sqrt();
        let score = |key: &[f64]| scale * key.iter().zip(query).map(|(key, query)| key * query).sum::<f64>();
        attention(chosen.iter().map(|at| &seen[*at][head]).map(|other| (score(&other.key), other.value.clone())))
    });
    attended.collect()
}

impl Case {
    fn check(self, batch: Batch, kv_format: KvFormat) {
        let (shape, mut random) = (self.shape, Random::new(9));
        let width = shape.latent_start() + shape.kv_lora_rank + shape.qk_rope_head_dim;
        let sequences = Sequences::new(batch, width, 1.0);
        let (step, rope) = (&sequences.added.step, &rope(shape.qk_rope_head_dim));
        let sizes = [shape.heads * (shape.qk_nope_head_dim + shape.v_head_dim), shape.kv_lora_rank];
        let (matrix, expansion) = random_matrix(&mut random, self.format, sizes, self.shard_rows);
        let [gain, query_gain] = [shape.kv_lora_rank, shape.q_lora_rank].map(|size| random.values(size as usize, 2.0));

        let heads = sequences.map(|input, position| expanded(shape, &expansion, &gain, input, position));
        let (mut expected, mut listed) = (Vec::new(), Vec::new());
        for (row, seen) in sequences.seen(&heads).enumerate() {
            let mut chosen: Vec<usize> = random.shuffled(seen.len()).into_iter().map(|at| at as usize).collect();
            chosen.truncate(self.top_k.map_or(usize::MAX, |top_k| top_k as usize));
            chosen.sort_unstable();
            expected.push(twin(seen, &chosen, rope.softmax_factor));
            // The rest of a short list is left over from an earlier step, and leads to NaN.
            listed.extend(places(step, row, &chosen));
            listed.resize((row + 1) * self.top_k.unwrap_or(0) as usize, unused_place(&step.block_tables));
        }
        let selection =
            self.top_k.map(|top_k| Selection { top_k, slots: gpu().buffer_with("places", &listed).unwrap() });
        let query_latents = sequences.added.inputs.iter().map(|input| widened(&input[..query_gain.len()]));
        let query_latents: Vec<_> = query_latents.map(|latent| rms_norm(&latent, &query_gain, EPSILON)).collect();

        let norm = RmsNorm { weight: &vector(&gain), epsilon: EPSILON };
        let query_gain = (shape.q_lora_rank > 0).then(|| vector(&query_gain));
        let query_norm = query_gain.as_ref().map(|gain| RmsNorm { weight: gain, epsilon: EPSILON });
        let found = |caps: Caps| {
            let layer = MlaLayer { shape, rope, pool: &stale_pool(shape.cached_values(), PAGES, kv_format) };
            let mut workspace = new_workspace(PAGES);
            let fused = &tensor("fused", width);
            workspace.write_step(&sequences.earlier.step);
            write_rows(fused, &sequences.earlier.inputs);
            let mut recorder = Recorder::new(&mut workspace, cache_config(caps, kv_format, Bucket::Large));
            kernels::mla_cache_write(&mut recorder, fused, layer, norm, query_norm).unwrap();
            run(&recorder.compile().unwrap(), sequences.earlier.step.extent());

            workspace.write_step(step);
            write_rows(fused, &sequences.added.inputs);
            let mut recorder = Recorder::new(&mut workspace, cache_config(caps, kv_format, sequences.bucket()));
            let query_latent = kernels::mla_cache_write(&mut recorder, fused, layer, norm, query_norm).unwrap();
            let attended =
                kernels::mla_attention(&mut recorder, fused, layer, &matrix, selection.as_ref(), Causality::Causal)
                    .unwrap();
            run(&recorder.compile().unwrap(), step.extent());
            (read_rows(&attended, step.rows.len()), query_latent.map(|latent| read_rows(&latent, step.rows.len())))
        };
        for (path, caps) in paths() {
            let ((attended, query_latent), case) = (found(caps), format!("{path}: {self:?}, {kv_format:?}, {batch:?}"));
            assert_close(&attended, &expected, cache_limit(kv_format), &case);
            assert_eq!(query_latent.is_some(), shape.q_lora_rank > 0, "{case}");
            if let Some(found) = query_latent {
                assert_close(&found, &query_latents, F32_LIMIT, &format!("the queries' latent, {case}"));
            }
        }
    }

    fn check_decode_and_prefill(self, kv_format: KvFormat) {
        [ONE_LATE_ROW, MANY_ROWS].into_iter().for_each(|batch| self.check(batch, kv_format));
    }
}

fn unused_place(pages: &[u32]) -> u32 {
    (0..PAGES as u32).find(|page| !pages.contains(page)).unwrap() * PAGE_TOKENS as u32
}

#[test]
fn dense_with_ragged_sizes() {
    DENSE.check_decode_and_prefill(KvFormat::F32);
}

#[test]
fn sparse_with_ragged_sizes() {
    let sparse = Case { top_k: Some(35), ..DENSE };
    [FEW_ROWS, MANY_ROWS].into_iter().for_each(|batch| sparse.check(batch, KvFormat::F32));
}

#[test]
fn dense_in_fast_precision() {
    Case { shape: ROUND, format: Format::Q4, ..DENSE }.check_decode_and_prefill(KvFormat::F16);
}

#[test]
fn sparse_in_fast_precision() {
    Case { shape: ROUND, format: Format::Grouped(kernels::Grouped::Q5_K), top_k: Some(35), ..DENSE }
        .check_decode_and_prefill(KvFormat::F16);
}

#[test]
fn latents_in_8_bits() {
    Case { shape: ROUND, ..DENSE }.check(ONE_LATE_ROW, KvFormat::Q8);
    Case { shape: ROUND, top_k: Some(260), ..DENSE }.check(MIXED_ROWS, KvFormat::Q8);
}

#[test]
fn shards_and_scale_blocks_may_end_within_a_head() {
    let format = Format::BlockFp8 { block_columns: 16 };
    Case { format, shard_rows: Some(50), ..DENSE }.check(ONE_LATE_ROW, KvFormat::F32);
}

#[test]
fn the_latents_of_released_models() {
    let shape = MlaShape { q_lora_rank: 0, kv_lora_rank: 512, qk_rope_head_dim: 64, ..ROUND };
    Case { shape, top_k: Some(70), ..DENSE }.check(ONE_LATE_ROW, KvFormat::F16);
}

#[test]
fn the_largest_latents() {
    let shape = MlaShape { kv_lora_rank: MAX_KV_LORA_RANK, qk_rope_head_dim: MAX_ROPE_HEAD_DIM, ..RAGGED };
    Case { shape, ..DENSE }.check(ONE_LATE_ROW, KvFormat::F32);
}
