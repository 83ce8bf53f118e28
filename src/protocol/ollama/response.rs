//! The responses of `/api/chat` and `/api/generate`, whole or as lines.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;

use super::{OllamaRequest, Route};
use crate::Logprobs;
use crate::chat::{Reply, ReplyEvent};
use crate::protocol::chat_completions::TokenList;
use crate::protocol::responder::{Ending, new_id, to_json};
use crate::protocol::{ApiError, Responder, SseEvent, TokenBytes, Update, Usage};

pub struct OllamaResponder {
    route: Route,
    model: String,
    is_streamed: bool,
    hides_reasoning: bool,
    /// The prompt's tokens, if the response is to give them back with the reply's, as `context`.
    prompt: Option<Vec<u32>>,
    token_bytes: TokenBytes,
    end_tokens: Vec<u32>,
    /// The tokens whose log-probabilities have not been sent.
    logprobs: Vec<(u32, Logprobs)>,
    /// This is empty until the reply is done.
    reply: Reply,
    load_time: Duration,
    submitted: Instant,
    first_token: Option<Instant>,
}

/// A whole response, or one line of a stream.
#[derive(Serialize)]
struct Body<'a> {
    model: &'a str,
    created_at: String,
    #[serde(flatten)]
    output: Output<'a>,
    done: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    done_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<TokenList<'a>>,
    #[serde(flatten)]
    totals: Option<Totals>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Output<'a> {
    Chat {
        message: AssistantMessage<'a>,
    },
    Generate {
        response: &'a str,
        #[serde(skip_serializing_if = "str::is_empty")]
        thinking: &'a str,
    },
}

#[derive(Serialize)]
struct AssistantMessage<'a> {
    role: &'static str,
    content: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    thinking: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall<'a>>,
}

#[derive(Serialize)]
struct ToolCall<'a> {
    id: String,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    index: usize,
    name: &'a str,
    arguments: Value,
}

/// The durations are in nanoseconds.
#[derive(Serialize)]
struct Totals {
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Vec<u32>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
    prompt_eval_duration: u64,
    eval_count: usize,
    eval_duration: u64,
}

impl<'a> Body<'a> {
    fn new(route: Route, model: &'a str, content: &'a str, thinking: &'a str, tool_calls: Vec<ToolCall<'a>>) -> Self {
        let output = match route {
            Route::Chat => {
                Output::Chat { message: AssistantMessage { role: "assistant", content, thinking, tool_calls } }
            }
            Route::Generate => Output::Generate { response: content, thinking },
        };
        let created_at = jiff::Timestamp::now().to_string();
        Self { model, created_at, output, done: false, done_reason: None, logprobs: None, totals: None }
    }
}

/// The response to a request that only loads a model, or unloads it.
pub fn load_response(route: Route, model: &str, has_unloaded: bool) -> String {
    let done_reason = Some(if has_unloaded { "unload" } else { "load" });
    to_json(&Body { done: true, done_reason, ..Body::new(route, model, "", "", Vec::new()) })
}

impl OllamaResponder {
    /// `load_time` is how long the request has waited for its model.
    pub fn new(request: &OllamaRequest, model: String, token_bytes: TokenBytes, load_time: Duration) -> Self {
        Self {
            route: request.route,
            model,
            is_streamed: request.generation.is_streamed,
            hides_reasoning: request.hides_reasoning,
            prompt: None,
            token_bytes,
            end_tokens: request.generation.settings.end_tokens.clone(),
            logprobs: Vec::new(),
            reply: Reply::default(),
            load_time,
            submitted: Instant::now(),
            first_token: None,
        }
    }

    /// Has the response end with the `context` that a later request can go on from.
    pub fn return_context(&mut self, prompt: &[u32]) {
        self.prompt = Some(prompt.to_vec());
    }

    /// The API has arguments only as objects, so the calls come once the reply is done, and only the complete ones.
    fn body<'a>(&'a self, content: &'a str, thinking: &'a str, has_calls: bool) -> Body<'a> {
        let complete = self.reply.tool_calls.iter().filter(|call| has_calls && call.is_complete);
        let calls = complete.enumerate().filter_map(|(index, call)| {
            let function = Function { index, name: &call.name, arguments: call.arguments.parse().ok()? };
            Some(ToolCall { id: new_id("call_"), function })
        });
        let thinking = if self.hides_reasoning { "" } else { thinking };
        let logprobs = TokenList { tokens: &self.logprobs, token_bytes: &self.token_bytes };
        let logprobs = (!self.logprobs.is_empty()).then_some(logprobs);
        Body { logprobs, ..Body::new(self.route, &self.model, content, thinking, calls.collect()) }
    }

    fn finished<'a>(&self, body: Body<'a>, usage: Usage) -> Body<'a> {
        let now = Instant::now();
        let first_token = self.first_token.unwrap_or(now);
        let totals = Totals {
            context: self.prompt.as_ref().map(|prompt| [prompt.as_slice(), &self.reply.ids].concat()),
            total_duration: nanoseconds(self.load_time + (now - self.submitted)),
            load_duration: nanoseconds(self.load_time),
            prompt_eval_count: usage.prompt_tokens,
            prompt_eval_duration: nanoseconds(first_token - self.submitted),
            eval_count: usage.generated_tokens,
            eval_duration: nanoseconds(now - first_token),
        };
        let done_reason = Some(if Ending::of(&self.reply) == Ending::Length { "length" } else { "stop" });
        Body { done: true, done_reason, totals: Some(totals), ..body }
    }
}

/// Clients divide by these, so none is 0.
pub(super) fn nanoseconds(duration: Duration) -> u64 {
    (duration.as_nanos() as u64).max(1)
}

impl Responder for OllamaResponder {
    fn begin(&mut self, _: Usage) -> Vec<SseEvent> {
        Vec::new()
    }

    fn update(&mut self, _: usize, update: Update, _: Usage) -> Vec<SseEvent> {
        let events = match update {
            Update::Prompt(_) => return Vec::new(),
            Update::Token { id, logprobs, events } => {
                self.first_token.get_or_insert_with(Instant::now);
                self.logprobs.extend(logprobs.filter(|_| !self.end_tokens.contains(&id)).map(|found| (id, found)));
                events
            }
            Update::Done { events, reply, .. } => {
                self.reply = reply;
                events
            }
        };
        let (mut content, mut thinking) = (String::new(), String::new());
        for event in events {
            match event {
                ReplyEvent::Text(text) => content += &text,
                ReplyEvent::Reasoning(text) => thinking += &text,
                _ => {}
            }
        }
        let has_news = !(content.is_empty() && thinking.is_empty() && self.reply.tool_calls.is_empty());
        if !(self.is_streamed && has_news) {
            return Vec::new();
        }
        let line = SseEvent::unnamed(&self.body(&content, &thinking, true));
        self.logprobs.clear();
        vec![line]
    }

    fn end(&mut self, usage: Usage) -> Vec<SseEvent> {
        vec![SseEvent::unnamed(&self.finished(self.body("", "", false), usage))]
    }

    fn fail(&mut self, error: &ApiError) -> Vec<SseEvent> {
        vec![SseEvent::unnamed(&error.ollama())]
    }

    fn whole(&mut self, usage: Usage) -> String {
        to_json(&self.finished(self.body(&self.reply.text, &self.reply.reasoning, true), usage))
    }
}
