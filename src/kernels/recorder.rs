//! Collects the dispatches of one plan. Each operation's module adds a method to it.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;

use super::{Extent, LowRank, MAX_ROUND_ROWS, MAX_ROWS, Matrix, Routing, Tensor, Workspace, sources};
use crate::gpu::{Caps, Dispatch, Plan, Variant};
use crate::{Error, Result};

/// How much the kernels may round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// The cache is f16, and products may take their inputs as f16 or int8. Sums stay in f32.
    #[default]
    Fast,
    /// Activations and caches are f32.
    Exact,
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "fast" => Ok(Self::Fast),
            "exact" => Ok(Self::Exact),
            _ => Err(Error::request("the precision must be fast or exact")),
        }
    }
}

/// The steps that one plan serves, by their number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bucket {
    /// Up to 1, 2, 4, 8 or 16 rows. Memory sets the speed, so products work on all of them, used or not.
    Few(u32),
    /// Up to [`MAX_ROWS`].
    Many,
}

impl Bucket {
    pub const MOST_FEW: u32 = 16;

    pub fn of(rows: u32) -> Self {
        if rows <= Self::MOST_FEW { Self::Few(rows.next_power_of_two()) } else { Self::Many }
    }

    pub fn capacity(self) -> u32 {
        match self {
            Self::Few(rows) => rows,
            Self::Many => MAX_ROWS as u32,
        }
    }
}

pub struct Recorder<'a> {
    pub(super) workspace: &'a mut Workspace,
    pub(super) caps: Caps,
    pub(super) precision: Precision,
    pub(super) bucket: Bucket,
    /// The tensors, by name and width, whose last writer also wrote them as int8.
    pub(super) with_bytes: HashSet<(&'static str, u32)>,
    /// Whether any row may have an adapter. If none has, a plan leaves them out.
    pub with_adapters: bool,
    /// Whether rows attend up to their span's horizon, and not up to themselves.
    pub to_horizon: bool,
    /// Whether a step of this plan may have to be wound back.
    pub may_rewind: bool,
    /// By the number of matrices that each adapter has.
    pub(super) adapter_routings: HashMap<u32, Routing>,
    side_tensors: usize,
    dispatches: Vec<Dispatch<Extent>>,
}

impl<'a> Recorder<'a> {
    pub fn new(workspace: &'a mut Workspace, caps: Caps, precision: Precision, bucket: Bucket) -> Self {
        let (with_bytes, with_adapters, to_horizon, may_rewind, adapter_routings, dispatches) = Default::default();
        Self {
            workspace,
            caps,
            precision,
            bucket,
            with_bytes,
            with_adapters,
            to_horizon,
            may_rewind,
            adapter_routings,
            side_tensors: 0,
            dispatches,
        }
    }

    pub fn tensor(&mut self, name: &'static str, width: u32) -> Result<Tensor> {
        self.workspace.tensor(name, width)
    }

    /// For a result that is not needed at once. In a step of few rows, no other layer has this tensor, so the kernel that
    /// makes it can run beside earlier ones.
    pub fn side_tensor(&mut self, name: &'static str, width: u32) -> Result<Tensor> {
        if self.bucket == Bucket::Many {
            return self.tensor(name, width);
        }
        self.side_tensors += 1;
        let tensor = self.workspace.sized_tensor(name, self.side_tensors, Bucket::MOST_FEW as usize, width)?;
        Ok(Tensor { is_aside: true, ..tensor })
    }

    /// For the input of a recurrence. If the step may be wound back, the layer that is `owner` has one of its own.
    pub fn recurrence_input(&mut self, name: &'static str, owner: usize, width: u32) -> Result<Tensor> {
        if self.may_rewind {
            self.workspace.sized_tensor(name, owner, MAX_ROUND_ROWS, width)
        } else {
            self.tensor(name, width)
        }
    }

    pub fn compile(self) -> Result<Plan<Extent>> {
        Plan::compile(&self.workspace.gpu, sources::library, self.dispatches)
    }

    #[cfg(test)]
    pub fn variants(&self) -> impl Iterator<Item = &Variant> {
        self.dispatches.iter().map(|dispatch| &dispatch.variant)
    }

    #[cfg(test)]
    pub fn running(&self, extent: Extent) -> impl Iterator<Item = &Variant> {
        self.dispatches.iter().filter(move |dispatch| dispatch.grid(&extent).is_some()).map(|it| &it.variant)
    }

    /// What this plan has to add to products with `matrix`.
    pub(super) fn update_of<'m>(&self, matrix: &'m Matrix) -> Option<&'m LowRank> {
        matrix.updates.first().filter(|_| self.with_adapters).map(|update| &**update)
    }

    /// Every kernel may read the step.
    pub(super) fn push(&mut self, dispatch: Dispatch<Extent>) {
        self.dispatches.push(dispatch.bind("batch", &self.workspace.step));
    }

    /// A kernel that imports `lib/reduce`. A CPU gets small workgroups, since a barrier costs it dearly.
    pub(super) fn reducing(&self, file: &'static str, threads: u32) -> (Variant, u32) {
        let threads = if self.caps.software { threads.min(16) } else { threads };
        (Variant::new(file).switch("SUBGROUPS", self.caps.subgroups).int("THREADS", threads), threads)
    }

    /// For a kernel whose few workgroups each have much to read.
    pub(super) fn widest_workgroup(&self) -> u32 {
        let fitting = self.caps.workgroup_threads.min(self.caps.workgroup_bytes / 48);
        let wanted = if self.bucket == Bucket::Many { 256 } else { 1024 };
        if self.caps.software { 16 } else { fitting.min(wanted) }
    }

    /// For a kernel that gives each row one workgroup: a thread for each quad, as far as that goes.
    pub(super) fn threads_for_row(&self, tensor: &Tensor) -> u32 {
        let turns = tensor.quads().div_ceil((self.widest_workgroup() & !31).max(32));
        tensor.quads().div_ceil(turns).next_multiple_of(32)
    }

    /// A kernel with a workgroup for each row.
    pub(super) fn per_row(variant: Variant) -> Dispatch<Extent> {
        Dispatch::new(variant, |extent: &Extent| [extent.rows, 1, 1])
    }

    /// A kernel with a thread for each of `items` in each row.
    pub(super) fn per_item(variant: Variant, items: u32) -> Dispatch<Extent> {
        const THREADS: u32 = 64;
        Dispatch::new(variant.int("THREADS", THREADS), move |extent: &Extent| [items.div_ceil(THREADS), extent.rows, 1])
    }
}
