//! Adds the way out, in terms of the command line's flags, to the errors of the layers below.

use crate::{Error, RequestError};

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
        _ => None,
    }
}
