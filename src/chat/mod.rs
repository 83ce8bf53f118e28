//! Messages in, events out.
//!
//! A [`Chat`] turns a [`Conversation`] into a [`Request`] for the engine and a [`ReplyDecoder`] for the tokens that
//! come back. A server keeps one decoder for each request and steps the engine itself; [`ReplyStream`] does both for
//! a single reply. Nothing here blocks, starts a thread or touches the GPU.

mod bookmark;
mod conversation;
mod files;
mod openai;
mod reply;
mod settings;
mod stream;
mod template;
#[cfg(test)]
mod testing;
mod tokenizer;

pub use conversation::{Conversation, Message, Role};
pub use reply::{Reply, ReplyDecoder, ReplyEvent};
pub use settings::Settings;
pub use stream::ReplyStream;
pub use template::Template;
pub use tokenizer::Tokenizer;

use crate::{Checkpoint, Request, Result};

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
    /// The request's [`bookmark`](Request::bookmark) covers the tokens that the turn after this one will start with.
    pub fn prepare(&self, conversation: &Conversation, settings: &Settings) -> Result<(Request, ReplyDecoder)> {
        let prompt = self.template.render(conversation)?;
        let ids = self.tokenizer.encode(&prompt)?;
        let bookmark = bookmark::shared_tokens(&self.template, &self.tokenizer, conversation, &prompt, &ids)?;
        let request = Request { bookmark, ..settings.request(ids)? };
        Ok((request, ReplyDecoder::for_turn(&self.tokenizer, &prompt, settings)?))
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
