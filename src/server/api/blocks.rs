//! A reply as a list of blocks that open, grow and close, which is how responses and Anthropic's messages stream it.

use super::{Update, new_id};
use crate::chat::{Conversation, Message, Reply, ReplyEvent, Role};

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    /// With the function's name.
    Call(String),
}

pub struct Block {
    pub kind: Kind,
    /// To follow a prefix.
    pub id: String,
    pub text: String,
}

/// Each has the block's index.
pub enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Default)]
pub struct Blocks {
    pub list: Vec<Block>,
    /// Once it is whole.
    pub reply: Reply,
}

impl Blocks {
    pub fn apply(&mut self, update: Update) -> Vec<Change> {
        let events = match update {
            Update::Prompt(_) => Vec::new(),
            Update::Token { events, .. } => events,
            Update::Done { events, reply, .. } => {
                self.reply = reply;
                events
            }
        };
        let mut changes = Vec::new();
        for event in events {
            let last = self.list.len().checked_sub(1);
            let unless_open = |kind| Some(kind).filter(|kind| self.list.last().is_none_or(|last| last.kind != *kind));
            let (opened, text) = match event {
                ReplyEvent::Reasoning(text) => (unless_open(Kind::Reasoning), text),
                ReplyEvent::Text(text) => (unless_open(Kind::Text), text),
                ReplyEvent::Call(name) => (Some(Kind::Call(name)), String::new()),
                ReplyEvent::Arguments(text) => (None, text),
                ReplyEvent::Done(_) => {
                    changes.extend(last.map(Change::Closed));
                    continue;
                }
            };
            if let Some(kind) = opened {
                changes.extend(last.map(Change::Closed).into_iter().chain([Change::Opened(self.list.len())]));
                self.list.push(Block { kind, id: new_id(""), text: String::new() });
            }
            if let Some(block) = self.list.last_mut().filter(|_| !text.is_empty()) {
                block.text += &text;
                changes.push(Change::Grew(self.list.len() - 1, text));
            }
        }
        changes
    }
}

/// The message that a request's next block of `role` belongs to. Templates expect one message for each turn.
pub fn turn_of(conversation: &mut Conversation, role: Role) -> &mut Message {
    let messages = &mut conversation.messages;
    if messages.last().is_none_or(|last| last.role != role) {
        messages.push(Message::new(role, ""));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

pub fn append_paragraph(text: &mut String, more: &str) {
    *text += if text.is_empty() || more.is_empty() { "" } else { "\n\n" };
    *text += more;
}
