//! Sends an error as an HTTP response.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::protocol::ApiError;
use crate::runtime::worker::JobError;

/// The response for `error`, in the shape of the API that `path` is part of. The request log finds the error among the
/// response's extensions.
pub fn respond(error: ApiError, path: &str) -> Response {
    let status = StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = if path.starts_with("/v1/messages") {
        (status, Json(error.anthropic())).into_response()
    } else {
        (status, Json(error.openai())).into_response()
    };
    let headers = response.headers_mut();
    if status == StatusCode::TOO_MANY_REQUESTS || status == StatusCode::SERVICE_UNAVAILABLE {
        headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    } else if status == StatusCode::UNAUTHORIZED {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response.extensions_mut().insert(error);
    response
}

impl From<JobError> for ApiError {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Refused(error) => error.into(),
            JobError::Failed(message) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, message),
            JobError::Unavailable(message) => Self::new(StatusCode::SERVICE_UNAVAILABLE, message),
        }
    }
}
