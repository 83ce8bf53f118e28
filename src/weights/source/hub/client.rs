//! Requests to the hub, and what its answers mean.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{HeaderMap, Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body};

use super::names::{ETag, Hash, ModelId, Origin, Revision, resolve_location};
use super::retry::{Backoff, Failure, RetryPolicy, requested_wait};
use super::settings::Settings;
use crate::error::Error;
use crate::printable::printable;

const MAX_REDIRECTS: u32 = 8;
const LARGEST_LISTING_BYTES: u64 = 32 << 20;
/// This end of a range stands for the end of the file.
const FILE_END: u64 = u64::MAX;
const WHOLE_FILE: &Range<u64> = &(0..FILE_END);
const FAIL_FAST_TIMEOUT: Duration = Duration::from_secs(10);

/// The hub's own addresses, which get the token too when a mirror redirects to them.
const HUB_URLS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];

const TLS_PROVIDER: TlsProvider =
    if cfg!(any(windows, target_vendor = "apple")) { TlsProvider::NativeTls } else { TlsProvider::Rustls };

/// The answer to a question about one file.
pub enum Lookup<T> {
    Found(T),
    NoSuchFile,
    NoSuchCommit,
    /// A 404 without one of those error codes. It says nothing lasting, since a proxy or a mirror may have sent it.
    NotServed,
}

/// What the hub says about a file.
pub struct RemoteFile {
    pub etag: ETag,
    /// The length is unknown if the server leaves it out.
    pub bytes: Option<u64>,
    /// The file's name in the shared blob store.
    pub xet_hash: Option<Hash>,
}

/// A file's bytes on their way.
pub struct Transfer<R> {
    /// The offset in the file of the first byte of `body`.
    pub start: u64,
    /// The length of the whole file, if the server gives it.
    pub total: Option<u64>,
    pub body: R,
}

/// What the hub's API says about one commit of a model.
#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
    size: Option<u64>,
}

/// The last response of a chain of redirects.
struct Answer {
    response: Response<Body>,
    /// Whether the hub or its mirror sent it, and not the storage that they redirect to.
    is_from_hub: bool,
}

/// Makes the requests for one model.
pub struct Client<'a> {
    pub id: &'a ModelId,
    pub retries: RetryPolicy<'a>,
    pub settings: &'a Settings,
    revision: &'a Revision,
    etag_timeout: Duration,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(
        settings: &'a Settings,
        id: &'a ModelId,
        revision: &'a Revision,
        on_rate_limit: &'a dyn Fn(Duration),
    ) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().provider(TLS_PROVIDER).root_certs(RootCerts::PlatformVerifier).build())
            .https_only(settings.endpoint.starts_with("https://"))
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("warpweft/", env!("CARGO_PKG_VERSION")));
        let retries = RetryPolicy { is_enabled: true, unit: settings.retry_unit, on_rate_limit };
        Self { id, retries, settings, revision, etag_timeout: settings.etag_timeout, agent: config.build().into() }
    }

    /// Makes each request be tried only once and briefly, for when the cache will do without an answer.
    pub fn fail_fast(&mut self) {
        self.retries.is_enabled = false;
        self.etag_timeout = self.etag_timeout.min(FAIL_FAST_TIMEOUT);
    }

    /// Returns the commit of the revision, if that has `file`.
    pub fn main_commit(&self, file: &str) -> Result<Option<Hash>, Failure> {
        let response = match self.head(&self.revision.in_url(), file)? {
            Lookup::Found(response) => response,
            Lookup::NoSuchCommit => return Err(self.no_such_revision()),
            Lookup::NoSuchFile | Lookup::NotServed => return Ok(None),
        };
        let commit = header(&response, "x-repo-commit").and_then(Hash::parse);
        commit.map(Some).ok_or_else(|| self.not_a_hub(file))
    }

    /// Returns `commit`, or else that of the revision, with its files and their sizes.
    pub fn list_files(&self, commit: Option<&Hash>) -> Result<(Hash, BTreeMap<String, u64>), Failure> {
        const WHAT: &str = "the list of files";
        let revision = match commit {
            Some(commit) => format!("/revision/{}", commit.as_str()),
            None if self.revision.is_main() => String::new(),
            None => format!("/revision/{}", self.revision.in_url()),
        };
        let url = format!("{}/api/models/{}{revision}?blobs=true", self.settings.endpoint, self.id);
        let body = self.retrying(|| {
            let answer = self.follow(&Method::GET, url.clone(), WHAT, WHOLE_FILE)?;
            if header(&answer.response, "x-error-code") == Some("RevisionNotFound") {
                return Err(self.no_such_revision());
            }
            if answer.response.status() != StatusCode::OK {
                return Err(self.refusal(WHAT, &answer));
            }
            self.read_listing(answer, WHAT)
        })?;
        let info: ModelInfo = serde_json::from_slice(&body).map_err(|_| self.not_a_hub(WHAT))?;
        let commit = commit.cloned().or(Hash::parse(&info.sha)).ok_or_else(|| self.not_a_hub(WHAT))?;
        Ok((commit, info.siblings.into_iter().map(|file| (file.rfilename, file.size.unwrap_or(0))).collect()))
    }

    /// Asks once for a list that the hub's API has at `path`.
    #[cfg(any(feature = "cli", feature = "desktop"))]
    pub fn get_list(&self, path: &str) -> Result<Vec<u8>, Failure> {
        const WHAT: &str = "the list";
        let answer = self.follow(&Method::GET, format!("{}{path}", self.settings.endpoint), WHAT, WHOLE_FILE)?;
        match answer.response.status() {
            StatusCode::OK => self.read_listing(answer, WHAT),
            status => Err(self.interruption(WHAT, format_args!("the server answered {status}"))),
        }
    }

    fn read_listing(&self, answer: Answer, what: &str) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        let mut reader = answer.response.into_body().into_reader().take(LARGEST_LISTING_BYTES);
        reader.read_to_end(&mut body).map(|_| body).map_err(|cause| self.interruption(what, cause))
    }

    pub fn look_up(&self, commit: &Hash, file: &str) -> Result<Lookup<RemoteFile>, Failure> {
        let response = match self.head(commit.as_str(), file)? {
            Lookup::Found(response) => response,
            Lookup::NoSuchFile => return Ok(Lookup::NoSuchFile),
            Lookup::NoSuchCommit => return Ok(Lookup::NoSuchCommit),
            Lookup::NotServed => return Ok(Lookup::NotServed),
        };
        // A redirect describes the file in `x-linked-` headers, and its `content-length` is its own.
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag")).and_then(ETag::parse);
        let own_length = header(&response, "content-length").filter(|_| !response.status().is_redirection());
        Ok(Lookup::Found(RemoteFile {
            etag: etag.ok_or_else(|| self.not_a_hub(file))?,
            bytes: header(&response, "x-linked-size").or(own_length).and_then(|bytes| bytes.parse().ok()),
            xet_hash: header(&response, "x-xet-hash").and_then(Hash::parse),
        }))
    }

    /// Asks once for `file` from the byte `start` on. A server that cannot resume there starts at 0.
    pub fn get(&self, commit: &Hash, file: &str, start: u64) -> Result<Transfer<impl Read + use<>>, Failure> {
        let mut answer = self.send(&Method::GET, commit.as_str(), file, &(start..FILE_END))?;
        if answer.response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            answer = self.send(&Method::GET, commit.as_str(), file, WHOLE_FILE)?;
        }
        self.transfer(answer, file, start)
    }

    /// Asks once for `range` of `file`. It gives `None` if the server does not serve ranges.
    pub fn get_range(
        &self,
        commit: &Hash,
        file: &str,
        range: Range<u64>,
    ) -> Result<Option<impl Read + use<>>, Failure> {
        let answer = self.send(&Method::GET, commit.as_str(), file, &range)?;
        if matches!(answer.response.status(), StatusCode::OK | StatusCode::RANGE_NOT_SATISFIABLE) {
            return Ok(None);
        }
        Ok(Some(self.transfer(answer, file, range.start)?.body))
    }

    /// Checks the answer to a request for `file` from the byte `start` on.
    fn transfer(&self, answer: Answer, file: &str, start: u64) -> Result<Transfer<impl Read + use<>>, Failure> {
        let response = &answer.response;
        let range = header(response, "content-range").unwrap_or_default();
        let (start, total) = match response.status() {
            StatusCode::OK => (0, header(response, "content-length")),
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {start}-")) => {
                (start, range.rsplit('/').next())
            }
            _ => return Err(self.refusal(file, &answer)),
        };
        if header(response, "content-encoding").is_some_and(|encoding| encoding != "identity") {
            return Err(self.not_a_hub(file));
        }
        let total = total.and_then(|bytes| bytes.parse().ok());
        Ok(Transfer { start, total, body: answer.response.into_body().into_reader() })
    }

    /// Returns the failure of a connection, which may work the next time.
    pub fn interruption(&self, file: &str, cause: impl std::fmt::Display) -> Failure {
        Failure::Transient { message: self.cannot_fetch(file, cause), backoff: Backoff::Linear }
    }

    /// Returns the endpoint's host and port, without any password that its URL has.
    pub fn host(&self) -> String {
        let authority = self.settings.endpoint.split('/').nth(2).unwrap_or_default();
        printable(authority.rsplit('@').next().unwrap_or_default())
    }

    fn head(&self, revision: &str, file: &str) -> Result<Lookup<Response<Body>>, Failure> {
        self.retrying(|| self.head_once(revision, file))
    }

    /// Repeats `attempt` for as long as its failures may pass.
    pub fn retrying<T>(&self, attempt: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(answer) => return Ok(answer),
                Err(failure) => {
                    failures += 1;
                    self.retries.wait_after(failure, failures)?;
                }
            }
        }
    }

    fn head_once(&self, revision: &str, file: &str) -> Result<Lookup<Response<Body>>, Failure> {
        let answer = self.send(&Method::HEAD, revision, file, WHOLE_FILE)?;
        let status = answer.response.status();
        if status == StatusCode::OK || status.is_redirection() {
            return Ok(Lookup::Found(answer.response));
        }
        match (status, header(&answer.response, "x-error-code")) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => Ok(Lookup::NoSuchFile),
            (StatusCode::NOT_FOUND, Some("RevisionNotFound")) => Ok(Lookup::NoSuchCommit),
            (StatusCode::NOT_FOUND, code) if code != Some("RepoNotFound") => Ok(Lookup::NotServed),
            _ => Err(self.refusal(file, &answer)),
        }
    }

    fn send(&self, method: &Method, revision: &str, file: &str, range: &Range<u64>) -> Result<Answer, Failure> {
        self.follow(method, format!("{}/{}/resolve/{revision}/{file}", self.settings.endpoint, self.id), file, range)
    }

    /// Sends a request and follows its redirects. A `HEAD` stops at a redirect that describes the file, because the
    /// storage behind it may accept only `GET`.
    fn follow(&self, method: &Method, mut url: String, file: &str, range: &Range<u64>) -> Result<Answer, Failure> {
        let mut inherited = HeaderMap::new();
        for _ in 0..=MAX_REDIRECTS {
            let mut answer = self.send_to(method, &url, file, range)?;
            let response = &mut answer.response;
            response.headers_mut().extend(inherited.drain());
            if !response.status().is_redirection() {
                return Ok(answer);
            }
            let Some(location) = header(response, "location") else { break };
            url = resolve_location(&url, location);
            let leaves_the_hub = Origin::of(&url).is_some_and(|origin| !self.is_hub(&origin));
            let has = |name: &str| response.headers().contains_key(name);
            if method == Method::HEAD && (has("x-linked-etag") || (leaves_the_hub && has("etag"))) {
                return Ok(answer);
            }
            for name in ["x-repo-commit", "x-linked-size"] {
                if let Some(value) = response.headers_mut().remove(name) {
                    inherited.insert(name, value);
                }
            }
        }
        Err(self.not_a_hub(file))
    }

    fn send_to(&self, method: &Method, url: &str, file: &str, range: &Range<u64>) -> Result<Answer, Failure> {
        let origin = Origin::of(url).ok_or_else(|| self.not_a_hub(file))?;
        let is_from_hub = self.is_hub(&origin);
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if range != WHOLE_FILE {
            let last = if range.end == FILE_END { String::new() } else { (range.end - 1).to_string() };
            request = request.header("range", format!("bytes={}-{last}", range.start));
        }
        if is_from_hub && let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).map_err(|_| self.not_a_hub(file))?;

        let is_head = method == Method::HEAD;
        let timeout = Some(if is_head { self.etag_timeout } else { self.settings.download_timeout });
        let request = self
            .agent
            .configure_request(request)
            .proxy(self.settings.proxies.proxy_for(&origin)?)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        let response = self.agent.run(request.build()).map_err(|cause| self.interruption(file, cause))?;
        Ok(Answer { response, is_from_hub })
    }

    /// Whether `origin` may see the token. ureq's own rule would also send it to other ports of the same host.
    pub fn is_hub(&self, origin: &Origin) -> bool {
        let mut urls = HUB_URLS.into_iter().chain([self.settings.endpoint.as_str()]);
        urls.any(|url| Origin::of(url).as_ref() == Some(origin))
    }

    fn refusal(&self, file: &str, Answer { response, is_from_hub }: &Answer) -> Failure {
        let (id, status) = (self.id, response.status());
        let error_code = header(response, "x-error-code");
        let advice =
            if self.settings.token.is_some() { "check that HF_TOKEN is valid and has access" } else { "set HF_TOKEN" };
        let answered = self.cannot_fetch(file, format_args!("the server answered {status}"));
        let message = match (status.as_u16(), error_code) {
            (_, Some("GatedRepo")) => {
                format!("{id} is gated: accept its terms on its page at {}, and {advice}", self.host())
            }
            (401 | 403, None) | (_, Some("RepoNotFound")) if *is_from_hub => {
                format!("the hub has no model {id}, or it is private or gated: check the id, or {advice}")
            }
            (408 | 429 | 500.., _) => {
                let wait = requested_wait(status.as_u16(), response.headers());
                return Failure::Transient {
                    message: answered,
                    backoff: wait.map_or(Backoff::Exponential, Backoff::RateLimit),
                };
            }
            _ => match header(response, "x-error-message") {
                Some(reason) => format!("{answered} ({})", printable(reason)),
                None => answered,
            },
        };
        Error::Hub(message).into()
    }

    fn cannot_fetch(&self, file: &str, cause: impl std::fmt::Display) -> String {
        format!("cannot fetch {file} of {} from {}: {}", self.id, self.host(), printable(cause))
    }

    fn no_such_revision(&self) -> Failure {
        Error::Hub(format!("{} has no branch, tag or commit `{}`", self.id, self.revision.as_str())).into()
    }

    fn not_a_hub(&self, file: &str) -> Failure {
        let (host, id) = (self.host(), self.id);
        Error::Hub(format!("{host} does not answer as the hub does for {file} of {id}; check HF_ENDPOINT")).into()
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
