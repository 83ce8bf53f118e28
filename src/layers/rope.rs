//! The frequencies of rotary position encoding, from either spelling of its settings.

use std::f64::consts::TAU;

use crate::Result;
use crate::weights::Config;

/// Radians a position for each pair of channels, when the whole head turns.
pub fn rope_frequencies(config: &Config, head_size: u32) -> Result<Vec<f64>> {
    let spellings = [config.section("rope_parameters")?, config.section("rope_scaling")?];
    let sections: Vec<&Config> = spellings.iter().flatten().collect();
    for place in sections.iter().chain([&config]) {
        if place.or("partial_rotary_factor", 1.0)? != 1.0 {
            return Err(place.refuse("partial_rotary_factor", "must be 1 in this family"));
        }
    }

    let mut theta = None;
    for place in sections.iter().chain([&config]).filter(|place| place.has("rope_theta")) {
        let Some(found) = place.get::<f64>("rope_theta")? else { continue };
        if theta.replace(positive(place, "rope_theta")?).is_some_and(|earlier| earlier != found) {
            return Err(place.refuse("rope_theta", "is given twice, with different values"));
        }
    }
    let plain = plain_frequencies(theta.unwrap_or(10_000.0), head_size);

    let scaled = sections.iter().map(|section| scaled(section, &plain)).collect::<Result<Vec<_>>>()?;
    match &scaled[..] {
        [one, other] if one != other => Err(config.refuse("rope_scaling", "disagrees with `rope_parameters`")),
        _ => Ok(scaled.into_iter().next().unwrap_or(plain)),
    }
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
