//! Parses JSON as Python and transformers write it.

use serde_json::Value;

/// This number stands for infinity, which JSON lacks. It is infinite as an f32.
const INFINITY: f64 = 1e308;

/// Parses `bytes`, which may start with a byte order mark and may hold infinities and NaNs. NaN becomes a string, so
/// that it is an error only where a number is asked for.
pub fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut value = serde_json::from_slice(&without_python_constants(text))?;
    decode_tagged_floats(&mut value);
    Ok(value)
}

/// Replaces objects such as `{"__float__": "Infinity"}`, which transformers 5 writes. The recursion is bounded, because
/// serde_json refuses more than 128 levels.
fn decode_tagged_floats(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(decode_tagged_floats),
        Value::Object(entries) => match entries.get("__float__").and_then(Value::as_str) {
            Some("Infinity") => *value = INFINITY.into(),
            Some("-Infinity") => *value = (-INFINITY).into(),
            Some("NaN") => *value = "NaN".into(),
            _ => entries.values_mut().for_each(decode_tagged_floats),
        },
        _ => {}
    }
}

/// Replaces the bare words `Infinity` and `NaN`, outside strings, with JSON.
fn without_python_constants(mut text: &[u8]) -> Vec<u8> {
    let mut json = Vec::with_capacity(text.len());
    let mut in_string = false;
    while let Some(&first) = text.first() {
        let (taken, replacement): (usize, &[u8]) = match first {
            b'\\' if in_string && text.len() > 1 => (2, &text[..2]),
            b'I' if !in_string && text.starts_with(b"Infinity") => (8, b"1e308"),
            b'N' if !in_string && text.starts_with(b"NaN") => (3, b"\"NaN\""),
            _ => (1, &text[..1]),
        };
        in_string ^= first == b'"';
        json.extend_from_slice(replacement);
        text = &text[taken..];
    }
    json
}
