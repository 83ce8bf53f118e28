//! A loaded model with its compiled plans. Each plan is recorded when a step first needs it.

use std::collections::HashMap;

use super::sizing::Sizes;
use crate::gpu::{Caps, Gpu, Plan};
use crate::kernels::{
    Bucket, CopyList, Extent, PAGE_TOKENS, Precision, Recorder, Sampler, Tensor, Workspace, working_caps,
};
use crate::layers::{Model, Pass, State, StateSpec};
use crate::weights::Weights;
use crate::{Error, Result};

/// The parts of a step. They follow different counts: of copies, rows, outputs, draws and inquiries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    CopyPages,
    CopyRings,
    Body { bucket: Bucket, adapted: bool },
    Head { bucket: Bucket, adapted: bool },
    Sample,
    Logprobs,
}

pub struct Plans {
    pub model: Model,
    pub workspace: Workspace,
    /// `[rows, width]`: the residual stream.
    pub stream: Tensor,
    /// `[outputs, vocabulary]`
    pub logits: Tensor,
    pub sampler: Sampler,
    pub page_copies: CopyList,
    pub ring_copies: CopyList,
    weights: Weights,
    state: State,
    caps: Caps,
    precision: Precision,
    compiled: HashMap<Part, Plan<Extent>>,
}

impl Plans {
    pub async fn new(
        gpu: &Gpu,
        model: Model,
        weights: Weights,
        state: &StateSpec,
        sizes: &Sizes,
        precision: Precision,
    ) -> Result<Self> {
        let longest_pages = sizes.context.div_ceil(PAGE_TOKENS);
        // Each sequence lists the pages that it shares with others, too.
        let mut workspace = Workspace::new(gpu, sizes.seats * longest_pages)?;
        workspace.longest_pages = longest_pages;
        Ok(Self {
            caps: working_caps(gpu, precision).await?,
            stream: workspace.tensor("stream", model.ends.width)?,
            logits: Tensor::new(gpu, "logits", sizes.outputs, model.ends.vocabulary)?,
            sampler: Sampler::new(gpu, sizes.seats, model.ends.vocabulary)?,
            page_copies: CopyList::new(gpu)?,
            ring_copies: CopyList::new(gpu)?,
            state: state.allocate(gpu, precision, sizes.capacity())?,
            compiled: HashMap::new(),
            model,
            workspace,
            weights,
            precision,
        })
    }

    /// If a driver rejects a kernel, the plan is made again with fewer optional features.
    pub fn get(&mut self, part: Part) -> Result<&Plan<Extent>> {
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
        let (bucket, adapted) = match part {
            Part::Body { bucket, adapted } | Part::Head { bucket, adapted } => (bucket, adapted),
            _ => (Bucket::Many, false),
        };
        let mut kernels = Recorder::new(&mut self.workspace, self.caps, self.precision, bucket);
        kernels.with_adapters = adapted;
        let mut pass = Pass { kernels, weights: &self.weights, state: &self.state };
        match part {
            Part::CopyPages => self.state.record_copies(&mut pass.kernels, false, &self.page_copies),
            Part::CopyRings => self.state.record_copies(&mut pass.kernels, true, &self.ring_copies),
            Part::Body { .. } => self.model.record_body(&mut pass, &self.sampler.last_tokens, &self.stream)?,
            Part::Head { .. } => self.model.record_head(&mut pass, &self.stream, &self.logits)?,
            Part::Sample => pass.kernels.sample(&self.logits, &self.sampler)?,
            Part::Logprobs => pass.kernels.logprobs(&self.logits, &self.sampler),
        }
        Ok(pass.kernels)
    }
}

#[cfg(test)]
impl Plans {
    /// Records later plans for another device. With another precision they no longer fit the cache, and must not run.
    pub fn assume(&mut self, caps: Caps, precision: Precision) {
        (self.caps, self.precision) = (caps, precision);
        self.compiled.clear();
    }
}
