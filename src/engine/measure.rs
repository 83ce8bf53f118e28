//! What the command line and the benchmark may look at and change.

use super::Engine;
use super::parallel::AbsentRanks;
use super::runner::Cost;
use crate::Result;
use crate::gpu::{Group, KernelTime, Profile};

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

    /// Times an all-reduce of so many `rows` of the residual stream, on the first of so many `ranks` alone.
    pub(crate) async fn all_reduce_seconds(&self, ranks: usize, rows: usize) -> Result<f64> {
        let group = Group::new(AbsentRanks::new(ranks));
        crate::kernels::all_reduce_seconds(&self.runner.gpu, &group, rows as u32, self.limits.width as u32).await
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
