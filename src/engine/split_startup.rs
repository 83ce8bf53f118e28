//! Puts together an engine whose model is on several devices of this process.

use super::check::working_caps;
use super::load::{DeviceMemory, ModelSpec, upload};
use super::parallel::{Shutdown, Stage, ThreadCommunicator, ThreadPipeline};
use super::runner::{PipelineClient, StageConfig, Transport};
use super::startup::{OtherDevices, OwnStage};
use super::{Engine, EngineOptions};
use crate::gpu::Group;
use crate::{Checkpoint, Gpu, Progress, Result};

impl Engine {
    /// Does what [`load`](Self::load) does, over several GPUs in this order. [`EngineOptions::parallel`] says how they share
    /// the model. Under tensor parallelism each but one gets a thread, which ends with the engine.
    pub async fn load_split(
        gpus: &[Gpu],
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let devices: Vec<DeviceMemory> = gpus.iter().map(DeviceMemory::of).collect();
        let (configs, own) = OwnStage::plan(checkpoint, options, &devices).await?;
        let (ranks, shutdown) = (configs[0].rank.count as usize, Shutdown::default());
        let (earlier_stages, own_index) = (gpus.len() / ranks - 1, gpus.len() - ranks);
        let communicators = (0..=earlier_stages).flat_map(|_| ThreadCommunicator::group(ranks, &shutdown));

        let mut others = OtherDevices::default();
        let mut stages_by_rank: Vec<Vec<Stage>> = (0..ranks).map(|_| Vec::new()).collect();
        for (index, (config, communicator)) in configs.into_iter().zip(communicators).enumerate() {
            let group = (ranks > 1).then(|| Group::new(communicator));
            if index == own_index {
                others.group = group;
            } else {
                let stage = Stage::load(&gpus[index], checkpoint, &options.adapters, config, group, progress).await?;
                stages_by_rank[index % ranks].push(stage);
            }
        }
        let mut transports: Vec<Box<dyn Transport>> = Vec::new();
        for stages in stages_by_rank {
            transports.push(if ranks > 1 {
                Box::new(ThreadPipeline::start(stages, &shutdown)?)
            } else {
                Box::new(stages)
            });
        }
        others.pipeline = (gpus.len() > 1).then(|| PipelineClient::new(transports, earlier_stages));
        own.load(&gpus[own_index], others, progress).await
    }

    /// Loads only the first of so many `ranks` of tensor parallelism, to be timed. Its collectives make their whole round
    /// trip through the host, but the other ranks add nothing, so its results mean nothing.
    #[cfg(feature = "cli")]
    pub(crate) async fn load_first_rank(
        gpu: &Gpu,
        ranks: usize,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let options = &EngineOptions { parallel: super::Parallelism::Tensor, ..options.clone() };
        let device = DeviceMemory { physical_gpu: None, ..DeviceMemory::of(gpu) };
        let (_, own) = OwnStage::plan(checkpoint, options, &vec![device; ranks]).await?;
        let pipeline = PipelineClient::new(vec![Box::new(std::collections::VecDeque::new())], 0);
        let group = Group::new(super::parallel::AbsentRanks::new(ranks));
        own.load(gpu, OtherDevices { pipeline: Some(pipeline), group: Some(group) }, progress).await
    }
}

impl Stage {
    /// Loads the part of a model that a device other than the engine's is to hold.
    pub async fn load(
        gpu: &Gpu,
        checkpoint: &Checkpoint,
        adapters: &[Checkpoint],
        config: StageConfig,
        group: Option<Group>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let spec = ModelSpec::of_stage(checkpoint, adapters, &config).await?;
        let caps = working_caps(gpu, &spec, &config).await?;
        Ok(Self::new(gpu, upload(gpu, caps, checkpoint, spec, config, group, progress).await?))
    }
}
