//! Leaves the oldest turns out of a conversation that has outgrown the context.

use super::{Chat, Conversation, ReplyDecoder, Role, Settings};
use crate::{Error, Request, RequestError, Result};

/// Old turns give way until a quarter of the context is left for the reply, or this many tokens.
const MAX_REPLY_ROOM: usize = 4096;

/// The assistant's next turn, from as much of a conversation as fits.
pub struct Fitted {
    pub request: Request,
    pub decoder: ReplyDecoder,
    /// How many of the oldest messages the model does not see. It always sees the opening system messages.
    pub dropped: usize,
}

/// How much of a conversation the model would see.
#[cfg(any(test, feature = "desktop"))]
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Fit {
    pub prompt_tokens: usize,
    /// This is as in [`Fitted`].
    pub dropped: usize,
}

impl Chat {
    /// As [`Chat::prepare`], without the fewest old turns that leave room for a reply. A turn starts at a user's
    /// message, and the last one is never dropped: if that alone fills the context, this fails.
    pub(crate) fn prepare_fitting(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        context: usize,
    ) -> Result<Fitted> {
        let (kept, dropped) = self.without_oldest_turns(conversation, settings, context);
        let (request, decoder) = self.prepare_within(&kept, settings, context)?;
        if request.ids().len() == context {
            return Err(Error::context_overflow(context, context));
        }
        Ok(Fitted { request, decoder, dropped })
    }

    /// Says beforehand what [`Chat::prepare_fitting`] would do. `None` means that the last message leaves no room.
    #[cfg(any(test, feature = "desktop"))]
    pub(crate) fn fit(&self, conversation: &Conversation, settings: &Settings, context: usize) -> Result<Option<Fit>> {
        let (kept, dropped) = self.without_oldest_turns(conversation, settings, context);
        match self.count_tokens(&kept, settings, context) {
            Ok(prompt_tokens) => Ok((prompt_tokens < context).then_some(Fit { prompt_tokens, dropped })),
            Err(Error::Request(RequestError::ContextOverflow { .. })) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns what is kept, and how many messages are not.
    fn without_oldest_turns(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        context: usize,
    ) -> (Conversation, usize) {
        let messages = &conversation.messages;
        let first = messages.iter().take_while(|message| message.role == Role::System).count();
        let mut turn_starts = vec![first];
        turn_starts.extend((first + 1..messages.len()).filter(|index| messages[*index].role == Role::User));
        let starting_at = |start: usize| {
            let mut kept = conversation.clone();
            kept.messages.drain(first..start);
            kept
        };
        let reply_room = settings.max_tokens.unwrap_or(usize::MAX).min(context / 4).clamp(1, MAX_REPLY_ROOM);
        // Any other error comes up again when the turn is prepared.
        let is_too_long = |start: &usize| match self.count_tokens(&starting_at(*start), settings, context) {
            Ok(tokens) => tokens + reply_room > context,
            Err(error) => matches!(error, Error::Request(RequestError::ContextOverflow { .. })),
        };

        let droppable = &turn_starts[..turn_starts.len() - 1];
        let must_drop = droppable.first().is_some_and(is_too_long);
        let start = turn_starts[if must_drop { droppable.partition_point(is_too_long) } else { 0 }];
        (starting_at(start), start - first)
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
        assert!(seen(6).unwrap_err().to_string().contains("fills the context of 6 tokens, leaving none"));
        let fit = |context| chat.fit(&conversation, &chat.settings(), context).unwrap();
        assert_eq!((fit(28), fit(6), fit(2)), (Some(Fit { prompt_tokens: 14, dropped: 4 }), None, None));
    }
}
