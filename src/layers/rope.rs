//! The frequencies of rotary position encoding, from either spelling of its settings.

use std::f64::consts::TAU;

use crate::Result;
use crate::kernels::Rope;
use crate::weights::Config;

/// Radians a position for each pair of channels, when the whole head turns.
pub fn rope_frequencies(config: &Config, head_size: u32) -> Result<Vec<f64>> {
    let (theta, sections) = theta_and_sections(config)?;
    let plain = plain_frequencies(theta, head_size);
    agreed(config, sections.iter().map(|section| scaled(section, &plain))).map(|scaled| scaled.unwrap_or(plain))
}

/// For DeepSeek-V3 and its kin, which may stretch their context with YaRN.
pub fn yarn_rope(config: &Config, channels: u32) -> Result<Rope> {
    let (theta, sections) = theta_and_sections(config)?;
    let plain = Rope { frequencies: plain_frequencies(theta, channels), amplitude: 1.0, softmax_gain: 1.0 };
    agreed(config, sections.iter().map(|section| yarn(section, theta, &plain))).map(|rope| rope.unwrap_or(plain))
}

/// `rope_theta`, wherever it is written, and the sections that may say how to scale.
fn theta_and_sections(config: &Config) -> Result<(f64, Vec<Config>)> {
    let sections = [config.section("rope_parameters")?, config.section("rope_scaling")?];
    let sections: Vec<Config> = sections.into_iter().flatten().collect();
    let mut theta = None;
    for place in sections.iter().chain([config]) {
        if place.or("partial_rotary_factor", 1.0)? != 1.0 {
            return Err(place.refuse("partial_rotary_factor", "must be 1 in this family"));
        }
        let Some(found) = place.get::<f64>("rope_theta")? else { continue };
        if theta.replace(positive(place, "rope_theta")?).is_some_and(|earlier| earlier != found) {
            return Err(place.refuse("rope_theta", "is given twice, with different values"));
        }
    }
    Ok((theta.unwrap_or(10_000.0), sections))
}

/// What the sections say, if there is any and they say the same.
fn agreed<T: PartialEq>(config: &Config, readings: impl Iterator<Item = Result<T>>) -> Result<Option<T>> {
    let readings = readings.collect::<Result<Vec<T>>>()?;
    match &readings[..] {
        [one, other] if one != other => Err(config.refuse("rope_scaling", "disagrees with `rope_parameters`")),
        _ => Ok(readings.into_iter().next()),
    }
}

/// Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models" (2023).
fn yarn(section: &Config, theta: f64, plain: &Rope) -> Result<Rope> {
    let key = if section.has("rope_type") { "rope_type" } else { "type" };
    let has_factor = section.get::<f64>("factor")?.is_some();
    match section.get::<String>(key)?.as_deref() {
        None | Some("default" | "yarn" | "deepseek_yarn") if !has_factor => return Ok(plain.clone()),
        None | Some("yarn" | "deepseek_yarn") => {}
        Some(other) => return Err(section.refuse(key, format!("is {other:?}; only yarn can scale this family"))),
    }
    let or_default =
        |key, default| if section.get::<f64>(key)?.is_some() { positive(section, key) } else { Ok(default) };
    let (factor, context) = (positive(section, "factor")?, positive(section, "original_max_position_embeddings")?);
    let channels = 2.0 * plain.frequencies.len() as f64;
    // The pair that turns so many times within the original context.
    let pair_with = |turns: f64| channels * (context / (TAU * turns)).ln() / (2.0 * theta.ln());
    let low = pair_with(or_default("beta_fast", 32.0)?).floor().max(0.0);
    let high = pair_with(or_default("beta_slow", 1.0)?).ceil().min(channels - 1.0);
    let slowed = |pair: usize| ((pair as f64 - low) / if high == low { 0.001 } else { high - low }).clamp(0.0, 1.0);
    let stretched = |(pair, frequency): (usize, &f64)| frequency * (1.0 - slowed(pair) + slowed(pair) / factor);
    let magnitude = |key, default: f64| match section.or(key, default)? {
        weight @ 0.0..=100.0 => Ok(1.0 + 0.1 * weight * factor.ln().max(0.0)),
        _ => Err(section.refuse(key, "must be from 0 to 100")),
    };
    let (own, of_all) = (magnitude("mscale", 1.0)?, magnitude("mscale_all_dim", 0.0)?);
    Ok(Rope {
        frequencies: plain.frequencies.iter().enumerate().map(stretched).collect(),
        amplitude: (own / of_all) as f32,
        softmax_gain: of_all.powi(2) as f32,
    })
}

/// For the first `channels` of a head, with no scaling.
pub fn plain_frequencies(theta: f64, channels: u32) -> Vec<f64> {
    (0..channels / 2).map(|pair| theta.powf(-2.0 * f64::from(pair) / f64::from(channels))).collect()
}

fn scaled(section: &Config, plain: &[f64]) -> Result<Vec<f64>> {
    let key = if section.has("rope_type") { "rope_type" } else { "type" };
    match section.get::<String>(key)?.as_deref() {
        None if section.has("factor") => Err(section.refuse("rope_type", "is missing")),
        None | Some("default") => Ok(plain.to_vec()),
        Some("linear") => {
            let factor = positive(section, "factor")?;
            Ok(plain.iter().map(|frequency| frequency / factor).collect())
        }
        Some("llama3") => {
            let factor = positive(section, "factor")?;
            let context = positive(section, "original_max_position_embeddings")?;
            let (low, high) = (positive(section, "low_freq_factor")?, positive(section, "high_freq_factor")?);
            if high <= low {
                return Err(section.refuse("high_freq_factor", "must be greater than `low_freq_factor`"));
            }
            // Pairs that turn often within the original context keep their speed; slow ones are slowed further.
            let kept = |frequency: f64| ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            Ok(plain
                .iter()
                .map(|&frequency| frequency * (kept(frequency) + (1.0 - kept(frequency)) / factor))
                .collect())
        }
        Some(other) => Err(section.refuse(key, format!("is {other:?}; default, linear and llama3 are supported"))),
    }
}

pub fn positive(config: &Config, key: &str) -> Result<f64> {
    let value = config.require(key)?;
    if (1e-6..1e30).contains(&value) { Ok(value) } else { Err(config.refuse(key, "must be a positive number")) }
}

#[cfg(test)]
mod tests {
    use crate::Result;
    use crate::weights::Config;

    fn frequencies(json: &str) -> Result<Vec<f64>> {
        super::rope_frequencies(&Config::parse("config.json", json)?, 4)
    }

    #[test]
    fn every_spelling_gives_the_same_frequencies() {
        for json in [
            r#"{"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}}"#,
            r#"{"rope_theta": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_parameters": null}"#,
            r#"{"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 100}}"#,
        ] {
            assert_eq!(frequencies(json).unwrap(), [0.5, 0.05], "{json}");
        }
        assert_eq!(frequencies(r#"{"rope_scaling": null}"#).unwrap(), [1.0, 0.01]);
    }

    #[test]
    fn yarn_slows_the_pairs_of_deepseek_v3_from_the_tenth_to_the_twenty_third() {
        let json = r#"{"rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
            "mscale": 1, "mscale_all_dim": 1}}"#;
        let rope = super::yarn_rope(&Config::parse("config.json", json).unwrap(), 64).unwrap();
        assert_eq!((rope.amplitude, format!("{:.5}", rope.softmax_gain).as_str()), (1.0, "1.87385"));
        let plain = super::plain_frequencies(10_000.0, 64);
        let slowed_by = |pair: usize, factor: f64| (plain[pair] / rope.frequencies[pair] - factor).abs() < 1e-9;
        assert_eq!((0..32).rfind(|pair| slowed_by(*pair, 1.0)), Some(10));
        assert_eq!((0..32).find(|pair| slowed_by(*pair, 40.0)), Some(23));
    }

    #[test]
    fn what_is_unknown_or_ambiguous_is_refused_by_its_key() {
        for (json, key) in [
            (r#"{"rope_scaling": {"type": "dynamic", "factor": 2}}"#, "rope_scaling.type"),
            (r#"{"rope_scaling": {"factor": 2}}"#, "rope_scaling.rope_type"),
            (r#"{"rope_theta": 0}"#, "rope_theta"),
            (r#"{"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}"#, "rope_theta"),
            (r#"{"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {}}"#, "rope_scaling"),
            (r#"{"partial_rotary_factor": 0.5}"#, "partial_rotary_factor"),
        ] {
            assert!(frequencies(json).unwrap_err().to_string().contains(&format!("`{key}`")), "{json}");
        }
    }
}
