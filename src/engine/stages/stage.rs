//! Some consecutive layers on a device of their own. It knows nothing of sequences but what each step says.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use web_time::Instant;

use super::Parcel;
use crate::engine::cache::Copies;
use crate::engine::pacer::Pacer;
use crate::engine::part::Part;
use crate::engine::plans::Plans;
use crate::engine::sizing::Sizes;
use crate::gpu::{Fence, Gpu, Readback};
use crate::kernels::{Bucket, Step};
use crate::weights::Share;
use crate::{Precision, Quant, Result};

/// What a device is to hold, and how.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub share: Share,
    pub sizes: Sizes,
    pub quant: Quant,
    pub precision: Precision,
    /// Whether steps may verify proposals.
    pub has_rounds: bool,
    /// The layers whose input the draft reads.
    pub taps: Vec<usize>,
}

pub struct Stage {
    gpu: Gpu,
    plans: Plans,
    pacer: Pacer,
    under_way: VecDeque<UnderWay>,
    spare_readbacks: Vec<Vec<Readback>>,
}

struct UnderWay {
    parcel: Parcel,
    /// One for each tensor that crosses to the next stage.
    readbacks: Vec<Readback>,
    fence: Fence,
    dispatches: usize,
    submitted: Instant,
}

impl Stage {
    pub(in crate::engine) fn new(gpu: &Gpu, plans: Plans) -> Self {
        Self { gpu: gpu.clone(), plans, pacer: Pacer::new(), under_way: VecDeque::new(), spare_readbacks: Vec::new() }
    }

    pub fn submit(&mut self, parcel: Parcel) -> Result<()> {
        parcel.rewind.as_ref().map(|round| self.rewind(round)).transpose()?;
        let Parcel { step, copies, boundary, .. } = &parcel;
        self.plans.write_step(step, copies);
        self.plans.write_boundary(step.rows.len(), boundary)?;
        let most = self.pacer.dispatches_per_submission(Bucket::of(step.rows.len() as u32));
        let mut commands = self.gpu.commands().in_submissions_of(most).starting_soon(self.under_way.is_empty());
        self.plans.run(&mut commands, &Part::of_layers(step, copies))?;

        let outbound = &self.plans.outbound;
        let new_readbacks = || outbound.iter().map(|crossing| self.gpu.readback(crossing.buffer.bytes())).collect();
        let readbacks: Vec<Readback> = self.spare_readbacks.pop().map_or_else(new_readbacks, Ok)?;
        for (crossing, readback) in outbound.iter().zip(&readbacks).filter(|_| !step.rows.is_empty()) {
            commands.download(&crossing.buffer, readback, (step.rows.len() * crossing.row_bytes) as u64);
        }
        let (dispatches, submitted) = (commands.dispatches(), Instant::now());
        let fence = commands.submit();
        self.plans.rehearse(step);
        self.under_way.push_back(UnderWay { fence, parcel, readbacks, dispatches, submitted });
        Ok(())
    }

    /// The oldest parcel, with this stage's results in it, if those are done.
    pub fn collect(&mut self) -> Result<Option<Parcel>> {
        let done = self.under_way.front_mut().map_or(Ok(false), |oldest| oldest.fence.has_passed(&self.gpu))?;
        let Some(UnderWay { mut parcel, readbacks, dispatches, submitted, .. }) = self.under_way.pop_front_if(|_| done)
        else {
            return Ok(None);
        };
        let rows = parcel.step.rows.len();
        self.pacer.finished(rows as u32, dispatches, submitted);
        parcel.boundary.clear();
        for (crossing, readback) in self.plans.outbound.iter().zip(&readbacks).filter(|_| rows > 0) {
            parcel.boundary.append(&mut readback.take(rows * crossing.row_bytes)?);
        }
        self.spare_readbacks.push(readbacks);
        Ok(Some(parcel))
    }

    fn rewind(&mut self, round: &Step) -> Result<()> {
        let (mut commands, extent) = (self.gpu.commands(), round.extent());
        self.plans.run(&mut commands, &[(Part::Rewind(Bucket::of(extent.rows)), extent)])?;
        if commands.dispatches() > 0 {
            self.plans.write_step(round, &Copies::default());
            commands.submit();
        }
        Ok(())
    }
}
