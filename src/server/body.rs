//! Receives a request's body and has it parsed, within limits on its size, its time and the memory of all bodies.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::protocol::ApiError;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// Many clients miss a response that comes while they are still sending, so a refused body is read on for this long.
const DISCARD_TIME: Duration = Duration::from_secs(5);
/// A body up to this size counts against no shared limit, so that large requests never hold up small ones.
const SMALL_BODY_BYTES: usize = 256 << 10;
/// Larger bodies may together take as much memory as this many of the largest.
const BUFFERED_BODIES: usize = 32;
/// Parsing and tokenising take many times a body's size in memory, so only this many bodies of each kind are in work.
const SMALL_BODIES_IN_WORK: usize = 16;
const LARGE_BODIES_IN_WORK: usize = 2;

pub struct BodyLimits {
    max_bytes: usize,
    /// A permit stands for 1 KiB of a large body.
    memory: Arc<Semaphore>,
    small_in_work: Arc<Semaphore>,
    large_in_work: Arc<Semaphore>,
}

/// A body, which counts against the limit on memory until it is dropped.
pub struct Received {
    bytes: Vec<u8>,
    memory: Vec<OwnedSemaphorePermit>,
}

impl BodyLimits {
    pub fn new(max_bytes: usize) -> Self {
        let kibibytes = max_bytes.div_ceil(1024).saturating_mul(BUFFERED_BODIES).min(Semaphore::MAX_PERMITS);
        Self {
            max_bytes,
            memory: Arc::new(Semaphore::new(kibibytes)),
            small_in_work: Arc::new(Semaphore::new(SMALL_BODIES_IN_WORK)),
            large_in_work: Arc::new(Semaphore::new(LARGE_BODIES_IN_WORK)),
        }
    }

    pub async fn receive(&self, body: Body) -> Result<Arc<Received>, ApiError> {
        let too_slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the request's body came too slowly");
        timeout(BODY_TIMEOUT, self.collect(body)).await.map_err(too_slow)?.map(Arc::new)
    }

    /// Calls `work` with a body, on a thread that may block.
    pub async fn process<T: Send + 'static>(
        &self,
        body: &Arc<Received>,
        work: impl FnOnce(&[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let in_work = if body.bytes.len() <= SMALL_BODY_BYTES { &self.small_in_work } else { &self.large_in_work };
        let (turn, body) = (in_work.clone().acquire_owned().await, body.clone());
        blocking(move || {
            // The work goes on if the client hangs up, so the permit has to live here.
            let _turn = turn;
            work(&body.bytes)
        })
        .await
    }

    async fn collect(&self, body: Body) -> Result<Received, ApiError> {
        if body.size_hint().lower() > self.max_bytes as u64 {
            return Err(refuse(body.into_data_stream(), self.too_large()));
        }
        let mut chunks = body.into_data_stream();
        let mut received = Received { bytes: Vec::new(), memory: Vec::new() };
        let mut charged_kibibytes = 0;
        while let Some(chunk) = chunks.next().await {
            let broke_off =
                |cause| ApiError::new(StatusCode::BAD_REQUEST, format!("the request's body broke off: {cause}"));
            let chunk = chunk.map_err(broke_off)?;
            let length = received.bytes.len() + chunk.len();
            if length > self.max_bytes {
                return Err(refuse(chunks, self.too_large()));
            }
            let due = length.saturating_sub(SMALL_BODY_BYTES).div_ceil(1024) - charged_kibibytes;
            if due > 0 {
                let Ok(permit) = self.memory.clone().try_acquire_many_owned(due as u32) else {
                    let error =
                        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many large requests are arriving at once");
                    return Err(refuse(chunks, error.with_code("rate_limit_exceeded")));
                };
                received.memory.push(permit);
                charged_kibibytes += due;
            }
            received.bytes.extend_from_slice(&chunk);
        }
        Ok(received)
    }

    fn too_large(&self) -> ApiError {
        let message =
            format!("the request's body is over the limit of {} bytes, which --max-body sets", self.max_bytes);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }
}

/// Calls `work` on a thread that may block.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "an internal error occurred"))?
}

/// Discards the `rest` of a body in the background, and returns `error`.
fn refuse(rest: BodyDataStream, error: ApiError) -> ApiError {
    let discard = rest.take_while(|chunk| std::future::ready(chunk.is_ok())).count();
    tokio::spawn(timeout(DISCARD_TIME, discard));
    error
}
