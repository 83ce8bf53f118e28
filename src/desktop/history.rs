//! The saved conversations.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::problem::Problem;
use super::storage::Saver;
use crate::Error;
use crate::runtime::conversation::{Conversation, Style, now};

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
            match Conversation::read(&path) {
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
        self.add(Conversation::new(style.clone(), now()));
    }

    /// Opens a conversation from a file. If it is already here, the two are joined.
    pub fn import(&mut self, imported: Conversation) {
        match self.conversations.iter().find(|(_, known)| known.id == imported.id) {
            Some((id, _)) => self.open = id.clone(),
            None => self.add(imported.clone()),
        }
        self.edit_current().restore(&imported);
    }

    fn add(&mut self, conversation: Conversation) {
        // A file that could not be read may have the usual name, and must stay as it is.
        let names = (0..).map(|number| format!("{}{}.json", conversation.id, "+".repeat(number)));
        let mut paths = names.map(|name| self.folder.join(name));
        self.open =
            paths.find(|path| !path.exists() && !self.conversations.contains_key(path)).expect("some name is free");
        self.conversations.insert(self.open.clone(), conversation);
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
                Some(conversation) if !conversation.is_blank() => saver.save_conversation(id, conversation.clone()),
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
