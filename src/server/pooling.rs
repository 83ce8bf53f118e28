//! Runs one request for embeddings or for reranking, of any API.

use std::time::Instant;

use axum::http::StatusCode;
use axum::response::Response;

use super::call::{Arrival, LEAST_WAITING};
use super::json_response;
use crate::Result;
use crate::embedding::Preprocessor;
use crate::engine::PoolingInput;
use crate::protocol::ApiError;
use crate::protocol::embeddings::EmbeddingsRequest;
use crate::protocol::ollama::EmbedRequest;
use crate::protocol::rerank::RerankRequest;

/// What a response is made from.
struct Outcome<'a> {
    model: &'a str,
    results: &'a [Vec<f32>],
    /// The length of all inputs together.
    tokens: usize,
    /// How long the request has waited for its model, and how long it has taken in all.
    times: [std::time::Duration; 2],
}

pub async fn embeddings(arrival: Arrival) -> Result<Response, ApiError> {
    let respond = |request: &EmbeddingsRequest, it: Outcome| request.response(it.model, it.results, it.tokens);
    answer(arrival, EmbeddingsRequest::parse, EmbeddingsRequest::prepare, respond).await
}

pub async fn rerank(arrival: Arrival) -> Result<Response, ApiError> {
    let respond = |request: &RerankRequest, it: Outcome| request.response(it.model, &it.results.concat(), it.tokens);
    answer(arrival, RerankRequest::parse, RerankRequest::prepare, respond).await
}

/// `/api/embeddings` is the older form of `/api/embed`.
pub async fn ollama_embed(arrival: Arrival, is_older_form: bool) -> Result<Response, ApiError> {
    let parse = move |body: &[u8]| EmbedRequest::parse(body, is_older_form);
    let respond = |request: &EmbedRequest, it: Outcome| request.response(it.model, it.results, it.tokens, it.times);
    answer(arrival, parse, |request, model| request.embeddings.prepare(model), respond).await
}

async fn answer<Request: Send + 'static>(
    arrival: Arrival,
    parse: impl FnOnce(&[u8]) -> Result<Request> + Send + 'static,
    prepare: fn(&Request, &Preprocessor) -> Result<Vec<PoolingInput>>,
    respond: fn(&Request, Outcome) -> String,
) -> Result<Response, ApiError> {
    let (server, start) = (&arrival.server, Instant::now());
    let queue = server.queue(&arrival.choice.offer.name, LEAST_WAITING);
    let _place = queue.permits.try_acquire_owned().map_err(|_| {
        let message = format!("the queue is full: --max-queue allows {} requests for this model", queue.capacity);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
    })?;
    // A bad request is refused before its model is loaded.
    let request = server.body_limits.process(&arrival.body, |body| Ok(parse(body)?)).await?;
    let tokenise = move |call: &super::call::Call, _: &[u8]| Ok((prepare(&request, call.model.pooling()?.0)?, request));
    let (call, (inputs, request)) = arrival.process(tokenise).await?;
    let tokens = inputs.iter().map(|input| input.ids.len()).sum();
    let results = call.model.pooling()?.1.run(inputs).await?;
    arrival.log.note_count(tokens);
    // Thousands of vectors take a while to spell.
    let write = move |_: &[u8]| {
        let times = [call.load_time, start.elapsed()];
        Ok(respond(&request, Outcome { model: call.choice.name(), results: &results, tokens, times }))
    };
    server.body_limits.process(&arrival.body, write).await.map(json_response)
}
