//! What each API does with a request's body. This runs on a thread that may block, since it renders and tokenises.

use std::sync::Arc;

use axum::extract::{Request as HttpRequest, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use super::Server;
use super::access::Tenant;
use super::batch::Batch;
use super::error::respond;
use super::request_log::RequestLog;
use crate::chat::ReplyDecoder;
use crate::protocol::chat_completions::{ChatRequest, ChatResponder};
use crate::protocol::completions::{CompletionRequest, CompletionResponder, RawPrompt};
use crate::protocol::messages::{MessageResponder, MessagesRequest, TokenCount};
use crate::protocol::responses::{ResponseResponder, ResponsesRequest};
use crate::protocol::{ApiError, Responder};
use crate::{Error, Request};

/// The replies to generate, and what makes the response from them.
pub type Prepared = (Batch, Box<dyn Responder>);
pub type Endpoint = fn(&Server, Tenant, &[u8]) -> Result<Prepared, ApiError>;

pub fn chat_completions(server: &Server, tenant: Tenant, body: &[u8]) -> Result<Prepared, ApiError> {
    let model = &server.options.model;
    let request = ChatRequest::parse(body, &model.chat()?.settings())?;
    if request.may_truncate {
        return Err(Error::invalid_param("truncation", "must be disabled; the server drops no messages").into());
    }
    let batch = Batch::for_chat(server, tenant, &request.generation, &request.conversation)?;
    let responder = ChatResponder::new(&request, batch.model_name.clone(), Some(model.token_bytes()));
    Ok((batch, Box::new(responder)))
}

pub fn responses(server: &Server, tenant: Tenant, body: &[u8]) -> Result<Prepared, ApiError> {
    let store = &server.item_stores[tenant.0];
    let request = ResponsesRequest::parse(body, &server.options.model.chat()?.settings(), store)?;
    let batch = Batch::for_chat(server, tenant, &request.generation, &request.conversation)?;
    let responder = ResponseResponder::new(request, batch.model_name.clone(), store);
    Ok((batch, Box::new(responder)))
}

pub fn messages(server: &Server, tenant: Tenant, body: &[u8]) -> Result<Prepared, ApiError> {
    let request = MessagesRequest::parse(body, &server.options.model.chat()?.settings())?;
    let batch = Batch::for_chat(server, tenant, &request.generation, &request.conversation)?;
    let responder = MessageResponder::new(&request, batch.model_name.clone());
    Ok((batch, Box::new(responder)))
}

pub fn completions(server: &Server, tenant: Tenant, body: &[u8]) -> Result<Prepared, ApiError> {
    let model = &server.options.model;
    let request = CompletionRequest::parse(body, &model.completion_settings)?;
    let generation = &request.generation;
    let mut batch = Batch::admit(server, tenant, generation, request.prompts.len())?;
    let mut responder = CompletionResponder::new(&request, batch.model_name.clone(), model.token_bytes());

    let tokenizer = model.tokenizer.as_ref();
    for prompt in &request.prompts {
        let ids = match (prompt, tokenizer) {
            (RawPrompt::Ids(ids), _) => ids.clone(),
            (RawPrompt::Text(text), Some(tokenizer)) => tokenizer.encode_document_within(text, batch.limits.context)?,
            (RawPrompt::Text(_), None) => {
                return Err(
                    Error::invalid_param("prompt", "must be token ids, since the model has no tokenizer").into()
                );
            }
        };
        let engine_request = Request {
            prompt_logprobs: request.echo && generation.logprobs.is_some(),
            // The last token always runs, so the same prompt again goes on from just before it.
            bookmarks: vec![ids.len().saturating_sub(1)],
            ..generation.settings.request(ids.clone())?
        };
        let decoder = ReplyDecoder::for_continuation(tokenizer, &ids, &generation.settings)?;
        batch.add_prompt(generation, engine_request, &decoder)?;
        match (prompt, tokenizer) {
            _ if !request.echo => responder.add_prompt(String::new(), &[]),
            (RawPrompt::Text(text), _) => responder.add_prompt(text.clone(), &ids),
            (RawPrompt::Ids(_), Some(tokenizer)) => responder.add_prompt(tokenizer.decode(&ids)?, &ids),
            (RawPrompt::Ids(_), None) => responder.add_prompt(String::new(), &ids),
        }
    }
    Ok((batch, Box::new(responder)))
}

/// A prompt is counted even if it is too long for the context, since agents ask so as to find that out.
pub async fn count_tokens(
    State(server): State<Arc<Server>>,
    Extension(log): Extension<RequestLog>,
    request: HttpRequest,
) -> Response {
    let for_work = server.clone();
    let counted = server.body_limits.process(request.into_body(), move |body| {
        let model = &for_work.options.model;
        let chat = model.chat()?;
        let request = MessagesRequest::parse_for_counting(body, &chat.settings())?;
        model.choose(request.generation.model.as_deref())?;
        Ok(chat.count_tokens(&request.conversation, &request.generation.settings, usize::MAX)?)
    });
    match counted.await {
        Ok(input_tokens) => {
            log.note_count(input_tokens);
            Json(TokenCount { input_tokens }).into_response()
        }
        Err(error) => respond(error, "/v1/messages"),
    }
}
