//! What the chat page shares with the desktop app: the conversation, the Markdown parser and the text decoder.

use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use super::{from_js, to_js};
use crate::chat::{Message, Role};
use crate::runtime::conversation::{self, Turn};
use crate::runtime::{markdown, text_file};
use crate::{Error, Result};

/// Returns the `Block`s of `bindings.d.ts`.
#[wasm_bindgen(js_name = parseMarkdown)]
pub fn parse_markdown(text: &str) -> JsValue {
    to_js(markdown::parse(text))
}

#[wasm_bindgen(js_name = decodeTextFile)]
pub fn decode_text_file(bytes: &[u8], name: &str) -> Result<String> {
    text_file::decode(bytes, name)
}

#[wasm_bindgen(js_name = isPdf)]
pub fn is_pdf(bytes: &[u8]) -> bool {
    text_file::is_pdf(bytes)
}

#[wasm_bindgen]
pub struct Conversation(conversation::Conversation);

#[wasm_bindgen]
impl Conversation {
    #[wasm_bindgen(constructor)]
    pub fn new(style: JsValue) -> Result<Conversation> {
        Ok(Self(conversation::Conversation::new(from_js(style)?, now())))
    }

    /// The message of its error is the rest of a sentence that starts with the record's name.
    #[wasm_bindgen(js_name = fromJson)]
    pub fn from_json(text: &str) -> Result<Conversation> {
        conversation::Conversation::from_json(text).map(Self).map_err(Error::request)
    }

    #[wasm_bindgen(js_name = toJson)]
    pub fn to_json(&self) -> String {
        self.0.to_json()
    }

    #[wasm_bindgen(js_name = toMarkdown)]
    pub fn to_markdown(&self) -> String {
        self.0.to_markdown()
    }

    /// Returns the `Summary` of `bindings.d.ts`.
    pub fn summary(&self) -> JsValue {
        let it = &self.0;
        to_js(json!({"id": it.id, "title": it.title(), "updated": it.updated as f64, "isBlank": it.is_blank()}))
    }

    pub fn style(&self) -> JsValue {
        to_js(self.0.style())
    }

    pub fn draft(&self) -> JsValue {
        to_js(self.0.draft())
    }

    /// Returns the `ShownTurn`s of `bindings.d.ts`.
    pub fn branch(&self) -> JsValue {
        let describe = |Turn { id, question, answer, .. }: &Turn| {
            let versions: Vec<_> = self.0.versions(id).into_iter().map(|version| &version.id).collect();
            json!({
                "id": id,
                "question": question,
                "answer": answer,
                "remark": answer.remark(),
                "isRefusal": answer.is_refusal(),
                "versions": versions,
            })
        };
        to_js(self.0.branch().into_iter().map(describe).collect::<Value>())
    }

    /// Returns the messages that the model would have to answer after `ask` with the same arguments.
    pub fn messages(&self, question: JsValue, instead_of: Option<String>) -> Result<JsValue> {
        let describe = |message: &Message| {
            let role = match message.role {
                Role::System => "system",
                Role::Assistant => "assistant",
                _ => "user",
            };
            json!({"role": role, "content": message.content, "reasoning_content": message.reasoning})
        };
        let conversation = self.0.for_model_with(&from_js(question)?, instead_of.as_deref());
        Ok(to_js(conversation.messages.iter().map(describe).collect::<Value>()))
    }

    pub fn ask(&mut self, question: JsValue, instead_of: Option<String>) -> Result<String> {
        Ok(self.0.ask(from_js(question)?, instead_of.as_deref(), now()))
    }

    /// Returns whether the turn is still there.
    #[wasm_bindgen(js_name = setAnswer)]
    pub fn set_answer(&mut self, turn: &str, answer: JsValue) -> Result<bool> {
        let answer = from_js(answer)?;
        Ok(self.0.answer_mut(turn).map(|place| *place = answer).is_some())
    }

    #[wasm_bindgen(js_name = setStyle)]
    pub fn set_style(&mut self, style: JsValue) -> Result<()> {
        from_js(style).map(|style| self.0.set_style(style, now()))
    }

    #[wasm_bindgen(js_name = setDraft)]
    pub fn set_draft(&mut self, draft: JsValue) -> Result<()> {
        from_js(draft).map(|draft| self.0.set_draft(draft, now()))
    }

    pub fn rename(&mut self, title: &str) {
        self.0.rename(title, now());
    }

    #[wasm_bindgen(js_name = showVersion)]
    pub fn show_version(&mut self, turn: &str) {
        self.0.show_version(turn, now());
    }

    pub fn clear(&mut self) {
        self.0.clear(now());
    }

    pub fn merge(&mut self, other: &Conversation) {
        self.0.merge(&other.0);
    }

    pub fn restore(&mut self, other: &Conversation) {
        self.0.restore(&other.0);
    }
}

fn now() -> i64 {
    js_sys::Date::now() as i64
}
