//! Who may ask. Any web page can send requests to a loopback port, and read the answers if it points its name there.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::{ApiError, Server};

#[derive(Debug, Default)]
pub struct Guard {
    /// Names that the server answers to, besides `localhost` and addresses. `*` is any.
    pub hosts: Vec<String>,
    /// Such as `https://example.com`. `*` is any.
    pub origins: Vec<String>,
    pub api_key: Option<String>,
}

pub async fn check(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let (guard, headers, path) = (&server.options.guard, request.headers(), request.uri().path().to_owned());
    let origin = guard.check_host(headers).and_then(|()| guard.allowed_origin(headers));
    let mut response = match &origin {
        Err(error) => error.respond(&path),
        Ok(Some(_)) if request.method() == Method::OPTIONS => preflight(headers),
        Ok(_) if path != "/health" && !guard.has_key(headers) => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
            ApiError::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key").respond(&path)
        }
        Ok(_) => next.run(request).await,
    };
    let headers = response.headers_mut();
    headers.extend(origin.ok().flatten().map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    server.monitor.metrics().count_response(response.status());
    response
}

impl Guard {
    fn check_host(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let authority = text(headers, header::HOST).and_then(|host| host.parse::<Authority>().ok());
        let host = authority.as_ref().filter(|it| !it.as_str().contains('@')).map_or("", Authority::host);
        let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_address || host.eq_ignore_ascii_case("localhost") || allows(&self.hosts, host) {
            return Ok(());
        }
        let message = format!("this server does not answer to the Host {host:?}; start it with --allow-host NAME");
        Err(ApiError::new(StatusCode::FORBIDDEN, message))
    }

    fn allowed_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, ApiError> {
        let Some(value) = headers.get(header::ORIGIN) else { return Ok(None) };
        let origin = value.to_str().unwrap_or_default();
        let is_own = origin.strip_prefix("http://").is_some_and(|host| Some(host) == text(headers, header::HOST));
        if is_own || allows(&self.origins, origin) {
            return Ok(Some(value.clone()));
        }
        let message = format!("pages from {origin:?} may not use this server; start it with --allow-origin ORIGIN");
        Err(ApiError::new(StatusCode::FORBIDDEN, message))
    }

    fn has_key(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.api_key else { return true };
        let authorization = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
        let given = [bearer, text(headers, HeaderName::from_static("x-api-key"))];
        given.into_iter().flatten().any(|given| given.trim().as_bytes().ct_eq(key.as_bytes()).into())
    }
}

/// Client libraries keep adding headers of their own, so an allowed origin may send any.
fn preflight(request: &HeaderMap) -> Response {
    let mut headers = HeaderMap::new();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    let wanted = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    headers.extend(wanted.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())));
    (StatusCode::NO_CONTENT, headers).into_response()
}

fn allows(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|it| it == "*" || it.trim_end_matches('/').eq_ignore_ascii_case(name))
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}
