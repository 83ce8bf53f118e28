//! Collects the dispatches of one plan.

use std::collections::HashMap;

use super::grid::{self, Axis};
use super::matmul::SplitKReduction;
use super::{Bucket, DynamicDims, MAX_ROWS, PlanConfig, Routing, Scratch, Tensor, Workspace, sources};
use crate::Result;
use crate::gpu::{Collective, Dispatch, Plan, PlannedCollective};

/// The list of a plan's dispatches, with the workspace that their scratch memory comes from. It knows no operation:
/// each is a function that takes the recorder and appends to it.
pub struct Recorder<'a> {
    pub(super) config: PlanConfig,
    pub(super) workspace: &'a mut Workspace,
    /// The routings of tokens to LoRAs that this plan has computed already, by the number of matrices of one LoRA.
    pub(super) lora_routings: HashMap<u32, Routing>,
    concurrent_tensors: usize,
    dispatches: Vec<Dispatch<DynamicDims>>,
    collectives: Vec<PlannedCollective<DynamicDims>>,
    /// What the last dispatch does, if the next one could do that in its place.
    last_reduction: Option<SplitKReduction>,
}

impl<'a> Recorder<'a> {
    pub fn new(workspace: &'a mut Workspace, config: PlanConfig) -> Self {
        let (lora_routings, dispatches, collectives) = Default::default();
        Self { config, workspace, lora_routings, concurrent_tensors: 0, dispatches, collectives, last_reduction: None }
    }

    /// Returns a scratch tensor with a row for each token of the largest step. All layers and plans share it.
    pub fn tensor(&mut self, scratch: &'static Scratch, width: u32) -> Result<Tensor> {
        self.tensor_with_rows(scratch, MAX_ROWS, width)
    }

    /// Does as [`tensor`](Self::tensor), for a result that has to outlast later layers. Each `owner` gets its own.
    pub fn owned_tensor(&mut self, scratch: &'static Scratch, owner: usize, width: u32) -> Result<Tensor> {
        self.workspace.tensor(scratch, owner, MAX_ROWS, width)
    }

    /// Returns a scratch tensor with a fixed number of rows.
    pub fn tensor_with_rows(&mut self, scratch: &'static Scratch, rows: usize, width: u32) -> Result<Tensor> {
        self.workspace.tensor(scratch, 0, rows, width)
    }

    /// Returns a scratch tensor with a row for each of a token's experts or heads.
    pub fn expanded_tensor(&mut self, scratch: &'static Scratch, rows_per_token: u32, width: u32) -> Result<Tensor> {
        let tensor = self.tensor_with_rows(scratch, MAX_ROWS * rows_per_token as usize, width)?;
        Ok(Tensor { rows_per_token, ..tensor })
    }

    /// Returns a scratch tensor for a result that is not needed at once. In a small batch nothing else in the plan
    /// uses this tensor, so the kernel that writes it needs no barrier and runs concurrently with earlier kernels.
    pub fn concurrent_tensor(&mut self, scratch: &'static Scratch, width: u32) -> Result<Tensor> {
        if self.config.is_large_batch() {
            return self.tensor(scratch, width);
        }
        self.concurrent_tensors += 1;
        let tensor = self.workspace.tensor(scratch, self.concurrent_tensors, Bucket::MAX_SMALL as usize, width)?;
        Ok(Tensor { is_concurrent: true, ..tensor })
    }

    /// Returns a scratch tensor for the input of a recurrence. A rollback reads that input again after all layers have
    /// run, so in a plan that may be rolled back each `owner` gets a tensor of its own.
    pub fn recurrence_input(&mut self, scratch: &'static Scratch, owner: usize, width: u32) -> Result<Tensor> {
        if self.config.may_roll_back {
            self.workspace.tensor(scratch, owner, self.config.bucket.written_rows(), width)
        } else {
            self.tensor(scratch, width)
        }
    }

    /// Appends a dispatch, and offers it the step's data. It fails if some step of the bucket would need a larger grid
    /// than a device allows.
    pub(super) fn push(&mut self, dispatch: Dispatch<DynamicDims>) -> Result<()> {
        grid::check(&dispatch.label, self.largest_grid(&dispatch))?;
        self.dispatches.push(dispatch.bind("batch", &self.workspace.step));
        self.last_reduction = None;
        Ok(())
    }

    /// Says that the last dispatch is this reduction.
    pub(super) fn offer_reduction(&mut self, reduction: SplitKReduction) {
        self.last_reduction = Some(reduction);
    }

    /// Removes the last dispatch if it is the split-K reduction that writes `tensor`. The caller's must then do its work.
    pub(super) fn take_reduction(&mut self, tensor: &Tensor) -> Option<SplitKReduction> {
        let reduction = self.last_reduction.take_if(|reduction| reduction.output.id == tensor.id)?;
        self.dispatches.pop();
        Some(reduction)
    }

    /// Appends a dispatch whose grid can be too long on `axis`, and folds it if it is. The shader must take its ids
    /// from `unfold_group`, and tolerate a few ids past the end of that axis.
    pub(super) fn push_foldable(&mut self, dispatch: Dispatch<DynamicDims>, axis: Axis) -> Result<()> {
        let folds = grid::folds_needed(self.largest_grid(&dispatch), axis);
        #[cfg(test)]
        let folds = folds.max(self.workspace.least_grid_folds);
        self.push(grid::fold(dispatch, axis, folds))
    }

    /// Appends a collective of all the plan's rows.
    pub(super) fn push_collective(&mut self, collective: Collective) {
        self.last_reduction = None;
        self.collectives.push(PlannedCollective {
            position: self.dispatches.len(),
            collective,
            rows: |dims| dims.rows,
        });
    }

    /// Returns the most workgroups that any step of the bucket needs on each axis.
    fn largest_grid(&self, dispatch: &Dispatch<DynamicDims>) -> [u32; 3] {
        let rows = self.config.bucket.capacity();
        let mut largest = [0; 3];
        // Grids grow with every dimension, except that some kernels serve only short contexts.
        for max_pages in [1, self.workspace.max_sequence_pages as u32] {
            for dims in DynamicDims::extremes(rows, max_pages) {
                let grid = dispatch.grid(&dims).unwrap_or_default();
                largest = std::array::from_fn(|axis| largest[axis].max(grid[axis]));
            }
        }
        largest
    }

    /// Compiles the kernels and binds their buffers. The workspace must be on a device.
    pub fn compile(self) -> Result<Plan<DynamicDims>> {
        Plan::with_collectives(self.workspace.gpu(), sources::library, self.dispatches, self.collectives)
    }

    #[cfg(test)]
    pub fn dispatches(&self) -> &[Dispatch<DynamicDims>] {
        &self.dispatches
    }

    pub fn variants(&self) -> impl Iterator<Item = &crate::gpu::Variant> {
        self.dispatches.iter().map(|dispatch| &dispatch.variant)
    }

    /// Returns the variants of the dispatches that a step with these dimensions does not skip.
    #[cfg(test)]
    pub fn running(&self, dims: DynamicDims) -> impl Iterator<Item = &crate::gpu::Variant> {
        let running = self.dispatches.iter().filter(move |dispatch| dispatch.grid(&dims).is_some());
        running.map(|dispatch| &dispatch.variant)
    }
}
