//! The HTTP server. Handlers turn requests into jobs, and one thread runs them all as the engine's batch.

mod api;
mod error;
mod exchange;
mod guard;
mod metrics;
mod model;
#[cfg(feature = "desktop")]
mod service;
#[cfg(test)]
mod tests;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use error::ApiError;
use exchange::answer;
pub use guard::Guard;
pub use model::Model;
use serde_json::{Value, json};
#[cfg(feature = "desktop")]
pub use service::{Listening, Service};
use tokio::sync::{Semaphore, oneshot};
#[cfg(feature = "desktop")]
pub use worker::Update;
use worker::{Job, Monitor};

use crate::{Engine, Error, Result};

pub struct Options {
    pub model: Model,
    pub guard: Guard,
    /// How many replies may run or wait.
    pub places: usize,
    pub largest_body_bytes: usize,
}

struct Server {
    options: Options,
    places: Arc<Semaphore>,
    jobs: mpsc::Sender<Job>,
    monitor: Arc<Monitor>,
}

/// Serves until `shutdown`, and then until the open requests are done. `load` is called again after a lost device; only
/// its first failure ends the server.
pub fn serve(
    listener: TcpListener,
    options: Options,
    load: impl FnMut() -> Result<Engine> + Send + 'static,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let ((server, inbox), (report, outcome)) = (Server::new(options), oneshot::channel());
    let (monitor, engine_monitor) = (server.monitor.clone(), server.monitor.clone());
    let worker = std::thread::spawn(move || report.send(worker::run(load, &inbox, &engine_monitor)));

    let http = answer_requests(listener, Arc::new(server), shutdown);
    tokio::runtime::Runtime::new().map_err(Error::io("the server"))?.block_on(async {
        tokio::select! {
            served = http => served.map_err(Error::io("the server")),
            Ok(Err(error)) = outcome => Err(error),
        }
    })?;
    // A driver may crash if the process exits under it, but a model that is loading is not worth waiting for.
    if monitor.limits().is_ok() {
        drop(worker.join());
    }
    Ok(())
}

async fn answer_requests(
    listener: TcpListener,
    server: Arc<Server>,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    // A token should not wait for the next one to fill a packet.
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
    axum::serve(listener, router(server)).with_graceful_shutdown(shutdown).await
}

fn router(server: Arc<Server>) -> Router {
    let refuse = |status: StatusCode| {
        move |request: Request| async move {
            let (method, path) = (request.method(), request.uri().path());
            ApiError::new(status, format!("there is no {method} {path}")).respond(path)
        }
    };
    Router::new()
        .route("/v1/chat/completions", post(answer::<api::ChatCompletion>))
        .route("/v1/completions", post(answer::<api::Completion>))
        .route("/v1/responses", post(answer::<api::ResponseObject>))
        .route("/v1/messages", post(answer::<api::AnthropicMessage>))
        .route("/v1/messages/count_tokens", post(exchange::count_tokens))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(server.clone(), guard::check))
        .with_state(server)
}

async fn health(State(server): State<Arc<Server>>) -> Response {
    match server.monitor.limits() {
        Ok(_) => Json(json!({"status": "ok"})).into_response(),
        Err(error) => error.respond("/health"),
    }
}

async fn metrics(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let is_up = server.monitor.limits().is_ok();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], server.monitor.metrics().report(is_up))
}

async fn list_models(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({"object": "list", "data": server.models().collect::<Value>()}))
}

async fn show_model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Response {
    match server.models().find(|model| model["id"] == name) {
        Some(model) => Json(model).into_response(),
        None => server.options.model.unknown(&name).respond("/v1/models"),
    }
}

impl Server {
    /// With the jobs that its worker is to run.
    fn new(options: Options) -> (Self, mpsc::Receiver<Job>) {
        let (jobs, inbox) = mpsc::channel();
        (Self { places: Arc::new(Semaphore::new(options.places)), options, jobs, monitor: Arc::default() }, inbox)
    }

    fn models(&self) -> impl Iterator<Item = Value> {
        let (model, context) = (&self.options.model, self.monitor.limits().ok().map(|limits| limits.context));
        model.names().map(move |id| {
            let created = model.created;
            json!({"id": id, "object": "model", "created": created, "owned_by": "warpweft", "max_model_len": context})
        })
    }
}
