//! Writes one line about each request when it ends. A line never has text of a prompt or of a reply.

use std::fmt::{self, Display};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;

use super::Server;
use crate::printable::printable;
use crate::protocol::{ApiError, Usage};

/// Monitors ask for these every few seconds, so only their refusals are logged.
const POLLED_PATHS: [&str; 2] = ["/health", "/metrics"];
/// nginx's status for a client that hung up before the response.
const CLIENT_CLOSED: u16 = 499;

/// The line about one request. It is written when the last clone is dropped, which for a stream is at its end.
#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<Line>>);

struct Line {
    /// This is `None` if the line is not to be written.
    write: Option<fn(&str)>,
    /// The method and the path, without the query.
    route: String,
    /// The name of the model that answers, once that is known.
    model: String,
    received: Instant,
    status: u16,
    usage: Option<Usage>,
    first_token: Option<Instant>,
    is_generating: bool,
    error: Option<String>,
}

/// The middleware that gives each request its [`RequestLog`], and counts the responses for the metrics.
pub async fn record(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    let is_polled = POLLED_PATHS.contains(&request.uri().path());
    let log = RequestLog(Arc::new(Mutex::new(Line {
        write: Some(server.options.log),
        route: printable(format_args!("{} {}", request.method(), request.uri().path())),
        model: String::new(),
        received: Instant::now(),
        status: CLIENT_CLOSED,
        usage: None,
        first_token: None,
        is_generating: false,
        error: None,
    })));
    request.extensions_mut().insert(log.clone());

    let response = next.run(request).await;
    let status: StatusCode = response.status();
    server.metrics.count_response(&log.line().model, status);
    log.line().status = status.as_u16();
    if let Some(error) = response.extensions().get() {
        log.note_error(error);
    }
    if is_polled && !status.is_client_error() {
        log.line().write = None;
    }
    response
}

impl RequestLog {
    pub fn note_model(&self, name: &str) {
        self.line().model = name.into();
    }

    /// Records the tokens so far, and whether every reply is done.
    pub fn note_progress(&self, usage: Usage, is_done: bool) {
        let mut line = self.line();
        line.usage = Some(usage);
        line.is_generating = !is_done;
        if usage.generated_tokens > 0 {
            line.first_token.get_or_insert_with(Instant::now);
        }
    }

    /// Records the length of a prompt from which nothing is generated.
    pub fn note_count(&self, prompt_tokens: usize) {
        self.note_progress(Usage { prompt_tokens, ..Usage::default() }, true);
    }

    pub fn note_error(&self, error: &ApiError) {
        self.line().error = Some(printable(error.reason_for_log()));
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Display for Line {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.received.elapsed().as_secs_f64();
        write!(out, "{:.0} {} {} in {seconds:.2} s", jiff::Timestamp::now(), self.route, self.status)?;
        if !self.model.is_empty() {
            write!(out, ", {}", printable(&self.model))?;
        }
        if let Some(usage) = self.usage {
            write!(out, ", {} prompt tokens", usage.prompt_tokens)?;
            if let Some(cached_tokens) = usage.cached_tokens {
                write!(out, " ({cached_tokens} cached)")?;
            }
            if let Some(first_token) = self.first_token {
                let wait = (first_token - self.received).as_secs_f64();
                // Prefill makes the first token, so the speed of decode counts the later ones. One token alone has only
                // the speed of the whole request.
                let speed = match usage.generated_tokens {
                    1 => 1.0 / seconds,
                    tokens => (tokens - 1) as f64 / first_token.elapsed().as_secs_f64(),
                };
                write!(
                    out,
                    ", {} generated at {speed:.1} tokens/s, the first after {wait:.2} s",
                    usage.generated_tokens
                )?;
            }
        }
        match &self.error {
            Some(reason) => write!(out, ": {reason}"),
            None if self.is_generating || self.status == CLIENT_CLOSED => write!(out, ": the client hung up"),
            None => Ok(()),
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if let Some(write) = self.write {
            write(&self.to_string());
        }
    }
}
