//! QK-norm, RoPE and the KV cache write.

use pollster::block_on;

use crate::gpu::Buffer;
use crate::kernels::tests::harness::*;
use crate::kernels::{self, Bucket, Heads, KvFormat, PAGE_TOKENS, QkTransform, Recorder, RmsNorm, Rope, Step};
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
            QkTransform { norm: norm.then_some(both_gains), frequencies: &frequencies, attention_factor: None };
        let queries = kernels::rope_and_cache(&mut recorder, &fused, None, heads, encoding, pools.cache()).unwrap();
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
