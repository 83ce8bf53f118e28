//! What the command line and the benchmark may look at and change.

use super::Engine;
use super::runner::Cost;
use crate::Result;
use crate::gpu::{KernelTime, Profile};

impl Engine {
    pub(crate) fn last_cost(&self) -> Cost {
        self.runner.last_cost
    }

    /// The LoRA adapter for the commands that load at most one, and use it for every request.
    pub(crate) fn only_adapter(&self) -> Option<usize> {
        (self.limits.adapters > 0).then_some(0)
    }

    pub(crate) fn set_chunk(&mut self, chunk: usize) {
        self.chunk = chunk;
    }

    /// Forgets what earlier verify steps have shown. With a length, all later drafts have it, whether they pay or not.
    pub(crate) fn restart_speculation(&mut self, pinned_length: Option<usize>) {
        if let Some(speculator) = &mut self.scheduler.speculator {
            speculator.restart(pinned_length);
        }
    }

    /// Times each dispatch from now on.
    pub(crate) fn start_profile(&mut self) -> Result<()> {
        self.runner.profile = Some(Profile::new(&self.runner.gpu)?);
        Ok(())
    }

    pub(crate) async fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        match self.runner.profile.take() {
            Some(mut profile) => profile.take(&self.runner.gpu).await,
            None => Ok(Vec::new()),
        }
    }
}
