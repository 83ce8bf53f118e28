//! How much of a prompt the next turn's prompt starts with.
//!
//! Templates rewrite history: many drop a reply's reasoning, and with it the end of the generation prompt. Only the
//! template knows how, so it is shown some made-up next turns.

use super::{Conversation, Message, Role, Template, Tokenizer};
use crate::Result;

/// Reasoning and text. They start differently, so that no part of a reply can count as shared.
const REPLIES: [(Option<&str>, &str); 2] = [(Some("a"), "b"), (None, "c")];

/// The number of leading `ids` that stay whatever the assistant and the user say next. `prompt` is `conversation`
/// rendered, and `ids` are its tokens. `None` if no token stays, or the template refuses a further turn.
pub fn shared_tokens(
    template: &Template,
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    prompt: &str,
    ids: &[u32],
) -> Result<Option<usize>> {
    let mut shared = prompt;
    for (reasoning, text) in REPLIES {
        let reply = Message { reasoning: reasoning.map(Into::into), ..Message::new(Role::Assistant, text) };
        let mut next = conversation.clone();
        next.messages.extend([reply, Message::new(Role::User, text)]);
        let Ok(next) = template.render(&next) else { return Ok(None) };
        shared = &shared[..shared.floor_char_boundary(common_length(shared.as_bytes(), next.as_bytes()))];
    }
    let count = if shared == prompt { ids.len() } else { common_length(ids, &tokenizer.encode(shared)?) };
    // An ordinary token may merge with the text that follows it; an added one never does.
    let may_merge = ids[..count].last().is_some_and(|id| !tokenizer.is_added(*id));
    Ok(Some(count - usize::from(may_merge)).filter(|count| *count > 0))
}

fn common_length<T: PartialEq>(left: &[T], right: &[T]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::super::testing::{checkpoint, tokenizer_json};
    use super::super::{Chat, Conversation, Message, Role};
    use crate::Prompt;

    /// The text before the bookmark of a chat's first turn.
    fn kept(template: &str) -> Option<String> {
        let (_folder, checkpoint) =
            checkpoint(&[("tokenizer.json", &tokenizer_json()), ("chat_template.jinja", template)]);
        let chat = block_on(Chat::load(&checkpoint)).unwrap();
        let conversation = Conversation::new(vec![Message::new(Role::User, "hé")]);
        let (request, _) = chat.prepare(&conversation, &chat.settings()).unwrap();
        let Prompt::Ids(ids) = &request.prompt else { panic!("expected ids") };
        request.bookmark.map(|count| chat.tokenizer().decode(&ids[..count]).unwrap())
    }

    /// A template that writes `past_reply` for an assistant's message `m`, and `opening` to ask for a reply.
    fn template(past_reply: &str, opening: &str) -> String {
        let turns = "{% for m in messages %}{% if m.role == 'user' %}<s>{{ m.content }}</s>{% else %}";
        [turns, past_reply, "</s>{% endif %}{% endfor %}", opening].concat()
    }

    #[test]
    fn it_ends_where_a_template_rewrites_the_reply() {
        let dropping = template("<s>AI:<think></think>{{ m.content }}", "<s>AI:<think>{{ '\n' }}");
        assert_eq!(kept(&dropping).unwrap(), "<s>hé</s><s>AI:<think>");
        // The two tags share their first character and no token.
        assert_eq!(kept(&template("<s></think>{{ m.content }}", "<s><think>")).unwrap(), "<s>hé</s><s>");
    }

    #[test]
    fn it_holds_for_a_reply_with_or_without_reasoning() {
        let reply = "<s>{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}";
        assert_eq!(kept(&template(reply, "<s><think>")).unwrap(), "<s>hé</s><s>");
        assert_eq!(kept(&template(reply, "<s></think>")).unwrap(), "<s>hé</s><s>");
    }

    #[test]
    fn a_last_token_that_could_merge_with_the_reply_is_left_out() {
        assert_eq!(kept(&template("<s>AI: {{ m.content }}", "<s>AI: ")).unwrap(), "<s>hé</s><s>AI:");
        assert_eq!(kept(&template("<s>{{ m.content }}", "<s>")).unwrap(), "<s>hé</s><s>");
    }

    #[test]
    fn there_is_none_if_nothing_stays_or_no_turn_can_follow() {
        assert_eq!(kept("{{ messages[-1].content }}"), None);
        assert_eq!(kept(&template("{{ raise_exception('one turn only') }}", "<s>")), None);
    }
}
