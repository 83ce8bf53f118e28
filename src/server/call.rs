//! A request on its way to a model: its body is received, its model chosen, and that model loaded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::StatusCode;

use super::Server;
use super::access::Tenant;
use super::body::Received;
use super::choice::Choice;
use super::request_log::RequestLog;
use crate::embedding::Task;
use crate::protocol::ApiError;
use crate::protocol::models::requested_model;
use crate::protocol::ollama::{KeepAlive, Preamble};
use crate::runtime::pool::{Lease, Loaded};

/// However short `--max-queue` is, so many requests may wait for their models, or be at an embedding model.
pub const LEAST_WAITING: usize = 64;

/// A request whose model is known.
pub struct Arrival {
    pub server: Arc<Server>,
    pub body: Arc<Received>,
    pub choice: Choice,
    pub log: RequestLog,
    /// Only Ollama's requests have a keep-alive, or can be empty.
    pub keep_alive: Option<KeepAlive>,
    pub is_empty: bool,
    tenant: Tenant,
}

/// A request whose model is loaded, and stays so while this lasts.
pub struct Call {
    pub server: Arc<Server>,
    pub tenant: Tenant,
    pub log: RequestLog,
    pub choice: Choice,
    pub model: Arc<Loaded>,
    /// How long the request has waited for its model.
    pub load_time: Duration,
    _lease: Lease,
}

impl Arrival {
    /// The model must have the `task`, unless the request only loads or unloads it.
    pub async fn receive(server: Arc<Server>, request: Request, task: Option<Task>) -> Result<Self, ApiError> {
        let (mut head, body) = request.into_parts();
        let tenant: Tenant = head.extensions.remove().expect("the check of the key adds the tenant");
        let log: RequestLog = head.extensions.remove().expect("the request log adds itself");
        let (is_ollama, for_work) = (head.uri.path().starts_with("/api/"), server.clone());
        let body = server.body_limits.receive(body).await?;
        let read = move |body: &[u8]| {
            let preamble = match is_ollama {
                true => Preamble::parse(body)?,
                false => Preamble { model: requested_model(body)?, keep_alive: None, is_empty: false },
            };
            let task = task.filter(|task| *task != Task::Generate || !preamble.is_empty);
            Ok((for_work.choose(preamble.model.as_deref(), task)?, preamble))
        };
        let (choice, Preamble { keep_alive, is_empty, .. }) = server.body_limits.process(&body, read).await?;
        log.note_model(choice.name());
        let keep_alive = keep_alive.filter(|_| !choice.offer.is_pinned);
        Ok(Self { server, body, choice, log, keep_alive, is_empty, tenant })
    }

    /// Waits until the model is loaded.
    pub async fn load(&self) -> Result<Arc<Call>, ApiError> {
        let (server, start) = (self.server.clone(), Instant::now());
        if server.pool.waiting() >= server.options.max_queue.max(LEAST_WAITING) {
            let message = "the queue is full: too many requests wait for their models to load";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded"));
        }
        let (model, lease) = server.pool.lease(&self.choice.offer.name, self.keep_alive).await?;
        let (tenant, log, choice) = (self.tenant, self.log.clone(), self.choice.clone());
        Ok(Arc::new(Call { server, tenant, log, choice, model, load_time: start.elapsed(), _lease: lease }))
    }

    /// Loads the model, and then calls `work` with the body, on a thread that may block.
    pub async fn process<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Call, &[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(Arc<Call>, T), ApiError> {
        let call = self.load().await?;
        self.server.body_limits.process(&self.body, move |body| work(&call, body).map(|done| (call, done))).await
    }
}
