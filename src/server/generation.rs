//! Runs one request for replies, of any API, from its body to the end of its response.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::Server;
use super::access::Tenant;
use super::batch::Batch;
use super::endpoints::Endpoint;
use super::error::respond;
use super::request_log::RequestLog;
use crate::protocol::{ApiError, Responder, SseEvent, Update, Usage};
use crate::runtime::worker::{Job, JobError};

/// A stream that has been silent for this long gets a comment, so that proxies and clients do not time out.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub async fn answer(State(server): State<Arc<Server>>, request: Request, endpoint: Endpoint) -> Response {
    let (mut head, body) = request.into_parts();
    let tenant: Tenant = head.extensions.remove().expect("the check of the key adds the tenant");
    let log: RequestLog = head.extensions.remove().expect("the request log adds itself");

    let for_work = server.clone();
    let outcome = match server.body_limits.process(body, move |body| endpoint(&for_work, tenant, body)).await {
        Ok((batch, responder)) if batch.is_streamed => Ok(Running::start(server, batch, responder, log).into_stream()),
        Ok((batch, responder)) => Running::start(server, batch, responder, log).into_whole().await,
        Err(error) => Err(error),
    };
    outcome.unwrap_or_else(|error| respond(error, head.uri.path()))
}

/// The replies of one request while they are generated. Dropping this cancels them.
struct Running {
    server: Arc<Server>,
    responder: Box<dyn Responder>,
    updates: UnboundedReceiver<(usize, Result<Update, JobError>)>,
    replies_per_prompt: usize,
    unfinished: usize,
    /// This says for each reply whether its first token has come.
    has_started: Vec<bool>,
    submitted: Instant,
    usage: Usage,
    log: RequestLog,
}

impl Running {
    fn start(server: Arc<Server>, mut batch: Batch, responder: Box<dyn Responder>, log: RequestLog) -> Self {
        let (sender, updates) = unbounded_channel();
        let reply_count = batch.replies.len();
        for (index, (request, decoder)) in batch.replies.into_iter().enumerate() {
            server.worker.submit(Job {
                request,
                decoder,
                index,
                updates: sender.clone(),
                permit: batch.permits.split(1),
            });
        }
        let usage = Usage { prompt_tokens: batch.prompt_tokens, ..Usage::default() };
        log.note_progress(usage, false);
        Self {
            server,
            responder,
            updates,
            replies_per_prompt: batch.replies_per_prompt,
            unfinished: reply_count,
            has_started: vec![false; reply_count],
            submitted: Instant::now(),
            usage,
            log,
        }
    }

    /// Waits for an update, and returns the stream's events for it.
    async fn advance(&mut self) -> Result<Vec<SseEvent>, ApiError> {
        let stopped = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped");
        let (index, update) = self.updates.recv().await.ok_or_else(stopped)?;
        let update = update?;
        match update {
            Update::Token { .. } if !self.has_started[index] => {
                self.has_started[index] = true;
                self.server.metrics.observe_first_token(self.submitted.elapsed());
            }
            Update::Done { .. } => self.unfinished -= 1,
            _ => {}
        }
        self.usage.count(&update, index % self.replies_per_prompt == 0);
        self.log.note_progress(self.usage, self.unfinished == 0);
        Ok(self.responder.update(index, update, self.usage))
    }

    async fn into_whole(mut self) -> Result<Response, ApiError> {
        while self.unfinished > 0 {
            self.advance().await?;
        }
        Ok(([(header::CONTENT_TYPE, "application/json")], self.responder.whole(self.usage)).into_response())
    }

    fn into_stream(mut self) -> Response {
        let opening = self.responder.begin(self.usage);
        // The state is `None` once the last events have been given.
        let rest = stream::unfold(Some(self), async |running| {
            let mut running = running?;
            Some(match running.advance().await {
                Ok(events) if running.unfinished > 0 => (events, Some(running)),
                Ok(mut events) => {
                    events.extend(running.responder.end(running.usage));
                    (events, None)
                }
                Err(error) => {
                    running.log.note_error(&error);
                    (running.responder.fail(&error), None)
                }
            })
        });
        let events = stream::iter([opening]).chain(rest).flat_map(stream::iter).map(to_sse);
        Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive")).into_response()
    }
}

fn to_sse(event: SseEvent) -> Result<sse::Event, Infallible> {
    let named = match event.name {
        Some(name) => sse::Event::default().event(name),
        None => sse::Event::default(),
    };
    Ok(named.data(event.data))
}
