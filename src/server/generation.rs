//! Runs one request for replies, of any API, from its body to the end of its response.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::call::{Arrival, Call};
use super::endpoints::{self, Endpoint, Prepared};
use super::json_response;
use crate::protocol::messages::TokenCount;
use crate::protocol::ollama::{self, Route};
use crate::protocol::{ApiError, Responder, SseEvent, Update, Usage};
use crate::runtime::worker::{Job, JobError};

/// A stream that has been silent for this long gets a comment, so that proxies and clients do not time out.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// Answers in one of the APIs whose streams are server-sent events.
pub async fn answer(arrival: Arrival, endpoint: Endpoint) -> Result<Response, ApiError> {
    let running = Running::start(arrival.process(endpoint).await?)?;
    drop(arrival);
    if !running.is_streamed {
        return running.into_whole().await;
    }
    let events = Sse::new(running.into_stream().map(to_sse));
    Ok(events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive")).into_response())
}

/// Answers in Ollama's API, whose streams are lines of JSON. An empty request only loads or unloads its model.
pub async fn answer_ollama(arrival: Arrival, route: Route) -> Result<Response, ApiError> {
    if arrival.is_empty {
        let unloads = arrival.keep_alive == Some(ollama::KeepAlive::NONE);
        if unloads {
            arrival.server.pool.unload(&arrival.choice.offer.name);
        } else {
            arrival.load().await?;
        }
        return Ok(json_response(ollama::load_response(route, arrival.choice.name(), unloads)));
    }
    let running = Running::start(arrival.process(move |call, body| endpoints::ollama(call, body, route)).await?)?;
    drop(arrival);
    if !running.is_streamed {
        return running.into_whole().await;
    }
    let lines = running.into_stream().map(|event| Ok::<_, Infallible>(event.data + "\n"));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

pub async fn count_tokens(arrival: Arrival) -> Result<Response, ApiError> {
    let (_, input_tokens) = arrival.process(endpoints::count_tokens).await?;
    arrival.log.note_count(input_tokens);
    Ok(Json(TokenCount { input_tokens }).into_response())
}

/// The replies of one request while they are generated. Dropping this cancels them.
struct Running {
    call: Arc<Call>,
    is_streamed: bool,
    responder: Box<dyn Responder>,
    updates: UnboundedReceiver<(usize, Result<Update, JobError>)>,
    replies_per_prompt: usize,
    unfinished: usize,
    /// This says for each reply whether its first token has come.
    has_started: Vec<bool>,
    submitted: Instant,
    usage: Usage,
}

impl Running {
    fn start((call, (mut batch, responder)): (Arc<Call>, Prepared)) -> Result<Self, ApiError> {
        let (sender, updates) = unbounded_channel();
        let reply_count = batch.replies.len();
        for (index, (request, decoder)) in batch.replies.into_iter().enumerate() {
            call.model.generator()?.worker.submit(Job {
                request,
                decoder,
                index,
                updates: sender.clone(),
                permit: batch.permits.split(1),
            });
        }
        let usage = Usage { prompt_tokens: batch.prompt_tokens, ..Usage::default() };
        call.log.note_progress(usage, false);
        Ok(Self {
            call,
            is_streamed: batch.is_streamed,
            responder,
            updates,
            replies_per_prompt: batch.replies_per_prompt,
            unfinished: reply_count,
            has_started: vec![false; reply_count],
            submitted: Instant::now(),
            usage,
        })
    }

    /// Waits for an update, and returns the stream's events for it.
    async fn advance(&mut self) -> Result<Vec<SseEvent>, ApiError> {
        let stopped = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped");
        let mut is_stopped = self.call.server.is_stopped.subscribe();
        let (index, update) = tokio::select! {
            biased;
            _ = is_stopped.wait_for(|is_stopped| *is_stopped) => return Err(stopped()),
            update = self.updates.recv() => update.ok_or_else(stopped)?,
        };
        let update = update?;
        match update {
            Update::Token { .. } if !self.has_started[index] => {
                self.has_started[index] = true;
                self.call.server.metrics.observe_first_token(&self.call.choice.offer.name, self.submitted.elapsed());
            }
            Update::Done { .. } => self.unfinished -= 1,
            _ => {}
        }
        self.usage.count(&update, index % self.replies_per_prompt == 0);
        self.call.log.note_progress(self.usage, self.unfinished == 0);
        Ok(self.responder.update(index, update, self.usage))
    }

    async fn into_whole(mut self) -> Result<Response, ApiError> {
        while self.unfinished > 0 {
            self.advance().await?;
        }
        Ok(json_response(self.responder.whole(self.usage)))
    }

    fn into_stream(mut self) -> impl Stream<Item = SseEvent> {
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
                    running.call.log.note_error(&error);
                    (running.responder.fail(&error), None)
                }
            })
        });
        stream::iter([opening]).chain(rest).flat_map(stream::iter)
    }
}

fn to_sse(event: SseEvent) -> Result<sse::Event, Infallible> {
    let named = match event.name {
        Some(name) => sse::Event::default().event(name),
        None => sse::Event::default(),
    };
    Ok(named.data(event.data))
}
