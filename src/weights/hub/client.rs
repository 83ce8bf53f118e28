//! Requests to the hub, and what its answers mean.

use std::io::Read;

use ureq::http::{HeaderMap, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::super::printable::printable;
use super::names::{Hash, ModelId};
use super::settings::Settings;
use crate::error::Error;

/// How often in a row a request may fail without getting any further.
const ATTEMPTS: u32 = 4;
const MOST_REDIRECTS: u32 = 8;

const TLS_PROVIDER: TlsProvider =
    if cfg!(any(windows, target_vendor = "apple")) { TlsProvider::NativeTls } else { TlsProvider::Rustls };

pub enum Failure {
    /// The network or the server failed, and may not the next time.
    Passing(String),
    Lasting(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Passing(problem) => Self::Hub(format!("{problem}; run again to go on from where this stopped")),
            Failure::Lasting(error) => error,
        }
    }
}

/// A file on the hub.
pub struct Remote {
    pub hash: Hash,
    pub bytes: u64,
}

pub struct Client<'a> {
    pub id: &'a ModelId,
    settings: &'a Settings,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, id: &'a ModelId) -> Self {
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().provider(TLS_PROVIDER).root_certs(RootCerts::PlatformVerifier).build())
            .https_only(settings.endpoint.starts_with("https://"))
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("warpweft/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        Self { id, settings, agent: config.build().into() }
    }

    /// The commit of the main branch, if that has `file`.
    pub fn main_commit(&self, file: &str) -> Result<Option<Hash>, Failure> {
        let commit = |response| header(&response, &["x-repo-commit"]).and_then(Hash::parse);
        self.head("main", file)?.map(|response| commit(response).ok_or_else(|| self.foreign(file))).transpose()
    }

    pub fn describe(&self, commit: &Hash, file: &str) -> Result<Option<Remote>, Failure> {
        // A redirect to storage describes the file in `x-linked-` headers; its plain ones are about itself.
        let remote = |response: Response<Body>| {
            let choices = if response.status().is_redirection() { 1 } else { 2 };
            let hash = Hash::parse(header(&response, &["x-linked-etag", "etag"][..choices])?)?;
            let bytes = header(&response, &["x-linked-size", "content-length"][..choices])?.parse().ok()?;
            Some(Remote { hash, bytes })
        };
        self.head(commit.as_str(), file)?.map(|response| remote(response).ok_or_else(|| self.foreign(file))).transpose()
    }

    /// Asks for `file` from the byte `first` on. Returns where the answer really starts, which is there or at 0.
    pub fn get(&self, commit: &Hash, file: &str, first: u64) -> Result<(u64, impl Read + use<>), Failure> {
        let request = |url: &str| match first {
            0 => self.agent.get(url),
            _ => self.agent.get(url).header("range", format!("bytes={first}-")),
        };
        let response = self.send(commit.as_str(), file, request, |_| false)?;
        let range = header(&response, &["content-range"]).unwrap_or_default();
        match response.status() {
            StatusCode::OK => Ok((0, response.into_body().into_reader())),
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {first}-")) => {
                Ok((first, response.into_body().into_reader()))
            }
            _ => Err(self.refusal(file, &response)),
        }
    }

    /// Waits before the next attempt, or gives up. `failures` counts those since the last advance, this one included.
    pub fn pause_after(&self, failure: Failure, failures: u32) -> Result<(), Failure> {
        if matches!(failure, Failure::Lasting(_)) || failures >= ATTEMPTS {
            return Err(failure);
        }
        std::thread::sleep(self.settings.retry_pause * failures);
        Ok(())
    }

    pub fn interruption(&self, file: &str, cause: impl std::fmt::Display) -> Failure {
        Failure::Passing(format!("cannot fetch {file} of {} from {}: {}", self.id, self.host(), printable(cause)))
    }

    fn head(&self, revision: &str, file: &str) -> Result<Option<Response<Body>>, Failure> {
        let describes = |response: &Response<Body>| response.headers().contains_key("x-linked-size");
        let attempt = || {
            let response = self.send(revision, file, |url| self.agent.head(url), describes)?;
            match response.status() {
                StatusCode::NOT_FOUND => Ok(None),
                status if status == StatusCode::OK || status.is_redirection() => Ok(Some(response)),
                _ => Err(self.refusal(file, &response)),
            }
        };
        let mut failures = 0;
        loop {
            failures += 1;
            match attempt() {
                Ok(response) => return Ok(response),
                Err(failure) => self.pause_after(failure, failures)?,
            }
        }
    }

    /// Follows redirects until one `suffices`. Only the endpoint gets the token: ureq's own rule would also send it to
    /// other ports. The last answer inherits what earlier ones said about the file.
    fn send(
        &self,
        revision: &str,
        file: &str,
        request: impl Fn(&str) -> RequestBuilder<WithoutBody>,
        suffices: impl Fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = format!("{}/{}/resolve/{revision}/{file}", self.settings.endpoint, self.id);
        let mut inherited = HeaderMap::new();
        for _ in 0..=MOST_REDIRECTS {
            let mut request = request(&url).header("accept-encoding", "identity");
            if let Some(token) =
                self.settings.token.as_ref().filter(|_| origin(&url) == origin(&self.settings.endpoint))
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let mut response = request.call().map_err(|cause| self.interruption(file, cause))?;
            response.headers_mut().extend(inherited.drain());
            if !response.status().is_redirection() || suffices(&response) {
                return Ok(response);
            }
            for name in ["x-repo-commit", "x-linked-etag"] {
                if let Some(value) = response.headers_mut().remove(name) {
                    inherited.insert(name, value);
                }
            }
            url = match header(&response, &["location"]) {
                Some(path) if path.starts_with('/') => format!("{}{path}", origin(&url)),
                Some(other) if other.starts_with("http") => other.into(),
                _ => break,
            };
        }
        Err(self.foreign(file))
    }

    fn refusal(&self, file: &str, response: &Response<Body>) -> Failure {
        let (id, status) = (self.id, response.status());
        let token =
            if self.settings.token.is_some() { "check that HF_TOKEN is valid and has access" } else { "set HF_TOKEN" };
        let problem = match status.as_u16() {
            401 | 403 if header(response, &["x-error-code"]) == Some("GatedRepo") => {
                format!("{id} is gated: accept its terms on its page at {}, and {token}", self.host())
            }
            401 | 403 => format!("the hub has no model {id}, or it is private or gated: check the id, or {token}"),
            408 | 429 | 500.. => return self.interruption(file, format_args!("the server answered {status}")),
            _ => format!("cannot fetch {file} of {id} from {}: the server answered {status}", self.host()),
        };
        Error::Hub(problem).into()
    }

    fn foreign(&self, file: &str) -> Failure {
        let (host, id) = (self.host(), self.id);
        Error::Hub(format!("{host} does not answer as the hub does for {file} of {id}; check HF_ENDPOINT")).into()
    }

    /// Without any password that the endpoint has.
    fn host(&self) -> String {
        printable(origin(&self.settings.endpoint).rsplit(['/', '@']).next().unwrap_or_default())
    }
}

/// `scheme://host:port`
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(path, _)| &url[..path])
}

/// The first of the headers `names` that is there.
fn header<'a>(response: &'a Response<Body>, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok())
}
