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
use crate::{Error, Result, atomic};

/// After each round, so that typing does not cost a write for every key.
const PAUSE: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// A file, with its new text, or with none if it is to be deleted.
type Order = (PathBuf, Option<String>);

/// What cannot be written is tried again until it can. Dropping the saver waits for one last round.
pub struct Saver {
    orders: Sender<Order>,
    failure: watch::Receiver<Option<Problem>>,
    _thread: Joined,
}

impl Saver {
    pub fn start(window: &Context) -> Self {
        let ((orders, inbox), (report, failure), window) = (mpsc::channel(), watch::channel(None), window.clone());
        let thread = std::thread::spawn(move || {
            obey(&inbox, |failure| {
                if report.send_replace(failure.clone()) != failure {
                    window.request_repaint();
                }
            });
        });
        Self { orders, failure, _thread: Joined(Some(thread)) }
    }

    pub fn save(&self, path: PathBuf, contents: &impl Versioned) {
        drop(self.orders.send((path, Some(encode(contents)))));
    }

    pub fn delete(&self, path: PathBuf) {
        drop(self.orders.send((path, None)));
    }

    /// Why something is still unsaved.
    pub fn failure(&self) -> Option<Problem> {
        self.failure.borrow().clone()
    }
}

fn obey(inbox: &Receiver<Order>, report: impl Fn(Option<Problem>)) {
    let mut pending = BTreeMap::new();
    loop {
        let first = inbox.recv_timeout(RETRY_PAUSE);
        let is_last_round = matches!(first, Err(RecvTimeoutError::Disconnected));
        pending.extend(first.into_iter().chain(inbox.try_iter()));
        let mut failure = None;
        pending.retain(|path, text| carry_out(path, text.as_deref()).map_err(|it| failure = Some(it.into())).is_err());
        report(failure);
        if is_last_round {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}

fn carry_out(path: &Path, text: Option<&str>) -> Result<()> {
    match text {
        Some(text) => atomic::write_private(path, text),
        None => match fs::remove_file(path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(path)(cause)),
            _ => Ok(()),
        },
    }
}

/// Waits for its thread when dropped. It must come after the sender that keeps the thread going.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}
