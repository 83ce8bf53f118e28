//! Predicts how much of a prompt later prompts will start with, so that the prefix cache can keep the state there.
//!
//! Templates rewrite history: many drop a reply's reasoning, and with it the end of the generation prompt. Only the
//! template knows how, so it is shown some made-up turns.

use super::prompt::PromptTokens;
use super::template::Adaptation;
use super::{Conversation, Message, Role, Template, Tokenizer};

/// The reasoning and the text of two made-up turns. They start differently, so that no part of one can count as shared.
const MADE_UP_TURNS: [(Option<&str>, &str); 2] = [(Some("a"), "b"), (None, "c")];

/// The numbers of tokens of `prompt` that are shared with three kinds of later prompt: another conversation with the
/// same system message, this one with the user's last message edited, and this one after the next turn.
pub fn bookmarks(
    template: &Template,
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    prompt: &str,
    tokens: &PromptTokens,
) -> Vec<usize> {
    let messages = &conversation.messages;
    let is_user = |message: &Message| message.role == Role::User;
    let mut kept_counts = Vec::from_iter(messages.iter().position(is_user));
    kept_counts.extend(messages.iter().rposition(is_user));
    kept_counts.push(messages.len());
    kept_counts.dedup();

    let bookmark = |kept_messages: usize| {
        let bytes = shared_bytes(template, conversation, kept_messages, prompt)?;
        let count = tokens.ends.iter().take_while(|end| **end <= bytes).count();
        // An ordinary token may merge with the text that follows it. An added one never does.
        let may_merge = !tokenizer.is_added(*tokens.ids[..count].last()?);
        Some(count - usize::from(may_merge)).filter(|count| *count > 0)
    };
    kept_counts.into_iter().filter_map(bookmark).collect()
}

/// The bytes that `prompt` shares with any conversation that has the same first `kept_messages` messages. It is `None`
/// if the template refuses such conversations.
fn shared_bytes(template: &Template, conversation: &Conversation, kept_messages: usize, prompt: &str) -> Option<usize> {
    let mut other = Conversation { continue_final_message: false, ..conversation.clone() };
    let mut shared = prompt.len();
    for (reasoning, text) in MADE_UP_TURNS {
        other.messages.truncate(kept_messages);
        if kept_messages == conversation.messages.len() {
            let reasoning = reasoning.map(String::from);
            other.messages.push(Message { reasoning, ..Message::new(Role::Assistant, text) });
        }
        other.messages.push(Message::new(Role::User, text));
        let other_prompt = template.render_adapted(&other, Adaptation::MessagesAndTools).ok()?.text;
        shared = shared.min(prompt.bytes().zip(other_prompt.bytes()).take_while(|(one, other)| one == other).count());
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
