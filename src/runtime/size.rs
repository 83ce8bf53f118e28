//! Byte counts as people write them.

/// The prefix of each power of 1000.
const PREFIXES: [&str; 5] = ["", "k", "M", "G", "T"];

/// Reads `11GB`, `1.5 GiB`, `500M` or a number of bytes. A gigabyte is 10⁹ bytes, a gibibyte 2³⁰.
pub fn parse(text: &str) -> Result<u64, String> {
    let refusal = || "expected a size such as 11GB, 1.5GiB or 500MB".to_owned();
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (prefix, base) = match unit.strip_suffix("ib") {
        Some(prefix) => (prefix, 1024.0_f64),
        None => (unit.strip_suffix('b').unwrap_or(unit), 1000.0),
    };
    let power = PREFIXES.iter().position(|known| known.eq_ignore_ascii_case(prefix)).ok_or_else(refusal)?;
    let bytes = number.trim().parse::<f64>().map_err(|_| refusal())? * base.powi(power as i32);
    if (1.0..u64::MAX as f64).contains(&bytes) { Ok(bytes.round() as u64) } else { Err(refusal()) }
}

/// Spells a size for a report, such as `1.45 GB`.
#[cfg(feature = "cli")]
pub fn show(bytes: u64) -> String {
    with_decimals(bytes, |_| 2)
}

/// Spells a size to about three figures, such as `1.5 GB` or `269 MB`.
#[cfg(feature = "desktop")]
pub fn show_rounded(bytes: u64) -> String {
    with_decimals(bytes, |number| if number < 100.0 { 1 } else { 0 })
}

fn with_decimals(bytes: u64, decimals: impl Fn(f64) -> usize) -> String {
    if bytes < 1000 {
        return format!("{bytes} B");
    }
    let power = (bytes.ilog10() as usize / 3).min(PREFIXES.len() - 1);
    let number = bytes as f64 / 1000_f64.powi(power as i32);
    format!("{number:.*} {}B", decimals(number), PREFIXES[power])
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn reads_decimal_and_binary_units() {
        let cases = [("11GB", 11_000_000_000), ("1.5 gib", 3 << 29), ("500M", 500_000_000), ("4096", 4096), ("7B", 7)];
        for (text, bytes) in cases {
            assert_eq!(parse(text), Ok(bytes));
        }
        for text in ["", "GB", "0", "-1GB", "1,5GB", "nan", "2XB", "99999999TB"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
