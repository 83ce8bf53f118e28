//! How much of a prompt later prompts are likely to start with.
//!
//! Templates rewrite history: many drop a reply's reasoning, and with it the end of the generation prompt. Only the
//! template knows how, so it is shown some made-up turns.

use super::{Conversation, Message, Role, Template, Tokenizer};

/// Reasoning and text. They start differently, so that no part of a made-up turn can count as shared.
const TURNS: [(Option<&str>, &str); 2] = [(Some("a"), "b"), (None, "c")];

/// A conversation rendered, with its tokens and the byte at which each ends.
pub struct Encoded<'a> {
    pub prompt: &'a str,
    pub ids: &'a [u32],
    pub ends: &'a [usize],
}

/// The numbers of tokens that stay in another conversation with the same system message, if the user edits their last
/// message, and whatever the assistant and the user say next.
pub fn bookmarks(template: &Template, tokenizer: &Tokenizer, conversation: &Conversation, it: &Encoded) -> Vec<usize> {
    let messages = &conversation.messages;
    let is_user = |message: &Message| message.role == Role::User;
    let mut cuts = Vec::from_iter(messages.iter().position(is_user));
    cuts.extend(messages.iter().rposition(is_user).into_iter().chain([messages.len()]));
    cuts.dedup();
    let bookmark = |cut: usize| {
        let bytes = shared_bytes(template, conversation, cut, it.prompt)?;
        let count = it.ends.iter().take_while(|end| **end <= bytes).count();
        // An ordinary token may merge with the text that follows it; an added one never does.
        let may_merge = !tokenizer.is_added(*it.ids[..count].last()?);
        Some(count - usize::from(may_merge)).filter(|count| *count > 0)
    };
    cuts.into_iter().filter_map(bookmark).collect()
}

/// Of `prompt` and any conversation that has the same messages before `cut`. `None` if the template refuses those.
fn shared_bytes(template: &Template, conversation: &Conversation, cut: usize, prompt: &str) -> Option<usize> {
    let mut shared = prompt.len();
    for (reasoning, text) in TURNS {
        let reply = Message { reasoning: reasoning.map(Into::into), ..Message::new(Role::Assistant, text) };
        let mut other = conversation.clone();
        other.messages.truncate(cut);
        other.messages.extend((cut == conversation.messages.len()).then_some(reply));
        other.messages.push(Message::new(Role::User, text));
        let other = template.render(&other).ok()?;
        shared = shared.min(prompt.bytes().zip(other.bytes()).take_while(|(one, other)| one == other).count());
    }
    Some(shared)
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::super::testing::{checkpoint, tokenizer_json};
    use super::super::{Chat, Conversation, Message, Role};

    /// The text before each bookmark.
    fn all_kept(template: &str, messages: &[(Role, &str)]) -> Vec<String> {
        let (_folder, checkpoint) =
            checkpoint(&[("tokenizer.json", &tokenizer_json()), ("chat_template.jinja", template)]);
        let chat = block_on(Chat::load(&checkpoint)).unwrap();
        let conversation = Conversation::new(messages.iter().map(|(role, text)| Message::new(*role, *text)).collect());
        let (request, _) = chat.prepare(&conversation, &chat.settings()).unwrap();
        request.bookmarks.iter().map(|count| chat.tokenizer().decode(&request.ids()[..*count]).unwrap()).collect()
    }

    /// What the turn after a chat's first starts with.
    fn kept(template: &str) -> Option<String> {
        all_kept(template, &[(Role::User, "hé")]).pop().filter(|text| text.contains("hé"))
    }

    #[test]
    fn the_system_message_and_the_history_have_their_own() {
        let messages = [(Role::System, "s"), (Role::User, "u"), (Role::Assistant, "a"), (Role::User, "v")];
        let found = all_kept("{% for m in messages %}<s>{{ m.content }}{% endfor %}<s>", &messages);
        assert_eq!(found, ["<s>s<s>", "<s>s<s>u<s>a<s>", "<s>s<s>u<s>a<s>v<s>"]);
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
