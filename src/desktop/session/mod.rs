//! What the app knows and does, apart from how it looks.

mod chatting;
mod loading;

use std::sync::Arc;

use eframe::egui::Context;
pub use loading::gpu_label;

use super::conversation::Attachment;
use super::history::{ConversationId, History};
use super::models::{GpuLease, Kept, Library, Loaded, Loading};
use super::preferences::Preferences;
use super::problem::Problem;
use super::reply::Reply;
use super::storage::{DataFolder, Saver, versioned};
use super::task::Task;
use crate::weights::Hub;
use crate::{DeviceSummary, Result};

pub struct Session {
    pub history: History,
    pub preferences: Preferences,
    pub model: Option<Loaded>,
    pub loading: Option<Loading>,
    pub reply: Option<Reply>,
    /// Shown until they are dismissed.
    pub problems: Vec<Problem>,
    /// What is on the disk, as of the last look.
    pub kept: Vec<Kept>,
    /// As they were before any model took their memory. `None` until they have been listed.
    pub gpus: Option<Vec<DeviceSummary>>,
    /// Whether the API is switched on. It follows from one model to the next.
    pub serves: bool,

    window: Context,
    library: Arc<Library>,
    lease: GpuLease,
    gpu_memory: Option<u64>,
    chores: Vec<Task<Finding>>,
    /// `None` if the file could not be read, and so must not be overwritten.
    saved_preferences: Option<Preferences>,
    saver: Saver,
    /// Last, so that it stays locked until all is saved.
    folder: DataFolder,
}

/// What a chore comes back with.
enum Finding {
    Nothing,
    Gpus(Vec<DeviceSummary>),
    Kept(Vec<Kept>),
    Files(ConversationId, Vec<Result<Attachment>>),
}

impl Session {
    pub fn start(window: &Context, folder: DataFolder, hub: Hub, lease: GpuLease, gpu_memory: Option<u64>) -> Self {
        let mut problems = Vec::new();
        let read =
            if folder.settings.exists() { versioned::read(&folder.settings) } else { Ok(Preferences::default()) };
        let advice = "Until then, changes to the settings are not saved.";
        let saved_preferences = read.map_err(|error| problems.push(Problem { advice, ..error.into() })).ok();
        let preferences: Preferences = saved_preferences.clone().unwrap_or_default();
        let mut session = Self {
            history: History::read(&folder.conversations, &preferences.style, &mut problems),
            preferences,
            model: None,
            loading: None,
            reply: None,
            problems,
            kept: Vec::new(),
            gpus: None,
            serves: false,
            window: window.clone(),
            library: Arc::new(Library::new(hub, &folder.models)),
            lease,
            gpu_memory,
            chores: Vec::new(),
            saved_preferences,
            saver: Saver::start(window),
            folder,
        };
        session.begin(async || Ok(Finding::Gpus(crate::devices().await)));
        session.look_at_disk();
        session
    }

    /// Takes in what the threads have done. Call it before each frame.
    pub fn advance(&mut self) {
        let mut findings = Vec::new();
        self.chores.retain_mut(|chore| chore.outcome().map(|finding| findings.push(finding)).is_none());
        findings.into_iter().for_each(|finding| self.take_in(finding));
        self.advance_reply();
        // Last, since it may be waiting for either.
        if let Err(error) = self.advance_loading() {
            self.cancel_loading();
            self.report(error);
        }
        self.save();
    }

    /// Call it after each frame.
    pub fn save(&mut self) {
        self.history.save_changes(&self.saver);
        if let Some(saved) = self.saved_preferences.as_mut().filter(|saved| **saved != self.preferences) {
            saved.clone_from(&self.preferences);
            self.saver.save(self.folder.settings.clone(), saved);
        }
    }

    pub fn save_failure(&self) -> Option<Problem> {
        self.saver.failure()
    }

    pub fn report(&mut self, problem: impl Into<Problem>) {
        let problem = problem.into();
        self.problems.retain(|earlier| *earlier != problem);
        self.problems.push(problem);
    }

    fn begin(&mut self, chore: impl AsyncFnOnce() -> Result<Finding> + Send + 'static) {
        self.chores.push(Task::spawn(&self.window, async move |_| chore().await));
    }

    fn take_in(&mut self, finding: Result<Finding>) {
        match finding {
            Ok(Finding::Nothing) => {}
            Ok(Finding::Gpus(gpus)) => self.gpus = Some(gpus),
            Ok(Finding::Kept(kept)) => self.kept = kept,
            Ok(Finding::Files(id, files)) => {
                let files: Vec<_> = files.into_iter().filter_map(|it| it.map_err(|it| self.report(it)).ok()).collect();
                if let Some(conversation) = self.history.edit(&id) {
                    conversation.draft.files.extend(files);
                }
            }
            Err(error) => self.report(error),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop();
        self.save();
    }
}
