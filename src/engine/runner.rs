//! Submits steps to the GPU and brings their results back.

use std::collections::VecDeque;

use web_time::Instant;

use super::Logprobs;
use super::pacer::Pacer;
use super::plans::{Part, Plans};
use super::work::{Claim, Results, Work};
use crate::Result;
use crate::gpu::{Commands, Fence, Gpu, Profile, Readback};
use crate::kernels::{Answer, Bucket, Draw, Extent, TOKEN_NONE};

/// With a second step queued, the GPU has work while the host reads the first.
const STEPS_AHEAD: usize = 2;

pub struct Runner {
    pub gpu: Gpu,
    pub plans: Plans,
    pub profile: Option<Profile>,
    /// What the last step took.
    pub last_cost: Cost,
    pacer: Pacer,
    in_flight: VecDeque<(Flight, Fence)>,
    /// A step whose forward pass has been submitted, and whose sampling waits for a grammar's masks.
    unsampled: Option<Flight>,
    spare_mailboxes: Vec<Mailbox>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub dispatches: usize,
    pub weight_bytes: u64,
}

/// Where one step's results arrive. Each is made when it is first needed.
#[derive(Default)]
struct Mailbox {
    drawn: Option<Readback>,
    logits: Option<Readback>,
    answers: Option<Readback>,
}

struct Flight {
    mailbox: Mailbox,
    claims: Vec<Claim>,
    rows: u32,
    draws: usize,
    /// The outputs whose logits come back.
    outputs: usize,
    /// How many of the likeliest tokens each inquiry asks for.
    alternatives: Vec<usize>,
    cost: Cost,
    submitted: Instant,
}

impl Runner {
    pub fn new(gpu: &Gpu, plans: Plans) -> Result<Self> {
        let mailbox = |_| Ok(Mailbox { drawn: Some(gpu.readback(plans.sampler.drawn.bytes())?), ..Mailbox::default() });
        Ok(Self {
            gpu: gpu.clone(),
            spare_mailboxes: (0..STEPS_AHEAD).map(mailbox).collect::<Result<_>>()?,
            plans,
            pacer: Pacer::new(),
            profile: None,
            last_cost: Cost::default(),
            in_flight: VecDeque::new(),
            unsampled: None,
        })
    }

    /// If another step can be submitted: the most rows of prompts that it should have.
    pub fn room(&self) -> Option<usize> {
        // No watchdog guards a CPU, and fixed chunks keep its results repeatable.
        let chunk = if self.gpu.caps().software { usize::MAX } else { self.pacer.chunk() };
        (self.in_flight.len() < STEPS_AHEAD && self.unsampled.is_none()).then_some(chunk)
    }

    pub fn submit(&mut self, work: Work) -> Result<()> {
        self.upload(&work);
        let Work { step, copies, inquiries, claims, .. } = work;
        let (extent, outputs) = (step.extent(), step.outputs.len());
        let claimed = claims.iter().filter(|claim| !claim.logits.is_empty());
        let mut flight = Flight {
            mailbox: self.spare_mailboxes.pop().unwrap_or_default(),
            outputs: claimed.map(|claim| claim.first_output + claim.logits.len()).max().unwrap_or(0),
            claims,
            rows: extent.rows,
            draws: step.draws.len(),
            alternatives: inquiries.iter().map(|inquiry| inquiry.alternatives as usize).collect(),
            cost: Cost::default(),
            submitted: Instant::now(),
        };

        let (bucket, adapted) = (Bucket::of(extent.rows), step.spans.iter().any(|span| span.adapter > 0));
        let commands = self.gpu.commands().in_submissions_of(self.pacer.dispatches_per_submission(bucket));
        let mut commands = commands.profiled(self.profile.as_mut());
        for (part, extent) in [
            (Part::CopyPages, Extent::of_rows(copies.pages.len())),
            (Part::CopyRings, Extent::of_rows(copies.rings.len())),
            (Part::Body { bucket, adapted }, extent),
            (Part::Head { bucket: Bucket::of(outputs as u32), adapted }, Extent::of_rows(outputs)),
        ] {
            if extent.rows > 0 {
                commands.run(self.plans.get(part)?, &extent);
            }
        }
        if step.draws.iter().any(|draw| draw.flags & Draw::MASKED != 0) {
            flight.send(commands);
            self.unsampled = Some(flight);
        } else {
            let fence = flight.conclude(&self.gpu, &mut self.plans, commands)?;
            self.in_flight.push_back((flight, fence));
        }
        Ok(())
    }

    /// If a step waits for masks and is the oldest, gets them from its claims and submits the rest of it.
    pub fn sample_with(&mut self, masks: impl FnOnce(&[Claim]) -> Vec<(u32, Vec<u32>)>) -> Result<()> {
        let Some(mut flight) = self.unsampled.take_if(|_| self.in_flight.is_empty()) else { return Ok(()) };
        for (seat, mask) in masks(&flight.claims) {
            self.plans.sampler.mask(&self.gpu, seat, mask);
        }
        let fence = flight.conclude(&self.gpu, &mut self.plans, self.gpu.commands())?;
        self.in_flight.push_back((flight, fence));
        Ok(())
    }

    /// Returns once the oldest step is done.
    pub async fn wait(&mut self) -> Result<()> {
        match self.in_flight.front_mut() {
            Some((_, fence)) => fence.wait(&self.gpu).await,
            None => Ok(()),
        }
    }

    /// The results of the oldest step, if it is done.
    pub fn collect(&mut self) -> Result<Option<Results>> {
        let done = self.in_flight.front_mut().map_or(Ok(false), |(_, fence)| fence.has_passed(&self.gpu))?;
        let Some((flight, _)) = self.in_flight.pop_front_if(|_| done) else { return Ok(None) };
        self.pacer.finished(flight.rows, flight.cost.dispatches, flight.submitted);
        self.last_cost = flight.cost;
        let (width, stride) = (self.plans.logits.width as usize, self.plans.logits.stride() as usize);
        let logits: Vec<f32> = arrived(&flight.mailbox.logits, flight.outputs * stride)?;
        let answers: Vec<Answer> = arrived(&flight.mailbox.answers, flight.alternatives.len())?;
        let results = Results {
            drawn: arrived(&flight.mailbox.drawn, flight.draws)?,
            logits: logits.chunks(stride).map(|row| row[..width].to_vec()).collect(),
            logprobs: answers.iter().zip(flight.alternatives).map(logprobs).collect(),
            claims: flight.claims,
        };
        self.spare_mailboxes.push(flight.mailbox);
        Ok(Some(results))
    }

    fn upload(&self, work: &Work) {
        let Plans { workspace, stream, sampler, page_copies, ring_copies, .. } = &self.plans;
        workspace.write_step(&work.step);
        page_copies.write(&self.gpu, &work.copies.pages);
        ring_copies.write(&self.gpu, &work.copies.rings);
        sampler.inquire(&self.gpu, &work.inquiries);
        for (first_row, values) in &work.embeddings {
            let padding = vec![0.0; (stream.stride() - stream.width) as usize];
            let rows: Vec<f32> =
                values.chunks(stream.width as usize).flat_map(|row| [row, &padding].concat()).collect();
            self.gpu.write(&stream.buffer, *first_row as u64 * u64::from(stream.stride()) * 4, &rows);
        }
        for seating in &work.seatings {
            if let Some([prompt, reply]) = &seating.history {
                sampler.remember(&self.gpu, seating.seat, prompt, reply);
            }
            sampler.bias(&self.gpu, seating.seat, &seating.logit_bias);
        }
    }
}

impl Flight {
    /// Adds all that follows the logits, and submits it.
    fn conclude(&mut self, gpu: &Gpu, plans: &mut Plans, mut commands: Commands) -> Result<Fence> {
        let inquiries = self.alternatives.len();
        for (part, count) in [(Part::Sample, self.draws), (Part::Logprobs, inquiries)] {
            if count > 0 {
                commands.run(plans.get(part)?, &Extent::of_rows(count));
            }
        }
        let Mailbox { drawn, logits, answers } = &mut self.mailbox;
        for (source, readback, bytes) in [
            (&plans.sampler.drawn, drawn, 4 * self.draws),
            (&plans.logits.buffer, logits, 4 * self.outputs * plans.logits.stride() as usize),
            (&plans.sampler.answers, answers, inquiries * size_of::<Answer>()),
        ] {
            if bytes > 0 {
                let made = readback.take().map_or_else(|| gpu.readback(source.bytes()), Ok)?;
                commands.download(source, readback.insert(made), bytes as u64);
            }
        }
        Ok(self.send(commands))
    }

    fn send(&mut self, commands: Commands) -> Fence {
        self.cost.dispatches += commands.dispatches();
        self.cost.weight_bytes += commands.weight_bytes();
        // Recording a plan takes a while, and is no part of the step's time.
        self.submitted = Instant::now();
        commands.submit()
    }
}

fn arrived<T: bytemuck::Pod>(readback: &Option<Readback>, count: usize) -> Result<Vec<T>> {
    readback.as_ref().filter(|_| count > 0).map_or(Ok(Vec::new()), |readback| readback.take(count))
}

fn logprobs((answer, alternatives): (&Answer, usize)) -> Logprobs {
    let likeliest = answer.tokens.into_iter().zip(answer.logprobs).take(alternatives);
    Logprobs { chosen: answer.chosen, likeliest: likeliest.filter(|(token, _)| *token != TOKEN_NONE).collect() }
}
