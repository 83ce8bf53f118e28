//! The parts of a step, each of which has a plan. They follow different counts: of copies, rows, outputs, draws and
//! inquiries.

use super::batch::DraftStep;
use super::cache::Copies;
use crate::kernels::{Bucket, Extent, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    CopyPages,
    CopyRings,
    Body(Bucket, Course),
    Head(Bucket, Course),
    Sample,
    Accept,
    Rewind(Bucket),
    Logprobs,
    Draft(DraftPart),
}

/// The way that a step's rows take through the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Course {
    Plain,
    /// Some have an adapter.
    Adapted,
    /// Of many rows, few get logits. Only those need the last feed-forward network, which then runs with the head.
    Short,
}

impl Course {
    fn of(step: &Step) -> Self {
        let is_few = |count: usize| Bucket::of(count as u32) != Bucket::Many;
        match () {
            _ if step.is_adapted() => Self::Adapted,
            _ if !is_few(step.rows.len()) && is_few(step.outputs.len()) => Self::Short,
            _ => Self::Plain,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DraftPart {
    CopyPages,
    CopyRings,
    Follow(Bucket),
    Body { bucket: Bucket, is_first_step: bool },
    Proposals(Bucket),
}

impl Part {
    /// What every device runs of a step.
    pub fn of_layers(step: &Step, copies: &Copies) -> [(Self, Extent); 3] {
        [
            (Self::CopyPages, Extent::of_rows(copies.pages.len())),
            (Self::CopyRings, Extent::of_rows(copies.rings.len())),
            (Self::Body(Bucket::of(step.rows.len() as u32), Course::of(step)), step.extent()),
        ]
    }

    /// What the last device runs after that.
    pub fn of_head(step: &Step) -> (Self, Extent) {
        (Self::Head(Bucket::of(step.outputs.len() as u32), Course::of(step)), Extent::of_rows(step.outputs.len()))
    }

    pub fn of_draft(DraftStep { step, copies }: &DraftStep, is_first_step: bool) -> [(Self, Extent); 4] {
        let parts = [
            (DraftPart::CopyPages, Extent::of_rows(copies.pages.len())),
            (DraftPart::CopyRings, Extent::of_rows(copies.rings.len())),
            (DraftPart::Body { bucket: Bucket::of(step.rows.len() as u32), is_first_step }, step.extent()),
            (DraftPart::Proposals(Bucket::of(step.outputs.len() as u32)), Extent::of_rows(step.outputs.len())),
        ];
        parts.map(|(part, extent)| (Self::Draft(part), extent))
    }

    /// All that a step of so many rows may run, in a round or not.
    pub fn of_rounds(bucket: Bucket, has_head: bool) -> Vec<Self> {
        let layers = [Self::Body(bucket, Course::Plain), Self::Rewind(bucket)];
        let [first, later] = [true, false].map(|is_first_step| DraftPart::Body { bucket, is_first_step });
        let drafts = [DraftPart::Follow(bucket), first, later, DraftPart::Proposals(bucket)].map(Self::Draft);
        let rest = [Self::Head(bucket, Course::Plain), Self::Sample, Self::Accept].into_iter().chain(drafts);
        layers.into_iter().chain(rest.filter(|_| has_head)).collect()
    }

    pub fn course(self) -> Course {
        if let Self::Body(_, course) | Self::Head(_, course) = self { course } else { Course::Plain }
    }

    pub fn bucket(self) -> Bucket {
        match self {
            Self::Body(bucket, _) | Self::Head(bucket, _) | Self::Rewind(bucket) => bucket,
            Self::Draft(DraftPart::Follow(bucket) | DraftPart::Body { bucket, .. } | DraftPart::Proposals(bucket)) => {
                bucket
            }
            _ => Bucket::Many,
        }
    }
}
