//! A reply as a list of blocks that open, grow and close, which is how responses and Anthropic's messages stream it.
//! The same two APIs send the history back in blocks, and the functions at the end join those into messages.

use serde_json::Value;

use super::Update;
use super::responder::new_id;
use crate::chat::{Conversation, Message, Reply, ReplyEvent, Role};

#[derive(Clone, Debug, PartialEq)]
pub enum BlockKind {
    Reasoning,
    Text,
    Call { name: String },
}

pub struct Block {
    pub kind: BlockKind,
    /// Each API puts a prefix before this.
    pub id: String,
    /// The reasoning, the text, or the JSON of a call's arguments.
    pub text: String,
    /// Whether the block has closed with its end missing.
    pub is_cut_short: bool,
}

/// What has happened to the block at an index.
pub enum BlockChange {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

pub struct Blocks {
    pub list: Vec<Block>,
    /// This is empty until the reply is done.
    pub reply: Reply,
    hides_reasoning: bool,
}

impl Blocks {
    pub fn new(hides_reasoning: bool) -> Self {
        Self { list: Vec::new(), reply: Reply::default(), hides_reasoning }
    }

    pub fn apply(&mut self, update: Update) -> Vec<BlockChange> {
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
            match event {
                ReplyEvent::Reasoning(_) if self.hides_reasoning => {}
                ReplyEvent::Reasoning(text) => self.continue_or_open(BlockKind::Reasoning, text, &mut changes),
                ReplyEvent::Text(text) => self.continue_or_open(BlockKind::Text, text, &mut changes),
                ReplyEvent::Call(name) => self.open(BlockKind::Call { name }, &mut changes),
                ReplyEvent::Arguments(json) => self.grow(json, &mut changes),
                ReplyEvent::Done(_) => {}
            }
        }
        // The decoder may be done a token before the engine is, and only the last update says how the reply ended.
        if self.reply.finish_reason.is_some() {
            self.close(&mut changes);
        }
        changes
    }

    fn continue_or_open(&mut self, kind: BlockKind, text: String, changes: &mut Vec<BlockChange>) {
        if self.list.last().is_none_or(|last| last.kind != kind) {
            self.open(kind, changes);
        }
        self.grow(text, changes);
    }

    fn open(&mut self, kind: BlockKind, changes: &mut Vec<BlockChange>) {
        if let Some(last) = self.list.last_mut() {
            let is_object = |json: &str| json.parse::<Value>().is_ok_and(|value| value.is_object());
            last.is_cut_short = matches!(last.kind, BlockKind::Call { .. }) && !is_object(&last.text);
            changes.push(BlockChange::Closed(self.list.len() - 1));
        }
        changes.push(BlockChange::Opened(self.list.len()));
        self.list.push(Block { kind, id: new_id(""), text: String::new(), is_cut_short: false });
    }

    fn grow(&mut self, text: String, changes: &mut Vec<BlockChange>) {
        if let Some(last) = self.list.last_mut().filter(|_| !text.is_empty()) {
            last.text += &text;
            changes.push(BlockChange::Grew(self.list.len() - 1, text));
        }
    }

    /// Closes the last block of a reply that is done.
    fn close(&mut self, changes: &mut Vec<BlockChange>) {
        let Some(last) = self.list.last_mut() else { return };
        last.is_cut_short = match last.kind {
            BlockKind::Call { .. } => self.reply.tool_calls.last().is_some_and(|call| !call.is_complete),
            _ => self.reply.finish_reason == Some(crate::FinishReason::Length),
        };
        changes.push(BlockChange::Closed(self.list.len() - 1));
    }
}

/// The message that the history's next block of `role` belongs to. Templates expect one message for each turn.
pub fn turn_of(conversation: &mut Conversation, role: Role) -> &mut Message {
    let messages = &mut conversation.messages;
    if messages.last().is_none_or(|last| last.role != role) {
        messages.push(Message::new(role, ""));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

/// Appends `more` to `text`, after an empty line unless either is empty.
pub fn append_paragraph(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        *text += "\n\n";
    }
    *text += more;
}

/// Appends to the reasoning of the assistant's current turn.
pub fn append_reasoning(conversation: &mut Conversation, reasoning: &str) {
    let turn = turn_of(conversation, Role::Assistant);
    if !reasoning.is_empty() {
        append_paragraph(turn.reasoning.get_or_insert_default(), reasoning);
    }
}
