//! What chat completions and plain completions share: the envelope around their choices, and how they show tokens.

use axum::response::sse::Event;
use serde_json::{Value, json};

use super::{Ending, Reader, Usage, new_id, now};
use crate::Result;
use crate::chat::{Reply, Tokenizer};
use crate::server::ApiError;

pub struct Envelope {
    id: String,
    created: i64,
    model: String,
    /// The `object` of a whole response, and that of a chunk.
    objects: [&'static str; 2],
    streams_usage: bool,
    pub shows_ids: bool,
    pub tokenizer: Option<Tokenizer>,
}

impl Envelope {
    /// Takes the keys that both APIs have.
    pub fn read(reader: &mut Reader, id_prefix: &str, objects: [&'static str; 2]) -> Result<Self> {
        reader.read_stop("stop")?;
        let fields = &mut reader.fields;
        reader.settings.max_tokens = fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?);
        reader.order.replies_per_prompt = fields.take("n")?.unwrap_or(1);
        Ok(Self {
            id: new_id(id_prefix),
            created: now(),
            model: reader.model_name.clone(),
            objects,
            streams_usage: fields.object("stream_options")?.take("include_usage")?.unwrap_or(false),
            shows_ids: fields.take("return_token_ids")?.unwrap_or(false),
            tokenizer: reader.model.tokenizer.clone(),
        })
    }

    pub fn whole(&self, choices: Vec<Value>, usage: Usage) -> Value {
        self.wrap(self.objects[0], choices, Some(usage))
    }

    pub fn chunk(&self, choice: Value) -> Event {
        Event::default().data(self.wrap(self.objects[1], vec![choice], None).to_string())
    }

    pub fn end(&self, usage: Usage) -> Vec<Event> {
        let usage = self.streams_usage.then(|| self.wrap(self.objects[1], Vec::new(), Some(usage)).to_string());
        usage.into_iter().chain(["[DONE]".into()]).map(|data| Event::default().data(data)).collect()
    }

    pub fn fail(error: &ApiError) -> Vec<Event> {
        [error.openai().to_string(), "[DONE]".into()].map(|data| Event::default().data(data)).into()
    }

    /// A choice, with the keys of `content` added. `ended` is its reply, once that is whole.
    pub fn choice(&self, index: usize, mut content: Value, ids: &[u32], ended: Option<&Reply>) -> Value {
        let reason = ended.map(|reply| match Ending::of(reply) {
            Ending::Stop => "stop",
            Ending::Length => "length",
            Ending::Calls => "tool_calls",
        });
        (content["index"], content["finish_reason"]) = (index.into(), reason.into());
        if self.shows_ids {
            content["token_ids"] = ids.into();
        }
        content
    }

    /// A token's text and bytes. One that is part of a character is spelled out, so that no two look alike.
    pub fn spell(&self, id: u32) -> (String, Vec<u8>) {
        let bytes = self.tokenizer.as_ref().map(|tokenizer| tokenizer.token_bytes(id)).unwrap_or_default();
        let text = match str::from_utf8(&bytes) {
            Ok("") => format!("token_id:{id}"),
            Ok(text) => text.into(),
            Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
        };
        (text, bytes)
    }

    fn wrap(&self, object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let usage = usage.map(|Usage { prompt_tokens, cached_tokens, generated_tokens }| {
            json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": generated_tokens,
                "total_tokens": prompt_tokens + generated_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            })
        });
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        (body["choices"], body["usage"]) = (choices.into(), usage.into());
        body
    }
}
