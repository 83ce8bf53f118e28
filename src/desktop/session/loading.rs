//! What a session does with models.

use std::path::Path;

use super::{Session, TaskOutcome};
use crate::desktop::models::{Loading, Plan, Step, engine_options};
use crate::desktop::task::Awaited;
use crate::runtime::source::ModelSource;
use crate::runtime::store::StoredModel;
use crate::{DeviceSummary, GpuOptions, Inspection, Quant, Result};

impl Session {
    /// Returns the GPU that was chosen, or else the best.
    pub fn gpu(&self) -> Option<&DeviceSummary> {
        let gpus = self.gpus.as_ref()?;
        gpus.iter().find(|gpu| Some(gpu_label(gpu)) == self.preferences.gpu).or(gpus.first())
    }

    /// Returns the GPU memory that a model may take, in bytes, if that is known.
    pub fn budget(&self) -> Option<u64> {
        self.gpu_memory.or(self.gpu()?.memory)
    }

    /// Whether the model loads in this format with no download.
    pub fn has_files(&self, source: &ModelSource, quant: Quant) -> bool {
        let is_local = matches!(source, ModelSource::Folder(path) if Path::new(path).exists());
        is_local || self.stored_models.iter().any(|kept| kept.provides(source, quant))
    }

    pub fn preview(&self, source: ModelSource) -> Awaited<Inspection> {
        let store = self.store.clone();
        Awaited::spawn(&self.window, async move || store.preview(&source, &engine_options()).await)
    }

    /// Whether this is the model on the GPU.
    pub fn is_loaded(&self, source: &ModelSource) -> bool {
        self.model.as_ref().is_some_and(|model| model.plan.source == *source)
    }

    /// Fetches a model for later, once those before it are here.
    pub fn download(&mut self, plan: Plan) {
        if !self.downloads.has(&plan.source) {
            self.downloads.waiting.push_back(plan);
        }
    }

    /// Another model that is still being fetched goes on as a download.
    pub fn load(&mut self, plan: Plan) {
        self.downloads.running.extend(self.loading.take().filter(Loading::is_fetching));
        self.downloads.cancel(&plan.source);
        self.loading = Some(Loading::start(&self.window, self.store.clone(), plan));
    }

    /// Returns the model that was last used, if it needs no download and no other is loading.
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
        self.refresh_stored_models();
    }

    pub fn unload(&mut self) {
        self.stop();
        self.model = None;
    }

    pub fn serve(&mut self, is_on: bool) {
        self.preferences.serves = is_on;
        let Some(model) = &mut self.model else { return };
        model.api = None;
        if is_on && let Err(error) = model.serve(self.preferences.port) {
            self.preferences.serves = false;
            self.report(error);
        }
    }

    pub fn refresh_stored_models(&mut self) {
        let store = self.store.clone();
        self.spawn_task(async move || store.list().map(TaskOutcome::StoredModels));
    }

    pub fn delete(&mut self, kept: StoredModel) {
        let store = self.store.clone();
        self.spawn_task(async move || store.delete(&kept).and_then(|()| store.list()).map(TaskOutcome::StoredModels));
    }

    pub(super) fn advance_downloads(&mut self) {
        for outcome in self.downloads.advance(&self.window, &self.store) {
            self.refresh_stored_models();
            outcome.unwrap_or_else(|error| self.report(error));
        }
    }

    pub(super) fn advance_loading(&mut self) -> Result<()> {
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
                self.preferences.remember(&model.plan);
                self.problems.clear();
                self.model = Some(*model);
                self.loading = None;
                self.serve(self.preferences.serves);
                self.refresh_stored_models();
            }
        }
        Ok(())
    }
}

/// Names a GPU together with its back end, since one GPU may be listed under two.
pub fn gpu_label(gpu: &DeviceSummary) -> String {
    format!("{} on {}", gpu.name, gpu.backend)
}
