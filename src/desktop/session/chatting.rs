//! What a session does with conversations.

use std::path::PathBuf;

use super::{Session, TaskOutcome};
use crate::atomic;
use crate::desktop::conversation::{Attachment, Conversation, Ending, Question};
use crate::desktop::history::ConversationId;
use crate::desktop::reply::Reply;

impl Session {
    pub fn can_ask(&self) -> bool {
        self.model.is_some() && self.reply.is_none()
    }

    /// Returns the turn of the open conversation that is being answered.
    pub fn turn_under_way(&self) -> Option<usize> {
        self.reply.as_ref().filter(|reply| reply.conversation == *self.history.open_id()).map(|reply| reply.turn)
    }

    pub fn send_draft(&mut self) {
        if self.can_ask() && !self.history.current().draft.is_empty() {
            let question = std::mem::take(&mut self.history.edit_current().draft);
            self.ask(question, None);
        }
    }

    /// Asks a question in the open conversation: at its end, or as another version of a turn.
    pub fn ask(&mut self, question: Question, instead_of: Option<usize>) {
        let (Some(model), None) = (&self.model, &self.reply) else { return };
        let (id, conversation) = (self.history.open_id().clone(), self.history.edit_current());
        let turn = conversation.ask(question, instead_of);
        self.reply = Some(Reply::start(&self.window, model, id, conversation, turn));
    }

    /// Stops the reply, and keeps what has come of it.
    pub fn stop(&mut self) {
        self.advance_reply();
        if let Some(reply) = self.reply.take()
            && let Some(conversation) = self.history.edit(&reply.conversation)
        {
            conversation.turns[reply.turn].answer.ending = Ending::Stopped;
        }
    }

    /// Deletes a turn of the open conversation, and all that followed it.
    pub fn delete_turn(&mut self, turn: usize) {
        // A reply goes by its turn's index, which is about to change.
        if self.turn_under_way().is_some() {
            self.stop();
        }
        self.history.edit_current().delete(turn);
    }

    /// Adds files to the open conversation's draft, once the user has chosen them and they are read.
    pub fn attach(&mut self, paths: impl Future<Output = Vec<PathBuf>> + Send + 'static) {
        let id = self.history.open_id().clone();
        self.spawn_task(async move || {
            Ok(TaskOutcome::Files(id, paths.await.iter().map(|it| Attachment::read(it)).collect()))
        });
    }

    /// Writes the conversation as Markdown, if the user chooses a place.
    pub fn export(&mut self, id: &ConversationId, path: impl Future<Output = Option<PathBuf>> + Send + 'static) {
        let Some(text) = self.history.get(id).map(Conversation::to_markdown) else { return };
        self.spawn_task(async move || {
            if let Some(path) = path.await {
                atomic::write_private(&path, &text)?;
            }
            Ok(TaskOutcome::Nothing)
        });
    }

    pub(super) fn advance_reply(&mut self) {
        let Some(reply) = &mut self.reply else { return };
        let conversation = self.history.edit_unsaved(&reply.conversation);
        if conversation.is_none_or(|conversation| reply.write_to(&mut conversation.turns[reply.turn].answer)) {
            self.history.edit(&reply.conversation);
            self.reply = None;
        }
    }
}
