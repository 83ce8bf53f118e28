//! Byte counts as people write them.

const UNITS: [&str; 5] = ["", "k", "m", "g", "t"];

/// Reads `11GB`, `1.5 GiB`, `500M` or a number of bytes. A gigabyte is 10⁹ bytes, a gibibyte 2³⁰.
pub fn parse(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (prefix, base) =
        unit.strip_suffix("ib").map_or((unit.strip_suffix('b').unwrap_or(unit), 1e3), |it| (it, 1024.0));
    let power = UNITS.iter().position(|known| *known == prefix);
    let bytes =
        number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * f64::powi(base, power as i32));
    match bytes {
        Some(bytes) if (1.0..u64::MAX as f64).contains(&bytes) => Ok(bytes.round() as u64),
        _ => Err("expected a size such as 11GB, 1.5GiB or 500MB".into()),
    }
}

/// Such as `1.45 GB`.
pub fn show(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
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
