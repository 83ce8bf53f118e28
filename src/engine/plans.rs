//! A loaded model with its compiled plans. Each plan is recorded when a step first needs it.

use std::collections::HashMap;

use super::part::{Course, DraftPart, Part};
use super::seats::Copies;
use super::stages::Assignment;
use crate::gpu::{Caps, Commands, Gpu, Plan, Rehearsal};
use crate::kernels::{
    self, Bucket, CopyList, Extent, IntermediateTensor, MAX_ROUND_ROWS, MAX_ROWS, PAGE_TOKENS, PlanConfig, Recorder,
    Sampler, Step, Tensor, Workspace, working_caps,
};
use crate::layers::{Drafter, Gait, LayerRange, Model, Pass, State, Target};
use crate::weights::Weights;
use crate::{Error, Result};

/// What is on the GPU before any plan is.
pub struct Loaded {
    pub model: Model,
    pub weights: Weights,
    pub state: State,
    pub draft: Option<LoadedDraft>,
}

/// What it does not have of its own, it shares with the target.
pub struct LoadedDraft {
    pub drafter: Box<dyn Drafter>,
    pub weights: Option<Weights>,
    pub state: Option<State>,
}

pub struct Plans {
    pub assignment: Assignment,
    /// `[rows, width]`: the residual stream.
    pub stream: Tensor,
    /// What the device before this one gives it, and what it gives the next.
    inbound: Vec<IntermediateTensor>,
    pub outbound: Vec<IntermediateTensor>,
    /// `[outputs, vocabulary]`
    pub logits: Tensor,
    /// The same of the draft's last step.
    pub draft_logits: Tensor,
    pub sampler: Sampler,
    loaded: Loaded,
    workspace: Workspace,
    page_copies: CopyList,
    ring_copies: CopyList,
    caps: Caps,
    compiled: HashMap<Part, Plan<Extent>>,
    rehearsed: Option<((Part, Extent), Rehearsal)>,
}

impl Plans {
    pub async fn new(gpu: &Gpu, loaded: Loaded, assignment: Assignment) -> Result<Self> {
        let Assignment { ref share, sizes, precision, has_rounds, ref taps, .. } = assignment;
        let (Loaded { model, weights, state, draft }, caps) = (&loaded, working_caps(gpu, precision).await?);
        let longest_pages = sizes.context.div_ceil(PAGE_TOKENS);
        // Each sequence lists the pages that it shares with others, too.
        let mut workspace = Workspace::new(gpu, sizes.seats * longest_pages)?.with_max_sequence_pages(longest_pages);
        let stream = Tensor::new(gpu, "the residual stream", MAX_ROWS, model.ends.width)?;
        let recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, precision, Bucket::Many));
        let pass = &mut Pass { recorder, weights, state };
        let [inbound, outbound] =
            [share.layers.start, share.layers.end].map(|layer| model.stage_inputs(pass, &stream, layer, taps));
        let has_head = share.layers.end == model.layers.len();
        let vocabulary = if has_head { model.ends.vocabulary } else { 0 };
        let draft_rows = if draft.is_some() { MAX_ROUND_ROWS } else { 0 };
        let mut plans = Self {
            assignment,
            stream,
            inbound: inbound?,
            outbound: outbound?,
            logits: Tensor::new(gpu, "logits", sizes.outputs, vocabulary)?,
            draft_logits: Tensor::new(gpu, "the draft's logits", draft_rows, vocabulary)?,
            sampler: Sampler::new(gpu, sizes.seats, Sampler::slots(sizes.seats, has_rounds), vocabulary)?,
            loaded,
            workspace,
            page_copies: CopyList::new(gpu)?,
            ring_copies: CopyList::new(gpu)?,
            caps,
            compiled: HashMap::new(),
            rehearsed: None,
        };
        if has_rounds && !caps.software {
            plans.prepare_rounds(has_head)?;
        }
        Ok(plans)
    }

    /// Rounds change their length as they go, and compiling for each would stall a reply for longer than they save.
    fn prepare_rounds(&mut self, has_head: bool) -> Result<()> {
        let is_model = self.loaded.draft.as_ref().is_some_and(|draft| draft.drafter.gait() == Gait::Model);
        let reading = Part::Draft(DraftPart::Body { bucket: Bucket::Many, is_first_step: true });
        let parts = (0..=MAX_ROUND_ROWS.ilog2()).flat_map(|power| Part::of_rounds(Bucket::of(1 << power), has_head));
        parts.chain(is_model.then_some(reading)).try_for_each(|part| self.get(part).map(drop))
    }

    /// Takes effect with the next submission.
    pub fn write_step(&self, step: &Step, copies: &Copies) {
        self.workspace.write_step(step);
        self.page_copies.write(self.workspace.gpu(), &copies.pages);
        self.ring_copies.write(self.workspace.gpu(), &copies.rings);
    }

    /// So many rows of each inbound tensor, one tensor after the other. The first layers may do without.
    pub fn write_boundary(&self, rows: usize, mut bytes: &[u8]) -> Result<()> {
        let is_needed = !bytes.is_empty() || self.assignment.share.layers.start > 0;
        for IntermediateTensor { buffer, row_bytes } in self.inbound.iter().filter(|_| is_needed) {
            let own = bytes.split_off(..rows * row_bytes);
            self.workspace.gpu().write(
                buffer,
                0,
                own.ok_or_else(|| Error::Device("an earlier stage sent too little".into()))?,
            );
        }
        Ok(())
    }

    /// Adds those of the parts that have anything to do.
    pub fn run(&mut self, commands: &mut Commands, parts: &[(Part, Extent)]) -> Result<()> {
        for job @ (part, extent) in parts.iter().filter(|(_, extent)| extent.rows > 0) {
            let rehearsed = self.rehearsed.take_if(|(expected, _)| expected == job);
            if !rehearsed.is_some_and(|(_, rehearsal)| commands.perform(rehearsal)) {
                commands.run(self.get(*part)?, extent);
            }
        }
        Ok(())
    }

    /// Encodes the layers of a short step that has just been submitted once more, since the next will probably have its
    /// shape. That is for a device that cannot be given a step before it has finished the last.
    pub fn rehearse(&mut self, step: &Step) {
        let [.., job @ (part, extent)] = Part::of_layers(step, &Copies::default());
        self.rehearsed = self.compiled.get(&part).filter(|_| part.bucket() != Bucket::Many).map(|plan| {
            let mut commands = self.workspace.gpu().commands();
            commands.run(plan, &extent);
            (job, commands.hold())
        });
    }

    pub fn compiled_count(&self) -> usize {
        self.compiled.len()
    }

    /// If a driver rejects a kernel, the plan is made again with fewer optional features.
    fn get(&mut self, part: Part) -> Result<&Plan<Extent>> {
        while !self.compiled.contains_key(&part) {
            let caps = self.caps;
            let modest = if caps.cooperative.is_some() { Caps { cooperative: None, ..caps } } else { caps.plain() };
            match self.record(part)?.compile() {
                Ok(plan) => drop(self.compiled.insert(part, plan)),
                Err(Error::Device(fault)) if modest != caps => {
                    log::warn!("falling back to more portable kernels: {fault}");
                    self.caps = modest;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(&self.compiled[&part])
    }

    pub fn record(&mut self, part: Part) -> Result<Recorder<'_>> {
        let Self { loaded: Loaded { model, weights, state, draft }, stream, logits, sampler, .. } = self;
        let Assignment { share, precision, has_rounds, taps, .. } = &self.assignment;
        let config = PlanConfig {
            with_lora: part.course() == Course::Adapted,
            may_roll_back: *has_rounds && part.bucket() != Bucket::Many && !matches!(part, Part::Draft(_)),
            ..PlanConfig::new(self.caps, *precision, part.bucket())
        };
        let mut pass = Pass { recorder: Recorder::new(&mut self.workspace, config), weights, state };
        let layers = share.layers.clone();
        // A draft that is not a model of its own reads every row after the last layer.
        let is_short =
            part.course() == Course::Short && draft.as_ref().is_none_or(|it| it.drafter.gait() == Gait::Model);
        match (part, &*draft) {
            (Part::CopyPages, _) => pass.state.record_page_copies(&mut pass.recorder, &self.page_copies)?,
            (Part::CopyRings, _) => pass.state.record_ring_copies(&mut pass.recorder, &self.ring_copies)?,
            (Part::Body(..), _) => {
                let range = LayerRange { layers, aux_layers: taps, defers_last_mlp: is_short };
                model.record_layers(&mut pass, sampler, stream, range)?
            }
            (Part::Head(..), _) if is_short => model.record_last_mlp_and_head(&mut pass, stream, logits)?,
            (Part::Head(..), _) => model.record_head(&mut pass, stream, logits)?,
            (Part::Sample, _) => kernels::sample(&mut pass.recorder, logits, sampler)?,
            (Part::Accept, _) => kernels::rejection_sampling(&mut pass.recorder, logits, sampler)?,
            (Part::Rewind(_), _) => pass.record_rollback()?,
            (Part::Logprobs, _) => kernels::logprobs(&mut pass.recorder, logits, sampler)?,
            (Part::Draft(_), None) => {}
            (Part::Draft(part), Some(LoadedDraft { drafter, weights, state })) => {
                let target = Target { ends: &model.ends, weights: pass.weights, residual: stream, sampler };
                (pass.weights, pass.state) =
                    (weights.as_ref().unwrap_or(pass.weights), state.as_ref().unwrap_or(pass.state));
                match part {
                    DraftPart::CopyPages => pass.state.record_page_copies(&mut pass.recorder, &self.page_copies)?,
                    DraftPart::CopyRings => pass.state.record_ring_copies(&mut pass.recorder, &self.ring_copies)?,
                    DraftPart::Follow(_) => drafter.record_extend(&mut pass, target)?,
                    DraftPart::Body { is_first_step, .. } => {
                        drafter.record_forward(&mut pass, target, is_first_step)?
                    }
                    DraftPart::Proposals(_) => drafter.record_sampling(&mut pass, target, &self.draft_logits)?,
                }
            }
        }
        Ok(pass.recorder)
    }
}

#[cfg(test)]
impl Plans {
    /// Records later plans for another device. With another precision they no longer fit the cache, and must not run.
    pub fn assume(&mut self, caps: Caps, precision: crate::Precision) {
        (self.caps, self.assignment.precision) = (caps, precision);
        self.compiled.clear();
    }
}
