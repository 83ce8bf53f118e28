//! Submits steps to the GPU and brings their results back.

use std::collections::VecDeque;

use web_time::Instant;

use super::batch::{PenaltyHistory, SampleMask, ScheduledBatch, SequenceOutputs, StepOutput};
use super::flight::{Cost, Flight, Mailbox};
use super::pacer::Pacer;
use super::part::Part;
use super::plans::Plans;
use super::stages::{Upstream, pause};
use crate::Result;
use crate::gpu::{Fence, Gpu, Profile, Readback};
use crate::kernels::{Bucket, Sampler};

/// With a second step queued, the GPU has work while the host reads the first.
const STEPS_AHEAD: usize = 2;

/// A step passes through the last four of these fields in their order, and skips those that it has no need of.
pub struct Runner {
    pub gpu: Gpu,
    pub plans: Plans,
    pub profile: Option<Profile>,
    /// What the last step took.
    pub last_cost: Cost,
    pacer: Pacer,
    spare_mailboxes: Vec<Mailbox>,
    proposals: Readback,
    /// A round whose proposals the host has to see first: for a grammar, or for earlier stages.
    proposing: Option<(Flight, Fence)>,
    upstream: Option<Upstream>,
    /// Its forward pass has been submitted, and its sampling waits for a grammar's masks.
    unsampled: Option<Flight>,
    in_flight: VecDeque<(Flight, Fence)>,
}

impl Runner {
    pub fn new(gpu: &Gpu, plans: Plans, upstream: Option<Upstream>) -> Result<Self> {
        let depth = STEPS_AHEAD + upstream.as_ref().map_or(0, |upstream| upstream.stages);
        Ok(Self {
            gpu: gpu.clone(),
            spare_mailboxes: (0..depth).map(|_| Mailbox::new(gpu, &plans)).collect::<Result<_>>()?,
            proposals: gpu.readback(plans.sampler.recent.bytes())?,
            plans,
            pacer: Pacer::new(),
            profile: None,
            last_cost: Cost::default(),
            proposing: None,
            upstream,
            unsampled: None,
            in_flight: VecDeque::new(),
        })
    }

    /// If another step can be submitted: the most rows of prompts that it should have.
    pub fn room(&self) -> Option<usize> {
        // No watchdog guards a CPU, and fixed chunks keep its results repeatable.
        let chunk = if self.gpu.caps().software { usize::MAX } else { self.pacer.chunk() };
        (!self.spare_mailboxes.is_empty() && self.proposing.is_none() && self.unsampled.is_none()).then_some(chunk)
    }

    pub fn submit(&mut self, batch: ScheduledBatch) -> Result<()> {
        let mut flight = Flight::new(batch, self.spare_mailboxes.pop().unwrap_or_default());
        for (index, draft) in std::mem::take(&mut flight.batch.draft_steps).into_iter().enumerate() {
            self.plans.write_step(&draft.step, &draft.copies);
            let most = self.pacer.dispatches_per_submission(Bucket::of(draft.step.rows.len() as u32));
            let commands = self.gpu.commands().in_submissions_of(most).starting_soon(index == 0);
            let mut commands = commands.profiled(self.profile.as_mut());
            flight.run(&mut self.plans, &mut commands, &Part::of_draft(&draft, index == 0))?;
            flight.send(commands);
        }
        if !(flight.batch.is_verify_step() && (flight.batch.needs_masks() || self.upstream.is_some())) {
            return self.dispatch(flight);
        }
        let (mut commands, recent) = (self.gpu.commands(), &self.plans.sampler.recent);
        commands.download(recent, &self.proposals, recent.bytes());
        self.proposing = Some((flight, commands.submit()));
        Ok(())
    }

    /// Moves on the steps that waited for something. `masks` gets a step's claims and its sequences' recent tokens, once
    /// all steps before it have been collected.
    pub fn advance(&mut self, mut masks: impl FnMut(&[SequenceOutputs], &[u32]) -> Vec<SampleMask>) -> Result<()> {
        let has_proposals = self.proposing.as_mut().map_or(Ok(false), |(_, fence)| fence.has_passed(&self.gpu))?;
        if let Some((mut flight, _)) = self.proposing.take_if(|_| has_proposals) {
            flight.recent = self.proposals.take(self.plans.sampler.recent.bytes() as usize / 4)?;
            flight
                .batch
                .host_tokens
                .iter()
                .for_each(|it| flight.recent[Sampler::recent_index(it.slot, it.position)] = it.token);
            self.dispatch(flight)?;
        }
        loop {
            if let Some(mut flight) = self.unsampled.take_if(|_| self.in_flight.is_empty()) {
                for SampleMask { sample, allowed } in masks(&flight.batch.sequences, &flight.recent) {
                    self.plans.sampler.mask(&self.gpu, sample, allowed);
                }
                let fence = flight.conclude(&self.gpu, &mut self.plans, self.gpu.commands())?;
                self.in_flight.push_back((flight, fence));
            }
            let upstream = self.upstream.as_mut().filter(|_| self.unsampled.is_none());
            let Some((flight, boundary)) = upstream.map_or(Ok(None), Upstream::receive)? else { return Ok(()) };
            self.forward(flight, &boundary)?;
        }
    }

    /// Returns once a step is done, or can move on.
    pub async fn wait(&mut self) -> Result<()> {
        let mut fence = self.in_flight.front_mut().or(self.proposing.as_mut()).map(|(_, fence)| fence);
        let Some(upstream) = self.upstream.as_mut().filter(|it| it.steps() > 0 && self.unsampled.is_none()) else {
            return if let Some(fence) = fence { fence.wait(&self.gpu).await } else { Ok(()) };
        };
        let start = Instant::now();
        while !upstream.has_arrival()? && !fence.as_mut().map_or(Ok(false), |fence| fence.has_passed(&self.gpu))? {
            pause(start);
        }
        Ok(())
    }

    /// The results of the oldest step, if it is done.
    pub fn collect(&mut self) -> Result<Option<StepOutput>> {
        let done = self.in_flight.front_mut().map_or(Ok(false), |(_, fence)| fence.has_passed(&self.gpu))?;
        let Some((flight, _)) = self.in_flight.pop_front_if(|_| done) else { return Ok(None) };
        let seconds = flight.started.map(|started| self.pacer.seconds_since(started));
        self.pacer.finished(flight.batch.step.rows.len() as u32, flight.cost.dispatches, flight.submitted);
        self.last_cost = flight.cost;
        let (results, mailbox) = flight.land(&self.plans, seconds)?;
        self.spare_mailboxes.push(mailbox);
        self.upstream.iter_mut().for_each(|upstream| upstream.note(&results));
        Ok(Some(results))
    }

    /// To the stage with the first layers.
    fn dispatch(&mut self, flight: Flight) -> Result<()> {
        let stride = self.plans.stream.stride() as usize;
        if let Some(upstream) = &mut self.upstream {
            return upstream.send(flight, stride);
        }
        let embeddings = flight.batch.embedded_rows(stride);
        self.forward(flight, &embeddings)
    }

    /// Through this device's layers and the head.
    fn forward(&mut self, mut flight: Flight, boundary: &[u8]) -> Result<()> {
        let ScheduledBatch { step, copies, .. } = &flight.batch;
        self.plans.write_step(step, copies);
        self.plans.write_boundary(step.rows.len(), boundary)?;
        self.prime_sampler(&flight.batch);
        let parts = [&Part::of_layers(step, copies)[..], &[Part::of_head(step)]].concat();
        let most = self.pacer.dispatches_per_submission(Bucket::of(step.rows.len() as u32));
        let commands = self.gpu.commands().in_submissions_of(most).starting_soon(self.in_flight.is_empty());
        let mut commands = commands.profiled(self.profile.as_mut());
        flight.run(&mut self.plans, &mut commands, &parts)?;
        if flight.batch.needs_masks() {
            flight.send(commands);
            self.unsampled = Some(flight);
        } else {
            let fence = flight.conclude(&self.gpu, &mut self.plans, commands)?;
            if self.upstream.is_some() {
                self.plans.rehearse(&flight.batch.step);
            }
            self.in_flight.push_back((flight, fence));
        }
        Ok(())
    }

    fn prime_sampler(&self, batch: &ScheduledBatch) {
        let sampler = &self.plans.sampler;
        sampler.inquire(&self.gpu, &batch.logprob_requests);
        batch
            .host_tokens
            .iter()
            .for_each(|host_tokens| sampler.tell(&self.gpu, host_tokens.slot, host_tokens.position, host_tokens.token));
        for sampler_init in &batch.sampler_inits {
            if let Some(PenaltyHistory { prompt, completion }) = &sampler_init.history {
                sampler.remember(&self.gpu, sampler_init.slot, prompt, completion);
            }
            sampler.bias(&self.gpu, sampler_init.slot, &sampler_init.logit_bias);
        }
    }
}
