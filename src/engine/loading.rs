//! From a checkpoint to an engine.

use super::placement::{Room, assign};
use super::plans::{Loaded, LoadedDraft, Plans};
use super::sizing::size;
use super::speculation::Speculator;
#[cfg(not(target_arch = "wasm32"))]
use super::stages::Stage;
use super::stages::{Assignment, Upstream};
use super::survey::{DraftSurvey, Survey};
use super::{Engine, EngineOptions, Limits, Runner, Scheduler};
use crate::layers::Gait;
use crate::weights::{Share, Weights};
use crate::{Checkpoint, Gpu, Progress, Result};

impl Engine {
    /// Checks the checkpoint and that it fits, then streams its weights to the GPU. Experts for which a discrete GPU
    /// has no room stay in host memory.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let (_, last) = LastStage::plan(checkpoint, options, &[Room::of(gpu)]).await?;
        last.load(gpu, None, progress).await
    }

    /// The same, with the layers split over several GPUs in this order.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn load_split(
        gpus: &[Gpu],
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let (earlier, last) =
            LastStage::plan(checkpoint, options, &gpus.iter().map(Room::of).collect::<Vec<_>>()).await?;
        let (mut stages, count) = (Vec::new(), earlier.len());
        for (gpu, assignment) in gpus.iter().zip(earlier) {
            stages.push(Stage::load(gpu, checkpoint, &options.adapters, assignment, progress).await?);
        }
        last.load(&gpus[count], (count > 0).then(|| Upstream::new(stages, count)), progress).await
    }
}

/// The part of a model that the engine's own device is to hold.
pub struct LastStage<'a> {
    checkpoint: &'a Checkpoint,
    options: &'a EngineOptions,
    survey: Survey,
    assignment: Assignment,
}

impl<'a> LastStage<'a> {
    /// Also gives the assignments of all rooms before the last.
    pub async fn plan(
        checkpoint: &'a Checkpoint,
        options: &'a EngineOptions,
        rooms: &[Room],
    ) -> Result<(Vec<Assignment>, Self)> {
        let survey = Survey::with_options(checkpoint, options).await?;
        let mut earlier = assign(&survey, rooms, options)?;
        let assignment = earlier.remove(rooms.len() - 1);
        Ok((earlier, Self { checkpoint, options, survey, assignment }))
    }

    pub async fn load(
        self,
        gpu: &Gpu,
        upstream: Option<Upstream>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Engine> {
        let Self { checkpoint, options, survey, assignment } = self;
        let (sizes, ends) = (assignment.sizes, &survey.model.ends);
        let limits = Limits {
            vocabulary: ends.vocabulary as usize,
            width: ends.width as usize,
            context: sizes.context,
            adapters: options.adapters.len(),
            max_sequences: sizes.seats,
        };
        let gait = survey.draft.as_ref().map(|draft| draft.drafter.gait());
        let own_state = survey.draft_files().filter(|_| gait == Some(Gait::Model)).map(|files| &files.blueprint.state);
        let speculator =
            options.draft.as_ref().map(|_| Speculator::new(gait, own_state.map(|it| sizes.seats(it)), sizes.context));
        let mut scheduler = Scheduler::new(sizes.seats(&survey.blueprint.state), sizes.outputs, speculator);
        scheduler.stages += upstream.as_ref().map_or(0, |upstream| upstream.stages);
        let bits_per_weight = survey.layout(options.quant)?.bits_per_weight();
        let runner = Runner::new(gpu, load_plans(gpu, checkpoint, survey, assignment, progress).await?, upstream)?;
        Ok(Engine {
            scheduler,
            runner,
            events: Vec::new(),
            submitted: 0,
            limits,
            chunk: options.chunk,
            bits_per_weight,
        })
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Stage {
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        adapters: &[Checkpoint],
        assignment: Assignment,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let options = EngineOptions { adapters: adapters.to_vec(), ..EngineOptions::default() };
        let survey = Survey::with_options(checkpoint, &options).await?;
        Ok(Self::new(gpu, load_plans(gpu, checkpoint, survey, assignment, progress).await?))
    }
}

async fn load_plans(
    gpu: &Gpu,
    checkpoint: &Checkpoint,
    survey: Survey,
    assignment: Assignment,
    progress: &mut dyn FnMut(Progress),
) -> Result<Plans> {
    let (layout, share) = (survey.layout(assignment.quant)?, &assignment.share);
    let Survey { model, blueprint, adapters, draft, .. } = survey;
    if let [kept, moved @ (1..)] = layout.expert_bytes(&blueprint.weights, share) {
        let (name, [moved, all]) = (&gpu.summary().name, [moved, kept + moved].map(size));
        log::warn!("{name} has no room for {moved} of {all} of experts; they stay in host memory, which is slower");
    }
    let mut weights = Weights::load(gpu, checkpoint, &blueprint.weights, &layout, share, progress).await?;
    weights.adapt(gpu, &blueprint.weights, &adapters).await?;
    let draft = match draft {
        Some(draft) => Some(load_draft(gpu, draft, &assignment, progress).await?),
        None => None,
    };
    let state =
        blueprint.state.within(&share.layers).allocate(gpu, assignment.precision, assignment.sizes.capacity())?;
    let plans = Plans::new(gpu, Loaded { model, weights, state, draft }, assignment).await?;
    gpu.finish().await?;
    Ok(plans)
}

async fn load_draft(
    gpu: &Gpu,
    DraftSurvey { drafter, own }: DraftSurvey,
    Assignment { sizes, quant, precision, .. }: &Assignment,
    progress: &mut dyn FnMut(Progress),
) -> Result<LoadedDraft> {
    let Some(files) = own else { return Ok(LoadedDraft { drafter, weights: None, state: None }) };
    let (blueprint, layout) = (&files.blueprint, files.layout(*quant)?);
    let progress = &mut |step: Progress| progress(Progress { what: "loading the draft", ..step });
    let weights = Weights::load(gpu, &files.checkpoint, &blueprint.weights, &layout, &Share::ALL, progress).await?;
    let state = (drafter.gait() == Gait::Model).then(|| blueprint.state.allocate(gpu, *precision, sizes.capacity()));
    Ok(LoadedDraft { drafter, weights: Some(weights), state: state.transpose()? })
}
