//! The parts of a step, each of which has a plan of its own. They are separate because their grids follow different
//! counts: of copies, rows, outputs, samples and requests for log-probabilities.

use crate::engine::batch::DraftStep;
use crate::engine::cache::Copies;
use crate::kernels::{Bucket, DynamicDims, Step};

/// Names one plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PlanKey {
    CopyPages,
    CopyRings,
    /// The forward pass through the device's layers. Its bucket is that of the step's rows.
    Layers(Bucket, ForwardMode),
    /// The LM head. Its bucket is that of the rows that need logits.
    Head(Bucket, ForwardMode),
    Sample,
    /// Accepts or rejects the draft tokens of a verify step.
    RejectionSampling,
    /// Takes rejected draft tokens out of the recurrent state.
    Rollback(Bucket),
    Logprobs,
    Draft(DraftPlanKey),
}

/// How a step's rows pass through the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ForwardMode {
    Base,
    /// Some rows have a LoRA adapter.
    Lora,
    /// Few of many rows get logits. Only those need the last MLP, which then runs with the LM head.
    LastRowsOnly,
}

impl ForwardMode {
    fn of(step: &Step) -> Self {
        if step.has_lora() {
            Self::Lora
        } else if bucket_of(&step.rows) == Bucket::Large && bucket_of(&step.outputs).is_small() {
            Self::LastRowsOnly
        } else {
            Self::Base
        }
    }
}

/// Names one of a draft's plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DraftPlanKey {
    CopyPages,
    CopyRings,
    /// Fills a draft head's cache from the step that the target has just run.
    Extend(Bucket),
    Forward {
        bucket: Bucket,
        is_first_step: bool,
    },
    /// Computes the draft's logits, and samples its tokens.
    Sample(Bucket),
}

/// A plan, with the dimensions that its grids are to follow in one step. With no rows, it is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlanCall {
    pub key: PlanKey,
    pub dims: DynamicDims,
}

impl PlanKey {
    pub fn with_dims(self, dims: DynamicDims) -> PlanCall {
        PlanCall { key: self, dims }
    }

    /// Calls a plan whose grids follow one count, and know nothing of sequences.
    pub fn with_rows(self, rows: usize) -> PlanCall {
        self.with_dims(DynamicDims::of_rows(rows))
    }

    pub(super) fn mode(self) -> ForwardMode {
        match self {
            Self::Layers(_, mode) | Self::Head(_, mode) => mode,
            _ => ForwardMode::Base,
        }
    }

    /// The plan's batch bucket. A plan that serves steps of any size counts as one of the large bucket.
    pub(super) fn bucket(self) -> Bucket {
        use DraftPlanKey::{Extend, Forward, Sample};
        match self {
            Self::Layers(bucket, _) | Self::Head(bucket, _) | Self::Rollback(bucket) => bucket,
            Self::Draft(Extend(bucket) | Forward { bucket, .. } | Sample(bucket)) => bucket,
            _ => Bucket::Large,
        }
    }
}

impl PlanCall {
    pub fn layers(step: &Step) -> Self {
        PlanKey::Layers(bucket_of(&step.rows), ForwardMode::of(step)).with_dims(step.extent())
    }

    /// What every device runs of a step: the copies in its cache, and then its layers.
    pub fn copies_and_layers(step: &Step, copies: &Copies) -> [Self; 3] {
        [
            PlanKey::CopyPages.with_rows(copies.pages.len()),
            PlanKey::CopyRings.with_rows(copies.rings.len()),
            Self::layers(step),
        ]
    }

    /// What the last device runs after its layers.
    pub fn head(step: &Step) -> Self {
        PlanKey::Head(bucket_of(&step.outputs), ForwardMode::of(step)).with_rows(step.outputs.len())
    }

    /// All of one step of the draft.
    pub fn draft_step(DraftStep { step, copies }: &DraftStep, is_first_step: bool) -> [Self; 4] {
        let forward = DraftPlanKey::Forward { bucket: bucket_of(&step.rows), is_first_step };
        [
            PlanKey::Draft(DraftPlanKey::CopyPages).with_rows(copies.pages.len()),
            PlanKey::Draft(DraftPlanKey::CopyRings).with_rows(copies.rings.len()),
            PlanKey::Draft(forward).with_dims(step.extent()),
            PlanKey::Draft(DraftPlanKey::Sample(bucket_of(&step.outputs))).with_rows(step.outputs.len()),
        ]
    }
}

fn bucket_of<T>(rows: &[T]) -> Bucket {
    Bucket::of(rows.len() as u32)
}

/// Lists the small batch buckets, the smallest first.
pub(super) fn small_buckets() -> impl Iterator<Item = Bucket> {
    Bucket::all().filter(|bucket| bucket.is_small())
}
