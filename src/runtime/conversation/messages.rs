//! A conversation as the messages that a model sees.

use super::{Conversation, Question, Turn};
use crate::chat::{self, Message, Role};

impl Conversation {
    /// Returns what the model is to answer: the branch, up to its last question.
    pub fn for_model(&self) -> chat::Conversation {
        match self.last_turn() {
            Some(last) => self.for_model_with(&last.question, Some(&last.id)),
            None => self.for_model_with(&Question::default(), None),
        }
    }

    /// Returns what the model would have to answer after [`Conversation::ask`] with the same arguments.
    pub fn for_model_with(&self, question: &Question, instead_of: Option<&str>) -> chat::Conversation {
        let mut messages = self.messages_of(&self.branch_to(self.parent_of_new_turn(instead_of)));
        messages.push(Message::new(Role::User, question.with_files()));
        let mut conversation = chat::Conversation::new(messages);
        // Some templates, such as Gemma 4's, leave reasoning off unless it is asked for.
        conversation.thinking = Some(self.style.reasons);
        conversation
    }

    /// Returns the system prompt and these turns, without those that the model refused.
    fn messages_of(&self, turns: &[&Turn]) -> Vec<Message> {
        let mut messages = Vec::new();
        let system_prompt = self.style.system_prompt.trim();
        if !system_prompt.is_empty() {
            messages.push(Message::new(Role::System, system_prompt));
        }
        for Turn { question, answer, .. } in turns.iter().filter(|turn| !turn.answer.is_refusal()) {
            let mut reply = Message::new(Role::Assistant, &answer.text);
            reply.reasoning = Some(answer.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
            messages.extend([Message::new(Role::User, question.with_files()), reply]);
        }
        messages
    }
}
