//! A loaded model with its compiled plans. Each plan is recorded when a step first needs it.

use std::collections::HashMap;

use super::sizing::Sizes;
use crate::gpu::{Caps, Gpu, Plan};
use crate::kernels::{Bucket, Extent, PAGE_TOKENS, Precision, Recorder, Sampler, Tensor, Workspace, working_caps};
use crate::layers::{Model, Pass, State, StateSpec};
use crate::weights::Weights;
use crate::{Error, Result};

/// The parts of a step. They follow different counts: of rows, of outputs, and of draws.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Body(Bucket),
    Head(Bucket),
    Sample,
}

pub struct Plans {
    pub model: Model,
    pub workspace: Workspace,
    /// `[rows, width]`: the residual stream.
    pub stream: Tensor,
    /// `[outputs, vocabulary]`
    pub logits: Tensor,
    pub sampler: Sampler,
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
        let mut workspace = Workspace::new(gpu, sizes.pages)?;
        workspace.longest_pages = sizes.context.div_ceil(PAGE_TOKENS);
        Ok(Self {
            caps: working_caps(gpu, precision).await?,
            stream: workspace.tensor("stream", model.ends.width)?,
            logits: Tensor::new(gpu, "logits", sizes.outputs, model.ends.vocabulary)?,
            sampler: Sampler::new(gpu, sizes.seats, model.ends.vocabulary)?,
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
        let (Part::Body(bucket) | Part::Head(bucket)) = part else {
            let mut kernels = Recorder::new(&mut self.workspace, self.caps, self.precision, Bucket::Many);
            kernels.sample(&self.logits, &self.sampler)?;
            return Ok(kernels);
        };
        let kernels = Recorder::new(&mut self.workspace, self.caps, self.precision, bucket);
        let mut pass = Pass { kernels, weights: &self.weights, state: &self.state };
        match part {
            Part::Body(_) => self.model.record_body(&mut pass, &self.sampler.last_tokens, &self.stream)?,
            _ => self.model.record_head(&mut pass, &self.stream, &self.logits)?,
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

    pub fn replace_weights(&mut self, weights: Weights) {
        self.weights = weights;
        self.compiled.clear();
    }
}
