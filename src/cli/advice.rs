//! Adds the way out, in terms of the command line's flags, to the errors of the layers below.

use super::size;
use crate::{Alternatives, Error, RequestError};

/// Returns the message of `error`, followed by the flags that would help.
pub fn with_advice(error: &Error) -> String {
    match advice(error) {
        Some(advice) => format!("{error}; {advice}"),
        None => error.to_string(),
    }
}

fn advice(error: &Error) -> Option<String> {
    match error {
        Error::Request(RequestError::ContextOverflow { .. }) => Some("shorten it or raise --context".into()),
        Error::DoesNotFit(refusal) => {
            let flags = fitting_flags(&refusal.alternatives).map_or(String::new(), |flags| flags + "; ");
            Some(flags + "--gpu-memory sets another budget")
        }
        Error::OutOfMemory(_) => Some("try --quant q4 or a smaller --context".into()),
        Error::Request(RequestError::NoMtpHead { .. }) => Some("try --draft ngram, or a draft checkpoint".into()),
        Error::Request(RequestError::AlreadyQuantised { .. }) => Some("leave out --quant to load it as it is".into()),
        Error::Config { key, .. } if key.ends_with("quant_method") => Some("--quant chooses the format".into()),
        _ => None,
    }
}

fn fitting_flags(alternatives: &Alternatives) -> Option<String> {
    let mut advice = Vec::new();
    if let Some(format) = &alternatives.format {
        advice.push(format!("--quant {} would fit, with {}", format.quant, size::show(format.needed)));
    }
    if let Some(context) = alternatives.context {
        advice.push(format!("--context {context} would fit"));
    }
    if let Some(sequences) = alternatives.max_sequences {
        advice.push(format!("--max-sequences {sequences} would fit"));
    }
    if advice.is_empty() {
        let format = alternatives.smallest_format.as_ref()?;
        advice.push(format!("no --quant would fit, as even {} needs {}", format.quant, size::show(format.needed)));
    }
    Some(advice.join("; "))
}
