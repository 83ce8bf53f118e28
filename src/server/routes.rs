//! The server's routes.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};

use super::call::Arrival;
use super::endpoints::{self, Endpoint};
use super::{Server, access, error, generation, listing, metrics, pooling, request_log};
use crate::embedding::Task;
use crate::protocol::ApiError;
use crate::protocol::ollama::{Route, Version};

pub fn router(server: Arc<Server>) -> Router {
    let generate = |endpoint: Endpoint| for_model(Task::Generate, move |arrival| generation::answer(arrival, endpoint));
    let ollama = |route| for_model(Task::Generate, move |arrival| generation::answer_ollama(arrival, route));
    let refuse = |status: StatusCode| {
        move |request: Request| async move {
            ApiError::new(status, format!("there is no {} {}", request.method(), request.uri().path()))
        }
    };
    let mut router = Router::new();
    for path in ["pull", "push", "create", "copy", "delete"] {
        let message =
            "clients cannot change the models; the server's operator can, with `warpweft pull` and `warpweft rm`";
        router = router.route(
            &format!("/api/{path}"),
            axum::routing::any(async move || ApiError::new(StatusCode::FORBIDDEN, message)),
        );
    }
    router
        .route("/v1/chat/completions", generate(endpoints::chat_completions))
        .route("/v1/completions", generate(endpoints::completions))
        .route("/v1/responses", generate(endpoints::responses))
        .route("/v1/messages", generate(endpoints::messages))
        .route("/v1/messages/count_tokens", for_model(Task::Generate, generation::count_tokens))
        .route("/v1/embeddings", for_model(Task::Embed, pooling::embeddings))
        .route("/v1/rerank", for_model(Task::Rerank, pooling::rerank))
        .route("/v2/rerank", for_model(Task::Rerank, pooling::rerank))
        .route("/v1/models", get(listing::list_models))
        .route("/v1/models/{*name}", get(listing::show_model))
        .route("/api/chat", ollama(Route::Chat))
        .route("/api/generate", ollama(Route::Generate))
        .route("/api/embed", for_model(Task::Embed, |arrival| pooling::ollama_embed(arrival, false)))
        .route("/api/embeddings", for_model(Task::Embed, |arrival| pooling::ollama_embed(arrival, true)))
        .route("/api/show", for_model(None, listing::show))
        .route("/api/tags", get(listing::tags))
        .route("/api/ps", get(listing::ps))
        .route("/api/version", get(async || Json(Version::CURRENT)))
        // Ollama's clients ask here whether the server is up.
        .route("/", get(async || "warpweft is running"))
        .route("/health", get(listing::health))
        .route("/metrics", get(metrics::report))
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        // A request meets these layers from the last to the first. A browser's preflight has no key.
        .layer(from_fn_with_state(server.clone(), access::check_key))
        .layer(access::cors())
        .layer(from_fn_with_state(server.clone(), access::check_host_and_origin))
        .layer(from_fn(error::write_body))
        .layer(map_response(forbid_sniffing))
        .layer(from_fn_with_state(server.clone(), request_log::record))
        .with_state(server)
}

/// A route whose requests name a model, which must have the `task` if there is one.
fn for_model<Answer: Future<Output = Result<Response, ApiError>> + Send>(
    task: impl Into<Option<Task>>,
    answer: impl FnOnce(Arrival) -> Answer + Clone + Send + Sync + 'static,
) -> MethodRouter<Arc<Server>> {
    let task = task.into();
    post(move |State(server), request| async move { answer(Arrival::receive(server, request, task).await?).await })
}

/// Responses hold clients' and models' text, which a browser must not take for a page.
async fn forbid_sniffing(mut response: Response) -> Response {
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
