//! The parts of a step, each of which has a plan. They follow different counts: of copies, rows, outputs, draws and
//! inquiries.

use super::seats::Copies;
use super::work::DraftStep;
use crate::kernels::{Bucket, Extent, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    CopyPages,
    CopyRings,
    Body { bucket: Bucket, adapted: bool },
    Head { bucket: Bucket, adapted: bool },
    Sample,
    Accept,
    Rewind(Bucket),
    Logprobs,
    Draft(DraftPart),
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
            (Self::Body { bucket: Bucket::of(step.rows.len() as u32), adapted: step.is_adapted() }, step.extent()),
        ]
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
        let layers = [Self::Body { bucket, adapted: false }, Self::Rewind(bucket)];
        let [first, later] = [true, false].map(|is_first_step| DraftPart::Body { bucket, is_first_step });
        let drafts = [DraftPart::Follow(bucket), first, later, DraftPart::Proposals(bucket)].map(Self::Draft);
        let rest = [Self::Head { bucket, adapted: false }, Self::Sample, Self::Accept].into_iter().chain(drafts);
        layers.into_iter().chain(rest.filter(|_| has_head)).collect()
    }

    pub fn bucket(self) -> Bucket {
        match self {
            Self::Body { bucket, .. } | Self::Head { bucket, .. } | Self::Rewind(bucket) => bucket,
            Self::Draft(DraftPart::Follow(bucket) | DraftPart::Body { bucket, .. } | DraftPart::Proposals(bucket)) => {
                bucket
            }
            _ => Bucket::Many,
        }
    }
}
