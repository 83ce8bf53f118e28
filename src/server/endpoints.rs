//! What each API does with the body of a request for replies. This runs on a thread that may block, since it renders and
//! tokenises.

use super::batch::Batch;
use super::call::Call;
use crate::chat::ReplyDecoder;
use crate::protocol::chat_completions::{ChatRequest, ChatResponder};
use crate::protocol::completions::{CompletionRequest, CompletionResponder};
use crate::protocol::messages::{MessageResponder, MessagesRequest};
use crate::protocol::ollama::{OllamaPrompt, OllamaRequest, OllamaResponder, Route};
use crate::protocol::responses::{ResponseResponder, ResponsesRequest};
use crate::protocol::{ApiError, Generation, RawPrompt, Responder};
use crate::runtime::pool::TextModel;
use crate::{Error, Prompt, Request, Result};

/// The replies to generate, and what makes the response from them.
pub type Prepared = (Batch, Box<dyn Responder>);
pub type Endpoint = fn(&Call, &[u8]) -> Result<Prepared, ApiError>;

pub fn chat_completions(call: &Call, body: &[u8]) -> Result<Prepared, ApiError> {
    let model = &call.model.generator()?.text;
    let request = ChatRequest::parse(body, model.chat_settings()?)?;
    if request.may_truncate {
        return Err(Error::invalid_param("truncation", "must be disabled; the server drops no messages").into());
    }
    let batch = Batch::for_chat(call, &request.generation, &request.conversation)?;
    Ok((batch, Box::new(ChatResponder::new(&request, call.choice.name().into(), Some(model.token_bytes())))))
}

pub fn responses(call: &Call, body: &[u8]) -> Result<Prepared, ApiError> {
    let store = &call.server.item_stores[call.tenant.0];
    let request = ResponsesRequest::parse(body, call.model.generator()?.text.chat_settings()?, store)?;
    let batch = Batch::for_chat(call, &request.generation, &request.conversation)?;
    Ok((batch, Box::new(ResponseResponder::new(request, call.choice.name().into(), store))))
}

pub fn messages(call: &Call, body: &[u8]) -> Result<Prepared, ApiError> {
    let request = MessagesRequest::parse(body, call.model.generator()?.text.chat_settings()?)?;
    let batch = Batch::for_chat(call, &request.generation, &request.conversation)?;
    Ok((batch, Box::new(MessageResponder::new(&request, call.choice.name().into()))))
}

/// A prompt is counted even if it is too long for the context, since agents ask so as to find that out.
pub fn count_tokens(call: &Call, body: &[u8]) -> Result<usize, ApiError> {
    let model = &call.model.generator()?.text;
    let request = MessagesRequest::parse_for_counting(body, model.chat_settings()?)?;
    Ok(model.chat()?.count_tokens(&request.conversation, &request.generation.settings, usize::MAX)?)
}

pub fn completions(call: &Call, body: &[u8]) -> Result<Prepared, ApiError> {
    let model = &call.model.generator()?.text;
    let request = CompletionRequest::parse(body, &model.completion_settings)?;
    let generation = &request.generation;
    let mut batch = Batch::admit(call, generation, request.prompts.len())?;
    let mut responder = CompletionResponder::new(&request, call.choice.name().into(), model.token_bytes());
    for prompt in &request.prompts {
        let ids = add_raw_prompt(&mut batch, model, generation, prompt, request.echo && generation.logprobs.is_some())?;
        match (prompt, &model.tokenizer) {
            _ if !request.echo => responder.add_prompt(String::new(), &[]),
            (RawPrompt::Text(text), _) => responder.add_prompt(text.clone(), &ids),
            (RawPrompt::Ids(_), Some(tokenizer)) => responder.add_prompt(tokenizer.decode(&ids)?, &ids),
            (RawPrompt::Ids(_), None) => responder.add_prompt(String::new(), &ids),
        }
    }
    Ok((batch, Box::new(responder)))
}

pub fn ollama(call: &Call, body: &[u8], route: Route) -> Result<Prepared, ApiError> {
    let model = &call.model.generator()?.text;
    let defaults = model.chat_settings().unwrap_or(&model.completion_settings);
    let request = OllamaRequest::parse(body, route, defaults, model.chat().is_ok())?;
    let generation = &request.generation;
    let mut batch = Batch::admit(call, generation, 1)?;
    let mut responder = OllamaResponder::new(&request, call.choice.name().into(), model.token_bytes(), call.load_time);
    match &request.prompt {
        OllamaPrompt::Raw(text) => {
            drop(add_raw_prompt(&mut batch, model, generation, &RawPrompt::Text(text.clone()), false)?)
        }
        OllamaPrompt::Conversation { conversation, earlier } => {
            let (chat, settings, context) = (model.chat()?, &generation.settings, batch.limits.context);
            let (mut turn, decoder) = if request.may_truncate {
                chat.prepare_fitting(conversation, settings, context).map(|fitted| (fitted.request, fitted.decoder))?
            } else {
                chat.prepare_within(conversation, settings, context)?
            };
            turn.prompt = Prompt::Ids([earlier, turn.ids()].concat());
            turn.bookmarks.iter_mut().for_each(|bookmark| *bookmark += earlier.len());
            if route == Route::Generate {
                responder.return_context(turn.ids());
            }
            batch.add_prompt(generation, turn, &decoder)?;
        }
    }
    Ok((batch, Box::new(responder)))
}

/// Adds a prompt that goes through no chat template, and returns its tokens.
fn add_raw_prompt(
    batch: &mut Batch,
    model: &TextModel,
    generation: &Generation,
    prompt: &RawPrompt,
    prompt_logprobs: bool,
) -> Result<Vec<u32>> {
    let tokenizer = model.tokenizer.as_ref();
    let ids = match (prompt, tokenizer) {
        (RawPrompt::Ids(ids), _) => ids.clone(),
        (RawPrompt::Text(text), Some(tokenizer)) => tokenizer.encode_document_within(text, batch.limits.context)?,
        (RawPrompt::Text(_), None) => {
            return Err(Error::invalid_param("prompt", "must be token ids, since the model has no tokenizer"));
        }
    };
    // The last token always runs, so the same prompt again goes on from just before it.
    let bookmarks = vec![ids.len().saturating_sub(1)];
    let request = Request { prompt_logprobs, bookmarks, ..generation.settings.request(ids.clone())? };
    batch.add_prompt(generation, request, &ReplyDecoder::for_continuation(tokenizer, &ids, &generation.settings)?)?;
    Ok(ids)
}
