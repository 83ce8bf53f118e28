//! The saved conversations.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::conversation::{Conversation, Style};
use super::problem::Problem;
use super::storage::{Saver, versioned};
use crate::{Error, Sampling};

/// A conversation is identified by its file's path.
pub type ConversationId = PathBuf;

pub struct History {
    folder: PathBuf,
    conversations: BTreeMap<ConversationId, Conversation>,
    /// The conversations that were edited or deleted since the last save.
    changed: BTreeSet<ConversationId>,
    open: ConversationId,
}

impl History {
    /// Opens the latest conversation. Files that cannot be read are named in `problems`, and left as they are.
    pub fn read(folder: &Path, style: &Style, problems: &mut Vec<Problem>) -> Self {
        let entries = fs::read_dir(folder).map_err(|cause| problems.push(Error::io(folder)(cause).into()));
        let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
        let mut conversations = BTreeMap::new();
        for path in paths.filter(|path| path.extension().is_some_and(|it| it == "json") && path.is_file()) {
            match versioned::read(&path) {
                Ok(conversation) => {
                    conversations.insert(path, conversation);
                }
                Err(error) => problems.push(error.into()),
            }
        }
        let mut history = Self { folder: folder.into(), conversations, changed: BTreeSet::new(), open: PathBuf::new() };
        history.open_latest(style);
        history
    }

    /// Returns the conversations that are not blank, the latest first.
    pub fn list(&self) -> Vec<(&ConversationId, &Conversation)> {
        let mut list: Vec<_> = self.conversations.iter().filter(|(_, it)| !it.is_blank()).collect();
        list.sort_by_key(|(id, conversation)| Reverse((conversation.updated, *id)));
        list
    }

    pub fn open_id(&self) -> &ConversationId {
        &self.open
    }

    pub fn get(&self, id: &ConversationId) -> Option<&Conversation> {
        self.conversations.get(id)
    }

    pub fn current(&self) -> &Conversation {
        &self.conversations[&self.open]
    }

    /// Returns the open conversation, and marks it to be saved.
    pub fn edit_current(&mut self) -> &mut Conversation {
        self.edit(&self.open.clone()).expect("a conversation is always open")
    }

    /// Returns a conversation that has not been deleted, and marks it to be saved.
    pub fn edit(&mut self, id: &ConversationId) -> Option<&mut Conversation> {
        self.changed.insert(id.clone());
        self.conversations.get_mut(id)
    }

    /// Returns a conversation for a change that need not be saved yet, such as one more token.
    pub fn edit_unsaved(&mut self, id: &ConversationId) -> Option<&mut Conversation> {
        self.conversations.get_mut(id)
    }

    pub fn open(&mut self, id: &ConversationId) {
        if self.conversations.contains_key(id) {
            self.open.clone_from(id);
        }
    }

    pub fn open_new(&mut self, style: &Style) {
        let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S%3f");
        self.open = self.folder.join(format!("{time}-{:08x}.json", Sampling::random_seed() as u32));
        self.conversations.insert(self.open.clone(), Conversation::new(style.clone()));
    }

    pub fn delete(&mut self, id: &ConversationId, style: &Style) {
        self.conversations.remove(id);
        self.changed.insert(id.clone());
        if *id == self.open {
            self.open_latest(style);
        }
    }

    pub fn save_changes(&mut self, saver: &Saver) {
        for id in std::mem::take(&mut self.changed) {
            match self.conversations.get(&id) {
                Some(conversation) if !conversation.is_blank() => saver.save(id, conversation),
                _ => saver.delete(id),
            }
        }
    }

    fn open_latest(&mut self, style: &Style) {
        match self.list().first() {
            Some((id, _)) => self.open = id.to_path_buf(),
            None => self.open_new(style),
        }
    }
}
