//! The routes that describe the models and the server's state. None of them loads a model.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde_json::json;

use super::Server;
use super::body::blocking;
use super::call::Arrival;
use super::choice::Choice;
use crate::chat::Settings;
use crate::embedding::Task;
use crate::protocol::ApiError;
use crate::protocol::models::{ModelInfo, ModelList};
use crate::protocol::ollama::{self, Details, ListedModel, ShownModel};
use crate::runtime::pool::{Description, Loaded, Offer, TextModel};

pub async fn health(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    if server.is_preloading.load(Ordering::Relaxed) {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is still loading"));
    }
    for offer in server.pool.loader().offers(false) {
        server.pool.status(&offer.name).loaded.map(|(model, _)| model.context()).transpose()?;
    }
    Ok(Json(json!({"status": "ok"})).into_response())
}

pub async fn list_models(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    blocking(move || {
        let choices = server.choices(true);
        Ok(Json(ModelList::new(choices.iter().map(|choice| model_info(&server, choice)).collect())).into_response())
    })
    .await
}

pub async fn show_model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Response, ApiError> {
    blocking(move || Ok(Json(model_info(&server, &server.find(&name)?)).into_response())).await
}

fn model_info<'a>(server: &Server, choice: &'a Choice) -> ModelInfo<'a> {
    let context = server.pool.status(&choice.offer.name).loaded.and_then(|(model, _)| model.context().ok());
    ModelInfo::new(choice.name(), choice.offer.modified, context)
}

/// Ollama's list of the models that there are.
pub async fn tags(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    let models =
        blocking(move || Ok(server.choices(true).iter().map(|it| listed(it.name(), &it.offer)).collect())).await?;
    Ok(Json(ollama::ModelList { models }).into_response())
}

/// Ollama's list of the models that are loaded.
pub async fn ps(State(server): State<Arc<Server>>) -> Response {
    let running = |offer: Arc<Offer>| {
        let (model, residence) = server.pool.status(&offer.name).loaded?;
        let expires = residence.expires.map(|time| Timestamp::now() + time.saturating_duration_since(Instant::now()));
        Some(listed(&offer.name, &offer).running(
            residence.bytes,
            model.context().unwrap_or(0),
            expires,
            residence.requests,
        ))
    };
    let models = server.pool.loader().offers(false).into_iter().filter_map(running).collect();
    Json(ollama::ModelList { models }).into_response()
}

/// Ollama's description of one model.
pub async fn show(arrival: Arrival) -> Result<Response, ApiError> {
    let (offer, loaded) = (arrival.choice.offer.clone(), arrival.server.pool.status(&arrival.choice.offer.name).loaded);
    let describe = move |_: &[u8]| {
        let Description { task, family, parameters, layers, width, max_context, .. } = offer.description;
        let text = match loaded.as_ref().map(|(model, _)| &**model) {
            Some(Loaded::Generator(generator)) => Some(generator.text.clone()),
            _ if task == Task::Generate => {
                Some(Arc::new(pollster::block_on(TextModel::load(&offer.checkpoint, &offer.overrides))?))
            }
            _ => None,
        };
        let template = text.as_ref().and_then(|text| text.chat().ok()).map(|chat| chat.template());
        let capabilities = [
            ("completion", task == Task::Generate),
            ("embedding", task == Task::Embed),
            // A template that knows of no tools has them described in the system message.
            ("tools", template.is_some()),
            ("thinking", template.is_some_and(|template| template.can_reason())),
        ];
        let architecture = family.to_lowercase();
        let context = loaded.as_ref().and_then(|(model, _)| model.context().ok()).unwrap_or(max_context);
        let general = [("architecture", json!(architecture)), ("parameter_count", json!(parameters))];
        let shape = [("block_count", layers), ("embedding_length", width), ("context_length", context)];
        let general = general.map(|(key, value)| (format!("general.{key}"), value));
        let shape = shape.map(|(key, value)| (format!("{architecture}.{key}"), json!(value)));
        let settings = text.as_ref().map(|text| text.chat_settings().unwrap_or(&text.completion_settings));
        let shown = ShownModel {
            modelfile: "",
            parameters: settings.map(default_parameters).unwrap_or_default(),
            template: template.map_or("", |template| template.source()),
            details: details(&offer),
            model_info: general.into_iter().chain(shape).collect(),
            capabilities: capabilities.into_iter().filter_map(|(name, has_it)| has_it.then_some(name)).collect(),
            modified_at: offer.modified.to_string(),
        };
        Ok(Json(shown).into_response())
    };
    arrival.server.body_limits.process(&arrival.body, describe).await
}

fn default_parameters(Settings { sampling, stop, .. }: &Settings) -> String {
    let crate::Sampling { temperature, top_k, top_p, min_p, repetition_penalty, .. } = sampling;
    let stops: String = stop.iter().map(|text| format!("\nstop {}", json!(text))).collect();
    format!(
        "temperature {temperature}\ntop_k {top_k}\ntop_p {top_p}\nmin_p {min_p}\nrepeat_penalty {repetition_penalty}{stops}"
    )
}

fn listed(name: &str, offer: &Offer) -> ListedModel {
    ListedModel::new(name, offer.modified, offer.description.weight_bytes, details(offer))
}

fn details(offer: &Offer) -> Details {
    let Description { family, parameters, weight_bytes, .. } = offer.description;
    Details::new(offer.checkpoint.is_gguf(), &family.to_lowercase(), parameters, weight_bytes)
}
