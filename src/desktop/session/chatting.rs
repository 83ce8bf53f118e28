//! What a session does with conversations.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Session, TaskOutcome};
use crate::desktop::reply::Reply;
use crate::runtime::conversation::{Attachment, Conversation, Ending, Question, now};
use crate::runtime::text_file;
use crate::{Error, Result, atomic};

/// A reply is saved this often while it comes, so that a crash loses little of it.
const REPLY_SAVE_PAUSE: Duration = Duration::from_secs(2);

impl Session {
    /// Says why nothing can be asked now, if that is so.
    pub fn why_not_ask(&self) -> Option<&'static str> {
        match (&self.model, &self.reply) {
            (_, Some(_)) if self.turn_under_way().is_some() => Some("Wait for the reply, or stop it"),
            (_, Some(_)) => Some("Another chat is being answered"),
            (None, _) if self.loading.is_some() => Some("The model is still loading"),
            (None, _) => Some("Load a model to send"),
            (Some(_), None) => None,
        }
    }

    /// Says why the open conversation's draft cannot be sent, if that is so.
    pub fn why_not_send(&mut self) -> Option<&'static str> {
        let conversation = self.history.current();
        let is_too_long =
            self.model.as_mut().is_some_and(|it| it.is_too_long(&self.window, conversation, conversation.draft()));
        self.why_not_ask().or(is_too_long.then_some("Too long for the model's context"))
    }

    /// Returns the turn of the open conversation that is being answered.
    pub fn turn_under_way(&self) -> Option<&str> {
        self.reply.as_ref().filter(|reply| reply.conversation == *self.history.open_id()).map(|reply| &*reply.turn)
    }

    pub fn send_draft(&mut self) {
        let question = self.history.current().draft().clone();
        if self.why_not_send().is_none() && !question.is_empty() {
            self.history.edit_current().set_draft(Question::default(), now());
            self.ask(question, None);
        }
    }

    /// Asks a question in the open conversation: at its end, or as another version of a turn.
    pub fn ask(&mut self, question: Question, instead_of: Option<&str>) {
        let (Some(model), None) = (&self.model, &self.reply) else { return };
        let (id, conversation) = (self.history.open_id().clone(), self.history.edit_current());
        let turn = conversation.ask(question, instead_of, now());
        self.reply = Some(Reply::start(&self.window, model, id, conversation, turn));
    }

    /// Stops the reply, and keeps what has come of it.
    pub fn stop(&mut self) {
        self.advance_reply();
        if let Some(reply) = self.reply.take()
            && let Some(answer) = self.history.edit(&reply.conversation).and_then(|it| it.answer_mut(&reply.turn))
        {
            answer.ending = Ending::Stopped;
        }
    }

    /// Adds files to the open conversation's draft, once the user has chosen them and they are read.
    pub fn attach(&mut self, paths: impl Future<Output = Result<Vec<PathBuf>>> + Send + 'static) {
        let id = self.history.open_id().clone();
        self.spawn_task(async move || {
            Ok(TaskOutcome::Files(id, paths.await?.iter().map(|it| read_attachment(it)).collect()))
        });
    }

    /// Writes `text`, if the user chooses a place.
    pub fn export(&mut self, text: String, path: impl Future<Output = Result<Option<PathBuf>>> + Send + 'static) {
        self.spawn_task(async move || {
            path.await?.map(|path| atomic::write_private(&path, &text)).transpose().map(|_| TaskOutcome::Nothing)
        });
    }

    /// Opens an exported conversation, if the user chooses one.
    pub fn import(&mut self, path: impl Future<Output = Result<Option<PathBuf>>> + Send + 'static) {
        self.spawn_task(async move || {
            let conversation = path.await?.map(|path| Conversation::read(&path)).transpose()?;
            Ok(conversation.map_or(TaskOutcome::Nothing, |it| TaskOutcome::Imported(it.into())))
        });
    }

    /// A reply also ends when its turn or its conversation has been deleted.
    pub(super) fn advance_reply(&mut self) {
        let Some(reply) = &mut self.reply else { return };
        let answer = self.history.edit_unsaved(&reply.conversation).and_then(|it| it.answer_mut(&reply.turn));
        let is_done = answer.is_none_or(|answer| reply.write_to(answer));
        if is_done || reply.saved.elapsed() > REPLY_SAVE_PAUSE {
            self.history.edit(&reply.conversation);
            reply.saved = Instant::now();
        }
        self.reply.take_if(|_| is_done);
    }
}

fn read_attachment(path: &Path) -> Result<Attachment> {
    // Opening a pipe would wait for ever.
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::request(format!("{} is not a file; text files and PDFs can be attached", path.display())));
    }
    Attachment::from_text(&path.file_name().unwrap_or_default().to_string_lossy(), text_file::read(path)?)
}
