//! Errors in the shapes that OpenAI's, Anthropic's and Ollama's clients expect.

use serde::Serialize;

use crate::{Error, RequestError};

/// A refusal or a failure, with its HTTP status.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: u16,
    pub message: String,
    /// What the log says in place of `message`, where that could quote a prompt.
    redacted: Option<&'static str>,
    param: Option<String>,
    code: Option<&'static str>,
}

#[derive(Serialize)]
pub struct OpenAiError<'a> {
    error: OpenAiDetails<'a>,
}

#[derive(Serialize)]
struct OpenAiDetails<'a> {
    message: &'a str,
    #[serde(rename = "type")]
    kind: &'static str,
    param: Option<&'a str>,
    code: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "error")]
pub struct AnthropicError<'a> {
    error: AnthropicDetails<'a>,
}

#[derive(Serialize)]
struct AnthropicDetails<'a> {
    #[serde(rename = "type")]
    kind: &'static str,
    message: &'a str,
}

#[derive(Serialize)]
pub struct OllamaError<'a> {
    error: &'a str,
}

impl ApiError {
    pub fn new(status: impl Into<u16>, message: impl Into<String>) -> Self {
        Self { status: status.into(), message: message.into(), redacted: None, param: None, code: None }
    }

    /// Adds OpenAI's machine-readable `code`.
    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// The cause, without any text of the prompt.
    pub fn reason_for_log(&self) -> &str {
        self.redacted.unwrap_or(&self.message)
    }

    pub fn openai(&self) -> OpenAiError<'_> {
        let kind = match self.status {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        OpenAiError {
            error: OpenAiDetails { message: &self.message, kind, param: self.param.as_deref(), code: self.code },
        }
    }

    pub fn ollama(&self) -> OllamaError<'_> {
        OllamaError { error: &self.message }
    }

    pub fn anthropic(&self) -> AnthropicError<'_> {
        let kind = match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        AnthropicError { error: AnthropicDetails { kind, message: &self.message } }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let refusal = Self::new(400u16, error.to_string());
        match error {
            Error::Request(RequestError::ContextOverflow { .. }) => refusal.with_code("context_length_exceeded"),
            Error::Request(RequestError::InvalidParam { path, .. }) => Self { param: Some(path), ..refusal },
            Error::Request(_) => refusal,
            // A template words its own refusals, and may quote a message in them.
            Error::Template(_) => {
                Self { redacted: Some("the chat template refused the conversation or failed"), ..refusal }
            }
            Error::Device(_) | Error::DoesNotFit(_) | Error::OutOfMemory(_) => Self { status: 503, ..refusal },
            _ => Self { status: 500, ..refusal },
        }
    }
}
