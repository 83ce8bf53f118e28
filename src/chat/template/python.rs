//! Values and dates as Python prints them.

use jiff::Zoned;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

/// Python's `str`. minijinja agrees with it but for very large and very small floats.
pub fn str(value: &Value) -> String {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    match is_float.then(|| f64::try_from(value.clone())) {
        Some(Ok(number)) => float(number),
        _ => value.to_string(),
    }
}

/// Rust's `Debug` turns to an exponent where Python does, but writes it without a sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    let (sign, size) = exponent.strip_prefix('-').map_or(('+', exponent), |size| ('-', size));
    format!("{digits}e{sign}{size:0>2}")
}

/// `datetime.now().strftime(format)`.
pub fn strftime_now(format: &str) -> Result<String, Error> {
    strftime(&Zoned::now(), format)
}

fn strftime(time: &Zoned, format: &str) -> Result<String, Error> {
    // Python's `%f` is always six digits, and its `now()` has no zone to print.
    let parts = format.split("%%").map(|part| part.replace("%f", "%6f").replace("%z", "").replace("%Z", ""));
    let format = parts.collect::<Vec<_>>().join("%%");
    BrokenDownTime::from(time)
        .to_string_with_config(&Config::new().custom(PosixCustom::new()), format)
        .map_err(|cause| Error::new(ErrorKind::InvalidOperation, format!("strftime_now: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_take_pythons_codes() {
        let time = jiff::civil::date(2026, 3, 7).at(14, 5, 9, 120_000_000).to_zoned(jiff::tz::TimeZone::UTC).unwrap();
        let cases = [
            ("%Y-%m-%d %H:%M:%S.%f%z", "2026-03-07 14:05:09.120000"),
            ("%d %b %Y, %A %B %-d, %I %p, day %j, 5%%f", "07 Mar 2026, Saturday March 7, 02 PM, day 066, 5%f"),
            ("%c|%x|%X", "Sat Mar  7 14:05:09 2026|03/07/26|14:05:09"),
        ];
        for (format, expected) in cases {
            assert_eq!(strftime(&time, format).unwrap(), expected);
        }
    }
}
