//! The models that are fetched for later, one after the other.

use std::collections::VecDeque;
use std::sync::Arc;

use eframe::egui::Context;

use super::{Loading, Plan, Step};
use crate::Result;
use crate::runtime::source::ModelSource;
use crate::runtime::store::Store;

#[derive(Default)]
pub struct Downloads {
    /// These stop once their files are here. There is more than one only if a load has given way to another.
    pub running: Vec<Loading>,
    pub waiting: VecDeque<Plan>,
}

impl Downloads {
    pub fn has(&self, source: &ModelSource) -> bool {
        self.running.iter().map(|it| &it.plan).chain(&self.waiting).any(|plan| plan.source == *source)
    }

    /// What has been fetched stays, and a later download goes on from there.
    pub fn cancel(&mut self, source: &ModelSource) {
        self.running.retain(|it| it.plan.source != *source);
        self.waiting.retain(|plan| plan.source != *source);
    }

    /// Starts the next download if none runs, and returns the outcomes of those that have ended.
    pub fn advance(&mut self, window: &Context, store: &Arc<Store>) -> Vec<Result<()>> {
        let mut outcomes = Vec::new();
        self.running.retain_mut(|download| match download.advance() {
            Ok(Step::Working) => true,
            outcome => {
                outcomes.push(outcome.map(drop));
                false
            }
        });
        if self.running.is_empty() {
            self.running.extend(self.waiting.pop_front().map(|plan| Loading::start(window, store.clone(), plan)));
        }
        outcomes
    }
}
