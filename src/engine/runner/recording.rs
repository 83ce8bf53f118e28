//! Records the plan that a [`PlanKey`] names. The model runner does so on a device, and memory planning on buffers that
//! are only counted, so both see the same allocations.

use super::buffers::StepBuffers;
use super::config::StageConfig;
use super::plan_key::{DraftPlanKey, ForwardMode, PlanKey, small_buckets};
use crate::Result;
use crate::gpu::{Allocator, Caps};
use crate::kernels::{self, Bucket, IntermediateTensor, PAGE_TOKENS, PlanConfig, Recorder, Workspace};
use crate::layers::{DraftMethod, Drafter, LayerRange, Model, Pass, State, Target};
use crate::weights::Weights;

/// The weights and the cache of one stage.
pub struct ModelMemory {
    pub weights: Weights,
    pub state: State,
    /// The draft's weights. An MTP head has none here, since its weights are among the model's.
    pub draft_weights: Option<Weights>,
    /// The cache of a draft model. A draft head uses the model's.
    pub draft_state: Option<State>,
}

/// All that plans are recorded from.
#[derive(Clone, Copy)]
pub struct PlanSource<'a> {
    pub model: &'a Model,
    pub drafter: Option<&'a dyn Drafter>,
    pub config: &'a StageConfig,
    pub memory: &'a ModelMemory,
    pub buffers: &'a StepBuffers,
}

impl<'a> PlanSource<'a> {
    /// Makes the workspace that all of the stage's plans share.
    pub fn new_workspace(self, allocator: &Allocator) -> Result<Workspace> {
        let context_pages = self.config.cache.context.div_ceil(PAGE_TOKENS);
        // A block table also lists the pages that its sequence shares with others, so each can be of full length.
        // A draft model has block tables of its own.
        let tables = self.config.cache.sequences * if self.buffers.shape.has_drafter { 2 } else { 1 };
        Ok(Workspace::new(allocator, tables * self.config.cache.table_length())?.with_max_sequence_pages(context_pages))
    }

    pub fn has_head(self) -> bool {
        self.config.partition.layers.end == self.model.layers.len()
    }

    pub fn samples(self) -> bool {
        self.buffers.shape.samples
    }

    pub fn draft_method(self) -> Option<DraftMethod> {
        self.drafter.map(Drafter::method)
    }

    /// Lists the batch buckets that a verify step can be in, the smallest first.
    pub fn verify_buckets(self) -> impl Iterator<Item = Bucket> + use<> {
        let rows = self.config.cache.verify_rows;
        Bucket::all().filter(move |bucket| bucket.capacity() as usize <= rows)
    }

    /// Lists the plans that a speculating engine runs for steps in this bucket, whether they verify draft tokens or not.
    pub fn speculation_keys(self, bucket: Bucket) -> Vec<PlanKey> {
        let mut keys = vec![PlanKey::Layers(bucket, ForwardMode::Base), PlanKey::Rollback(bucket)];
        if self.has_head() {
            keys.push(PlanKey::Head(bucket, ForwardMode::Base));
        }
        if self.samples() {
            keys.extend([
                PlanKey::Sample,
                PlanKey::RejectionSampling,
                PlanKey::Draft(DraftPlanKey::Extend(bucket)),
                PlanKey::Draft(DraftPlanKey::Forward { bucket, is_first_step: true }),
                PlanKey::Draft(DraftPlanKey::Forward { bucket, is_first_step: false }),
                PlanKey::Draft(DraftPlanKey::Sample(bucket)),
            ]);
        }
        keys
    }

    /// Lists every plan that a step can need, given whether the engine has any LoRA adapter.
    pub fn all_keys(self, has_lora: bool) -> Vec<PlanKey> {
        let modes: &[_] = if has_lora { &[ForwardMode::Base, ForwardMode::Lora] } else { &[ForwardMode::Base] };
        let mut keys = vec![PlanKey::CopyPages, PlanKey::CopyRings];
        let most_outputs = Bucket::of(self.config.cache.outputs as u32).capacity();
        for bucket in Bucket::all() {
            keys.extend(modes.iter().map(|mode| PlanKey::Layers(bucket, *mode)));
            if self.has_head() && (bucket.is_small() || bucket.capacity() <= most_outputs) {
                keys.extend(modes.iter().map(|mode| PlanKey::Head(bucket, *mode)));
            }
        }
        keys.push(PlanKey::Layers(Bucket::Large, ForwardMode::LastRowsOnly));
        if self.has_head() {
            keys.extend(small_buckets().map(|bucket| PlanKey::Head(bucket, ForwardMode::LastRowsOnly)));
        }
        if self.samples() {
            keys.extend([PlanKey::Sample, PlanKey::Logprobs]);
        }
        if self.config.speculates {
            for key in self.verify_buckets().flat_map(|bucket| self.speculation_keys(bucket)) {
                if !keys.contains(&key) {
                    keys.push(key);
                }
            }
        }
        let larger_buckets = || Bucket::all().skip(self.verify_buckets().count());
        if self.config.speculates && self.samples() {
            keys.extend(larger_buckets().map(|bucket| PlanKey::Draft(DraftPlanKey::Extend(bucket))));
        }
        if let Some(method) = self.draft_method() {
            // A draft model prefills, and the blocks of several sequences add up to many rows.
            if method != DraftMethod::AutoregressiveHead {
                let forward = |bucket| PlanKey::Draft(DraftPlanKey::Forward { bucket, is_first_step: true });
                keys.extend(larger_buckets().map(forward));
            }
            if method == DraftMethod::DraftModel {
                keys.extend([DraftPlanKey::CopyPages, DraftPlanKey::CopyRings].map(PlanKey::Draft));
            }
        }
        keys
    }

    /// Returns the tensors that the layers from `layer` on need of those before it.
    pub fn stage_inputs(self, workspace: &mut Workspace, caps: Caps, layer: usize) -> Result<Vec<IntermediateTensor>> {
        let recorder = Recorder::new(workspace, PlanConfig::new(caps, self.config.precision, Bucket::Large));
        let pass = &mut Pass { recorder, weights: &self.memory.weights, state: &self.memory.state };
        self.model.stage_inputs(pass, &self.buffers.residual, layer, &self.config.aux_layers)
    }

    pub fn record(self, workspace: &'a mut Workspace, caps: Caps, key: PlanKey) -> Result<Recorder<'a>> {
        let Self { model, config, memory, .. } = self;
        let StepBuffers { residual, logits, own_logits, sampler, page_copies, ring_copies, .. } = self.buffers;
        let plan_config = PlanConfig {
            kv_format: config.kv_format,
            with_lora: key.mode() == ForwardMode::Lora,
            may_roll_back: config.speculates
                && self.verify_buckets().any(|bucket| bucket == key.bucket())
                && !matches!(key, PlanKey::Draft(_)),
            ..PlanConfig::new(caps, config.precision, key.bucket())
        };
        let recorder = Recorder::new(workspace, plan_config);
        let mut pass = Pass { recorder, weights: &memory.weights, state: &memory.state };
        // A draft head reads every row after the last layer, so with one the last MLP cannot leave any out.
        let defers_last_mlp = key.mode() == ForwardMode::LastRowsOnly && !config.has_draft_head;
        match key {
            PlanKey::CopyPages => memory.state.record_page_copies(&mut pass.recorder, page_copies)?,
            PlanKey::CopyRings => memory.state.record_ring_copies(&mut pass.recorder, ring_copies)?,
            PlanKey::Layers(..) => {
                let layers = config.partition.layers.clone();
                let range = LayerRange { layers, aux_layers: &config.aux_layers, defers_last_mlp };
                model.record_layers(&mut pass, sampler, residual, range)?;
            }
            PlanKey::Head(..) => {
                let record = if defers_last_mlp { Model::record_last_mlp_and_head } else { Model::record_head };
                record(model, &mut pass, residual, own_logits.as_ref().unwrap_or(logits))?;
                if let Some(own_logits) = own_logits {
                    model.embedding_and_head.vocabulary.record_gather(&mut pass, own_logits, logits);
                }
            }
            PlanKey::Sample => kernels::sample(&mut pass.recorder, logits, sampler)?,
            PlanKey::RejectionSampling => kernels::rejection_sampling(&mut pass.recorder, logits, sampler)?,
            PlanKey::Rollback(_) => pass.record_rollback()?,
            PlanKey::Logprobs => kernels::logprobs(&mut pass.recorder, logits, sampler)?,
            PlanKey::Draft(key) => self.record_draft(&mut pass, key)?,
        }
        Ok(pass.recorder)
    }

    /// Without a drafter, as with n-gram look-up, the draft's plans are empty.
    fn record_draft(self, pass: &mut Pass<'a>, key: DraftPlanKey) -> Result<()> {
        let Some(drafter) = self.drafter else { return Ok(()) };
        let Self { model, memory, .. } = self;
        let StepBuffers { residual, draft_logits, sampler, page_copies, ring_copies, .. } = self.buffers;
        let target =
            Target { embedding_and_head: &model.embedding_and_head, weights: &memory.weights, residual, sampler };
        pass.weights = memory.draft_weights.as_ref().unwrap_or(&memory.weights);
        pass.state = memory.draft_state.as_ref().unwrap_or(&memory.state);
        match key {
            DraftPlanKey::CopyPages => pass.state.record_page_copies(&mut pass.recorder, page_copies),
            DraftPlanKey::CopyRings => pass.state.record_ring_copies(&mut pass.recorder, ring_copies),
            DraftPlanKey::Extend(_) => drafter.record_extend(pass, target),
            DraftPlanKey::Forward { is_first_step, .. } => drafter.record_forward(pass, target, is_first_step),
            DraftPlanKey::Sample(_) => drafter.record_sampling(pass, target, draft_logits),
        }
    }
}
