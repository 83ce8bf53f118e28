//! A chat completion, whole or in chunks.

use serde::{Serialize, Serializer};

use super::ChatRequest;
use crate::Logprobs;
use crate::chat::{Reply, ReplyEvent};
use crate::protocol::choices::{Envelope, TokenBytes, token_text};
use crate::protocol::responder::new_id;
use crate::protocol::{Responder, SseEvent, Update, Usage};

const CHUNK: &str = "chat.completion.chunk";

pub struct ChatResponder {
    envelope: Envelope,
    replies: Vec<ReplyState>,
    /// This is `None` unless the request asks for log-probabilities.
    token_bytes: Option<TokenBytes>,
    /// End tokens are no part of the message, so they get no log-probabilities.
    end_tokens: Vec<u32>,
    hides_reasoning: bool,
}

#[derive(Clone, Default)]
struct ReplyState {
    /// This is empty until the reply is done.
    reply: Reply,
    call_ids: Vec<String>,
    /// The tokens whose log-probabilities have not been sent.
    logprobs: Vec<(u32, Logprobs)>,
}

#[derive(Serialize)]
struct WholeChoice<'a> {
    message: AssistantMessage<'a>,
    logprobs: Option<ChoiceLogprobs<'a>>,
}

#[derive(Serialize)]
struct AssistantMessage<'a> {
    role: &'static str,
    content: Option<&'a str>,
    refusal: (),
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

#[derive(Serialize)]
struct ChunkChoice<'a> {
    delta: Delta,
    logprobs: Option<ChoiceLogprobs<'a>>,
}

#[derive(Default, PartialEq, Serialize)]
struct Delta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

/// A whole call has no `index`. In a stream, only a call's first piece has its `id`, `type` and name.
#[derive(Default, PartialEq, Serialize)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

#[derive(Default, PartialEq, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl ToolCall {
    fn new(id: &str, name: &str, arguments: &str) -> Self {
        let function = Function { name: Some(name.into()), arguments: arguments.into() };
        Self { index: None, id: Some(id.into()), kind: Some("function"), function }
    }
}

#[derive(Serialize)]
struct ChoiceLogprobs<'a> {
    content: TokenList<'a>,
    refusal: (),
}

/// Spells each token only as it is written out, since a long reply has hundreds of thousands of entries.
pub struct TokenList<'a> {
    pub tokens: &'a [(u32, Logprobs)],
    pub token_bytes: &'a TokenBytes,
}

#[derive(Serialize)]
struct TokenLogprob {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<TokenLogprob>>,
}

impl Serialize for TokenList<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |id: u32, logprob: f32| {
            let bytes = (self.token_bytes)(id);
            TokenLogprob { token: token_text(id, &bytes), logprob, bytes, top_logprobs: None }
        };
        serializer.collect_seq(self.tokens.iter().map(|(id, logprobs)| {
            let likeliest = logprobs.likeliest.iter().map(|(id, logprob)| entry(*id, *logprob));
            TokenLogprob { top_logprobs: Some(likeliest.collect()), ..entry(*id, logprobs.chosen) }
        }))
    }
}

impl ChatResponder {
    /// `model` is the name that the response gives.
    pub fn new(request: &ChatRequest, model: String, token_bytes: Option<TokenBytes>) -> Self {
        let generation = &request.generation;
        Self {
            envelope: Envelope::new("chatcmpl-", model, request.options),
            replies: vec![ReplyState::default(); generation.replies_per_prompt],
            token_bytes: token_bytes.filter(|_| generation.logprobs.is_some()),
            end_tokens: generation.settings.end_tokens.clone(),
            hides_reasoning: request.hides_reasoning,
        }
    }

    fn logprobs<'a>(&'a self, tokens: &'a [(u32, Logprobs)]) -> Option<ChoiceLogprobs<'a>> {
        let token_bytes = self.token_bytes.as_ref()?;
        Some(ChoiceLogprobs { content: TokenList { tokens, token_bytes }, refusal: () })
    }

    fn message<'a>(&self, state: &'a ReplyState) -> AssistantMessage<'a> {
        let Reply { text, reasoning, tool_calls, .. } = &state.reply;
        let calls = tool_calls.iter().zip(&state.call_ids);
        AssistantMessage {
            role: "assistant",
            content: if text.is_empty() && !tool_calls.is_empty() { None } else { Some(text) },
            refusal: (),
            reasoning_content: if self.hides_reasoning { "" } else { reasoning },
            tool_calls: calls.map(|(call, id)| ToolCall::new(id, &call.name, &call.arguments)).collect(),
        }
    }
}

impl ReplyState {
    /// Gives each new call an id, and returns what `events` add to the message.
    fn delta(&mut self, events: Vec<ReplyEvent>, hides_reasoning: bool) -> Delta {
        let mut delta = Delta::default();
        for event in events {
            match event {
                ReplyEvent::Reasoning(_) if hides_reasoning => {}
                ReplyEvent::Reasoning(text) => *delta.reasoning_content.get_or_insert_default() += &text,
                ReplyEvent::Text(text) => *delta.content.get_or_insert_default() += &text,
                ReplyEvent::Call(name) => {
                    let id = new_id("call_");
                    delta
                        .tool_calls
                        .push(ToolCall { index: Some(self.call_ids.len()), ..ToolCall::new(&id, &name, "") });
                    self.call_ids.push(id);
                }
                ReplyEvent::Arguments(arguments) => match delta.tool_calls.last_mut() {
                    Some(call) => call.function.arguments += &arguments,
                    None => delta.tool_calls.push(ToolCall {
                        index: self.call_ids.len().checked_sub(1),
                        function: Function { name: None, arguments },
                        ..ToolCall::default()
                    }),
                },
                ReplyEvent::Done(_) => {}
            }
        }
        delta
    }
}

impl Responder for ChatResponder {
    fn begin(&mut self, usage: Usage) -> Vec<SseEvent> {
        let opening = |index| {
            let delta = Delta { role: Some("assistant"), content: Some(String::new()), ..Delta::default() };
            let choice = self.envelope.choice(index, ChunkChoice { delta, logprobs: None }, &[], None);
            self.envelope.chunk(CHUNK, choice, usage)
        };
        (0..self.replies.len()).map(opening).collect()
    }

    fn update(&mut self, index: usize, update: Update, usage: Usage) -> Vec<SseEvent> {
        let state = &mut self.replies[index];
        let (token, events) = match update {
            #[cfg(feature = "http")]
            Update::Prompt(_) => return Vec::new(),
            Update::Token { id, logprobs, events } => {
                if let Some(logprobs) = logprobs.filter(|_| !self.end_tokens.contains(&id)) {
                    state.logprobs.push((id, logprobs));
                }
                (Some(id), events)
            }
            Update::Done { events, reply, .. } => {
                state.reply = reply;
                (None, events)
            }
        };
        let delta = state.delta(events, self.hides_reasoning);
        if !self.envelope.options.is_streamed {
            return Vec::new();
        }

        let logprobs = std::mem::take(&mut state.logprobs);
        let mut chunks = Vec::new();
        if delta != Delta::default() || !logprobs.is_empty() || self.envelope.options.return_token_ids {
            let content = ChunkChoice { delta, logprobs: self.logprobs(&logprobs) };
            chunks.push(self.envelope.chunk(
                CHUNK,
                self.envelope.choice(index, content, token.as_slice(), None),
                usage,
            ));
        }
        if token.is_none() {
            let content = ChunkChoice { delta: Delta::default(), logprobs: None };
            let choice = self.envelope.choice(index, content, &[], Some(&self.replies[index].reply));
            chunks.push(self.envelope.chunk(CHUNK, choice, usage));
        }
        chunks
    }

    fn end(&mut self, usage: Usage) -> Vec<SseEvent> {
        self.envelope.end(CHUNK, usage)
    }

    #[cfg(feature = "http")]
    fn fail(&mut self, error: &crate::protocol::ApiError) -> Vec<SseEvent> {
        Envelope::fail(error)
    }

    fn whole(&mut self, usage: Usage) -> String {
        let mut choices = Vec::new();
        for (index, state) in self.replies.iter().enumerate() {
            let content = WholeChoice { message: self.message(state), logprobs: self.logprobs(&state.logprobs) };
            choices.push(self.envelope.choice(index, content, &state.reply.ids, Some(&state.reply)));
        }
        self.envelope.whole("chat.completion", &choices, usage)
    }
}
