//! The content of a message, which every API gives as a string or as a list of typed parts.

use serde::Deserialize;
use serde_json::Value;

use super::json::{StringOr, from_value, inside, required};
use crate::printable::printable;
use crate::{Error, Result};

/// This ends the refusal of anything but text.
pub const ONLY_TEXT: &str = "only text is supported, even by a model that was released with vision or audio";

pub type Content = StringOr<Vec<Part>>;

/// One part of a message, or one of Anthropic's content blocks. Which fields it has depends on its `type`.
#[derive(Debug, Default, Deserialize)]
#[serde(expecting = "an object")]
#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only Anthropic's API has calls among the parts"))]
pub struct Part {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub text: Option<String>,
    pub refusal: Option<String>,
    pub thinking: Option<String>,
    /// The call of a `tool_use` block.
    pub id: Option<String>,
    pub name: Option<String>,
    pub input: Option<Value>,
    /// The call that a `tool_result` block answers.
    pub tool_use_id: Option<String>,
    /// The parts inside a `tool_result` or `search_result` block.
    pub content: Option<Value>,
    /// The tool that a `tool_reference` block makes available.
    pub tool_name: Option<String>,
    /// The data of a `document` block, or the address of a `search_result` block.
    pub source: Option<Value>,
    pub title: Option<String>,
}

/// What to do with a part that is not text, such as an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnMedia {
    /// The user has just sent it, and should learn that the model cannot read it.
    Refuse,
    /// It is in a tool's result or earlier in the history. The client would send it again with every request, so a
    /// refusal would end the conversation. A line of text takes its place.
    Omit,
}

/// The text of `content`, with its parts joined by newlines. `key` names it in errors.
pub fn text(content: Option<Content>, key: &str, on_media: OnMedia) -> Result<String> {
    let parts = match content {
        None => return Ok(String::new()),
        Some(StringOr::String(text)) => return Ok(text),
        Some(StringOr::Other(parts)) => parts,
    };
    let mut texts = Vec::with_capacity(parts.len());
    for (index, part) in parts.into_iter().enumerate() {
        texts.push(part.into_text(on_media).map_err(inside(format_args!("{key}[{index}]")))?);
    }
    Ok(texts.join("\n"))
}

/// The same for content that was kept as a [`Value`].
pub fn nested_text(content: Option<Value>, key: &str, on_media: OnMedia) -> Result<String> {
    text(content.map(|value| from_value(value, key)).transpose()?, key, on_media)
}

impl Part {
    /// The text that the model sees for this part.
    pub fn into_text(self, on_media: OnMedia) -> Result<String> {
        let kind = required(self.kind, "type")?;
        let mut source = self.source.unwrap_or_default();
        let body = match kind.as_str() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                return required(self.text, "text");
            }
            "refusal" => return required(self.refusal, "refusal"),
            "tool_reference" => return required(self.tool_name, "tool_name"),
            "document" if source["type"] == "text" => from_value(source["data"].take(), "source.data")?,
            "document" if source["type"] == "content" => {
                nested_text(Some(source["content"].take()), "source.content", on_media)?
            }
            "search_result" => {
                let address = source.as_str().unwrap_or_default();
                format!("{address}\n{}", nested_text(self.content, "content", on_media)?)
            }
            _ if on_media == OnMedia::Omit => return Ok(omission(&kind)),
            _ => return Err(Error::invalid_param("type", format!("is {:?}; {ONLY_TEXT}", printable(kind)))),
        };
        Ok(match self.title {
            Some(title) => format!("{title}\n{body}"),
            None => body,
        })
    }
}

/// The line that stands for a part of the type `kind`.
pub fn omission(kind: &str) -> String {
    let known = ["image", "audio", "video", "document", "file"].into_iter().find(|noun| kind.contains(noun));
    format!("[{} omitted: this model reads only text]", known.unwrap_or("content"))
}
