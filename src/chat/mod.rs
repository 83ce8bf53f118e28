//! Messages in, events out.
//!
//! A [`Chat`] turns a [`Conversation`] into a [`Request`] for the engine and a [`ReplyDecoder`] for the tokens that
//! come back. A server keeps one decoder for each request and steps the engine itself; [`ReplyStream`] does both for
//! a single reply. Nothing here blocks, starts a thread or touches the GPU.

mod bookmark;
mod calls;
mod conversation;
mod files;
#[cfg(any(feature = "desktop", feature = "web"))]
#[allow(dead_code, reason = "each window uses part of it")]
pub(crate) mod fitting;
#[cfg(feature = "grammar")]
mod grammar;
mod reply;
mod settings;
mod shape;
mod stream;
mod template;
#[cfg(test)]
pub(crate) mod testing;
mod tokenizer;

use std::borrow::Cow;

use bookmark::Encoded;
use calls::{CallFormat, Tool};
pub use conversation::{Conversation, Message, Role};
use reply::Thinking;
pub use reply::{Reply, ReplyDecoder, ReplyEvent, ToolCall};
pub use settings::{Settings, ToolChoice};
use shape::Shape;
pub use stream::ReplyStream;
pub use template::Template;
pub use tokenizer::Tokenizer;

use crate::weights::printable;
use crate::{Checkpoint, Error, Request, Result};

/// The text side of an instruction-tuned checkpoint: its template, its tokenizer and its default settings.
#[derive(Debug)]
pub struct Chat {
    template: Template,
    tokenizer: Tokenizer,
    settings: Settings,
}

impl Chat {
    /// Reads the checkpoint's text files, and none of its weights.
    pub async fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let tokenizer = Tokenizer::load(checkpoint).await?;
        let template = Template::load(checkpoint).await?;
        let settings = Settings::load(checkpoint, Some(&tokenizer)).await?;
        Ok(Self { template, tokenizer, settings })
    }

    /// The checkpoint's chat template.
    pub fn template(&self) -> &Template {
        &self.template
    }

    /// The checkpoint's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// A copy of the settings that the checkpoint recommends.
    pub fn settings(&self) -> Settings {
        self.settings.clone()
    }

    /// The request for the assistant's next turn, and the decoder for its tokens.
    ///
    /// The request's [`bookmarks`](Request::bookmarks) cover the tokens that later turns are likely to start with. If
    /// the template knows of no tools, they are described in the system message.
    pub fn prepare(&self, conversation: &Conversation, settings: &Settings) -> Result<(Request, ReplyDecoder)> {
        self.prepare_within(conversation, settings, usize::MAX)
    }

    /// The length in tokens of the prompt that [`Chat::prepare`] would make, whatever the context holds. Counting
    /// stops with [`RequestError::ContextOverflow`](crate::RequestError::ContextOverflow) after `limit` tokens.
    pub fn count_tokens(&self, conversation: &Conversation, settings: &Settings, limit: usize) -> Result<usize> {
        Ok(self.prepare_within(conversation, settings, limit)?.0.ids().len())
    }

    /// Refuses at once a prompt that is far longer than `context`.
    pub(crate) fn prepare_within(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        context: usize,
    ) -> Result<(Request, ReplyDecoder)> {
        let Self { template, tokenizer, .. } = self;
        let tools = &callable(conversation, &settings.tool_choice)?;
        let mut shown = Cow::Borrowed(conversation);
        if settings.tool_choice == ToolChoice::None {
            shown.to_mut().tools.clear();
        }
        if template.call_format.is_none() {
            shown = Cow::Owned(calls::with_tools_as_text(&shown));
        }
        let prompt = &template.render(&shown)?;
        tokenizer.check_length(prompt, context)?;
        let (ids, ends) = tokenizer.encode_with_ends(prompt)?;
        let bookmarks = bookmark::bookmarks(template, tokenizer, &shown, &Encoded { prompt, ids: &ids, ends: &ends });

        let format = template.call_format.unwrap_or(CallFormat::HERMES);
        let thinking = Thinking::after(prompt, template.has_reasoning);
        let must_call = matches!(settings.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let parallel_calls = settings.parallel_calls && !matches!(settings.tool_choice, ToolChoice::Named(_));
        let shape = Shape { thinking, schema: settings.schema.as_ref(), format, tools, must_call, parallel_calls };
        let request =
            Request { bookmarks, grammar: shape.grammar(tokenizer, &settings.end_tokens)?, ..settings.request(ids)? };
        Ok((request, ReplyDecoder::for_turn(tokenizer, thinking, (format, tools), settings)?))
    }
}

/// The conversation's tools that `choice` leaves.
fn callable(conversation: &Conversation, choice: &ToolChoice) -> Result<Vec<Tool>> {
    let mut tools: Vec<Tool> = conversation.tools.iter().map(Tool::read).collect::<Result<_>>()?;
    let missing = match choice {
        ToolChoice::Auto => return Ok(tools),
        ToolChoice::None => return Ok(Vec::new()),
        ToolChoice::Required => "a call, and there are no `tools`".into(),
        ToolChoice::Named(name) => {
            tools.retain(|tool| tool.name == *name);
            format!("a call of {:?}, which is not among the `tools`", printable(name))
        }
    };
    if tools.is_empty() {
        Err(Error::request(format!("the request's `tool_choice` asks for {missing}")))
    } else {
        Ok(tools)
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::testing::{checkpoint, tokenizer_json};
    use super::*;
    use crate::{FinishReason, Prompt};

    #[test]
    fn a_turn_has_one_bos_and_starts_where_the_template_left_it() {
        let (_folder, checkpoint) = checkpoint(&[
            ("tokenizer.json", &tokenizer_json()),
            ("tokenizer_config.json", r#"{"bos_token": "<s>", "eos_token": "</s>"}"#),
            ("chat_template.jinja", "{{ bos_token }}{{ messages[0].content }}<think>\n\n"),
        ]);
        let chat = block_on(Chat::load(&checkpoint)).unwrap();
        let conversation = Conversation::new(vec![Message::new(Role::User, "a")]);
        let (request, mut decoder) = chat.prepare(&conversation, &chat.settings()).unwrap();
        assert!(matches!(request.prompt, Prompt::Ids(ids) if ids == [256, 97, 258, 10]));
        assert_eq!(request.end_tokens, [257]);

        for id in chat.tokenizer().encode("why</think>so</s>").unwrap() {
            decoder.push(id).unwrap();
        }
        decoder.finish(FinishReason::Stop).unwrap();
        assert_eq!((&*decoder.reply().reasoning, &*decoder.reply().text), ("why", "so"));
    }
}
