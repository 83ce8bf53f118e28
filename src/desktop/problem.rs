//! Failures as the window words them.

use std::io::ErrorKind;

use crate::Error;

/// What went wrong, and what to do next.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub cause: String,
    /// What to do next. It is empty if the cause says that already.
    pub advice: &'static str,
}

impl From<&Error> for Problem {
    fn from(error: &Error) -> Self {
        let advice = match error {
            Error::Device(_) => "Try again. If it keeps failing, update the GPU's driver or choose another GPU.",
            Error::DoesNotFit(_) | Error::OutOfMemory(_) => {
                "Choose a smaller format or a shorter context, or close other programs."
            }
            Error::Hub(_) => {
                "Check the id and the connection, then try again. A gated model needs a token, under Models."
            }
            Error::Checkpoint(_) | Error::Config { .. } => "Check the model's files, or choose another model.",
            Error::Io { cause, .. } if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                "Free some space, for example by deleting a model under Models."
            }
            Error::Io { .. } => "Check that it is there and that you may use it, then try again.",
            Error::SeveralModels(_) | Error::Request(_) | Error::Template(_) => "",
        };
        Self { cause: error.to_string(), advice }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}
