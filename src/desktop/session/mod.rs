//! What the app knows and does, apart from how it looks.

mod chatting;
mod loading;

use std::sync::Arc;

use eframe::egui::Context;
pub use loading::gpu_label;

use super::history::{ConversationId, History};
use super::models::{Downloads, GpuLease, Loaded, Loading};
use super::preferences::Preferences;
use super::problem::Problem;
use super::reply::Reply;
use super::storage::{DataFolder, Saver, versioned};
use super::task::Task;
use crate::runtime::conversation::{Attachment, Conversation, now};
use crate::runtime::store::{Store, StoredModel};
use crate::{DeviceSummary, Result};

pub struct Session {
    pub history: History,
    pub preferences: Preferences,
    pub model: Option<Loaded>,
    pub loading: Option<Loading>,
    pub downloads: Downloads,
    pub reply: Option<Reply>,
    /// The problems that are shown until the user dismisses them, or something of their kind succeeds.
    pub problems: Vec<Problem>,
    /// The models on the disk, as of the last look.
    pub stored_models: Vec<StoredModel>,
    /// The GPUs as they were before any model took their memory, once they have been listed.
    pub gpus: Option<Vec<DeviceSummary>>,

    window: Context,
    pub store: Arc<Store>,
    lease: GpuLease,
    gpu_memory: Option<u64>,
    background_tasks: Vec<Task<TaskOutcome>>,
    /// The settings as last saved. This is `None` if the file could not be read, and so must not be overwritten.
    saved_preferences: Option<Preferences>,
    saver: Saver,
    /// The folder is dropped last, so that it stays locked until all is saved.
    folder: DataFolder,
}

/// What a background task comes back with.
enum TaskOutcome {
    Nothing,
    Gpus(Vec<DeviceSummary>),
    StoredModels(Vec<StoredModel>),
    Files(ConversationId, Vec<Result<Attachment>>),
    Imported(Box<Conversation>),
}

impl Session {
    pub fn start(window: &Context, folder: DataFolder, store: Store, lease: GpuLease, gpu_memory: Option<u64>) -> Self {
        let mut problems = Vec::new();
        let read =
            if folder.settings.exists() { versioned::read(&folder.settings) } else { Ok(Preferences::default()) };
        let advice = "Until then, changes to the settings are not saved.";
        let saved_preferences = match read {
            Ok(preferences) => Some(preferences),
            Err(error) => {
                problems.push(Problem { advice, ..error.into() });
                None
            }
        };
        let preferences: Preferences = saved_preferences.clone().unwrap_or_default();
        let mut session = Self {
            history: History::read(&folder.conversations, &preferences.style, &mut problems),
            preferences,
            model: None,
            loading: None,
            reply: None,
            problems,
            stored_models: Vec::new(),
            gpus: None,
            downloads: Downloads::default(),
            window: window.clone(),
            store: Arc::new(store),
            lease,
            gpu_memory,
            background_tasks: Vec::new(),
            saved_preferences,
            saver: Saver::start(window),
            folder,
        };
        session.spawn_task(async || Ok(TaskOutcome::Gpus(crate::devices().await)));
        session.refresh_stored_models();
        session
    }

    /// Takes in what the threads have done. Call it before each frame.
    pub fn advance(&mut self) {
        let mut outcomes = Vec::new();
        self.background_tasks.retain_mut(|task| match task.outcome() {
            Some(outcome) => {
                outcomes.push(outcome);
                false
            }
            None => true,
        });
        for outcome in outcomes {
            self.apply_outcome(outcome);
        }
        self.advance_reply();
        self.advance_downloads();
        // The load comes last, since it may be waiting for the list of GPUs or for the reply.
        if let Err(error) = self.advance_loading() {
            self.cancel_loading();
            self.report(error);
        }
        self.save();
    }

    /// Hands the changes to the saver. Call it after each frame.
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

    fn spawn_task(&mut self, task: impl AsyncFnOnce() -> Result<TaskOutcome> + Send + 'static) {
        self.background_tasks.push(Task::spawn(&self.window, async move |_| task().await));
    }

    fn apply_outcome(&mut self, outcome: Result<TaskOutcome>) {
        match outcome {
            Ok(TaskOutcome::Nothing) => {}
            Ok(TaskOutcome::Gpus(gpus)) => self.gpus = Some(gpus),
            Ok(TaskOutcome::StoredModels(models)) => self.stored_models = models,
            Ok(TaskOutcome::Files(id, files)) => {
                if !files.is_empty() {
                    self.problems.clear();
                }
                for file in files {
                    match (file, self.history.edit(&id)) {
                        (Ok(file), Some(conversation)) => {
                            let mut draft = conversation.draft().clone();
                            draft.files.push(file);
                            conversation.set_draft(draft, now());
                        }
                        (Ok(_), None) => {}
                        (Err(error), _) => self.report(error),
                    }
                }
            }
            Ok(TaskOutcome::Imported(conversation)) => {
                self.problems.clear();
                self.history.import(*conversation);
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
