//! Messages in, events out.
//!
//! A [`Chat`] turns a [`Conversation`] into a [`Request`] for the engine and a [`ReplyDecoder`] for the tokens that
//! come back. A server keeps one decoder for each request and steps the engine itself; [`ReplyStream`] does both for
//! a single reply. Nothing here touches the GPU, and only compiling a grammar starts a thread, which it waits for.

mod bookmark;
mod calls;
mod constraint;
mod conversation;
#[cfg(test)]
mod family_tests;
mod files;
#[cfg(any(feature = "cli", feature = "http", feature = "web"))]
pub(crate) mod fitting;
#[cfg(feature = "grammar")]
mod grammar;
mod prompt;
mod reply;
mod settings;
mod stream;
mod template;
#[cfg(test)]
pub(crate) mod testing;
mod tokenizer;

use std::borrow::Cow;

use calls::{CallFormat, Tool};
use constraint::OutputConstraint;
pub(crate) use conversation::ContentPart;
pub use conversation::{Conversation, Message, Role};
use prompt::RenderedPrompt;
#[cfg(feature = "cli")]
pub(crate) use prompt::preview;
use reply::ReplyStart;
pub use reply::{Reply, ReplyDecoder, ReplyEvent, ToolCall};
pub use settings::{Settings, ToolChoice};
pub use stream::ReplyStream;
use template::Adaptation;
pub use template::Template;
pub(crate) use tokenizer::DocumentFrame;
pub use tokenizer::Tokenizer;

use crate::printable::printable;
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
        Self::load_with_template(checkpoint, None).await
    }

    /// As [`Chat::load`], with any `template` in the place of the checkpoint's own.
    pub(crate) async fn load_with_template(checkpoint: &Checkpoint, template: Option<&str>) -> Result<Self> {
        let tokenizer = Tokenizer::load(checkpoint).await?;
        let template = Template::load_or_use(checkpoint, template).await?.paired_with(&tokenizer)?;
        let settings = Settings::load_for_template(checkpoint, &tokenizer, &template).await?;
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
    /// Text stays text: a special token that a message spells out is encoded as ordinary text, and so is a tag of the
    /// template in a user's or a tool's text. Messages that the template would refuse or leave out are rearranged, and
    /// if it knows of no tools, they are described in the system message. The request's
    /// [`bookmarks`](Request::bookmarks) cover the tokens that later turns are likely to start with.
    pub fn prepare(&self, conversation: &Conversation, settings: &Settings) -> Result<(Request, ReplyDecoder)> {
        self.prepare_within(conversation, settings, usize::MAX)
    }

    /// The length in tokens of the prompt that [`Chat::prepare`] would make, whatever the context holds. Counting may
    /// stop with [`RequestError::ContextOverflow`](crate::RequestError::ContextOverflow) after `limit` tokens.
    pub fn count_tokens(&self, conversation: &Conversation, settings: &Settings, limit: usize) -> Result<usize> {
        Tool::read_all(&conversation.tools)?;
        let shown = shown_to_model(conversation, settings);
        RenderedPrompt::new(&self.template, &shown, Adaptation::MessagesAndTools)?.count_tokens(&self.tokenizer, limit)
    }

    /// As [`Chat::prepare`], but refuses a prompt of more than `context` tokens without encoding all of it.
    pub(crate) fn prepare_within(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        context: usize,
    ) -> Result<(Request, ReplyDecoder)> {
        let Self { template, tokenizer, .. } = self;
        let tools = callable(conversation, &settings.tool_choice)?;
        let shown = shown_to_model(conversation, settings);
        let rendered = RenderedPrompt::new(template, &shown, Adaptation::MessagesAndTools)?;
        let (prompt, tokens) = (rendered.text(), rendered.encode(tokenizer, context)?);
        let bookmarks = bookmark::bookmarks(template, tokenizer, &shown, prompt, &tokens);
        let ids = tokens.ids;

        let format = template.call_format.unwrap_or(CallFormat::HERMES);
        let reasoning = template.reasoning_tags;
        let start = match conversation.messages.last().filter(|_| conversation.continue_final_message) {
            Some(message) => ReplyStart::of_continuation(prompt, &message.content, reasoning, template.has_reasoning),
            None => ReplyStart::of_new_turn(prompt, reasoning, template.has_reasoning),
        };
        let constraint = OutputConstraint { start, reasoning, format, tools: tools.into(), settings };
        let decoder = constraint.decoder(tokenizer, &ids)?;
        let request = Request { bookmarks, grammar: constraint.grammar(tokenizer)?, ..settings.request(ids)? };
        Ok((request, decoder))
    }
}

/// Fetches the grammar engine, if the next turn needs it. In a browser it is a module of its own.
#[cfg(all(feature = "web", target_arch = "wasm32"))]
pub(crate) async fn load_grammar_engine_for(conversation: &Conversation, settings: &Settings) -> Result<()> {
    let is_needed = constraint::needs_schema_grammar(settings, &callable(conversation, &settings.tool_choice)?);
    if is_needed { grammar::load_compiler().await } else { Ok(()) }
}

/// The conversation without its tools, if the settings hide them.
fn shown_to_model<'a>(conversation: &'a Conversation, settings: &Settings) -> Cow<'a, Conversation> {
    let mut shown = Cow::Borrowed(conversation);
    if settings.tool_choice == ToolChoice::None {
        shown.to_mut().tools.clear();
    }
    shown
}

/// The conversation's tools that `choice` leaves.
fn callable(conversation: &Conversation, choice: &ToolChoice) -> Result<Vec<Tool>> {
    let mut tools = Tool::read_all(&conversation.tools)?;
    let missing = match choice {
        ToolChoice::Auto => return Ok(tools),
        ToolChoice::None => return Ok(Vec::new()),
        ToolChoice::Required => "a call, and there are no `tools`".into(),
        ToolChoice::Named(name) => {
            tools.retain(|tool| tool.name == *name);
            format!("a call of {:?}, which is not among the `tools`", printable(name))
        }
    };
    if tools.is_empty() { Err(Error::invalid_param("tool_choice", format!("asks for {missing}"))) } else { Ok(tools) }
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
