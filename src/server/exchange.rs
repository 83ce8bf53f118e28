//! One HTTP request from its body to its response, for any of the APIs.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::api::{AnthropicMessage, Api, Order, Reader, Usage};
use super::worker::{Job, Update};
use super::{ApiError, Server};
use crate::chat::Fields;
use crate::{Error, Result};

/// A request holds a place while its body arrives.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub async fn answer<A: Api>(State(server): State<Arc<Server>>, request: Request) -> Response {
    let path = request.uri().path().to_owned();
    let response = async {
        let (order, api, place) = read(&server, request.into_body(), A::read).await?;
        let is_streamed = order.is_streamed;
        let exchange = Exchange::start(&server, order, api, place)?;
        if is_streamed { Ok(exchange.streamed()) } else { exchange.whole().await }
    };
    response.await.unwrap_or_else(|error| error.respond(&path))
}

pub async fn count_tokens(State(server): State<Arc<Server>>, request: Request) -> Response {
    match read(&server, request.into_body(), AnthropicMessage::read_for_counting).await {
        Ok((order, ..)) => Json(json!({"input_tokens": order.prompt_tokens})).into_response(),
        Err(error) => error.respond("/v1/messages"),
    }
}

async fn read<A: Api>(
    server: &Arc<Server>,
    body: Body,
    translate: fn(&mut Reader) -> Result<A>,
) -> Result<(Order, A, OwnedSemaphorePermit), ApiError> {
    let place = server.take_places(1);
    // Even a refused request is read, as many clients miss a response that comes while they are still sending.
    let bytes =
        tokio::time::timeout(BODY_TIMEOUT, receive(body, server.options.largest_body_bytes, place.is_ok())).await;
    let bytes =
        bytes.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the request's body came too slowly"))??;
    let (limits, place, server) = (server.monitor.limits()?, place?, server.clone());
    let translation = tokio::task::spawn_blocking(move || {
        let json = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
        let json = json.map_err(|cause| Error::request(format!("the request's body is not valid JSON: {cause}")))?;
        let mut reader = Reader::new(Fields::of_request(json)?, &server.options, limits)?;
        let api = translate(&mut reader)?;
        Ok((reader.order, api, place))
    });
    translation.await.map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be read"))?
}

/// Gives nothing unless it is to `keep` the bytes.
async fn receive(body: Body, limit: usize, keep: bool) -> Result<Vec<u8>, ApiError> {
    let too_large = || {
        let message = format!("the request's body is over the limit of {limit} bytes, which --max-body sets");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(discarding(body.into_data_stream(), too_large()));
    }
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|cause| Error::request(format!("the request's body broke off: {cause}")))?;
        length += chunk.len();
        if length > limit {
            return Err(discarding(chunks, too_large()));
        }
        bytes.extend(if keep { &chunk[..] } else { &[] });
    }
    Ok(bytes)
}

/// Reads on for a while, so that the connection is not reset before the client has seen the error.
fn discarding(rest: axum::body::BodyDataStream, error: ApiError) -> ApiError {
    let discard = rest.take_while(|chunk| std::future::ready(chunk.is_ok())).count();
    tokio::spawn(tokio::time::timeout(Duration::from_secs(5), discard));
    error
}

impl Server {
    fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message =
                format!("the queue is full: --max-sequences and --max-queue allow {} replies", self.options.places);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).coded("rate_limit_exceeded")
        })
    }
}

/// Dropping it cancels its jobs.
struct Exchange<A> {
    api: A,
    updates: UnboundedReceiver<(usize, Result<Update, ApiError>)>,
    unfinished: usize,
    replies_per_prompt: usize,
    usage: Usage,
}

impl<A: Api> Exchange<A> {
    fn start(server: &Server, order: Order, api: A, mut places: OwnedSemaphorePermit) -> Result<Self, ApiError> {
        let Order { replies, replies_per_prompt, prompt_tokens, .. } = order;
        let (unfinished, (sender, updates)) = (replies.len(), unbounded_channel());
        places.merge(server.take_places(unfinished - 1)?);
        for (choice, ((request, decoder), place)) in
            replies.into_iter().zip(std::iter::from_fn(|| places.split(1))).enumerate()
        {
            // If the worker has gone, the updates end early.
            drop(server.jobs.send(Job { request, decoder, choice, updates: sender.clone(), place: Some(place) }));
        }
        Ok(Self { api, updates, unfinished, replies_per_prompt, usage: Usage { prompt_tokens, ..Usage::default() } })
    }

    /// Waits for an update, and gives the stream's events for it.
    async fn advance(&mut self) -> Result<Vec<Event>, ApiError> {
        let gone = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped");
        let (choice, update) = self.updates.recv().await.ok_or_else(gone)?;
        let update = update?;
        if let Update::Done { reply, cached_tokens, .. } = &update {
            self.unfinished -= 1;
            self.usage.generated_tokens += reply.ids.len();
            // A prompt counts once, however many replies it has.
            self.usage.cached_tokens += if choice % self.replies_per_prompt == 0 { *cached_tokens } else { 0 };
        }
        let mut events = self.api.update(choice, update);
        if self.unfinished == 0 {
            events.extend(self.api.end(self.usage));
        }
        Ok(events)
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        while self.unfinished > 0 {
            self.advance().await?;
        }
        Ok(Json(self.api.whole(self.usage)).into_response())
    }

    fn streamed(mut self) -> Response {
        let first = self.api.begin(self.usage);
        let rest = stream::unfold(Some(self), async |exchange| {
            let mut exchange = exchange?;
            Some(match exchange.advance().await {
                Ok(events) => (events, Some(exchange).filter(|exchange| exchange.unfinished > 0)),
                Err(error) => (exchange.api.fail(&error), None),
            })
        });
        let events = stream::iter([first]).chain(rest).flat_map(stream::iter).map(Ok::<_, Infallible>);
        Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive")).into_response()
    }
}
