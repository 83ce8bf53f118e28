//! RoPE settings against what transformers 5.27 makes of them.

use crate::Result;
use crate::config::Config;
use crate::models::common::RopeConfig;
use crate::weights::message;

/// Reads a config of 512 positions with these further keys. `YARN` stands for the usual three keys of that type.
fn read(keys: &str) -> Result<RopeConfig> {
    let keys = keys.replace("YARN", r#""rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256"#);
    RopeConfig::read(&Config::parse("config.json", format!(r#"{{"max_position_embeddings": 512, {keys}}}"#))?)
}

#[test]
fn frequencies_and_attention_factors_are_those_of_transformers() {
    for (keys, frequencies, attention_factor) in [
        (r#""rope_scaling": null, "rope_parameters": {}"#, [1.0, 0.1, 0.01, 0.001], 1.0),
        (r#""rope_scaling": {}, "rope_parameters": {"type": "linear", "factor": 2}"#, [0.5, 0.05, 0.005, 0.0005], 1.0),
        (r#""rope_scaling": {"type": "linear", "factor": 2}"#, [0.5, 0.05, 0.005, 0.0005], 1.0),
        (r#""rope_scaling": {"type": "dynamic", "factor": 2}"#, [1.0, 0.1, 0.01, 0.001], 1.0),
        (r#""rope_theta": 5, "rope_parameters": {"rope_theta": 100}"#, [1.0, 0.316_228, 0.1, 0.031_622_8], 1.0),
        (r#""partial_rotary_factor": 0.5"#, [1.0, 0.1, 0.01, 0.001], 1.0),
        (
            r#""rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 8}"#,
            [1.0, 0.1, 0.00125, 0.000125],
            1.0,
        ),
        (r#""rope_scaling": {YARN}"#, [1.0, 0.0625, 0.0025, 0.00025], 1.13863),
        (
            r#""rope_parameters": {YARN, "truncate": false, "attn_factor": 0.8}"#,
            [1.0, 0.0553986, 0.0025, 0.00025],
            1.13863,
        ),
        (r#""rope_scaling": {YARN, "attention_factor": 0.9, "beta_fast": 2}"#, [1.0, 0.1, 0.0025, 0.00025], 0.9),
        (r#""rope_scaling": {YARN, "mscale": 2, "mscale_all_dim": 0.5}"#, [1.0, 0.0625, 0.0025, 0.00025], 1.19446),
        (r#""rope_scaling": {YARN, "mscale": 2, "beta_slow": 0}"#, [1.0, 0.0625, 0.0025, 0.00025], 1.13863),
        (
            r#""rope_scaling": {"type": "yarn", "factor": null, "original_max_position_embeddings": 256}"#,
            [1.0, 0.075, 0.005, 0.0005],
            1.06931,
        ),
        (r#""rope_scaling": {"type": "yarn", "factor": 4}"#, [1.0, 0.0625, 0.0025, 0.00025], 1.13863),
        (r#""original_max_position_embeddings": 32, "rope_scaling": {YARN}"#, [1.0, 0.025, 0.0025, 0.00025], 1.13863),
        (
            r#""rope_parameters": {"rope_type": "linear", "factor": 2}, "rope_scaling": {YARN}"#,
            [1.0, 0.0625, 0.0025, 0.00025],
            1.13863,
        ),
        (
            r#""rope_scaling": {"type": "longrope", "original_max_position_embeddings": 256, "short_factor": [1, 2, 3, 4], "long_factor": [5, 6, 7, 8]}"#,
            [1.0, 0.05, 0.00333333, 0.00025],
            1.06066,
        ),
        (
            r#""rope_scaling": {"type": "proportional", "partial_rotary_factor": 0.5, "factor": 2}"#,
            [0.5, 0.05, 0.0, 0.0],
            1.0,
        ),
    ] {
        let rope = read(keys).unwrap().whole_head(8).unwrap();
        let is_close = |found: f64, expected: f64| (found - expected).abs() <= 1e-5 * expected;
        assert!((0..4).all(|pair| is_close(rope.frequencies[pair], frequencies[pair])), "{keys}: {rope:?}");
        assert!(is_close(rope.attention_factor.into(), attention_factor), "{keys}: {rope:?}");
    }
}

#[test]
fn yarn_lengthens_the_context_and_longrope_ends_it_where_its_frequencies_change() {
    for (keys, context) in [
        (r#""rope_scaling": {YARN}"#, 1024),
        (r#""rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 128}"#, 512),
        (r#""rope_scaling": {"type": "dynamic", "factor": 2}"#, 512),
        (r#""rope_scaling": {"type": "longrope", "original_max_position_embeddings": 256}"#, 256),
    ] {
        assert_eq!(read(keys).unwrap().max_context(), context, "{keys}");
    }
}

#[test]
fn yarn_slows_the_pairs_of_deepseek_v3_from_the_tenth_to_the_twenty_third() {
    let keys = r#""rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
        "mscale": 1, "mscale_all_dim": 1}"#;
    let rope = read(keys).unwrap().whole_head(64).unwrap();
    assert_eq!((rope.attention_factor, format!("{:.5}", rope.softmax_factor).as_str()), (1.0, "1.87385"));
    let plain = read(r#""rope_scaling": null"#).unwrap().whole_head(64).unwrap().frequencies;
    let slowed_by = |pair: usize, factor: f64| (plain[pair] / rope.frequencies[pair] - factor).abs() < 1e-9;
    assert_eq!((0..32).rfind(|pair| slowed_by(*pair, 1.0)), Some(10));
    assert_eq!((0..32).find(|pair| slowed_by(*pair, 40.0)), Some(23));
}

#[test]
fn what_is_unknown_or_ambiguous_is_refused_by_its_key() {
    for (keys, key) in [
        (r#""rope_scaling": {"type": "axial"}"#, "rope_scaling.type"),
        (r#""rope_scaling": {"factor": 2}"#, "rope_scaling.factor"),
        (r#""rope_scaling": {"type": "linear"}"#, "rope_scaling.factor"),
        (r#""rope_scaling": {"type": "longrope", "short_factor": [1]}"#, "rope_scaling.short_factor"),
        (r#""rope_theta": 0"#, "rope_theta"),
        (r#""rope_theta": Infinity"#, "rope_theta"),
        (r#""rope_scaling": {YARN, "attention_factor": NaN}"#, "rope_scaling.attention_factor"),
        (r#""rope_scaling": {YARN}, "rope_parameters": {"rope_theta": 1000000}"#, "rope_scaling"),
        (r#""rope_scaling": {YARN}, "partial_rotary_factor": 0.5"#, "partial_rotary_factor"),
        (r#""rope_parameters": {"full_attention": {"rope_theta": 100}}"#, "rope_parameters.full_attention"),
    ] {
        let said = message(read(keys).and_then(|rope| rope.whole_head(8)));
        assert!(said.contains(&format!("`{key}`")), "{said}");
    }
}
