//! `/v1/chat/completions`

use axum::response::sse::Event;
use serde_json::{Value, json};

use super::choices::Envelope;
use super::{Api, Reader, Update, Usage, new_id};
use crate::chat::{Conversation, Reply, ReplyEvent};
use crate::server::ApiError;
use crate::{Logprobs, Result};

pub struct ChatCompletion {
    envelope: Envelope,
    choices: Vec<Choice>,
    has_logprobs: bool,
    /// They are no part of the message, so they get no log-probabilities.
    end_tokens: Vec<u32>,
}

#[derive(Clone, Default)]
struct Choice {
    reply: Reply,
    call_ids: Vec<String>,
    logprobs: Vec<(u32, Logprobs)>,
}

impl Api for ChatCompletion {
    fn read(reader: &mut Reader) -> Result<Self> {
        let envelope = Envelope::read(reader, "chatcmpl-", ["chat.completion", "chat.completion.chunk"])?;
        let conversation = Conversation::take_from(&mut reader.fields)?;
        reader.read_tool_choice()?;
        let format = reader.fields.object("response_format")?;
        reader.read_format(format)?;
        let has_logprobs = reader.fields.take("logprobs")?.unwrap_or(false);
        let alternatives = reader.fields.take("top_logprobs")?.unwrap_or(0);
        if alternatives > 0 && !has_logprobs {
            return Err(reader.fields.refuse("top_logprobs", "needs `logprobs` to be true"));
        }
        reader.order_turn(&conversation, has_logprobs.then_some(alternatives))?;
        let choices = vec![Choice::default(); reader.order.replies.len()];
        Ok(Self { envelope, choices, has_logprobs, end_tokens: reader.settings.end_tokens.clone() })
    }

    fn begin(&mut self, _: Usage) -> Vec<Event> {
        let opening = json!({"delta": {"role": "assistant", "content": ""}, "logprobs": null});
        let chunk = |index| self.envelope.chunk(self.envelope.choice(index, opening.clone(), &[], None));
        (0..self.choices.len()).map(chunk).collect()
    }

    fn update(&mut self, index: usize, update: Update) -> Vec<Event> {
        let choice = &mut self.choices[index];
        let known = choice.logprobs.len();
        let (id, events) = match update {
            Update::Prompt(_) => return Vec::new(),
            Update::Token { id, logprobs, events } => {
                choice.logprobs.extend(logprobs.filter(|_| !self.end_tokens.contains(&id)).map(|it| (id, it)));
                (Some(id), events)
            }
            Update::Done { events, reply, .. } => {
                choice.reply = reply;
                (None, events)
            }
        };
        let delta = choice.delta(events);
        let choice = &self.choices[index];
        let (logprobs, is_news) = (&choice.logprobs[known..], delta != json!({}) || self.envelope.shows_ids);
        let mut chunks = Vec::new();
        if is_news || !logprobs.is_empty() {
            let content = json!({"delta": delta, "logprobs": self.logprobs(logprobs)});
            chunks.push(self.envelope.choice(index, content, id.as_slice(), None));
        }
        if id.is_none() {
            chunks.push(self.envelope.choice(index, json!({"delta": {}, "logprobs": null}), &[], Some(&choice.reply)));
        }
        chunks.into_iter().map(|choice| self.envelope.chunk(choice)).collect()
    }

    fn end(&mut self, usage: Usage) -> Vec<Event> {
        self.envelope.end(usage)
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        Envelope::fail(error)
    }

    fn whole(&mut self, usage: Usage) -> Value {
        let choices = self.choices.iter().enumerate().map(|(index, choice)| {
            let content = json!({"message": choice.message(), "logprobs": self.logprobs(&choice.logprobs)});
            self.envelope.choice(index, content, &choice.reply.ids, Some(&choice.reply))
        });
        self.envelope.whole(choices.collect(), usage)
    }
}

impl ChatCompletion {
    fn logprobs(&self, tokens: &[(u32, Logprobs)]) -> Option<Value> {
        let entry = |id: u32, logprob: f32| {
            let (token, bytes) = self.envelope.spell(id);
            json!({"token": token, "logprob": logprob, "bytes": bytes})
        };
        let content = tokens.iter().map(|(id, logprobs)| {
            let mut chosen = entry(*id, logprobs.chosen);
            chosen["top_logprobs"] = logprobs.likeliest.iter().map(|(id, logprob)| entry(*id, *logprob)).collect();
            chosen
        });
        self.has_logprobs.then(|| json!({"content": content.collect::<Value>(), "refusal": null}))
    }
}

impl Choice {
    fn delta(&mut self, events: Vec<ReplyEvent>) -> Value {
        let (mut delta, mut calls) = (json!({}), Vec::new());
        let append = |text: &mut Value, more: &str| *text = [text.as_str().unwrap_or_default(), more].concat().into();
        for event in events {
            match event {
                ReplyEvent::Reasoning(text) => append(&mut delta["reasoning_content"], &text),
                ReplyEvent::Text(text) => append(&mut delta["content"], &text),
                ReplyEvent::Call(name) => {
                    let (index, id) = (self.call_ids.len(), new_id("call_"));
                    let function = json!({"name": name, "arguments": ""});
                    calls.push(json!({"index": index, "id": id, "type": "function", "function": function}));
                    self.call_ids.push(id);
                }
                ReplyEvent::Arguments(text) => match calls.last_mut() {
                    Some(call) => append(&mut call["function"]["arguments"], &text),
                    None => calls.push(json!({"index": self.call_ids.len() - 1, "function": {"arguments": text}})),
                },
                ReplyEvent::Done(_) => {}
            }
        }
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        delta
    }

    fn message(&self) -> Value {
        let Reply { text, reasoning, tool_calls, .. } = &self.reply;
        let content = Some(text).filter(|text| !text.is_empty() || tool_calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.as_str().into();
        }
        if !tool_calls.is_empty() {
            let calls = tool_calls.iter().zip(&self.call_ids).map(|(call, id)| {
                json!({"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
            });
            message["tool_calls"] = calls.collect();
        }
        message
    }
}
