//! Errors as clients expect them.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::Error;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    pub message: String,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None }
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn openai(&self) -> Value {
        let kind = match self.status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let param = self.message.strip_prefix("the request's `").and_then(|rest| rest.split('`').next());
        json!({"error": {"message": self.message, "type": kind, "param": param, "code": self.code}})
    }

    pub fn anthropic(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }

    /// In the shape of the API that `path` is part of.
    pub fn respond(&self, path: &str) -> Response {
        let body = if path.starts_with("/v1/messages") { self.anthropic() } else { self.openai() };
        let mut response = (self.status, Json(body)).into_response();
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Request(_) | Error::Template(_) => StatusCode::BAD_REQUEST,
            Error::Device(_) | Error::OutOfMemory(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let is_too_long = matches!(error, Error::Request(crate::RequestError::ContextOverflow { .. }));
        Self { status, code: is_too_long.then_some("context_length_exceeded"), message: error.to_string() }
    }
}
