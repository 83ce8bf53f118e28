//! `/v1/completions`

use axum::response::sse::Event;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::choices::Envelope;
use super::{Api, Reader, Update, Usage};
use crate::chat::{Reply, ReplyDecoder, ReplyEvent};
use crate::server::ApiError;
use crate::{Error, Logprobs, Request, Result};

/// As OpenAI has it.
const DEFAULT_MAX_TOKENS: usize = 16;

pub struct Completion {
    envelope: Envelope,
    choices: Vec<Choice>,
    has_logprobs: bool,
    is_streamed: bool,
}

/// What has not been sent of it.
#[derive(Clone, Default)]
struct Choice {
    text: String,
    /// Those of an echoed prompt come first, and the very first has no probability.
    tokens: Vec<(u32, Option<Logprobs>)>,
    /// How many of `tokens` are the prompt's, and how many of those have been scored.
    echoed: usize,
    scored: usize,
    /// In characters: where the first of `tokens` starts.
    offset: usize,
    reply: Option<Reply>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Several(Vec<Prompt>),
}

impl Api for Completion {
    fn read(reader: &mut Reader) -> Result<Self> {
        let envelope = Envelope::read(reader, "cmpl-", ["text_completion"; 2])?;
        reader.settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        let prompts = match reader.fields.require("prompt")? {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Several(prompts) => prompts,
        };
        let (echo, logprobs) = (reader.fields.take("echo")?.unwrap_or(false), reader.fields.take("logprobs")?);
        reader.check_rest(prompts.len())?;

        let (tokenizer, mut choices) = (envelope.tokenizer.as_ref(), Vec::new());
        for prompt in prompts {
            let (ids, text) = match (prompt, tokenizer) {
                (Prompt::Ids(ids), _) => (ids, None),
                (Prompt::Text(text), Some(tokenizer)) => {
                    (tokenizer.encode_document_within(&text, reader.limits.context)?, Some(text))
                }
                (Prompt::Text(_), None) => {
                    return Err(Error::request("the model has no tokenizer, so `prompt` must be token ids"));
                }
            };
            let decoder = ReplyDecoder::for_continuation(tokenizer, &ids, &reader.settings)?;
            // The last token always runs, so the same prompt again goes on from just before it.
            let (bookmarks, prompt_logprobs) = (vec![ids.len().saturating_sub(1)], echo && logprobs.is_some());
            let request = Request { logprobs, prompt_logprobs, bookmarks, ..reader.settings.request(ids.clone())? };
            reader.order_replies(request, &decoder)?;
            let mut choice = Choice::default();
            if echo {
                let decoded = || tokenizer.map_or(Ok(String::new()), |tokenizer| tokenizer.decode(&ids));
                choice.text = text.map_or_else(decoded, Ok)?;
                (choice.tokens, choice.echoed) = (ids.iter().map(|id| (*id, None)).collect(), ids.len());
            }
            choices.resize(reader.order.replies.len(), choice);
        }
        Ok(Self { envelope, choices, has_logprobs: logprobs.is_some(), is_streamed: reader.order.is_streamed })
    }

    fn begin(&mut self, _: Usage) -> Vec<Event> {
        Vec::new()
    }

    fn update(&mut self, index: usize, update: Update) -> Vec<Event> {
        let choice = &mut self.choices[index];
        let events = match update {
            Update::Prompt(logprobs) => {
                choice.scored += 1;
                choice.tokens[choice.scored].1 = Some(logprobs);
                return Vec::new();
            }
            Update::Token { id, logprobs, events } => {
                choice.tokens.push((id, logprobs));
                events
            }
            Update::Done { events, reply, .. } => {
                choice.reply = Some(reply);
                events
            }
        };
        choice.text.extend(
            events.into_iter().filter_map(|it| if let ReplyEvent::Text(text) = it { Some(text) } else { None }),
        );
        let unsent = self.is_streamed.then(|| self.take_unsent(index));
        unsent.map(|choice| self.envelope.chunk(choice)).into_iter().collect()
    }

    fn end(&mut self, usage: Usage) -> Vec<Event> {
        self.envelope.end(usage)
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        Envelope::fail(error)
    }

    fn whole(&mut self, usage: Usage) -> Value {
        let choices = (0..self.choices.len()).map(|index| self.take_unsent(index)).collect();
        self.envelope.whole(choices, usage)
    }
}

impl Completion {
    fn take_unsent(&mut self, index: usize) -> Value {
        let Choice { text, tokens, echoed, mut offset, reply, .. } = std::mem::take(&mut self.choices[index]);
        let logprobs = self.has_logprobs.then(|| {
            let [mut texts, mut chosen, mut likeliest, mut offsets]: [Vec<Value>; 4] = Default::default();
            for (id, logprobs) in &tokens {
                let (text, bytes) = self.envelope.spell(*id);
                let named = |(id, logprob): (u32, f32)| (self.envelope.spell(id).0, logprob.into());
                let with_chosen =
                    |it: &Logprobs| it.likeliest.iter().copied().chain([(*id, it.chosen)]).map(named).collect();
                texts.push(text.into());
                chosen.push(logprobs.as_ref().map(|it| it.chosen).into());
                likeliest.push(logprobs.as_ref().map::<Map<String, Value>, _>(with_chosen).into());
                offsets.push(offset.into());
                // Each character has one byte that continues none.
                offset += bytes.iter().filter(|byte| **byte & 0xc0 != 0x80).count();
            }
            json!({"tokens": texts, "token_logprobs": chosen, "top_logprobs": likeliest, "text_offset": offsets})
        });
        self.choices[index].offset = offset;
        let generated: Vec<u32> = tokens[echoed..].iter().map(|(id, _)| *id).collect();
        self.envelope.choice(index, json!({"text": text, "logprobs": logprobs}), &generated, reply.as_ref())
    }
}
