//! Writes files on a thread of its own, since a disk that is busy with a download can take seconds over one.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use eframe::egui::Context;
use tokio::sync::watch;

use super::versioned::{Versioned, encode};
use crate::desktop::problem::Problem;
use crate::runtime::conversation::Conversation;
use crate::{Error, Result, atomic};

/// The saver pauses after each round, so that typing does not cost a write for every key.
const PAUSE: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

enum Change {
    Write(String),
    /// The terminal chat may have added turns to the file meanwhile, and those stay.
    Merge(Box<Conversation>),
    Delete,
}

type FileChange = (PathBuf, Change);

/// The handle of the saving thread. What cannot be written is tried again until it can. Dropping the saver waits for one last round.
pub struct Saver {
    changes: Sender<FileChange>,
    failure: watch::Receiver<Option<Problem>>,
    _thread: JoinOnDrop,
}

impl Saver {
    pub fn start(window: &Context) -> Self {
        let (changes, inbox) = mpsc::channel();
        let (report, failure) = watch::channel(None);
        let window = window.clone();
        let thread = std::thread::spawn(move || {
            save_until_dropped(&inbox, |failure| {
                if report.send_replace(failure.clone()) != failure {
                    window.request_repaint();
                }
            });
        });
        Self { changes, failure, _thread: JoinOnDrop(Some(thread)) }
    }

    pub fn save(&self, path: PathBuf, contents: &impl Versioned) {
        drop(self.changes.send((path, Change::Write(encode(contents)))));
    }

    pub fn save_conversation(&self, path: PathBuf, conversation: Conversation) {
        drop(self.changes.send((path, Change::Merge(conversation.into()))));
    }

    pub fn delete(&self, path: PathBuf) {
        drop(self.changes.send((path, Change::Delete)));
    }

    /// Says why something is still unsaved.
    pub fn failure(&self) -> Option<Problem> {
        self.failure.borrow().clone()
    }
}

fn save_until_dropped(inbox: &Receiver<FileChange>, report: impl Fn(Option<Problem>)) {
    let mut pending = BTreeMap::new();
    loop {
        let first = inbox.recv_timeout(RETRY_PAUSE);
        let is_last_round = matches!(first, Err(RecvTimeoutError::Disconnected));
        pending.extend(first.into_iter().chain(inbox.try_iter()));
        let mut failure = None;
        pending.retain(|path, change| match apply(path, change) {
            Ok(()) => false,
            Err(error) => {
                failure = Some(error.into());
                true
            }
        });
        report(failure);
        if is_last_round {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}

fn apply(path: &Path, change: &mut Change) -> Result<()> {
    match change {
        Change::Write(text) => atomic::write_private(path, text),
        Change::Merge(conversation) => {
            if let Ok(saved) = Conversation::read(path) {
                conversation.merge(&saved);
            }
            atomic::write_private(path, conversation.to_json())
        }
        Change::Delete => match fs::remove_file(path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(path)(cause)),
            _ => Ok(()),
        },
    }
}

/// A thread that is joined when this is dropped. It must come after the sender that keeps the thread going.
struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}
