//! What the app knows and does, apart from how it looks.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use eframe::egui::Context;

use super::conversation::{Attachment, Conversation, Ending, Question};
use super::history::{ConversationId, History};
use super::models::{GpuLease, Kept, Library, Loaded, Loading, Plan, Source, Step};
use super::preferences::Preferences;
use super::problem::Problem;
use super::reply::Reply;
use super::storage::{DataFolder, Saver, versioned, write_atomically};
use super::task::{Awaited, Task};
use crate::weights::Hub;
use crate::{DeviceSummary, GpuOptions, Inspection, Quant, Result};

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
        self.advance_reply();
        if let Err(error) = self.advance_loading() {
            self.cancel_loading();
            self.report(error);
        }
        let mut findings = Vec::new();
        self.chores.retain_mut(|chore| chore.outcome().map(|finding| findings.push(finding)).is_none());
        findings.into_iter().for_each(|finding| self.take_in(finding));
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

/// Conversations.
impl Session {
    pub fn can_ask(&self) -> bool {
        self.model.is_some() && self.reply.is_none()
    }

    /// The turn of the open conversation that is being answered.
    pub fn turn_under_way(&self) -> Option<usize> {
        self.reply.as_ref().filter(|reply| reply.conversation == *self.history.open_id()).map(|reply| reply.turn)
    }

    pub fn send_draft(&mut self) {
        if self.can_ask() && !self.history.current().draft.is_empty() {
            let question = std::mem::take(&mut self.history.edit_current().draft);
            self.ask(question, None);
        }
    }

    /// In the open conversation: at its end, or as another version of a turn.
    pub fn ask(&mut self, question: Question, instead_of: Option<usize>) {
        let (Some(model), None) = (&self.model, &self.reply) else { return };
        let (id, conversation) = (self.history.open_id().clone(), self.history.edit_current());
        let turn = conversation.ask(question, instead_of);
        self.reply = Some(Reply::start(&self.window, model, id, conversation, turn));
    }

    /// What has come of the reply stays.
    pub fn stop(&mut self) {
        self.advance_reply();
        if let Some(reply) = self.reply.take()
            && let Some(conversation) = self.history.edit(&reply.conversation)
        {
            conversation.turns[reply.turn].answer.ending = Ending::Stopped;
        }
    }

    /// Adds files to the open conversation's draft, once the user has chosen them and they are read.
    pub fn attach(&mut self, paths: impl Future<Output = Vec<PathBuf>> + Send + 'static) {
        let id = self.history.open_id().clone();
        self.begin(async move || Ok(Finding::Files(id, paths.await.iter().map(|it| Attachment::read(it)).collect())));
    }

    /// Writes the conversation as Markdown, if the user chooses a place.
    pub fn export(&mut self, id: &ConversationId, path: impl Future<Output = Option<PathBuf>> + Send + 'static) {
        let Some(text) = self.history.get(id).map(Conversation::to_markdown) else { return };
        self.begin(async move || {
            path.await.map(|path| write_atomically(&path, &text)).transpose()?;
            Ok(Finding::Nothing)
        });
    }

    fn advance_reply(&mut self) {
        let Some(reply) = &mut self.reply else { return };
        let conversation = self.history.edit_unsaved(&reply.conversation);
        if conversation.is_none_or(|conversation| reply.write_to(&mut conversation.turns[reply.turn].answer)) {
            self.history.edit(&reply.conversation);
            self.reply = None;
        }
    }
}

/// Models.
impl Session {
    /// The one that was chosen, or else the best.
    pub fn gpu(&self) -> Option<&DeviceSummary> {
        let gpus = self.gpus.as_ref()?;
        gpus.iter().find(|gpu| Some(gpu_label(gpu)) == self.preferences.gpu).or(gpus.first())
    }

    /// What a model may take, in bytes, if that is known.
    pub fn budget(&self) -> Option<u64> {
        self.gpu_memory.or(self.gpu()?.memory)
    }

    /// Whether the model loads in this format with no download.
    pub fn has_files(&self, source: &Source, quant: Quant) -> bool {
        let is_local = matches!(source, Source::Folder(path) if Path::new(path).is_dir());
        is_local || self.kept.iter().any(|kept| kept.provides(source, quant))
    }

    pub fn preview(&self, source: Source) -> Awaited<Inspection> {
        let library = self.library.clone();
        Awaited::spawn(&self.window, async move || library.preview(&source).await)
    }

    pub fn load(&mut self, plan: Plan) {
        self.loading = Some(Loading::start(&self.window, self.library.clone(), plan));
    }

    /// The model of the last time, if none is on its way and it needs no download.
    pub fn last_model(&self) -> Option<&Plan> {
        let plan = self.preferences.last_model.as_ref().filter(|_| self.loading.is_none())?;
        self.has_files(&plan.source, plan.quant).then_some(plan)
    }

    pub fn load_last_model(&mut self) {
        if let Some(plan) = self.last_model().cloned() {
            self.load(plan);
        }
    }

    pub fn cancel_loading(&mut self) {
        self.loading = None;
        self.look_at_disk();
    }

    pub fn unload(&mut self) {
        self.stop();
        self.model = None;
    }

    pub fn serve(&mut self, is_on: bool) {
        self.serves = is_on;
        let Some(model) = &mut self.model else { return };
        model.api = None;
        if is_on && let Err(error) = model.serve(self.preferences.port) {
            self.serves = false;
            self.report(error);
        }
    }

    pub fn look_at_disk(&mut self) {
        let library = self.library.clone();
        self.begin(async move || library.list().map(Finding::Kept));
    }

    pub fn delete(&mut self, kept: Kept) {
        let library = self.library.clone();
        self.begin(async move || library.delete(&kept).and_then(|()| library.list()).map(Finding::Kept));
    }

    fn advance_loading(&mut self) -> Result<()> {
        let gpu = GpuOptions {
            device: self.gpu().map(|gpu| gpu.index.to_string()),
            memory: self.gpu_memory,
            ..GpuOptions::default()
        };
        let Some(loading) = &mut self.loading else { return Ok(()) };
        match loading.advance()? {
            Step::NeedsGpu(checkpoint) if self.reply.is_none() && self.gpus.is_some() => {
                self.model = None;
                loading.upload(&self.window, checkpoint, gpu, self.lease.clone());
            }
            Step::Working | Step::NeedsGpu(_) => {}
            Step::Done(model) => {
                self.preferences.last_model = Some(model.plan.clone());
                (self.model, self.loading) = (Some(*model), None);
                self.serve(self.serves);
                self.look_at_disk();
            }
        }
        Ok(())
    }
}

/// One GPU may be listed under two back ends.
pub fn gpu_label(gpu: &DeviceSummary) -> String {
    format!("{} on {}", gpu.name, gpu.backend)
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop();
        self.save();
    }
}
