//! The server's routes, and the handlers of those that need no engine.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::json;

use super::endpoints::{self, Endpoint};
use super::error::respond;
use super::{Server, access, generation, metrics, request_log};
use crate::protocol::ApiError;
use crate::protocol::models::{ModelInfo, ModelList};

pub fn router(server: Arc<Server>) -> Router {
    let generate = |endpoint: Endpoint| post(move |server, request| generation::answer(server, request, endpoint));
    let refuse = |status: StatusCode| {
        move |request: Request| async move {
            let path = request.uri().path();
            respond(ApiError::new(status, format!("there is no {} {path}", request.method())), path)
        }
    };
    Router::new()
        .route("/v1/chat/completions", generate(endpoints::chat_completions))
        .route("/v1/completions", generate(endpoints::completions))
        .route("/v1/responses", generate(endpoints::responses))
        .route("/v1/messages", generate(endpoints::messages))
        .route("/v1/messages/count_tokens", post(endpoints::count_tokens))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/health", get(health))
        .route("/metrics", get(metrics::report))
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        // A request meets these layers from the last to the first. A browser's preflight has no key.
        .layer(from_fn_with_state(server.clone(), access::check_key))
        .layer(access::cors())
        .layer(from_fn_with_state(server.clone(), access::check_host_and_origin))
        .layer(map_response(forbid_sniffing))
        .layer(from_fn_with_state(server.clone(), request_log::record))
        .with_state(server)
}

/// Responses hold clients' and models' text, which a browser must not take for a page.
async fn forbid_sniffing(mut response: Response) -> Response {
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

async fn health(State(server): State<Arc<Server>>) -> Response {
    match server.worker.limits() {
        Ok(_) => Json(json!({"status": "ok"})).into_response(),
        Err(error) => respond(error.into(), "/health"),
    }
}

async fn list_models(State(server): State<Arc<Server>>) -> Response {
    let models = server.options.model.names().map(|name| model_info(&server, name));
    Json(ModelList::new(models.collect())).into_response()
}

async fn show_model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Response {
    let model = &server.options.model;
    if model.names().any(|known| known == name) {
        Json(model_info(&server, &name)).into_response()
    } else {
        respond(model.unknown(&name), "/v1/models")
    }
}

fn model_info<'a>(server: &Server, name: &'a str) -> ModelInfo<'a> {
    ModelInfo::new(name, server.options.model.created, server.worker.limits().ok().map(|limits| limits.context))
}
