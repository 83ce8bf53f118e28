//! How long a model stays loaded after its last request.

use std::str::FromStr;
use std::time::Duration;

use serde_json::Value;

use crate::{Error, Result};

/// A longer time is as good as forever, and a clock might overflow if it were added.
const LONGEST_SECONDS: f64 = 1e9;
/// Go's units of time, with their seconds.
const UNITS: [(&str, f64); 7] =
    [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
const EXPECTED: &str = "seconds, a duration such as 5m or 1h30m, or -1 for no limit";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAlive {
    For(Duration),
    Forever,
}

impl KeepAlive {
    pub const NONE: Self = Self::For(Duration::ZERO);

    /// Reads a request's `keep_alive`, which may be null.
    pub(super) fn read(value: &Value) -> Result<Option<Self>> {
        let read = match value {
            Value::Null => return Ok(None),
            Value::String(text) => text.parse().ok(),
            other => other.as_f64().map(Self::of_seconds),
        };
        read.map(Some).ok_or_else(|| Error::invalid_param("keep_alive", format!("must be {EXPECTED}")))
    }

    fn of_seconds(seconds: f64) -> Self {
        if (0.0..LONGEST_SECONDS).contains(&seconds) {
            Self::For(Duration::from_secs_f64(seconds.abs()))
        } else {
            Self::Forever
        }
    }
}

impl FromStr for KeepAlive {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (sign, magnitude) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
        let seconds = seconds_of(magnitude).ok_or_else(|| format!("expected {EXPECTED}"))?;
        Ok(Self::of_seconds(sign * seconds))
    }
}

/// Reads a number of seconds, or numbers that each have a unit.
fn seconds_of(mut text: &str) -> Option<f64> {
    let is_digit = |character: char| character.is_ascii_digit() || character == '.';
    if text.chars().all(is_digit) {
        return text.parse().ok();
    }
    let mut seconds = 0.0;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(|character| !is_digit(character))?);
        let (unit, rest) = rest.split_at(rest.find(is_digit).unwrap_or(rest.len()));
        seconds += number.parse::<f64>().ok()? * UNITS.iter().find(|(name, _)| *name == unit)?.1;
        text = rest;
    }
    Some(seconds)
}
