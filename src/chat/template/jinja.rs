//! Sets minijinja up as transformers sets up Jinja2.

use std::error::Error as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::{python, tojson};
use crate::weights::printable;
use crate::{Error, Result};

/// The work that one rendering may do. A unit buys an instruction or 64 bytes of text.
const FUEL: u64 = 10_000_000;
const LARGEST_SOURCE_BYTES: usize = 1 << 20;

/// A template's call of `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

pub fn environment() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(explain)?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value))?));

    environment.add_filter("string", |value: &Value| python::str(value));
    environment.add_filter("tojson", tojson::tojson);
    environment.add_function("strftime_now", python::strftime_now);
    environment.add_function("raise_exception", |message: &Value| -> Result<Value, minijinja::Error> {
        Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Refusal(python::str(message))))
    });
    // In Python, None is not iterable, and whatever has a length and items is a sequence.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
            || value.len().is_some()
    });
    Ok(environment)
}

/// Compiles `source` under `name`.
pub fn add(environment: &mut Environment<'static>, name: String, source: &str) -> Result<()> {
    if source.len() > LARGEST_SOURCE_BYTES {
        let bytes = source.len();
        return Err(Error::Template(format!(
            "the chat template has {bytes} bytes; the limit is {LARGEST_SOURCE_BYTES}"
        )));
    }
    // Jinja2 reads every kind of line end as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(name, without_generation_tags(&source)).map_err(explain)
}

/// `{% generation %}` marks the assistant's text for training. It renders its body in a scope, as `{% with %}` does.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, piece)| {
        let statement = piece.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim());
        match statement {
            Some("generation" | "endgeneration") if index > 0 => piece.replacen("generation", "with", 1),
            _ => piece.into(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

pub fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<Refusal>()) {
        return Error::Template(format!("the chat template refused the conversation: {}", printable(refusal)));
    }
    if error.kind() == ErrorKind::OutOfFuel {
        return Error::Template(format!(
            "the chat template was stopped after {FUEL} steps; it runs away, or the conversation is too long for it"
        ));
    }
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let detail = error.detail().map(|detail| format!(": {}", printable(detail))).unwrap_or_default();
    Error::Template(format!("the chat template failed{line}: {}{detail}", error.kind()))
}
