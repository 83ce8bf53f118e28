//! A step from its submission to its results.

use web_time::Instant;

use super::Logprobs;
use super::batch::{ScheduledBatch, StepOutput};
use super::part::{DraftPart, Part};
use super::plans::Plans;
use crate::Result;
use crate::gpu::{Commands, Fence, Gpu, Readback};
use crate::kernels::{Answer, Bucket, Extent, Inquiry, TOKEN_NONE};

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub dispatches: usize,
    pub weight_bytes: u64,
}

/// Where one step's results arrive. Each is made when it is first needed.
#[derive(Default)]
pub struct Mailbox {
    drawn: Option<Readback>,
    logits: Option<Readback>,
    answers: Option<Readback>,
}

impl Mailbox {
    /// Ready for a step that only draws.
    pub fn new(gpu: &Gpu, plans: &Plans) -> Result<Self> {
        Ok(Self { drawn: Some(gpu.readback(plans.sampler.drawn.bytes())?), ..Self::default() })
    }
}

pub struct Flight {
    pub batch: ScheduledBatch,
    /// The sampler's recent tokens with a round's proposals, if the host needs those.
    pub recent: Vec<u32>,
    mailbox: Mailbox,
    pub cost: Cost,
    /// When the host took it up, unless plans have been compiled for it since.
    pub started: Option<Instant>,
    pub submitted: Instant,
}

impl Flight {
    pub fn new(batch: ScheduledBatch, mailbox: Mailbox) -> Self {
        let now = Instant::now();
        Self { batch, recent: Vec::new(), mailbox, cost: Cost::default(), started: Some(now), submitted: now }
    }

    pub fn run(&mut self, plans: &mut Plans, commands: &mut Commands, parts: &[(Part, Extent)]) -> Result<()> {
        let compiled = plans.compiled_count();
        plans.run(commands, parts)?;
        self.started = self.started.filter(|_| plans.compiled_count() == compiled);
        Ok(())
    }

    /// Adds all that follows the logits, and submits it.
    pub fn conclude(&mut self, gpu: &Gpu, plans: &mut Plans, mut commands: Commands) -> Result<Fence> {
        let (extent, outputs) = (self.batch.step.extent(), self.claimed_outputs());
        let (draws, logprob_requests) = (self.batch.step.draws.len(), self.batch.logprob_requests.len());
        let verified = if self.batch.is_verify_step() { extent } else { Extent::default() };
        let parts = [
            (Part::Sample, Extent::of_rows(draws)),
            (Part::Accept, verified),
            (Part::Logprobs, Extent::of_rows(logprob_requests)),
        ];
        self.run(plans, &mut commands, &parts)?;
        let Mailbox { drawn, logits, answers } = &mut self.mailbox;
        for (source, readback, bytes) in [
            (&plans.sampler.drawn, drawn, 4 * draws),
            (&plans.logits.buffer, logits, 4 * outputs * plans.logits.stride() as usize),
            (&plans.sampler.answers, answers, logprob_requests * size_of::<Answer>()),
        ] {
            if bytes > 0 {
                let made = readback.take().map_or_else(|| gpu.readback(source.bytes()), Ok)?;
                commands.download(source, readback.insert(made), bytes as u64);
            }
        }
        let fence = self.send(commands);
        if plans.assignment.has_rounds {
            // The host has no use for what these do, and can read the tokens meanwhile.
            let (mut commands, bucket) = (gpu.commands(), Bucket::of(extent.rows));
            let parts = [(Part::Rewind(bucket), verified), (Part::Draft(DraftPart::Follow(bucket)), extent)];
            self.run(plans, &mut commands, &parts)?;
            if commands.dispatches() > 0 {
                self.send(commands);
            }
        }
        Ok(fence)
    }

    pub fn send(&mut self, commands: Commands) -> Fence {
        self.cost.dispatches += commands.dispatches();
        self.cost.weight_bytes += commands.weight_bytes();
        // Recording a plan takes a while, and is no part of the step's time.
        self.submitted = Instant::now();
        commands.submit()
    }

    /// Once the fence of its conclusion has passed.
    pub fn land(self, plans: &Plans, seconds: Option<f64>) -> Result<(StepOutput, Mailbox)> {
        let (width, stride) = (plans.logits.width as usize, plans.logits.stride() as usize);
        let logits: Vec<f32> = arrived(&self.mailbox.logits, self.claimed_outputs() * stride)?;
        let ScheduledBatch { step, logprob_requests, sequences, shape, .. } = self.batch;
        let answers: Vec<Answer> = arrived(&self.mailbox.answers, logprob_requests.len())?;
        let results = StepOutput {
            sampled: arrived(&self.mailbox.drawn, step.draws.len())?,
            logits: logits.chunks(stride).map(|row| row[..width].to_vec()).collect(),
            logprobs: answers.iter().zip(logprob_requests).map(logprobs).collect(),
            sequences,
            shape,
            seconds,
        };
        Ok((results, self.mailbox))
    }

    /// Those whose logits come back.
    fn claimed_outputs(&self) -> usize {
        let claimed = self.batch.sequences.iter().filter(|claim| !claim.logits.is_empty());
        claimed.map(|claim| claim.first_output + claim.logits.len()).max().unwrap_or(0)
    }
}

fn arrived<T: bytemuck::Pod>(readback: &Option<Readback>, count: usize) -> Result<Vec<T>> {
    readback.as_ref().filter(|_| count > 0).map_or(Ok(Vec::new()), |readback| readback.take(count))
}

fn logprobs((answer, inquiry): (&Answer, Inquiry)) -> Logprobs {
    let likeliest = answer.tokens.into_iter().zip(answer.logprobs).take(inquiry.alternatives as usize);
    Logprobs { chosen: answer.chosen, likeliest: likeliest.filter(|(token, _)| *token != TOKEN_NONE).collect() }
}
