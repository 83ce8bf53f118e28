//! Sets minijinja up as transformers sets up Jinja2, and turns its errors into ours.

use std::error::Error as _;
use std::panic::{AssertUnwindSafe, catch_unwind};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, ErrorKind, State, Value};

use super::marks::Rendered;
use super::values::{self, BOUNDED_FILTER, STORED_FILTER};
use super::{python, tojson};
use crate::printable::printable;
use crate::{Error, Result};

/// A template's call of `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

/// An environment without templates.
pub fn environment() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(explain)?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_unknown_method_callback(python::call_method);
    environment.set_formatter(|output, state, value| match value.as_str() {
        Some(text) => Ok(output.write_str(text)?),
        None => Ok(output.write_str(&to_text(state, value)?)?),
    });

    environment.add_filter(BOUNDED_FILTER, values::bounded);
    environment.add_filter(STORED_FILTER, values::stored);
    environment.add_function("namespace", |state: &State, attributes: Option<ValueOrKwargs>| {
        let attributes = attributes.map(|attributes| values::stored(state, &attributes.into_value())).transpose()?;
        minijinja::functions::namespace(attributes.map(ValueOrKwargs::from))
    });

    environment.add_filter("string", to_text);
    environment.add_filter("tojson", tojson::tojson);
    environment.add_filter(python::PERCENT_FILTER, python::percent_format);
    environment.add_filter("int", python::int);
    environment.add_filter("float", python::to_float);
    environment.add_filter("truncate", python::truncate);
    environment.add_filter("striptags", minijinja_contrib::filters::striptags);
    environment.add_filter("wordcount", python::word_count);
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
    environment.add_function("strftime_now", python::strftime_now);
    environment.add_function("raise_exception", |state: &State, message: &Value| -> Result<Value, minijinja::Error> {
        let message = Rendered::from_marked(&to_text(state, message)?).text;
        Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Refusal(message)))
    });
    environment.add_test("callable", |value: &Value| value.kind() == ValueKind::Plain || values::is_macro(value));
    // In Python, None is not iterable, and whatever has a length and items is a sequence.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
            || value.len().is_some()
    });
    Ok(environment)
}

/// Renders a template. The known causes of a panic inside minijinja are refused earlier; any other is an error too.
pub fn render(template: &minijinja::Template, variables: Value) -> Result<String> {
    match catch_unwind(AssertUnwindSafe(|| template.render(variables))) {
        Ok(result) => result.map_err(explain),
        Err(_) => Err(Error::Template("the chat template failed inside the template engine".into())),
    }
}

/// Python's `str`, for a value that may be too large to print.
fn to_text(state: &State, value: &Value) -> Result<String, minijinja::Error> {
    Ok(python::str(&values::bounded(state, value)?))
}

pub fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<Refusal>()) {
        return Error::Template(format!("the chat template refused the conversation: {}", printable(refusal)));
    }
    if error.kind() == ErrorKind::OutOfFuel {
        let problem = "it takes far more steps or memory than the conversation's length explains";
        return Error::Template(format!("the chat template was stopped, since {problem}"));
    }
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let detail = error.detail().map(|detail| format!(": {}", printable(detail))).unwrap_or_default();
    Error::Template(format!("the chat template failed{line}: {}{detail}", error.kind()))
}
