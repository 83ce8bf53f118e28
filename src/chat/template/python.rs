//! The parts of Python that templates rely on: how it prints values and dates, and the methods of its types.

use jiff::Zoned;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::{Kwargs, Rest, Tuple, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::values::{BYTES_PER_FUEL, bounded};

/// The name of [`percent_format`] as a filter.
pub const PERCENT_FILTER: &str = "warpweft_percent";

/// Calls a method of a string, a list or a map. minijinja-contrib has most of them, and the rest are added here.
pub fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let not_found = || Error::new(ErrorKind::InvalidOperation, "index: the value was not found");
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => Ok(text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()),
        (Some(text), "removesuffix") => Ok(text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()),
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(args)?;
            let (halves, unsplit) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = halves.map_or(unsplit, |(before, after)| [before, separator, after]);
            Ok(Tuple::from(parts.map(Value::from)).into())
        }
        (Some(_), "split" | "rsplit") if args.last().is_some_and(Value::is_kwargs) => {
            let (separator, keywords): (Option<Value>, Kwargs) = from_args(args)?;
            let separator = separator.or(keywords.get("sep")?).unwrap_or(Value::from(()));
            let max_splits = keywords.get::<Option<i64>>("maxsplit")?.unwrap_or(-1);
            call_method(state, value, method, &[separator, max_splits.into()])
        }
        (Some(text), "rsplit") if args.first().is_some_and(|separator| separator.as_str().is_some()) => {
            let (separator, max_splits): (&str, Option<i64>) = from_args(args)?;
            let max_parts = max_splits.and_then(|count| usize::try_from(count).ok()?.checked_add(1));
            let mut parts = Vec::new();
            for part in text.rsplitn(max_parts.unwrap_or(usize::MAX), separator) {
                state.consume_fuel(1)?;
                parts.push(Value::from(part));
            }
            Ok(parts.into_iter().rev().collect())
        }
        (Some(format), "format") => {
            state.consume_fuel(formatted_bytes(state, format, args)? / BYTES_PER_FUEL)?;
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args)
        }
        (Some(text), "index") => {
            let byte = text.find(from_args::<(&str,)>(args)?.0).ok_or_else(not_found)?;
            Ok(text[..byte].chars().count().into())
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(args)?;
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            Ok(value.try_iter()?.position(|item| item == *wanted).ok_or_else(not_found)?.into())
        }
        // Lists and maps cannot be changed, so a copy need not be a new one.
        (None, "copy") if matches!(value.kind(), ValueKind::Seq | ValueKind::Map) => Ok(value.clone()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

/// An upper bound on what `format.format(*args)` fills in. minijinja-contrib pads a field to any width for free.
fn formatted_bytes(state: &State, format: &str, args: &[Value]) -> Result<u64, Error> {
    let mut longest_argument = 0;
    for argument in args {
        longest_argument = longest_argument.max(str(&bounded(state, argument)?).len() as u64);
    }
    let fields = format.split('{').skip(1).map(|rest| rest.split_once('}').map_or(rest, |(field, _)| field));
    let field_bytes = |field: &str| {
        let numbers =
            field.split(|character: char| !character.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
        numbers.fold(longest_argument, u64::saturating_add)
    };
    Ok(fields.map(field_bytes).fold(0, u64::saturating_add))
}

/// Python's `format % arguments`.
pub fn percent_format(state: &mut State, format: Value, arguments: Value) -> Result<Value, Error> {
    let arguments = if arguments.is_tuple() { arguments.try_iter()?.collect() } else { vec![arguments] };
    state.apply_filter("format", &[vec![format], arguments].concat())
}

/// Jinja2's `int` filter, whose default for what is no number is 0 rather than an error.
pub fn int(
    state: &State,
    value: &Value,
    default: Option<Value>,
    base: Option<u32>,
    keywords: Kwargs,
) -> Result<Value, Error> {
    let default = default.or(keywords.get("default")?).unwrap_or(Value::from(0));
    minijinja::filters::int(state, value, Some(default), base, keywords)
}

/// Jinja2's `float` filter, whose default for what is no number is 0.0 rather than an error.
pub fn to_float(value: &Value, default: Option<Value>, keywords: Kwargs) -> Result<Value, Error> {
    let default = default.or(keywords.get("default")?).unwrap_or(Value::from(0.0));
    let number = match value.as_str() {
        Some(text) => text.trim().parse().ok(),
        None => f64::try_from(value.clone()).ok(),
    };
    Ok(number.map_or(default, Value::from))
}

/// Jinja2's `truncate` filter. The one of minijinja-contrib takes its arguments only by name.
pub fn truncate(state: &mut State, text: Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (positional, keywords): (&[Value], Kwargs) = from_args(&arguments)?;
    let mut named = Vec::new();
    for (index, name) in ["length", "killwords", "end", "leeway"].into_iter().enumerate() {
        named.extend(positional.get(index).cloned().or(keywords.get(name)?).map(|value| (name, value)));
    }
    Value::from_function(minijinja_contrib::filters::truncate).call(state, &[text, Kwargs::from_iter(named).into()])
}

/// Jinja2's `wordcount` filter.
pub fn word_count(text: &str) -> usize {
    text.split(|character: char| !character.is_alphanumeric() && character != '_')
        .filter(|word| !word.is_empty())
        .count()
}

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
    strftime(&local_time(), format)
}

#[cfg(not(target_arch = "wasm32"))]
fn local_time() -> Zoned {
    Zoned::now()
}

/// The browser knows the offset from UTC, which saves shipping the database of time zones.
#[cfg(target_arch = "wasm32")]
fn local_time() -> Zoned {
    let seconds = -60.0 * js_sys::Date::new_0().get_timezone_offset();
    let offset = jiff::tz::Offset::from_seconds(seconds as i32).unwrap_or(jiff::tz::Offset::UTC);
    jiff::Timestamp::now().to_zoned(offset.to_time_zone())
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
