//! Leaves the oldest turns out of a conversation that has outgrown the context.

use super::{Chat, Conversation, ReplyDecoder, Role, Settings};
use crate::{Error, Request, Result};

/// Old turns give way until a quarter of the context is left for the reply, or this many tokens.
const MOST_REPLY_ROOM: usize = 4096;

/// The assistant's next turn, from as much of a conversation as fits.
pub struct Fitted {
    pub request: Request,
    pub decoder: ReplyDecoder,
    /// How many of the oldest messages the model does not see, not counting the system's, which it always does.
    pub dropped: usize,
}

impl Chat {
    /// As [`Chat::prepare`], without the fewest old turns that leave room for a reply. A turn starts at a message of
    /// the user's, and the last one is never dropped: if that alone fills the context, this fails.
    pub(crate) fn prepare_fitting(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        context: usize,
    ) -> Result<Fitted> {
        let messages = &conversation.messages;
        let first = messages.iter().take_while(|message| message.role == Role::System).count();
        let later_starts = (first + 1..messages.len()).filter(|index| messages[*index].role == Role::User);
        let starts: Vec<usize> = [first].into_iter().chain(later_starts).collect();
        let from = |start: usize| {
            let mut kept = conversation.clone();
            kept.messages.drain(first..start);
            let (request, decoder) = self.prepare_within(&kept, settings, context)?;
            Ok(Fitted { request, decoder, dropped: start - first })
        };
        let reply_room = settings.max_tokens.unwrap_or(usize::MAX).min(context / 4).clamp(1, MOST_REPLY_ROOM);
        let is_too_long = |attempt: &Result<Fitted>| match attempt {
            Ok(fitted) => fitted.request.ids().len() + reply_room > context,
            Err(error) => matches!(error, Error::Request(crate::RequestError::ContextOverflow { .. })),
        };

        let mut attempt = from(first);
        if starts.len() > 1 && is_too_long(&attempt) {
            let too_early = starts[1..starts.len() - 1].partition_point(|start| is_too_long(&from(*start)));
            attempt = from(starts[1 + too_early]);
        }
        match attempt {
            Ok(fitted) if fitted.request.ids().len() < context => Ok(fitted),
            Ok(fitted) => Err(Error::context_overflow(fitted.request.ids().len(), context)),
            failure => failure,
        }
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::super::Message;
    use super::super::testing::{checkpoint, tokenizer_json};
    use super::*;

    #[test]
    fn whole_turns_go_oldest_first_and_the_system_message_stays() {
        let template = "{% for message in messages %}{{ message.content }}{% endfor %}";
        let (_folder, files) = checkpoint(&[("tokenizer.json", &tokenizer_json()), ("chat_template.jinja", template)]);
        let chat = block_on(Chat::load(&files)).unwrap();
        let roles = [Role::System].into_iter().chain([Role::User, Role::Assistant].into_iter().cycle());
        let huge = "h".repeat(1000);
        let texts = ["SS", &huge, "H", "aaaa", "AAAA", "bbbb", "BBBB", "cccc"];
        let conversation = Conversation::new(roles.zip(texts).map(|(role, text)| Message::new(role, text)).collect());
        let seen = |context| {
            let fitted = chat.prepare_fitting(&conversation, &chat.settings(), context)?;
            Ok::<_, Error>((fitted.dropped, chat.tokenizer().decode(fitted.request.ids())?))
        };
        assert_eq!(seen(2000).unwrap().0, 0);
        assert_eq!(seen(29).unwrap(), (2, "SSaaaaAAAAbbbbBBBBcccc".into()));
        assert_eq!(seen(28).unwrap(), (4, "SSbbbbBBBBcccc".into()));
        assert_eq!(seen(7).unwrap(), (6, "SScccc".into()));
        assert!(seen(6).unwrap_err().to_string().contains("no room for a reply in the context of 6 tokens"));
    }
}
