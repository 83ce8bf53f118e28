//! Submits steps to the GPU and brings their results back.

use std::collections::VecDeque;

use web_time::Instant;

use super::pacer::Pacer;
use super::plans::{Part, Plans};
use super::scheduler::{Claim, Work};
use crate::Result;
use crate::gpu::{Fence, Gpu, Profile, Readback};
use crate::kernels::{Bucket, Extent};

/// With a second step queued, the GPU has work while the host reads the first.
const STEPS_AHEAD: usize = 2;

pub struct Runner {
    pub gpu: Gpu,
    pub plans: Plans,
    pub pacer: Pacer,
    pub profile: Option<Profile>,
    /// What the last step took.
    pub last_cost: Cost,
    in_flight: VecDeque<Flight>,
    spare_mailboxes: Vec<Mailbox>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub dispatches: usize,
    pub weight_bytes: u64,
}

/// Where one step's results arrive.
struct Mailbox {
    drawn: Readback,
    /// Made when logits are first asked for.
    logits: Option<Readback>,
}

struct Flight {
    fence: Fence,
    mailbox: Mailbox,
    claims: Vec<Claim>,
    rows: u32,
    draws: usize,
    logit_values: usize,
    dispatches: usize,
    submitted: Instant,
}

pub struct Results {
    pub claims: Vec<Claim>,
    pub drawn: Vec<u32>,
    /// `[outputs, stride]`, as far as they are claimed.
    pub logits: Vec<f32>,
}

impl Runner {
    pub fn new(gpu: &Gpu, plans: Plans) -> Result<Self> {
        let mailbox = |_| Ok(Mailbox { drawn: gpu.readback(plans.sampler.drawn.bytes())?, logits: None });
        Ok(Self {
            gpu: gpu.clone(),
            spare_mailboxes: (0..STEPS_AHEAD).map(mailbox).collect::<Result<_>>()?,
            plans,
            pacer: Pacer::new(),
            profile: None,
            last_cost: Cost::default(),
            in_flight: VecDeque::new(),
        })
    }

    /// Submits the work that `schedule` gives for a chunk size, until enough is queued.
    pub fn fill(&mut self, mut schedule: impl FnMut(usize) -> Option<Work>) -> Result<()> {
        while let Some(mailbox) = self.spare_mailboxes.pop() {
            // No watchdog guards a CPU, and fixed chunks keep its results repeatable.
            let chunk = if self.gpu.caps().software { usize::MAX } else { self.pacer.chunk() };
            let Some(work) = schedule(chunk) else {
                self.spare_mailboxes.push(mailbox);
                break;
            };
            self.upload(&work);
            self.submit(work, mailbox)?;
        }
        Ok(())
    }

    /// Returns once the oldest step is done.
    pub async fn wait(&mut self) -> Result<()> {
        match self.in_flight.front_mut() {
            Some(flight) => flight.fence.wait(&self.gpu).await,
            None => Ok(()),
        }
    }

    /// The results of the oldest step, if it is done.
    pub fn collect(&mut self) -> Result<Option<Results>> {
        let done = self.in_flight.front_mut().map_or(Ok(false), |flight| flight.fence.has_passed(&self.gpu))?;
        let Some(flight) = self.in_flight.pop_front_if(|_| done) else { return Ok(None) };
        self.pacer.finished(flight.rows, flight.dispatches, flight.submitted);
        let drawn = if flight.draws > 0 { flight.mailbox.drawn.take(flight.draws)? } else { Vec::new() };
        let logits = match &flight.mailbox.logits {
            Some(readback) if flight.logit_values > 0 => readback.take(flight.logit_values)?,
            _ => Vec::new(),
        };
        self.spare_mailboxes.push(flight.mailbox);
        Ok(Some(Results { claims: flight.claims, drawn, logits }))
    }

    fn upload(&self, work: &Work) {
        let Plans { workspace, stream, sampler, .. } = &self.plans;
        workspace.write_step(&work.step);
        for (first_row, values) in &work.embeddings {
            let padding = vec![0.0; (stream.stride() - stream.width) as usize];
            let rows: Vec<f32> =
                values.chunks(stream.width as usize).flat_map(|row| [row, &padding].concat()).collect();
            self.gpu.write(&stream.buffer, *first_row as u64 * u64::from(stream.stride()) * 4, &rows);
        }
        for (seat, prompt, reply) in &work.histories {
            sampler.remember(&self.gpu, *seat, prompt, reply);
        }
    }

    fn submit(&mut self, Work { step, claims, .. }: Work, mut mailbox: Mailbox) -> Result<()> {
        let (extent, outputs, draws) = (step.extent(), step.outputs.len(), step.draws.len());
        let claimed = claims.iter().filter(|claim| !claim.logits.is_empty());
        let claimed_outputs = claimed.map(|claim| claim.first_output + claim.logits.len()).max().unwrap_or(0);
        let logit_values = claimed_outputs * self.plans.logits.stride() as usize;

        let bucket = Bucket::of(extent.rows);
        let commands = self.gpu.commands().in_submissions_of(self.pacer.dispatches_per_submission(bucket));
        let mut commands = commands.profiled(self.profile.as_mut());
        if extent.rows > 0 {
            commands.run(self.plans.get(Part::Body(bucket))?, &extent);
        }
        if outputs > 0 {
            commands.run(self.plans.get(Part::Head(Bucket::of(outputs as u32)))?, &Extent::of_rows(outputs));
        }
        if logit_values > 0 {
            let logits = &self.plans.logits.buffer;
            let readback = mailbox.logits.take().map_or_else(|| self.gpu.readback(logits.bytes()), Ok)?;
            commands.download(logits, mailbox.logits.insert(readback), 4 * logit_values as u64);
        }
        if draws > 0 {
            commands.run(self.plans.get(Part::Sample)?, &Extent::of_rows(draws));
            commands.download(&self.plans.sampler.drawn, &mailbox.drawn, 4 * draws as u64);
        }
        let (dispatches, weight_bytes) = (commands.dispatches(), commands.weight_bytes());
        self.last_cost = Cost { dispatches, weight_bytes };
        let (fence, submitted) = (commands.submit(), Instant::now());
        let rows = extent.rows;
        self.in_flight.push_back(Flight { fence, mailbox, claims, rows, draws, logit_values, dispatches, submitted });
        Ok(())
    }
}
