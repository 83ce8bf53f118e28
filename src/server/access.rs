//! Decides who may ask: by the `Host` header, the web origin and the API key.
//!
//! Any web page can send requests to a loopback port, and can read the answers if it points its own name there (DNS
//! rebinding). Hence the first two checks, which apply even where there is no key.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderName};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::Server;
use crate::protocol::ApiError;

#[derive(Debug, Default)]
pub struct Access {
    /// The names that the server answers to, besides `localhost` and addresses. `*` is any.
    pub hosts: Vec<String>,
    /// The origins whose pages may call the server, such as `https://example.com`. `*` is any.
    pub origins: Vec<String>,
    /// A request must have one of these keys, unless there are none.
    pub api_keys: Vec<String>,
}

/// The index of the API key that a request came with, or 0 if the server has no keys. Tenants share no cached state.
#[derive(Clone, Copy, Debug)]
pub struct Tenant(pub usize);

/// The middleware that refuses a foreign `Host` or `Origin`.
pub async fn check_host_and_origin(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let access = &server.options.access;
    match access.check_host(request.headers()).and_then(|()| access.check_origin(request.headers())) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    }
}

/// The CORS headers for the origins that [`check_host_and_origin`] has let through. Client libraries keep adding headers
/// of their own, so such an origin may send any.
pub fn cors() -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .allow_methods([Method::GET, Method::POST])
}

/// The middleware that refuses a missing or wrong key, and gives any other request its [`Tenant`].
pub async fn check_key(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    if let Some(tenant) = server.options.access.tenant(request.headers()) {
        request.extensions_mut().insert(tenant);
    } else if request.uri().path() != "/health" {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        let error = ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key");
        return error.into_response();
    }
    next.run(request).await
}

impl Access {
    pub(super) fn tenants(&self) -> usize {
        self.api_keys.len().max(1)
    }

    fn check_host(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let authority = text(headers, header::HOST).and_then(|host| host.parse::<Authority>().ok());
        let host = authority.as_ref().filter(|authority| !authority.as_str().contains('@')).map_or("", Authority::host);
        let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_address || host.eq_ignore_ascii_case("localhost") || allows(&self.hosts, host) {
            return Ok(());
        }
        let message = format!("this server does not answer to the Host {host:?}; start it with --allow-host NAME");
        Err(ApiError::new(StatusCode::FORBIDDEN, message))
    }

    fn check_origin(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
        let origin = origin.to_str().unwrap_or_default();
        let is_own = origin.strip_prefix("http://").is_some_and(|host| Some(host) == text(headers, header::HOST));
        if is_own || allows(&self.origins, origin) {
            return Ok(());
        }
        let message = format!("pages from {origin:?} may not use this server; start it with --allow-origin ORIGIN");
        Err(ApiError::new(StatusCode::FORBIDDEN, message))
    }

    fn tenant(&self, headers: &HeaderMap) -> Option<Tenant> {
        if self.api_keys.is_empty() {
            return Some(Tenant(0));
        }
        let authorization = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
        let given_keys = [bearer, text(headers, HeaderName::from_static("x-api-key"))];
        given_keys.into_iter().flatten().find_map(|given| {
            self.api_keys.iter().position(|key| given.trim().as_bytes().ct_eq(key.as_bytes()).into()).map(Tenant)
        })
    }
}

fn allows(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|entry| entry == "*" || entry.trim_end_matches('/').eq_ignore_ascii_case(name))
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}
