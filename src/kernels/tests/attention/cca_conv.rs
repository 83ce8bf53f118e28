//! The convolutions of queries and keys, and the delayed values.

use crate::kernels::tests::attention::rope_and_cache::{cached_rows, rotated};
use crate::kernels::tests::harness::*;
use crate::kernels::tests::recurrent_state::{convolved, schedule, stale_slots};
use crate::kernels::{self, Bucket, CcaBuffers, CcaShape, CcaWeights, Heads, KvFormat, Recorder};
use crate::testing::{Random, paths_without_products};

/// Returns the queries, the keys and the values of each position.
fn twin(shape: CcaShape, weights: &CcaWeights, frequencies: &[f64], inputs: &[Vec<f32>]) -> Vec<[Vec<f64>; 3]> {
    let Heads { query, kv, size, .. } = shape.heads;
    let [query, kv, size, channels, first_taps, second_taps] =
        [query, kv, size, shape.channels(), shape.conv_kernels[0], shape.conv_kernels[1]].map(|count| count as usize);
    let group = query / kv;
    let projected = |position: isize, channel: usize| {
        let product = usize::try_from(position).map_or(0.0, |row| inputs[row][channel]);
        f64::from(product) + f64::from(weights.projection_bias[channel])
    };
    let first = |position, channel: usize| {
        let input = |position| if position < 0 { 0.0 } else { projected(position, channel) };
        let taps = &weights.weights[0][channel * first_taps..][..first_taps];
        convolved(taps, position, input) + f64::from(weights.biases[0][channel])
    };
    let mixed = |position, head: usize, offset: usize| {
        let channel = head * size + offset;
        let sources = weights.weights[1].chunks(second_taps).skip(channel * size).zip(head * size..(head + 1) * size);
        let second: f64 = sources.map(|(taps, source)| convolved(taps, position, |at| first(at, source))).sum();
        let others = match head.checked_sub(query) {
            Some(key) => key * group..(key + 1) * group,
            None => query + head / group..query + head / group + 1,
        };
        let mean =
            others.clone().map(|other| projected(position, other * size + offset)).sum::<f64>() / others.len() as f64;
        second + f64::from(weights.biases[1][channel]) + (projected(position, channel) + mean) / 2.0
    };
    let of_position = |position: isize| {
        let encoded = |head: usize| {
            let temperature = head.checked_sub(query).map_or(1.0, |key| weights.temperatures[key]);
            let head: Vec<f64> = (0..size).map(|offset| mixed(position, head, offset)).collect();
            rotated(&rms_norm(&head, &vec![temperature; size], 0.0), position as u32, frequencies)
        };
        let value = |at: usize| projected(position - isize::from(at >= kv * size / 2), channels + at);
        [
            (0..query).flat_map(encoded).collect(),
            (query..query + kv).flat_map(encoded).collect(),
            (0..kv * size).map(value).collect(),
        ]
    };
    (0..inputs.len() as isize).map(of_position).collect()
}

fn check([query, kv, size]: [u32; 3], taps: [u32; 2], rotary_pairs: i32, kv_format: KvFormat) {
    let heads = Heads { query, kv, size, window: None };
    let shape = CcaShape::new(heads, taps);
    let (channels, width) = (shape.channels(), shape.channels() + kv * size);
    let frequencies: Vec<f64> = (0..rotary_pairs).map(|pair| 0.7f64.powi(pair)).collect();
    let mut random = Random::new(10);
    let weights = CcaWeights {
        projection_bias: random.values(width as usize, 0.5),
        weights: [(taps[0], 1.0), (size * taps[1], 0.2)]
            .map(|(each, size)| random.values((channels * each) as usize, size)),
        biases: [(); 2].map(|()| random.values(channels as usize, 0.5)),
        temperatures: random.values(kv as usize, 3.0),
    };
    let stages = schedule(&mut random, width);
    let expected: Vec<_> =
        stages.iter().map(|stage| stage.rows_of(|inputs| twin(shape, &weights, &frequencies, inputs))).collect();
    let table = &vector(&weights.table(&frequencies));
    let cache_limit = cache_limit(kv_format);

    for (path, caps) in paths_without_products() {
        let state = &stale_slots(shape.state_values());
        for (number, (stage, expected)) in stages.iter().zip(&expected).enumerate() {
            let step = &stage.step;
            let pools = StalePools::new(heads, step.block_tables.len(), kv_format);
            let mut workspace = new_workspace(step.block_tables.len());
            workspace.write_step(step);
            let mut recorder =
                Recorder::new(&mut workspace, cache_config(caps, kv_format, Bucket::of(step.rows.len() as u32)));
            let fused = tensor("fused", width);
            write_rows(&fused, &stage.inputs());
            let buffers = CcaBuffers { table, state, cache: pools.cache() };
            let queries = kernels::cca_conv(&mut recorder, &fused, shape, rotary_pairs as u32, buffers).unwrap();
            run(&recorder.compile().unwrap(), step.extent());

            let queries = read_rows(&queries, step.rows.len());
            let [keys, values] = pools.0.each_ref().map(|pool| cached_rows(pool, step, heads, kv_format));
            let parts = [("queries", queries, F32_LIMIT), ("keys", keys, cache_limit), ("values", values, cache_limit)];
            for (part, (name, found, limit)) in parts.into_iter().enumerate() {
                let expected: Vec<Vec<f64>> = expected.iter().map(|row| row[part].clone()).collect();
                assert_close(&found, &expected, limit, &format!("{path}: the {name} of step {number}"));
            }
        }
    }
}

#[test]
fn heads_of_the_released_shape() {
    check([4, 1, 128], [2, 2], 32, KvFormat::F16);
}

#[test]
fn a_history_longer_than_many_spans() {
    check([6, 2, 20], [4, 4], 3, KvFormat::F32);
}

#[test]
fn kernels_of_size_one_keep_only_the_delayed_values() {
    check([3, 3, 8], [1, 1], 0, KvFormat::F32);
}

#[test]
fn a_cache_in_8_bits() {
    check([2, 2, 40], [2, 2], 8, KvFormat::Q8);
}
