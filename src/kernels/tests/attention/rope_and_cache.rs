//! QK-norm, RoPE and the KV cache write.

use pollster::block_on;

use crate::gpu::Buffer;
use crate::kernels::tests::harness::*;
use crate::kernels::{
    self, Bucket, Heads, KvFormat, KvSource, PAGE_TOKENS, QkTransform, Qkv, Recorder, RmsNorm, Rope, Step,
    TemperatureTuning,
};
use crate::testing::{Random, gpu, paths_without_products, widened};

const EPSILON: f32 = 0.05;
const PAGES: usize = 5;

pub fn rotated(head: &[f64], position: u32, frequencies: &[f64]) -> Vec<f64> {
    apply_rope(
        head,
        position,
        &Rope { frequencies: frequencies.to_vec(), attention_factor: 1.0, softmax_factor: 1.0 },
        false,
    )
}

/// Returns what a pool holds for each row of the step. It must hold nothing else.
pub fn cached_rows(pool: &Buffer, step: &Step, heads: Heads, kv_format: KvFormat) -> Vec<Vec<f32>> {
    let (kv, size) = (heads.kv as usize, heads.size as usize);
    let words: Vec<u32> = block_on(gpu().read(pool, pool.bytes() as usize / 4)).unwrap();
    let decoded = |head: &[u32]| -> Vec<f32> {
        let quantised = |at: usize| {
            let byte = head[at / 4].to_le_bytes()[[0, 2, 1, 3][at % 4]];
            (f32::from(byte) - 128.0) * f32::from_bits(head[size / 4 + at / 32])
        };
        match kv_format {
            KvFormat::F32 => bytemuck::cast_slice(head).to_vec(),
            KvFormat::F16 => bytemuck::cast_slice(head).iter().copied().map(half::f16::to_f32).collect(),
            KvFormat::Q8 => (0..size).map(quantised).collect(),
        }
    };
    let values: Vec<f32> = words.chunks(kv_format.head_bytes(heads.size) as usize / 4).flat_map(decoded).collect();
    assert_eq!(values.iter().filter(|value| !value.is_nan()).count(), step.rows.len() * kv * size);
    let rows = step.rows.iter().map(|row| {
        let position = row.position as usize;
        let page = step.block_tables[row.block_table as usize + position / PAGE_TOKENS] as usize;
        let start = |head| ((page * kv + head) * PAGE_TOKENS + position % PAGE_TOKENS) * size;
        (0..kv).flat_map(|head| &values[start(head)..][..size]).copied().collect()
    });
    rows.collect()
}

fn check(size: u32, norm: bool, rotary_pairs: u32, kv_format: KvFormat) {
    let heads = Heads { query: 3, kv: 2, size, window: None };
    let (query_width, kv_width) = ((heads.query * size) as usize, (heads.kv * size) as usize);
    let frequencies: Vec<f64> =
        (0..rotary_pairs).map(|pair| 5e5f64.powf(-2.0 * f64::from(pair) / f64::from(size))).collect();
    let mut step = Step::default();
    add_span(&mut step, 0, &[0; 2], &[3]);
    let mut far_pages = vec![1; 1_000_000 / PAGE_TOKENS];
    far_pages.push(4);
    add_span(&mut step, 999_998, &[0; 4], &far_pages);

    let mut random = Random::new(3);
    let width = (query_width + 2 * kv_width) as u32;
    let inputs = random.rows(step.rows.len(), width, 1.0);
    let gains = random.rows(2, size, 2.0);
    let both_gains = RmsNorm { weight: &vector(&gains.concat()), epsilon: EPSILON };
    let expected = |start: usize, width: usize, gain: Option<&[f32]>| -> Vec<Vec<f64>> {
        let encoded = |head: Vec<f64>, position| match gain {
            Some(gain) if norm => rotated(&rms_norm(&head, gain, EPSILON), position, &frequencies),
            Some(_) => rotated(&head, position, &frequencies),
            None => head,
        };
        let rows = inputs.iter().zip(&step.rows).map(|(input, row)| {
            input[start..][..width]
                .chunks(size as usize)
                .flat_map(|head| encoded(widened(head), row.position))
                .collect()
        });
        rows.collect()
    };

    for (path, caps) in paths_without_products() {
        let pools = StalePools::new(heads, PAGES, kv_format);
        let mut workspace = new_workspace(step.block_tables.len());
        workspace.write_step(&step);
        let mut recorder =
            Recorder::new(&mut workspace, cache_config(caps, kv_format, Bucket::of(step.rows.len() as u32)));
        let fused = tensor("fused", width);
        write_rows(&fused, &inputs);
        let encoding =
            QkTransform { norm: norm.then_some(both_gains), frequencies: &frequencies, ..QkTransform::default() };
        let queries = kernels::rope_and_cache(&mut recorder, (&fused).into(), heads, encoding, pools.cache()).unwrap();
        run(&recorder.compile().unwrap(), step.extent());

        let case = |part| format!("{path}: {part} of size {size}, {kv_format:?}");
        let [keys, values] = pools.0.each_ref().map(|pool| cached_rows(pool, &step, heads, kv_format));
        let limit = cache_limit(kv_format);
        let queries = read_rows(&queries, step.rows.len());
        assert_close(&queries, &expected(0, query_width, Some(&gains[0])), F32_LIMIT, &case("queries"));
        assert_close(&keys, &expected(query_width, kv_width, Some(&gains[1])), limit, &case("keys"));
        assert_close(&values, &expected(query_width + kv_width, kv_width, None), limit, &case("values"));
    }
}

#[test]
fn rope_is_as_exact_at_position_one_million_as_at_the_start() {
    check(20, false, 10, KvFormat::F32);
    check(128, false, 64, KvFormat::F16);
}

#[test]
fn queries_and_keys_are_normalised_by_their_own_weights_before_rope() {
    check(20, true, 10, KvFormat::F16);
    check(128, true, 64, KvFormat::F32);
}

#[test]
fn only_the_channels_with_a_frequency_are_rotated() {
    check(20, false, 3, KvFormat::F32);
    check(20, true, 0, KvFormat::F32);
}

#[test]
fn each_block_of_a_head_in_8_bits_has_its_own_scale() {
    for size in [20, 80, 128] {
        check(size, true, 10, KvFormat::Q8);
    }
}

/// Checks rows that have a gate after each head of queries, with normalised values and temperature tuning if `is_tuned`.
fn check_gated(size: u32, kv: KvSource, is_tuned: bool) {
    const TEMPERATURE: TemperatureTuning = TemperatureTuning { beta: 0.3, period: 7 };
    let heads = Heads { query: 3, kv: 2, size, window: None };
    // These are the heads of a row at which the keys and the values start, and at which it ends.
    let [first_key, first_value, end] = match kv {
        KvSource::ValuesAreKeys => [6, 6, 8],
        KvSource::Cached => [6, 6, 6],
        _ => [6, 8, 10],
    };
    let mut step = Step::default();
    add_span(&mut step, 5, &[0; 11], &[3]);
    let (mut random, frequencies) = (Random::new(3), [0.7, 0.1, 0.0, 0.0]);
    let (inputs, gains) = (random.rows(step.rows.len(), end as u32 * size, 1.0), random.rows(2, size, 2.0));
    let expected = |heads: &[usize], change: &dyn Fn(&[f64], u32) -> Vec<f64>| -> Vec<Vec<f64>> {
        let of_head = |input: &[f32], head: usize| widened(&input[head * size as usize..][..size as usize]);
        let rows = inputs.iter().zip(&step.rows);
        rows.map(|(input, row)| heads.iter().flat_map(|head| change(&of_head(input, *head), row.position)).collect())
            .collect()
    };
    let encoded =
        |head: &[f64], gain: &[f32], position| rotated(&rms_norm(head, gain, EPSILON), position, &frequencies);
    let query = |head: &[f64], position: u32| {
        let gain = f64::from(TEMPERATURE.beta) * f64::from(1 + position / TEMPERATURE.period).ln();
        encoded(head, &gains[0], position).iter().map(|value| value * if is_tuned { 1.0 + gain } else { 1.0 }).collect()
    };
    let value =
        |head: &[f64], _| if is_tuned { rms_norm(head, &vec![1.0; head.len()], EPSILON) } else { head.to_vec() };

    let (pools, fused) = (StalePools::new(heads, PAGES, KvFormat::F32), tensor("fused", end as u32 * size));
    write_rows(&fused, &inputs);
    let mut workspace = new_workspace(1);
    workspace.write_step(&step);
    let mut recorder = Recorder::new(&mut workspace, cache_config(gpu().caps(), KvFormat::F32, Bucket::of(11)));
    let transform = QkTransform {
        norm: Some(RmsNorm { weight: &vector(&gains.concat()), epsilon: EPSILON }),
        normalises_values: is_tuned,
        frequencies: &frequencies,
        attention_factor: None,
        temperature: is_tuned.then_some(TEMPERATURE),
    };
    let qkv = Qkv { fused: &fused, has_gates: true, kv };
    let queries = kernels::rope_and_cache(&mut recorder, qkv, heads, transform, pools.cache()).unwrap();
    run(&recorder.compile().unwrap(), step.extent());

    assert_close(&read_rows(&queries, step.rows.len()), &expected(&[0, 2, 4], &query), F32_LIMIT, "queries");
    let written = if end == first_key { Step::default() } else { step.clone() };
    let [keys, values] = pools.0.each_ref().map(|pool| cached_rows(pool, &written, heads, KvFormat::F32));
    if end > first_key {
        let key = |head: &[f64], position| encoded(head, &gains[1], position);
        assert_close(&keys, &expected(&[first_key, first_key + 1], &key), F32_LIMIT, "keys");
        assert_close(&values, &expected(&[first_value, first_value + 1], &value), F32_LIMIT, "values");
    }
}

#[test]
fn gates_are_passed_over_in_narrow_and_wide_heads() {
    check_gated(20, KvSource::Fused, false);
    check_gated(256, KvSource::Fused, false);
}

#[test]
fn values_may_be_the_keys_and_have_a_norm() {
    check_gated(20, KvSource::Fused, true);
    check_gated(512, KvSource::ValuesAreKeys, true);
}

#[test]
fn a_layer_that_borrows_its_cache_writes_nothing_there() {
    check_gated(20, KvSource::Cached, true);
}
